//! `master volume`. The server checks the values, so that its limits are stated in one place.

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, Args, Subcommand};
use serde::Deserialize;

use super::admin::{Call, Data};
use super::connection::Connection;
use super::output::{Output, facts, or_dash, size, table, yes_or_no};
use super::progress;

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// Create a volume, and wait until every partition has a leader
    Create(Creation),
    /// List the volumes
    List {
        /// Only those with this in their name
        keyword: Option<String>,
    },
    /// Show a volume
    Info {
        /// The volume's name
        name: String,
        /// List its partitions instead
        #[arg(long)]
        partitions: bool,
    },
    /// Change a volume's settings
    Update(Update),
    /// Raise a volume's capacity
    Expand(Resizing),
    /// Lower a volume's capacity
    Shrink(Resizing),
    /// Delete a volume and all its keys. This cannot be undone
    Delete {
        /// The volume's name
        name: String,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Creation {
    /// The volume's name
    name: String,
    /// The user that owns it, who is created if need be
    #[arg(long, value_name = "USER", default_value = "admin")]
    owner: String,
    /// How much it may hold
    #[arg(long, value_name = "GIB", default_value_t = 10)]
    capacity: u64,
    /// How many partitions it has, for good [default: 3, or one more than the split keys]
    #[arg(long, value_name = "COUNT")]
    partitions: Option<u32>,
    /// Copies of each partition [default: 3, and 1 until the cluster has three nodes]
    #[arg(long, value_name = "COUNT")]
    replicas: Option<u8>,
    /// How keys are given to partitions [default: hash]
    #[arg(long, value_parser = ["hash", "range"])]
    layout: Option<String>,
    /// Where one partition of a range volume ends and the next begins
    #[arg(long, value_name = "KEY,...")]
    split_keys: Option<String>,
    /// Where keys are kept; both are durable [default: sled]
    #[arg(long, value_parser = ["sled", "memory"])]
    engine: Option<String>,
    /// A note for people
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
}

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub(crate) struct Update {
    /// The volume's name
    name: String,
    /// The user that is to own it. The user must exist, and the old owner loses its access
    #[arg(long, value_name = "USER", group = "change", value_parser = NonEmptyStringValueParser::new())]
    owner: Option<String>,
    /// How much it may hold
    #[arg(long, value_name = "GIB", group = "change")]
    capacity: Option<u64>,
    /// Copies of each partition. They are added or dropped in the background
    #[arg(long, value_name = "COUNT", group = "change")]
    replicas: Option<u8>,
    /// A note for people
    #[arg(long, value_name = "TEXT", group = "change", value_parser = NonEmptyStringValueParser::new())]
    description: Option<String>,
    /// Let balancing have the partitions that were transferred or moved by hand
    #[arg(long, group = "change")]
    unpin: bool,
}

#[derive(Debug, Args)]
pub(crate) struct Resizing {
    /// The volume's name
    name: String,
    /// The new capacity
    #[arg(value_name = "GIB")]
    capacity: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Summary {
    name: String,
    owner: String,
    used_size: Option<u64>,
    total_size: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Volume {
    name: String,
    owner: String,
    description: String,
    create_time: String,
    layout: String,
    engine: String,
    capacity: u64,
    used_size: Option<u64>,
    dp_replica_num: u8,
    fewest_replicas: Option<u8>,
    dp_cnt: u32,
    rw_dp_cnt: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Partitions {
    data_partitions: Vec<Partition>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Partition {
    #[serde(rename = "PartitionID")]
    id: u64,
    hosts: Vec<String>,
    leader_addr: String,
    is_recover: bool,
}

pub(super) fn run(action: Action, connection: &Connection, output: Output) -> Result<()> {
    let (work, call) = match action {
        Action::List { keyword } => {
            let volumes =
                Call::read("/vol/list").with_some("keywords", keyword).send(connection)?;
            return output.show(&volumes, |volumes: &Vec<_>| volume_table(volumes));
        }
        Action::Info { name, partitions: false } => {
            return output.show(&Volume::fetch(connection, &name)?, Volume::describe);
        }
        Action::Info { name, partitions: true } => {
            let partitions =
                Call::read("/client/partitions").with("name", name).send(connection)?;
            return output.show(&partitions, Partitions::describe);
        }
        Action::Create(creation) => ("creating", creation.call()),
        Action::Update(Update { name, owner, capacity, replicas, description, unpin }) => {
            let call = as_owner(connection, "/vol/update", &name)?
                .with_some("owner", owner)
                .with_some("capacity", capacity)
                .with_some("replicaNum", replicas)
                .with_some("description", description)
                .with("unpin", unpin);
            ("updating", call)
        }
        Action::Expand(Resizing { name, capacity }) => {
            ("expanding", as_owner(connection, "/vol/expand", &name)?.with("capacity", capacity))
        }
        Action::Shrink(Resizing { name, capacity }) => {
            ("shrinking", as_owner(connection, "/vol/shrink", &name)?.with("capacity", capacity))
        }
        Action::Delete { name } => ("deleting", as_owner(connection, "/vol/delete", &name)?),
    };
    let spinner = progress::spinner(format!("{work} the volume"));
    let message = call.message(connection)?;
    drop(spinner);
    output.say(&message)
}

/// CubeFS's `authKey` is the MD5 of the volume's owner.
fn as_owner(connection: &Connection, path: &'static str, name: &str) -> Result<Call> {
    let key = md5::compute(Volume::fetch(connection, name)?.view.owner);
    Ok(Call::change(path).with("name", name).with("authKey", format!("{key:x}")))
}

impl Creation {
    fn call(self) -> Call {
        Call::change("/admin/createVol")
            .with("name", self.name)
            .with("owner", self.owner)
            .with("capacity", self.capacity)
            .with_some("dpCount", self.partitions)
            .with_some("replicaNum", self.replicas)
            .with_some("layout", self.layout)
            .with_some("splitKeys", self.split_keys)
            .with_some("engine", self.engine)
            .with_some("description", self.description)
    }
}

fn volume_table(volumes: &[Summary]) -> String {
    let row = |it: &Summary| {
        [it.name.clone(), it.owner.clone(), or_dash(it.used_size.map(size)), size(it.total_size)]
    };
    table(["NAME", "OWNER", "USED", "CAPACITY"], volumes.iter().map(row))
}

impl Volume {
    fn fetch(connection: &Connection, name: &str) -> Result<Data<Self>> {
        Call::read("/admin/getVol").with("name", name).send(connection)
    }

    fn describe(&self) -> String {
        facts([
            ("Name", self.name.clone()),
            ("Owner", self.owner.clone()),
            ("Description", or_dash(Some(&self.description).filter(|text| !text.is_empty()))),
            ("Created", format!("{} UTC", self.create_time)),
            ("Layout", self.layout.clone()),
            ("Engine", self.engine.clone()),
            ("Used", format!("{} of {} GiB", or_dash(self.used_size.map(size)), self.capacity)),
            ("Partitions", format!("{}, of which {} writable", self.dp_cnt, self.rw_dp_cnt)),
            (
                "Replicas",
                match self.fewest_replicas.filter(|&fewest| fewest < self.dp_replica_num) {
                    Some(fewest) => format!("{fewest} of the {} wanted", self.dp_replica_num),
                    None => self.dp_replica_num.to_string(),
                },
            ),
        ])
    }
}

impl Partitions {
    fn describe(&self) -> String {
        let row = |it: &Partition| {
            let leader = or_dash(Some(&it.leader_addr).filter(|address| !address.is_empty()));
            [it.id.to_string(), leader, yes_or_no(it.is_recover), it.hosts.join(" ")]
        };
        table(["ID", "LEADER", "MOVING", "REPLICAS"], self.data_partitions.iter().map(row))
    }
}
