//! `master cluster`, and the status that the other commands find nodes in.

use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Subcommand;
use itertools::Itertools;
use serde::Deserialize;

use super::admin::{Call, Data};
use super::connection::Connection;
use super::output::{Output, facts, or_dash, plain, size, table, yes_or_no};
use crate::address::Address;
use crate::admin::NodeName;
use crate::metadata::NodeNumber;

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// Say what is wrong, and how many more failures can be borne; exit 1 unless it is healthy
    Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Status {
    name: String,
    healthy: bool,
    problems: Vec<String>,
    #[serde(default)]
    warnings: Vec<String>,
    failures_tolerated: u32,
    survives_zone_loss: bool,
    /// 0 for none.
    leader: u64,
    frozen: bool,
    volumes: u64,
    partitions: u64,
    moving: u64,
    under_replicated: u64,
    pub(super) without_quorum: u64,
    pub(super) nodes: Vec<Node>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Node {
    #[serde(rename = "ID")]
    pub(super) id: NodeNumber,
    pub(super) addr: Address,
    zone: String,
    pub(super) state: State,
    voter: bool,
    pub(super) replicas: u64,
    pub(super) moving: u64,
    pub(super) running: Option<u64>,
    leaders: Option<u64>,
    total_bytes: Option<u64>,
    used_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum State {
    Up,
    Down,
    Lost,
    Draining,
    Expected,
}

impl FromStr for NodeName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.parse::<u64>() {
            Ok(number) => Ok(Self::Number(number.try_into()?)),
            Err(_) => text
                .parse()
                .map(Self::Address)
                .context("it is neither a node's id nor its host:port"),
        }
    }
}

pub(super) fn run(action: Action, connection: &Connection, output: Output) -> Result<()> {
    match action {
        Action::Status => {
            let status = Status::fetch(connection)?;
            output.show(&status, Status::describe)?;
            ensure!(status.view.healthy, "cluster {} is not healthy", status.view.name);
            Ok(())
        }
    }
}

impl Status {
    pub(super) fn fetch(connection: &Connection) -> Result<Data<Self>> {
        Call::read("/admin/clusterStatus").send(connection)
    }

    pub(super) fn node(&self, name: &NodeName) -> Result<&Node> {
        let mut nodes = self.nodes.iter();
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

    fn describe(&self) -> String {
        let health = if self.healthy { "healthy" } else { "NOT healthy" };
        let mut verdict = vec![format!("Cluster {} is {health}.", plain(&self.name))];
        verdict.extend(self.problems.iter().map(|problem| format!("- {}", plain(problem))));
        verdict
            .extend(self.warnings.iter().map(|warning| format!("- warning: {}", plain(warning))));
        let partitions = [
            (self.without_quorum, "without a quorum"),
            (self.under_replicated, "short of replicas"),
            (self.moving, "moving"),
        ];
        let partitions = partitions.iter().filter(|(count, _)| *count > 0);
        let partitions = partitions.map(|(count, state)| format!(", {count} {state}")).join("");
        let frozen = if self.frozen { ", frozen" } else { "" };
        let facts = facts([
            ("Further node failures it can bear", self.failures_tolerated.to_string()),
            ("Outlives the loss of any zone", yes_or_no(self.survives_zone_loss)),
            (
                "Metadata leader",
                or_dash((self.leader != 0).then(|| format!("node {}", self.leader))),
            ),
            ("Volumes", format!("{}{frozen}", self.volumes)),
            ("Partitions", format!("{}{partitions}", self.partitions)),
        ]);
        [verdict.join("\n"), facts, self.node_table()].join("\n\n")
    }

    pub(super) fn node_table(&self) -> String {
        let header =
            ["ID", "ADDRESS", "ZONE", "STATE", "VOTER", "REPLICAS", "LEADERS", "MOVING", "DISK"];
        let row = |node: &Node| {
            let disk = node.used_bytes.zip(node.total_bytes);
            [
                node.id.to_string(),
                node.addr.to_string(),
                node.zone.clone(),
                format!("{:?}", node.state).to_lowercase(),
                yes_or_no(node.voter),
                node.replicas.to_string(),
                or_dash(node.leaders),
                node.moving.to_string(),
                or_dash(disk.map(|(used, total)| format!("{} of {}", size(used), size(total)))),
            ]
        };
        table(header, self.nodes.iter().map(row))
    }
}
