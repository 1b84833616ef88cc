//! `master node`: lists, removes, keeps and replaces nodes. `safe-to-stop` is in `stopping.rs`.

use std::ops::ControlFlow::{Break, Continue};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use clap::Subcommand;
use raftstore_api::NodeName;
use raftstore_api::cluster::{ClusterStatus, NodeState, NodeStatus};
use raftstore_api::nodes::{self, ReplaceNode};

use super::cluster::{fetch_status, find_node, node_table};
use super::connection::Connection;
use super::{progress, stopping};
use crate::cli::output::Output;

/// How long `replace` waits for the node to rejoin, before it tells the operator to start it. A
/// node that is already running with an empty folder rejoins well within this time.
const REJOIN_TIME: Duration = Duration::from_secs(10);

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// List the nodes
    List,
    /// Move a node's replicas to the others, and then remove it from the cluster
    Remove {
        /// Its id or address
        node: NodeName,
        /// Return once the work has begun
        #[arg(long)]
        no_wait: bool,
    },
    /// Exit 0 only if every partition and the metadata group have a caught-up quorum without a node
    SafeToStop {
        /// Its id or address
        node: NodeName,
        /// Ask again until it is safe, for up to --timeout
        #[arg(long)]
        wait: bool,
    },
    /// Keep a node that is being removed
    Keep {
        /// Its id or address
        node: NodeName,
    },
    /// Declare a node's disk lost, so that it may rejoin with an empty folder and be refilled
    Replace {
        /// Its id or address
        node: NodeName,
        /// Even if a partition has no quorum without the old disk
        #[arg(long)]
        force: bool,
        /// Return once the work has begun
        #[arg(long)]
        no_wait: bool,
    },
}

pub(super) fn run(action: Action, connection: &Connection, output: Output) -> Result<()> {
    let status = || fetch_status(connection);
    let message = match action {
        Action::SafeToStop { node, wait } => return stopping::run(&node, wait, connection, output),
        Action::List => return output.show(&status()?.nodes, |nodes| node_table(nodes)),
        Action::Remove { node, no_wait } => {
            let status = status()?;
            let node = find_node(&status, &node)?;
            let begun = connection.call(nodes::REMOVE, node.id.into())?;
            if no_wait { begun } else { await_removal(&others(connection, &status, node), node)? }
        }
        Action::Keep { node } => {
            connection.call(nodes::KEEP, find_node(&status()?, &node)?.id.into())?
        }
        Action::Replace { node, force, no_wait } => {
            let status = status()?;
            let node = find_node(&status, &node)?;
            let request = ReplaceNode { addr: None, id: Some(node.id), force: Some(force) };
            let begun = connection.call(nodes::REPLACE, request)?;
            if no_wait { begun } else { await_refill(&others(connection, &status, node), node)? }
        }
    };
    output.say(&message)
}

/// Returns a connection for following the removal or replacement of `node`. It asks the nodes in
/// `--addr` first, then the other live ones, and `node` last, since a node cannot report its own end.
fn others(connection: &Connection, status: &ClusterStatus, node: &NodeStatus) -> Connection {
    let live = status.nodes.iter().filter(|other| other.state == NodeState::Up);
    let mut addresses = connection.client.nodes().to_vec();
    addresses.extend(live.map(|other| other.addr.clone()));
    addresses.sort_by_key(|address| *address == node.addr);
    connection.to(addresses)
}

/// Shows progress until the node has left the cluster, or its removal is called off.
fn await_removal(
    connection: &Connection,
    &NodeStatus { id, replicas, .. }: &NodeStatus,
) -> Result<String> {
    let bar = progress::bar(format!("draining node {id}"), replicas as u64, "replicas");
    let fetch = || fetch_status(connection);
    progress::follow(fetch, |status| {
        let Ok(node) = find_node(&status, &NodeName::Number(id)) else {
            return Break(Ok(format!("removed node {id}")));
        };
        if node.state != NodeState::Draining {
            return Break(Err(anyhow!("the removal was called off, and node {id} stays")));
        }
        bar.set_position(replicas.saturating_sub(node.replicas + node.moving) as u64);
        Continue(())
    })
}

/// Shows progress until a replaced node has been refilled, or it is clear that the operator must act.
fn await_refill(
    connection: &Connection,
    &NodeStatus { id, replicas, .. }: &NodeStatus,
) -> Result<String> {
    let (bar, started) = (
        progress::bar(format!("refilling node {id}"), replicas as u64, "replicas"),
        Instant::now(),
    );
    let fetch = || fetch_status(connection);
    progress::follow(fetch, |status| {
        let Ok(node) = find_node(&status, &NodeName::Number(id)) else {
            return Break(Err(anyhow!("node {id} was removed meanwhile")));
        };
        let filled = (node.running.unwrap_or(0) as usize).saturating_sub(node.moving);
        bar.set_length(node.replicas as u64);
        bar.set_position(filled as u64);
        let is_idle = node.state == NodeState::Up && node.moving == 0;
        Break(Ok(match node.state {
            NodeState::Expected if started.elapsed() > REJOIN_TIME => {
                format!(
                    "node {id} is expected: start it with an empty folder, and it will be refilled"
                )
            }
            _ if is_idle && filled >= node.replicas => {
                format!("node {id} has rejoined and been refilled")
            }
            _ if is_idle && filled + status.without_quorum >= node.replicas => {
                format!("node {id} has rejoined, but partitions without a quorum cannot refill it")
            }
            _ => return Continue(()),
        }))
    })
}
