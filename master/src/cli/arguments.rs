//! Declares the top-level commands, and the flags of `dev` and `serve`. The doc comments on these
//! types are the text of `--help`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::{Args, CommandFactory, Parser, value_parser};
use clap_complete::Shell;
use raftstore_api::{Address, NodeNumber, Zone};

use super::founders::{Founders, MAX_FOUNDERS};
use super::logging::LogFormat;
use super::{commands, examples, offline};

const MAX_NODE_ID: u64 = NodeNumber::MAX;
const MAX_SIZE: ByteSize = ByteSize::tib(1);

/// A replicated key-value cluster of many Raft partitions.
#[derive(Debug, Parser)]
#[command(name = "master", version)]
#[command(after_help = examples::first_steps(), mut_subcommands = examples::attach)]
pub(crate) enum Command {
    /// Run a whole cluster on this machine, with a volume `demo`, until Ctrl-C
    Dev(DevOptions),
    /// Run one node of a cluster
    #[command(
        after_help = "Each flag can also be a variable, such as MASTER_DATA_DIR, or a key in \
        the file, such as data_dir. Flags beat variables, which beat the file."
    )]
    Serve(Box<ServeOptions>),
    /// On a stopped node: give up nodes whose loss has left partitions without a quorum
    Recover(offline::Recover),
    /// On a stopped node: show or check its log
    #[command(subcommand)]
    Wal(offline::Wal),
    #[command(flatten)]
    Client(Box<commands::Command>),
    /// Print a script that lets a shell complete these commands and their flags
    Completions {
        /// The shell that is to read it
        shell: Shell,
    },
}

pub(crate) fn completions(shell: Shell) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "master", &mut script);
    script
}

#[derive(Debug, Args)]
pub(crate) struct DevOptions {
    /// How many nodes to run
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(1..=i64::from(MAX_FOUNDERS)))]
    pub(crate) nodes: u8,
    /// The folder that holds each node's data folder
    #[arg(long, value_name = "DIR", default_value = "./data")]
    pub(crate) data_dir: PathBuf,
    /// The first node's port; the others follow it
    #[arg(long, default_value_t = 17010, value_parser = value_parser!(u16).range(1..=65535 - i64::from(MAX_FOUNDERS)))]
    pub(crate) port: u16,
}

