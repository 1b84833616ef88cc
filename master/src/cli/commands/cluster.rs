//! `master cluster status`. Other commands use its helpers to fetch the status and find a node in it.

use anyhow::{Context, Result, anyhow, ensure};
use clap::Subcommand;
use itertools::Itertools;
use raftstore_api::cluster::{ClusterStatus, NodeStatus, STATUS};
use raftstore_api::{NoParameters, NodeName};

use super::connection::Connection;
use crate::cli::output::{Output, facts, or_dash, plain, size, table, yes_or_no};

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// Say what is wrong, and how many more failures can be borne; exit 1 unless it is healthy
    Status,
}

pub(super) fn run(action: Action, connection: &Connection, output: Output) -> Result<()> {
    match action {
        Action::Status => {
            let status = fetch_status(connection)?;
            output.show(&status, describe)?;
            ensure!(status.healthy, "cluster {} is not healthy", status.name);
            Ok(())
        }
    }
}

pub(super) fn fetch_status(connection: &Connection) -> Result<ClusterStatus> {
    connection.call(STATUS, NoParameters {})
}

pub(super) fn find_node<'a>(status: &'a ClusterStatus, name: &NodeName) -> Result<&'a NodeStatus> {
    let mut nodes = status.nodes.iter();
    match name {
        NodeName::Number(id) => {
            nodes.find(|node| node.id == *id).with_context(|| format!("there is no node {id}"))
        }
        NodeName::Address(address) => nodes
            .filter(|node| node.addr == *address)
            .at_most_one()
            .map_err(|_| anyhow!("several nodes have the address {address}: give an id"))?
            .with_context(|| format!("no node has the address {address}")),
    }
}

fn describe(status: &ClusterStatus) -> String {
    let health = if status.healthy { "healthy" } else { "NOT healthy" };
    let mut verdict = vec![format!("Cluster {} is {health}.", plain(&status.name))];
    verdict.extend(status.problems.iter().map(|problem| format!("- {}", plain(problem))));
    verdict.extend(status.warnings.iter().map(|warning| format!("- warning: {}", plain(warning))));
    let partitions = [
        (status.without_quorum, "without a quorum"),
        (status.under_replicated, "short of replicas"),
        (status.moving, "moving"),
    ];
    let partitions = partitions.iter().filter(|(count, _)| *count > 0);
    let partitions = partitions.map(|(count, state)| format!(", {count} {state}")).join("");
    let frozen = if status.frozen { ", frozen" } else { "" };
    let facts = facts([
        ("Further node failures it can bear", status.failures_tolerated.to_string()),
        ("Outlives the loss of any zone", yes_or_no(status.survives_zone_loss)),
        (
            "Metadata leader",
            or_dash((status.leader != 0).then(|| format!("node {}", status.leader))),
        ),
        ("Volumes", format!("{}{frozen}", status.volumes)),
        ("Partitions", format!("{}{partitions}", status.partitions)),
    ]);
    [verdict.join("\n"), facts, node_table(&status.nodes)].join("\n\n")
}

pub(super) fn node_table(nodes: &[NodeStatus]) -> String {
    let header =
        ["ID", "ADDRESS", "ZONE", "STATE", "VOTER", "REPLICAS", "LEADERS", "MOVING", "DISK"];
    let row = |node: &NodeStatus| {
        let disk = node.used_bytes.zip(node.total_bytes);
        [
            node.id.to_string(),
            node.addr.to_string(),
            node.zone.to_string(),
            node.state.as_str().to_owned(),
            yes_or_no(node.voter),
            node.replicas.to_string(),
            or_dash(node.leaders),
            node.moving.to_string(),
            or_dash(disk.map(|(used, total)| format!("{} of {}", size(used), size(total)))),
        ]
    };
    table(header, nodes.iter().map(row))
}
