//! `master partition`.

use std::ops::ControlFlow::{Break, Continue};

use anyhow::{Result, anyhow};
use clap::Subcommand;
use serde::Deserialize;

use super::admin::{Call, Data};
use super::cluster::Status;
use super::connection::Connection;
use super::output::{Output, facts, or_dash, table, yes_or_no};
use super::progress;
use crate::address::Address;
use crate::admin::NodeName;

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// Show a partition's replicas and its leader
    Info {
        /// The partition's id
        id: u64,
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

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Partition {
    #[serde(rename = "PartitionID")]
    id: u64,
    vol_name: String,
    replica_num: u8,
    leader_addr: String,
    is_recover: bool,
    is_pinned: bool,
    hosts: Vec<String>,
    /// Those of the hosts, in their order.
    zones: Vec<String>,
}

pub(super) fn run(action: Action, connection: &Connection, output: Output) -> Result<()> {
    match action {
        Action::Info { id } => output.show(&Partition::fetch(connection, id)?, Partition::describe),
        Action::Transfer { id, to } => {
            let status = Status::fetch(connection)?.view;
            let call = Call::change("/dataPartition/changeleader").with("id", id);
            output.say(&call.with("addr", &status.node(&to)?.addr).message(connection)?)
        }
        Action::Move { id, from, to, no_wait } => {
            let status = Status::fetch(connection)?.view;
            let (from, to) = (status.node(&from)?, to.map(|to| status.node(&to)).transpose()?);
            let begun = Call::change("/dataPartition/decommission")
                .with("id", id)
                .with("addr", &from.addr)
                .with_some("toAddr", to.map(|to| &to.addr))
                .message(connection)?;
            output.say(&if no_wait { begun } else { await_move(connection, id, &from.addr)? })
        }
    }
}

fn await_move(connection: &Connection, id: u64, from: &Address) -> Result<String> {
    let _spinner = progress::spinner(format!("moving partition {id} off {from}"));
    let fetch = |connection: &Connection| Partition::fetch(connection, id);
    progress::follow(connection, fetch, |Partition { is_recover, hosts, .. }| {
        if is_recover {
            Continue(())
        } else if hosts.iter().any(|host| host == from.as_str()) {
            Break(Err(anyhow!("the move was called off, and {from} keeps its replica")))
        } else {
            Break(Ok(format!("partition {id} is now on {}", hosts.join(", "))))
        }
    })
}

impl Partition {
    fn fetch(connection: &Connection, id: u64) -> Result<Data<Self>> {
        Call::read("/dataPartition/get").with("id", id).send(connection)
    }

    fn describe(&self) -> String {
        let facts = facts([
            ("Partition", self.id.to_string()),
            ("Volume", self.vol_name.clone()),
            ("Replicas wanted", self.replica_num.to_string()),
            ("Moving", yes_or_no(self.is_recover)),
            ("Pinned", yes_or_no(self.is_pinned)),
        ]);
        let rows = self.hosts.iter().enumerate().map(|(position, host)| {
            [host.clone(), or_dash(self.zones.get(position)), yes_or_no(*host == self.leader_addr)]
        });
        format!("{facts}\n\n{}", table(["REPLICA", "ZONE", "LEADER"], rows))
    }
}
