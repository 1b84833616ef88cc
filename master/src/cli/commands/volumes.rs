//! `master volume`: creates, shows, changes and deletes volumes. The server checks the values, so
//! that its limits are stated in one place.

use anyhow::Result;
use bytesize::ByteSize;
use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, Args, Subcommand};
use raftstore_api::AdminRoute;
use raftstore_api::volumes::*;
use serde::Serialize;

use super::connection::Connection;
use super::{progress, verify};
use crate::cli::output::{Output, facts, or_dash, size, table, yes_or_no};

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
    /// Compare the replicas of each partition, and fail if any differ
    Verify {
        /// The volume's name
        name: String,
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
    capacity: u32,
    /// How many partitions it starts with [default: 3, or one more than the split keys]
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
    /// Where keys are kept; both are durable [default: disk]
    #[arg(long, value_parser = ["disk", "memory"])]
    engine: Option<String>,
    /// The size at which a partition is split. With 0, none is split or merged unasked [default: 256MiB]
    #[arg(long, value_name = "SIZE")]
    split_bytes: Option<ByteSize>,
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
    capacity: Option<u32>,
    /// Copies of each partition. They are added or dropped in the background
    #[arg(long, value_name = "COUNT", group = "change")]
    replicas: Option<u8>,
    /// A note for people
    #[arg(long, value_name = "TEXT", group = "change", value_parser = NonEmptyStringValueParser::new())]
    description: Option<String>,
    /// The size at which a partition is split. With 0, none is split or merged unasked
    #[arg(long, value_name = "SIZE", group = "change")]
    split_bytes: Option<ByteSize>,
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
    capacity: u32,
}

pub(super) fn run(action: Action, connection: &Connection, output: Output) -> Result<()> {
    let fetch = |name: &str| connection.call(GET, WhichVolume { name: name.parse()? });
    // The routes that change a volume want the MD5 of its owner's id, so the volume is fetched first.
    let as_owner = |name: &str| fetch(name).map(|volume| (volume.name, auth_key(&volume.owner)));
    let resizing = |Resizing { name, capacity }| {
        as_owner(&name).map(|(name, auth_key)| ResizeVolume { name, auth_key, capacity })
    };
    let message = match action {
        Action::List { keyword } => {
            let volumes = connection.call(LIST, Search { keywords: keyword })?;
            return output.show(&volumes, |volumes| volume_table(volumes));
        }
        Action::Info { name, partitions: false } => return output.show(&fetch(&name)?, describe),
        Action::Info { name, partitions: true } => {
            let partitions = connection.call(PARTITIONS, WhichVolume { name: name.parse()? })?;
            return output.show(&partitions, partition_table);
        }
        Action::Verify { name } => return verify::run(name.parse()?, connection, output),
        Action::Create(creation) => change(connection, "creating", CREATE, creation.request()?),
        Action::Update(Update {
            name,
            owner,
            capacity,
            replicas,
            description,
            split_bytes,
            unpin,
        }) => {
            let ((name, auth_key), owner) =
                (as_owner(&name)?, owner.map(TryInto::try_into).transpose()?);
            let (replica_num, unpin, zone_name) = (replicas, Some(unpin), None);
            let update = UpdateVolume {
                name,
                auth_key,
                owner,
                zone_name,
                capacity,
                description,
                replica_num,
                unpin,
                split_bytes: split_bytes.map(|size| size.0),
            };
            change(connection, "updating", UPDATE, update)
        }
        Action::Expand(size) => change(connection, "expanding", EXPAND, resizing(size)?),
        Action::Shrink(size) => change(connection, "shrinking", SHRINK, resizing(size)?),
        Action::Delete { name } => {
            let (name, auth_key) = as_owner(&name)?;
            change(connection, "deleting", DELETE, OwnedVolume { name, auth_key })
        }
    };
    output.say(&message?)
}

/// Calls a route that changes a volume, and shows a spinner meanwhile.
fn change<Q: Serialize>(
    connection: &Connection,
    work: &str,
    route: AdminRoute<Q, String>,
    request: Q,
) -> Result<String> {
    let _spinner = progress::spinner(format!("{work} the volume"));
    connection.call(route, request)
}

impl Creation {
    fn request(self) -> Result<CreateVolume> {
        Ok(CreateVolume {
            dp_count: self.partitions,
            replica_num: self.replicas,
            layout: self.layout.map(Layout::try_from).transpose()?,
            split_keys: self.split_keys,
            engine: self.engine.map(Engine::try_from).transpose()?,
            description: self.description,
            split_bytes: self.split_bytes.map(|size| size.0),
            ..CreateVolume::new(self.name.parse()?, self.owner.parse()?, self.capacity)
        })
    }
}

fn volume_table(volumes: &[VolumeRow]) -> String {
    let row = |it: &VolumeRow| {
        [
            it.name.to_string(),
            it.owner.to_string(),
            or_dash(it.used_size.map(size)),
            size(it.total_size),
        ]
    };
    table(["NAME", "OWNER", "USED", "CAPACITY"], volumes.iter().map(row))
}

fn describe(it: &VolumeInfo) -> String {
    let replicas = match it.fewest_replicas.filter(|&fewest| fewest < it.dp_replica_num.into()) {
        Some(fewest) => format!("{fewest} of the {} wanted", it.dp_replica_num),
        None => it.dp_replica_num.to_string(),
    };
    facts([
        ("Name", it.name.to_string()),
        ("Owner", it.owner.to_string()),
        ("Description", or_dash(Some(&it.description).filter(|text| !text.is_empty()))),
        ("Created", format!("{} UTC", it.create_time)),
        ("Layout", it.layout.as_str().to_owned()),
        ("Engine", it.engine.as_str().to_owned()),
        ("Used", format!("{} of {} GiB", or_dash(it.used_size.map(size)), it.capacity)),
        ("Partitions", format!("{}, of which {} writable", it.dp_cnt, it.rw_dp_cnt)),
        ("Split at", or_dash((it.split_bytes > 0).then(|| size(it.split_bytes)))),
        ("Replicas", replicas),
    ])
}

fn partition_table(volume: &VolumePartitions) -> String {
    let row = |it: &PartitionRow| {
        let leader = or_dash(Some(&it.leader_addr).filter(|address| !address.is_empty()));
        [it.id.to_string(), leader, yes_or_no(it.is_recover), it.hosts.join(" ")]
    };
    table(["ID", "LEADER", "MOVING", "REPLICAS"], volume.data_partitions.iter().map(row))
}
