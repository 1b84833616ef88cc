//! `master node`.

use std::ops::ControlFlow::{Break, Continue};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Subcommand;

use super::admin::{Call, Data};
use super::cluster::{Node, NodeName, State, Status};
use super::connection::Connection;
use super::output::Output;
use super::progress;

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
    /// Declare a node's disk lost, so that it may rejoin with an empty folder and be refilled
    Replace {
        /// Its id or address
        node: NodeName,
        /// Go ahead even where the cluster would refuse
        #[arg(long)]
        force: bool,
        /// Return once the work has begun
        #[arg(long)]
        no_wait: bool,
    },
}

pub(super) fn run(action: Action, connection: &Connection, output: Output) -> Result<()> {
    let Data { view: status, mut json } = Status::fetch(connection)?;
    let message = match action {
        Action::List => {
            let nodes = Data { view: status, json: json["Nodes"].take() };
            return output.show(&nodes, Status::node_table);
        }
        Action::Remove { node, no_wait } => {
            let node = status.node(&node)?;
            let call = Call::change("/dataNode/decommission").with("id", node.id);
            let begun = call.message(connection)?;
            if no_wait { begun } else { await_removal(&others(connection, &status, node), node)? }
        }
        Action::Replace { node, force, no_wait } => {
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
    addresses.extend(live.filter_map(|other| other.addr.parse().ok()));
    addresses.sort_by_key(|address| address.to_string() == node.addr);
    connection.to(addresses)
}

/// `None` once it is no longer in the cluster.
fn look_up(connection: &Connection, id: u64) -> Result<Option<Node>> {
    Ok(Status::fetch(connection)?.view.nodes.into_iter().find(|node| node.id == id))
}

fn await_removal(connection: &Connection, &Node { id, replicas, .. }: &Node) -> Result<String> {
    let bar = progress::bar(format!("draining node {id}"), replicas);
    progress::follow(|| {
        let Some(node) = look_up(connection, id)? else { return Ok(Break(())) };
        bar.set_position(replicas.saturating_sub(node.replicas + node.moving));
        Ok(Continue(()))
    })?;
    Ok(format!("removed node {id}"))
}

fn await_refill(connection: &Connection, &Node { id, replicas, .. }: &Node) -> Result<String> {
    let (bar, started) = (progress::bar(format!("refilling node {id}"), replicas), Instant::now());
    let end = progress::follow(|| {
        let Some(node) = look_up(connection, id)? else { return Ok(Break(None)) };
        let is_over = if node.state == State::Expected {
            started.elapsed() > REJOIN_TIME
        } else {
            bar.set_length(node.replicas);
            bar.set_position(node.replicas.saturating_sub(node.moving));
            node.state == State::Up && node.moving == 0
        };
        Ok(if is_over { Break(Some(node.state)) } else { Continue(()) })
    })?;
    match end {
        Some(State::Expected) => Ok(format!(
            "node {id} is expected: start it with an empty folder, and it will be refilled"
        )),
        Some(_) => Ok(format!("node {id} has rejoined and been refilled")),
        None => bail!("node {id} was removed meanwhile"),
    }
}
