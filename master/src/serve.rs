//! `master serve`: one node, from its flags to its exit code.
//!
//! Flags are checked and ports are bound before the data folder is touched, and the library has
//! locked the folder and checked its owner before the store opens. So a refused start changes nothing.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use raftstore::{Config, NodeId, RaftServer};
use tokio::net::{TcpListener, lookup_host};
use tokio::sync::oneshot;
use tokio::task::block_in_place;
use tokio::time::timeout;
use tracing::{info, warn};

use crate::cli::ServeOptions;
use crate::founders::{FOUNDERS_FILE, Founders};
use crate::http::{self, ConnectionLimits, Exporter, HostPolicy};
use crate::node::Node;
use crate::{record_file, signals, text_file};

/// How long requests in flight get to finish. With `HANDOVER_TIME` it keeps a stop within 10 s.
const DRAIN_TIME: Duration = Duration::from_secs(2);
const HANDOVER_TIME: Duration = Duration::from_secs(7);
const MAX_CLUSTER_NAME_BYTES: usize = 64;
const MIN_SECRET_BYTES: usize = 16;

pub(crate) async fn run(options: ServeOptions) -> Result<()> {
    let (signal, stop_with_stdin) = (signals::stop_signal()?, options.stop_with_stdin);
    let stop = async {
        tokio::select! {
            () = signal => {}
            () = signals::stdin_closed(), if stop_with_stdin => {}
        }
    };
    tokio::pin!(stop);
    let exporter = Exporter::install()?;
    let limits = ConnectionLimits::claim_files().context("cannot raise the limit on open files")?;
    let (listener, node) = tokio::select! {
        started = start(&options) => started?,
        () = &mut stop => return Ok(()),
    };

    let address = listener.local_addr()?;
    info!(node = options.id, %address, max_connections = limits.connections, "listening");
    let routes =
        http::routes(Arc::clone(&node), exporter, HostPolicy::new(address, &options.listen, &node));
    let (drain, draining) = oneshot::channel::<()>();
    let http = tokio::spawn(http::serve(listener, routes, limits, async { _ = draining.await }));

    tokio::select! {
        failure = node.run() => return Err(failure),
        () = stop => info!("stopping"),
    }
    drop(drain);
    if timeout(DRAIN_TIME, http).await.is_err() {
        warn!("stopping with requests still in flight");
    }
    match timeout(HANDOVER_TIME, node.server.shutdown()).await {
        Ok(stopped) => stopped.context("the node did not stop cleanly")?,
        Err(_) => warn!("stopping before the handover has ended: the next start replays the log"),
    }
    Ok(())
}

async fn start(options: &ServeOptions) -> Result<(TcpListener, Arc<Node>)> {
    let (id, listen) = (NodeId(options.id), &options.listen);
    ensure!(
        (1..=MAX_CLUSTER_NAME_BYTES).contains(&options.cluster_name.len()),
        "--cluster-name must have 1 to {MAX_CLUSTER_NAME_BYTES} bytes"
    );
    if let Some(peers) = &options.peers {
        ensure!(
            peers.ids().any(|peer| peer == id),
            "--peers does not list this node, whose --id is {id}"
        );
    }
    let mut addresses = lookup_host(listen)
        .await
        .with_context(|| format!("--listen {listen:?} is not a usable host:port"))?;
    let address = addresses.next().ok_or_else(|| anyhow!("--listen {listen:?} has no address"))?;
    ensure!(
        address.ip().is_loopback() || options.insecure,
        "{address} is not a loopback address, and the HTTP API has no authentication: anyone who can reach it could \
         read and change everything. Listen on loopback, or pass --insecure on a network that you trust"
    );
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on TCP {address}"))?;
    let address = listener.local_addr()?;

    let file = options.data_dir.join(FOUNDERS_FILE);
    let stored: Option<Founders> =
        record_file::load(&file).with_context(|| format!("cannot read {}", file.display()))?;
    let founders = stored
        .clone()
        .or_else(|| options.peers.clone())
        .unwrap_or_else(|| Founders::alone(id, address));
    let config = config(options, address)?.cluster_name(founders.cluster_id(&options.cluster_name));
    let server = RaftServer::start(config).await.map_err(|error| anyhow!("{error}"))?;
    if stored.is_none() {
        block_in_place(|| record_file::store(&file, &founders))
            .with_context(|| format!("cannot write {}", file.display()))?;
    } else if options.peers.as_ref().is_some_and(|given| *given != founders) {
        warn!("--peers is ignored: the data folder was founded with another list");
    }
    let node = Node::open(server, options, founders).await?;
    Ok((listener, Arc::new(node)))
}

fn config(options: &ServeOptions, address: SocketAddr) -> Result<Config> {
    let mut config = Config::new(options.id, address, &options.data_dir)
        .heartbeat(options.heartbeat)
        .election_timeout(options.election_timeout)
        .snapshot_after_bytes(options.compact_after)
        .retained_log_bytes(options.compact_after / 4);
    if let Some(file) = &options.secret_file {
        let secrets = read_secrets(file)
            .with_context(|| format!("cannot use --secret-file {}", file.display()))?;
        config = secrets.into_iter().fold(config, Config::secret);
    }
    Ok(if options.insecure { config.insecure() } else { config })
}

fn read_secrets(file: &Path) -> Result<Vec<String>> {
    let text = text_file::read(file)?;
    let secrets: Vec<_> =
        text.lines().map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned).collect();
    ensure!(!secrets.is_empty(), "it holds no secret");
    ensure!(
        secrets.iter().all(|secret| secret.len() >= MIN_SECRET_BYTES),
        "a secret is under {MIN_SECRET_BYTES} bytes"
    );
    Ok(secrets)
}
