//! `master partition`: lists, shows, splits and merges partitions, transfers a leadership, or moves a replica.

use std::ops::ControlFlow::{Break, Continue};

use anyhow::{Result, anyhow};
use clap::Subcommand;
use raftstore_api::partitions::{self, MoveReplica, PartitionInfo, WhichPartition, WhichReplica};
use raftstore_api::{Address, NodeName};

use super::cluster::{fetch_status, find_node};
use super::connection::Connection;
use super::{progress, reshaping};
use crate::cli::output::{Output, facts, or_dash, table, yes_or_no};

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// Show a partition's replicas and its leader
    Info {
        /// The partition's id
        id: u64,
    },
    /// List a volume's partitions in order, with their ranges, sizes and load
    List {
        /// The volume's name
        #[arg(long, value_name = "NAME")]
        volume: String,
    },
    /// Give the upper part of a partition to a new one
    Split {
        /// The partition's id
        id: u64,
        /// The first key of the upper part. In a hash volume its hash counts [default: half of the bytes]
        #[arg(long, value_name = "KEY", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        at: Option<String>,
        /// Return once the work has begun
        #[arg(long)]
        no_wait: bool,
    },
    /// Have a partition take in the next one
    Merge {
        /// The partition's id
        id: u64,
        /// Return once the work has begun
        #[arg(long)]
        no_wait: bool,
    },
    /// Make another replica the leader
    Transfer {
        /// The partition's id
        id: u64,
        /// The id or address of the node that is to lead
        #[arg(long, value_name = "NODE")]
        to: NodeName,
    },
    /// Move one replica to another node
    Move {
        /// The partition's id
        id: u64,
        /// The id or address of the node that has it
        #[arg(long, value_name = "NODE")]
        from: NodeName,
        /// The id or address of the node that is to have it [default: the one that suits best]
        #[arg(long, value_name = "NODE")]
        to: Option<NodeName>,
        /// Return once the work has begun
        #[arg(long)]
        no_wait: bool,
    },
}

pub(super) fn run(action: Action, connection: &Connection, output: Output) -> Result<()> {
    match action {
        Action::Info { id } => output.show(&fetch(connection, id)?, describe),
        Action::List { volume } => reshaping::list(volume.parse()?, connection, output),
        Action::Split { id, at, no_wait } => {
            output.say(&reshaping::split(connection, id, at, no_wait)?)
        }
        Action::Merge { id, no_wait } => output.say(&reshaping::merge(connection, id, no_wait)?),
        Action::Transfer { id, to } => {
            let addr = find_node(&fetch_status(connection)?, &to)?.addr.clone();
            output.say(&connection.call(partitions::CHANGE_LEADER, WhichReplica { id, addr })?)
        }
        Action::Move { id, from, to, no_wait } => {
            let status = fetch_status(connection)?;
            let address = |name| find_node(&status, &name).map(|node| node.addr.clone());
            let (from, to_addr) = (address(from)?, to.map(address).transpose()?);
            let begun = connection
                .call(partitions::MOVE, MoveReplica { id, addr: from.clone(), to_addr })?;
            output.say(&if no_wait { begun } else { await_move(connection, id, &from)? })
        }
    }
}

fn await_move(connection: &Connection, id: u64, from: &Address) -> Result<String> {
    let _spinner = progress::spinner(format!("moving partition {id} off {from}"));
    let fetch = || fetch(connection, id);
    progress::follow(fetch, |PartitionInfo { is_recover, hosts, .. }| {
        if is_recover {
            Continue(())
        } else if hosts.iter().any(|host| host == from.as_str()) {
            Break(Err(anyhow!("the move was called off, and {from} keeps its replica")))
        } else {
            Break(Ok(format!("partition {id} is now on {}", hosts.join(", "))))
        }
    })
}

fn fetch(connection: &Connection, id: u64) -> Result<PartitionInfo> {
    connection.call(partitions::GET, WhichPartition { id, name: None })
}

fn describe(info: &PartitionInfo) -> String {
    let facts = facts([
        ("Partition", info.id.to_string()),
        ("Volume", info.vol_name.to_string()),
        ("Replicas wanted", info.replica_num.to_string()),
        ("Moving", yes_or_no(info.is_recover)),
        ("Pinned", yes_or_no(info.is_pinned)),
    ]);
    let rows = info.hosts.iter().enumerate().map(|(position, host)| {
        [host.clone(), or_dash(info.zones.get(position)), yes_or_no(*host == info.leader_addr)]
    });
    format!("{facts}\n\n{}", table(["REPLICA", "ZONE", "LEADER"], rows))
}
