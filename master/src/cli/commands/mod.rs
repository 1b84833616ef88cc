//! The commands that are clients of a running cluster, over its HTTP API.
//!
//! [`Command::run`] turns the common flags into a [`Connection`], which wraps `raftstore-client` in
//! blocking calls, and an [`Output`]. It passes both to the file for the command's topic, such as
//! `volumes.rs`. That file calls routes and prints their replies, and `progress.rs` follows any
//! work that goes on in the cluster afterwards. `backup.rs` and `restore/` also read or write a
//! file, and speak their own protocol through `backup_client.rs`.
//!
//! Results go to standard output, and progress and errors go to standard error. An error is a
//! refusal, and nothing has changed, unless it is the client's `OutcomeUnknown` or `Unfinished`.

mod backup;
mod backup_client;
mod cluster;
mod connection;
mod job;
mod kv;
mod locks;
mod nodes;
mod partitions;
mod progress;
mod reshaping;
mod restore;
mod spool;
mod stopping;
mod users;
mod verify;
mod volumes;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};

use super::output::Output;
use connection::{Connection, Target};
pub(super) use locks::Exit;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// A comparison answers only once every replica of its partition has been read.
const VERIFY_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// See how a running cluster is
    Cluster(Group<cluster::Action>),
    /// List, remove or replace nodes, or ask if one is safe to stop
    Node(Group<nodes::Action>),
    /// Create, inspect, verify, change or delete volumes
    Volume(Group<volumes::Action>),
    /// Inspect a partition, or move its leader or a replica
    Partition(Group<partitions::Action>),
    /// Create, list or delete users, and set what they may use
    User(Group<users::Action>),
    /// Put, get, delete, scan, watch, import or export the keys of a volume
    Kv(Group<kv::Action>),
    /// Run a command under a lock, or list the locks that are held
    Lock(Group<locks::Action>),
    /// Copy the users and volumes of a running cluster to a file
    Backup(backup::Options),
    /// Make the users and volumes of a backup in a running cluster
    Restore(restore::Options),
}

impl Command {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Cluster(group) => group.run(cluster::run),
            Self::Node(group) => group.run(nodes::run),
            Self::Volume(mut group) => {
                if let volumes::Action::Verify { .. } = group.action {
                    group.common.timeout.get_or_insert(VERIFY_TIMEOUT);
                }
                group.run(volumes::run)
            }
            Self::Partition(group) => group.run(partitions::run),
            Self::User(group) => group.run(users::run),
            Self::Kv(group) => group.run(kv::run),
            Self::Lock(group) => group.run(locks::run),
            Self::Backup(options) => backup::run(options),
            Self::Restore(options) => restore::run(options),
        }
    }
}

/// An action, with the flags that all client commands share.
#[derive(Debug, Args)]
pub(crate) struct Group<Action: Subcommand> {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, Args)]
struct Common {
    /// Nodes to ask; the next is tried if one cannot help
    #[arg(long, global = true, help_heading = "Common options", env = "MASTER_ADDR")]
    #[arg(value_name = "HOST:PORT,...", value_delimiter = ',', default_value = "127.0.0.1:17010")]
    addr: Vec<Target>,
    /// A file with the bearer token, on its first line that is neither empty nor a # comment
    #[arg(long, global = true, help_heading = "Common options", env = "MASTER_TOKEN_FILE")]
    #[arg(value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Use HTTPS, and trust these authorities, in PEM [default: the system's, for an https:// address]
    #[arg(long, global = true, help_heading = "Common options", env = "MASTER_TLS_CA")]
    #[arg(value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// How long to wait for each answer [default: 1m, and 1h for `volume verify`]
    #[arg(long, global = true, help_heading = "Common options")]
    #[arg(value_name = "TIME", value_parser = parse_timeout)]
    timeout: Option<Duration>,
    /// Print JSON instead of text
    #[arg(long, global = true, help_heading = "Common options")]
    json: bool,
}

impl<Action: Subcommand> Group<Action> {
    fn run(self, act: impl FnOnce(Action, &Connection, Output) -> Result<()>) -> Result<()> {
        let (connection, output) = self.common.open()?;
        act(self.action, &connection, output)
    }
}

impl Common {
    fn open(self) -> Result<(Connection, Output)> {
        let connection = Connection::new(
            self.addr,
            self.token_file.as_deref(),
            self.tls_ca.as_deref(),
            self.timeout.unwrap_or(DEFAULT_TIMEOUT),
        )?;
        Ok((connection, if self.json { Output::Json } else { Output::Text }))
    }
}

fn parse_timeout(text: &str) -> Result<Duration> {
    let timeout = humantime::parse_duration(text)?;
    anyhow::ensure!(
        !timeout.is_zero() && timeout <= MAX_TIMEOUT,
        "it must be above 0, and at most a day"
    );
    Ok(timeout)
}