// Each flag is also a variable and a key in the file, and has a row in docs/operating/configuration.md.
#[derive(Debug, Args)]
pub(crate) struct ServeOptions {
    /// A file of settings: TOML if it ends in .toml, otherwise JSON, ours or a CubeFS master's
    #[arg(short, long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// This node's id, or `auto` for the number that ends the host's name, plus one
    #[arg(long, value_parser = parse_id)]
    pub(crate) id: u64,
    /// Where to serve HTTP (TCP) and talk to peers (UDP)
    #[arg(long, value_name = "HOST:PORT")]
    pub(crate) listen: String,
    /// This node's data folder
    #[arg(long, value_name = "DIR")]
    pub(crate) data_dir: PathBuf,
    /// The cluster's first nodes, this one among them. Only an empty folder uses it [default: this node alone]
    #[arg(long, value_name = "ID:HOST:PORT,...")]
    pub(crate) peers: Option<Founders>,
    /// Nodes of a running cluster, any of which lets this one in. Only an empty folder uses it
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', conflicts_with = "peers")]
    pub(crate) join: Vec<Address>,
    /// Where the other nodes reach this one [default: its entry in --peers, or --listen]
    #[arg(long, value_name = "HOST:PORT")]
    pub(crate) advertise: Option<Address>,
    /// What fails together with this node, such as a rack. Replicas are spread over zones
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub(crate) zone: Zone,
    /// How long a node may be silent before its replicas and its vote are moved to others
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = humantime::parse_duration)]
    pub(crate) repair_after: Duration,
    /// How often the replicas of each partition that this node leads are compared. 0s turns that off
    #[arg(long, value_name = "TIME", default_value = "1day", value_parser = humantime::parse_duration)]
    pub(crate) verify_every: Duration,
    /// The folder that holds the store, if that is to be apart from the log [default: --data-dir]
    #[arg(long, value_name = "DIR")]
    pub(crate) store_dir: Option<PathBuf>,
    /// Nodes of a cluster with another name are refused
    #[arg(long, value_name = "NAME", default_value = "raftstore")]
    pub(crate) cluster_name: String,
    /// How often the node tells each peer that it is alive
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = humantime::parse_duration)]
    pub(crate) heartbeat: Duration,
    /// How long a leader may be silent before it is replaced
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = humantime::parse_duration)]
    pub(crate) election_timeout: Duration,
    /// How much log a partition gathers before it is compacted. A quarter as much is kept for a node that is away
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = size_from(ByteSize::kib(1)))]
    pub(crate) compact_after: ByteSize,
    /// About how much memory the store uses, however much it holds
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(crate::store::DEFAULT_CACHE_BYTES as u64), value_parser = size_from(ByteSize::mib(8)))]
    pub(crate) cache_bytes: ByteSize,
    /// Secrets that the nodes share, one a line, with # for comments: the first is used and all are accepted
    #[arg(long, value_name = "FILE")]
    pub(crate) secret_file: Option<PathBuf>,
    /// Authorities, in PEM, whose certificates prove a peer that also holds the token
    #[arg(long, value_name = "FILE")]
    pub(crate) peer_ca: Option<PathBuf>,
    /// The certificate chain, in PEM, that this node shows its peers in place of a secret
    #[arg(long, value_name = "FILE")]
    pub(crate) peer_cert: Option<PathBuf>,
    /// The key of --peer-cert, in PEM
    #[arg(long, value_name = "FILE")]
    pub(crate) peer_key: Option<PathBuf>,
    /// Serve HTTPS with this certificate chain, in PEM
    #[arg(long, value_name = "FILE")]
    pub(crate) tls_cert: Option<PathBuf>,
    /// The key of --tls-cert, in PEM
    #[arg(long, value_name = "FILE")]
    pub(crate) tls_key: Option<PathBuf>,
    /// How many HTTP connections may be open. Half the limit on open files holds if it is less
    #[arg(long, value_name = "COUNT", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub(crate) max_connections: u32,
    /// How many HTTP requests may be in flight
    #[arg(long, value_name = "COUNT", default_value_t = 4096, value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub(crate) max_requests: u32,
    /// Tokens, one a line, with # for comments, without one of which HTTP requests are refused
    #[arg(long, value_name = "FILE")]
    pub(crate) token_file: Option<PathBuf>,
    /// Show metrics and the views of the cluster without a token, as cfs-cli needs
    #[arg(long)]
    pub(crate) public_reads: bool,
    /// Listen off loopback without --token-file and either --secret-file or --peer-cert, open to anyone who can reach the port
    #[arg(long)]
    pub(crate) insecure: bool,
    /// How the log is written to standard error. RUST_LOG sets its level
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub(crate) log_format: LogFormat,
    /// Stop when standard input closes, so that the node cannot outlive the process that started it
    #[arg(long, hide = true)]
    pub(crate) stop_with_stdin: bool,
}

/// Makes a parser for a size from `least` to [`MAX_SIZE`]. It takes a number of bytes, or a size
/// with a unit such as `256MiB` or `1.5 GB`.
fn size_from(least: ByteSize) -> impl Fn(&str) -> Result<ByteSize> + Clone {
    move |text| {
        let size: ByteSize = text.parse().ok().context("it is not a size, such as 256MiB")?;
        ensure!((least..=MAX_SIZE).contains(&size), "{size} is not from {least} to {MAX_SIZE}");
        Ok(size)
    }
}

fn parse_id(text: &str) -> Result<u64> {
    let id = match text {
        "auto" => id_of_host(&rustix::system::uname().nodename().to_string_lossy())?,
        _ => text.parse().context("it is neither a number nor `auto`")?,
    };
    ensure!((1..=MAX_NODE_ID).contains(&id), "{id} is not from 1 to {MAX_NODE_ID}");
    Ok(id)
}

/// Derives a node id from the number that ends the first label of a host's name. It adds one,
/// because Kubernetes numbers a StatefulSet's hosts from 0, and ids start at 1.
fn id_of_host(host: &str) -> Result<u64> {
    let label = host.split('.').next().unwrap_or(host);
    let digits = label.rsplit(|c: char| !c.is_ascii_digit()).next().unwrap_or(label);
    let id = digits.parse().ok().and_then(|number: u64| number.checked_add(1));
    id.with_context(|| format!("the host's name, {label:?}, does not end in a usable number"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_a_number_in_range() {
        assert_eq!(parse_id("999999999").unwrap(), MAX_NODE_ID);
        assert!(["0", "1000000000", "-1", "one"].into_iter().all(|text| parse_id(text).is_err()));
    }

    #[test]
    fn an_automatic_id_follows_the_number_that_ends_the_hosts_first_label() {
        let ids =
            ["master-0", "k8s-12.zone3", "007", "master", "a1b.c2"].map(|it| id_of_host(it).ok());
        assert_eq!(ids, [Some(1), Some(13), Some(8), None, None]);
    }
}
