//! `master wal dump` and `master wal verify`. Neither changes anything.

use anyhow::{Result, ensure};
use clap::Subcommand;
use indicatif::ProgressIterator;
use itertools::Itertools;
use raftstore::{EntryContent, LogEntry, Member, MemberType, PartitionId, StoppedNode};

use super::Folder;
use crate::cli::output::{or_dash, print_line, size, table};

#[derive(Debug, Subcommand)]
pub(crate) enum Wal {
    /// List the replicas in the log, or the entries of one
    Dump {
        #[command(flatten)]
        folder: Folder,
        /// List this partition's entries
        #[arg(long, value_name = "ID")]
        partition: Option<u64>,
        /// Show each command's bytes, with escapes. They hold values, and users' keys
        #[arg(long, requires = "partition")]
        data: bool,
    },
    /// Check every checksum in the log and its snapshots, and name what is damaged
    Verify(Folder),
}

impl Wal {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Dump { folder, partition: None, .. } => list_replicas(&folder.open()?),
            Self::Dump { folder, partition: Some(id), data } => {
                let node = folder.open()?;
                node.entries(PartitionId(id))?
                    .try_for_each(|entry| print_line(&describe(&entry?, data)))
            }
            Self::Verify(folder) => verify(&folder.open()?),
        }
    }
}

fn list_replicas(node: &StoppedNode) -> Result<()> {
    let row = |id: PartitionId| {
        let replica = node.replica(id)?;
        anyhow::Ok([
            id.to_string(),
            replica.term.to_string(),
            or_dash(replica.vote),
            or_dash(replica.snapshot),
            replica.compacted.to_string(),
            replica.last.to_string(),
            size(replica.log_bytes),
            members(&replica.members),
        ])
    };
    let rows: Vec<_> = node.partitions().into_iter().map(row).try_collect()?;
    let header = ["PARTITION", "TERM", "VOTE", "SNAPSHOT", "COMPACTED", "LAST", "SIZE", "MEMBERS"];
    print_line(&table(header, rows))
}

fn members(members: &[Member]) -> String {
    let describe = |member: &Member| match member.member_type {
        MemberType::Active => member.node.to_string(),
        other => format!("{}({other:?})", member.node).to_lowercase(),
    };
    members.iter().map(describe).join(",")
}

fn describe(LogEntry { index, term, content, .. }: &LogEntry, with_data: bool) -> String {
    let content = match content {
        EntryContent::Members(list) => format!("members\t{}", members(list)),
        EntryContent::Command(command) => {
            let (time, data) = (humantime::format_rfc3339_millis(command.time()), command.data());
            let shown =
                if with_data { format!("\t{}", data.escape_ascii()) } else { String::new() };
            format!("command\t{time}\t{} bytes{shown}", data.len())
        }
        _ => "empty".to_owned(),
    };
    format!("{index}\t{term}\t{content}")
}

fn verify(node: &StoppedNode) -> Result<()> {
    let ids = node.partitions();
    let check = |&id| Some(format!("partition {id}: {}", node.verify(id).err()?));
    let damage = ids.iter().progress().filter_map(check).collect_vec();
    damage.iter().try_for_each(|line| print_line(line))?;
    ensure!(damage.is_empty(), "{} of {} replicas are damaged", damage.len(), ids.len());
    print_line(&format!("The journal, the checkpoint and all {} replicas are whole.", ids.len()))
}
