//! `master dev`: a whole cluster on loopback, as child processes.
//!
//! Each child stops when its standard input closes, so none outlives this process, however it ends.

use std::fs::DirBuilder;
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::unix::fs::DirBuilderExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use axum::http::Request;
use itertools::Itertools;
use raftstore::Bytes;
use raftstore_api::Code;
use raftstore_api::volumes::{self, CreateVolume};
use raftstore_client::{Client, Error, Options};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};
use tokio::task::JoinSet;
use tracing::warn;

use super::arguments::DevOptions;
use super::{configuration, signals};
use crate::base::format::versioned;
use crate::base::record_file;

/// The file in the data folder that holds the [`Shape`].
const SHAPE_FILE: &str = "dev";
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The node count and first port that the folder was first run with. They must not change, since
/// the nodes have stored each other's addresses.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Shape {
    nodes: u8,
    port: u16,
}

versioned!(Shape, "record of a dev cluster", 1);

/// The nodes that are running, each resolving to its id and how it ended.
type Running = JoinSet<(usize, io::Result<ExitStatus>)>;

pub(crate) async fn run(options: DevOptions) -> Result<()> {
    let stop = signals::stop_signal()?;
    let unread = configuration::node_variables(std::env::vars_os());
    if !unread.is_empty() {
        warn!("`master dev` reads flags only, so these have no effect: {}", unread.join(", "));
    }
    let ports = options.port..options.port + u16::from(options.nodes);
    let addresses = ports.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port))).collect_vec();
    for address in &addresses {
        let bound = TcpListener::bind(address).and_then(|_| UdpSocket::bind(address));
        bound
            .with_context(|| format!("cannot listen on {address} (--port chooses other ports)"))?;
    }
    claim_folder(&options)
        .with_context(|| format!("cannot use the data folder {}", options.data_dir.display()))?;

    let mut running = Running::new();
    let lifelines: Vec<_> = (1..=addresses.len())
        .map(|id| start_node(&options, &addresses, id, &mut running))
        .try_collect()?;
    let mut result = tokio::select! {
        () = stop => Ok(()),
        result = supervise(&options, &addresses, &mut running) => result,
    };
    drop(lifelines);
    for (id, status) in running.join_all().await {
        let status = status?;
        if result.is_ok() && !status.success() {
            result = Err(anyhow::anyhow!("node {id} did not stop cleanly ({status})"));
        }
    }
    result
}

