//! `master node`.

use std::ops::ControlFlow::{Break, Continue};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use clap::Subcommand;

use super::admin::{Call, Data};
use super::cluster::{Node, State, Status};
use super::connection::Connection;
use super::output::Output;
use super::{progress, stopping};
use crate::admin::NodeName;

/// A node that is already running with an empty folder rejoins well within this.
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
    let fetch_status = || Status::fetch(connection).map(|data| data.view);
    let message = match action {
        Action::SafeToStop { node, wait } => return stopping::run(&node, wait, connection, output),
        Action::List => {
            let Data { view: status, mut json } = Status::fetch(connection)?;
            let nodes = Data { view: status, json: json["Nodes"].take() };
            return output.show(&nodes, Status::node_table);
        }
        Action::Remove { node, no_wait } => {
            let status = fetch_status()?;
            let node = status.node(&node)?;
            let call = Call::change("/dataNode/decommission").with("id", node.id);
            let begun = call.message(connection)?;
            if no_wait { begun } else { await_removal(&others(connection, &status, node), node)? }
        }
        Action::Keep { node } => {
            let call = Call::change("/dataNode/cancelDecommission");
            call.with("id", fetch_status()?.node(&node)?.id).message(connection)?
        }
        Action::Replace { node, force, no_wait } => {
            let status = fetch_status()?;
            let node = status.node(&node)?;
            let call = Call::change("/dataNode/replace").with("id", node.id).with("force", force);
            let begun = call.message(connection)?;
            if no_wait { begun } else { await_refill(&others(connection, &status, node), node)? }
        }
    };
    output.say(&message)
}

/// The nodes to ask about `node`, which cannot tell of its own end: those given, and then the rest.
fn others(connection: &Connection, status: &Status, node: &Node) -> Connection {
    let live = status.nodes.iter().filter(|other| other.state == State::Up);
    let mut addresses = connection.addresses().to_vec();
    addresses.extend(live.map(|other| other.addr.clone()));
    addresses.sort_by_key(|address| *address == node.addr);
    connection.to(addresses)
}

fn await_removal(connection: &Connection, &Node { id, replicas, .. }: &Node) -> Result<String> {
    let bar = progress::bar(format!("draining node {id}"), replicas);
    progress::follow(connection, Status::fetch, |status| {
        let Ok(node) = status.node(&NodeName::Number(id)) else {
            return Break(Ok(format!("removed node {id}")));
        };
        if node.state != State::Draining {
            return Break(Err(anyhow!("the removal was called off, and node {id} stays")));
        }
        bar.set_position(replicas.saturating_sub(node.replicas + node.moving));
        Continue(())
    })
}

fn await_refill(connection: &Connection, &Node { id, replicas, .. }: &Node) -> Result<String> {
    let (bar, started) = (progress::bar(format!("refilling node {id}"), replicas), Instant::now());
    progress::follow(connection, Status::fetch, |status| {
        let Ok(node) = status.node(&NodeName::Number(id)) else {
            return Break(Err(anyhow!("node {id} was removed meanwhile")));
        };
        let filled = node.running.unwrap_or(0).saturating_sub(node.moving);
        bar.set_length(node.replicas);
        bar.set_position(filled);
        let is_idle = node.state == State::Up && node.moving == 0;
        Break(Ok(match node.state {
            State::Expected if started.elapsed() > REJOIN_TIME => {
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