/// Records the shape in a new data folder, or checks it against the one that is recorded.
fn claim_folder(options: &DevOptions) -> Result<()> {
    let (file, shape) =
        (options.data_dir.join(SHAPE_FILE), Shape { nodes: options.nodes, port: options.port });
    if let Some(first) = record_file::load::<Shape>(&file)? {
        let Shape { nodes, port } = first;
        ensure!(
            first == shape,
            "it holds a cluster made with --nodes {nodes} --port {port}: pass those, or another --data-dir"
        );
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(&options.data_dir)?;
    Ok(record_file::store(&file, &shape)?)
}

/// Starts one node as a child process. Returns the node's standard input: dropping it stops the node.
fn start_node(
    options: &DevOptions,
    addresses: &[SocketAddr],
    id: usize,
    running: &mut Running,
) -> Result<ChildStdin> {
    let peers = addresses.iter().zip(1..).map(|(address, id)| format!("{id}:{address}")).join(",");
    let mut child = Command::new(std::env::current_exe()?)
        .args(["serve", "--stop-with-stdin", "--id", &id.to_string(), "--peers", &peers])
        .args(["--listen", &addresses[id - 1].to_string(), "--data-dir"])
        .arg(std::path::absolute(options.data_dir.join(format!("node{id}")))?)
        .env_clear()
        .envs(std::env::vars_os().filter(|(name, _)| !configuration::is_setting(name)))
        .env("RUST_LOG", std::env::var_os("RUST_LOG").unwrap_or_else(|| "warn".into()))
        // In a process group of its own, the node does not get Ctrl-C. Only this process does, and
        // so it knows that the nodes' exits were asked for.
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot start node {id}"))?;
    let lifeline = child.stdin.take().expect("it is piped");
    running.spawn(async move { (id, relay_log(id, child).await) });
    Ok(lifeline)
}

/// Copies a node's log to standard error, with its id before each line, until the node exits.
async fn relay_log(id: usize, mut child: Child) -> io::Result<ExitStatus> {
    let mut lines = BufReader::new(child.stderr.take().expect("it is piped")).split(b'\n');
    while let Some(line) = lines.next_segment().await? {
        // The cluster runs on even if nobody reads its log.
        let line = String::from_utf8_lossy(&line);
        let _ = tokio::task::block_in_place(|| writeln!(io::stderr(), "node {id} | {line}"));
    }
    child.wait().await
}

/// Waits for the cluster to come up, prints how to use it, and then watches the nodes. It returns
/// only on a failure. Once the cluster is up, losing some of the nodes is no failure, since a user
/// may kill one to see what happens.
async fn supervise(
    options: &DevOptions,
    addresses: &[SocketAddr],
    running: &mut Running,
) -> Result<()> {
    tokio::select! {
        prepared = prepare(addresses) => prepared?,
        Some(ended) = running.join_next() => {
            let (id, status) = ended?;
            bail!("node {id} did not start ({})", status?);
        }
    }
    greet(options, addresses)?;
    while let Some(ended) = running.join_next().await {
        let (id, status) = ended?;
        warn!("node {id} has stopped ({})", status?);
    }
    bail!("every node has stopped")
}

/// Waits until every node is ready, and creates the volume `demo` unless it exists.
async fn prepare(addresses: &[SocketAddr]) -> Result<()> {
    let nodes = addresses.iter().map(|address| address.to_string().parse());
    let client = Client::new(nodes.collect::<Result<Vec<_>, _>>()?, Options::default())?;
    let probe = Request::get("/readyz").body(Bytes::new())?;
    for node in client.nodes() {
        while !client.exchange(node, probe.clone()).await.is_ok_and(|it| it.status().is_success()) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
    let demo = CreateVolume {
        dp_count: Some(12),
        ..CreateVolume::new("demo".parse()?, "demo".parse()?, 10)
    };
    match client.call(volumes::CREATE, &demo).await {
        Err(Error::Refused(refusal)) if refusal.code == Some(Code::DuplicateVolume as u8) => Ok(()),
        created => created.map(drop).context("cannot create the volume demo"),
    }
}

fn greet(options: &DevOptions, addresses: &[SocketAddr]) -> io::Result<()> {
    let (first, last) = (addresses[0], addresses[addresses.len() - 1]);
    writeln!(
        io::stdout(),
        "The cluster is ready at {all}, with its data in {folder}. Try:\n\n  \
         curl -X PUT -d hello {first}/v1/volumes/demo/keys/greeting\n  \
         curl {last}/v1/volumes/demo/keys/greeting\n  \
         curl '{first}/admin/createVol?name=big&owner=me&capacity=10&dpCount=1000'\n  \
         curl {first}/admin/getCluster\n\n\
         Its status page is at http://{first}/ and Ctrl-C stops it.",
        all = addresses.iter().join(", "),
        folder = options.data_dir.display(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::format;

    #[test]
    fn the_shape_is_pinned() {
        format::assert_pinned(Shape { nodes: 3, port: 17010 }, b"\x01\x03\xf2\x84\x01");
    }

    #[test]
    fn a_folder_keeps_the_shape_that_first_claimed_it() {
        let folder = tempfile::tempdir().unwrap();
        let options = |nodes| DevOptions { nodes, port: 17010, data_dir: folder.path().into() };
        claim_folder(&options(3)).unwrap();
        let refusal = claim_folder(&options(5)).unwrap_err().to_string();
        assert!(refusal.contains("made with --nodes 3 --port 17010"), "{refusal}");
        claim_folder(&options(3)).unwrap();
    }
}
