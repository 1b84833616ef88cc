//! A running node: its parts, the work that it does in the background, and whether it is ready.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use raftstore::{Error, Event, Index, NodeId, RaftServer, Refusal};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tracing::info;

use crate::cli::ServeOptions;
use crate::deadline::Deadline;
use crate::founders::Founders;
use crate::locate::Remotes;
use crate::metadata::{Change, METADATA_PARTITION, Metadata, MetadataFsm};
use crate::reconcile;
use crate::store::Store;
use crate::usage::Meters;

const STORE_FOLDER: &str = "store";
/// How long one attempt to reach the metadata group lasts while the node starts.
const ATTEMPT_TIME: Duration = Duration::from_secs(5);

pub(crate) struct Node {
    pub(crate) server: RaftServer,
    pub(crate) store: Store,
    pub(crate) metadata: Metadata,
    pub(crate) remotes: Remotes,
    pub(crate) meters: Meters,
    pub(crate) founders: Founders,
    /// The revision of the metadata that the local replicas agree with.
    pub(crate) reconciled: watch::Sender<Index>,
    /// Which replicas should be here and did not open, and why.
    pub(crate) unopened: watch::Sender<Option<String>>,
    cluster_name: String,
    election_timeout: Duration,
    ready: AtomicBool,
}

impl Node {
    /// Opens the store and the metadata group.
    pub(crate) async fn open(
        server: RaftServer,
        options: &ServeOptions,
        founders: Founders,
    ) -> Result<Self> {
        let folder = options.data_dir.join(STORE_FOLDER);
        let has_replicas = !server.stored_partitions().is_empty();
        if has_replicas && !folder.exists() {
            bail!(
                "{} is missing, though the data folder holds a log: put it back",
                folder.display()
            );
        }
        let (store, machine) = block_in_place(|| -> Result<_> {
            let store = Store::with_cache(&folder, options.cache_bytes as usize)?;
            Ok((store.clone(), MetadataFsm::open(&store)?))
        })
        .with_context(|| format!("cannot open the store in {}", folder.display()))?;
        for founder in founders.nodes() {
            server.add_node(founder.id, &founder.address)?;
        }
        let metadata = Metadata::start(&server, machine, founders.ids())
            .await
            .context("cannot open the metadata group")?;
        Ok(Self {
            server,
            store,
            metadata,
            remotes: Remotes::default(),
            meters: Meters::default(),
            founders,
            reconciled: watch::Sender::default(),
            unopened: watch::Sender::default(),
            cluster_name: options.cluster_name.clone(),
            election_timeout: options.election_timeout,
            ready: AtomicBool::new(false),
        })
    }

    pub(crate) fn id(&self) -> NodeId {
        self.server.node_id()
    }

    /// Does the node's background work. It ends only if the node cannot go on, and says why.
    pub(crate) async fn run(self: &Arc<Self>) -> anyhow::Error {
        let Err(failure) = tokio::select! {
            failure = self.watch_for_failure() => failure,
            failure = reconcile::run(self) => failure,
            failure = self.become_ready() => failure,
            cause = self.store.failure() => Err(anyhow!("the store has failed: {cause}")),
        };
        failure
    }

    async fn watch_for_failure(&self) -> Result<Infallible> {
        let mut events = self.server.events();
        loop {
            // State is read, not events, since those before the subscription or in a lag are missed.
            if let Some(error) = self.server.status().stopped {
                bail!("the node has failed: {error}");
            }
            if self.server.partition(METADATA_PARTITION).is_none() {
                let cause =
                    self.metadata.partition().status().await.err().unwrap_or(Error::Stopped);
                bail!("the metadata group has stopped on this node: {cause}");
            }
            loop {
                match events.next().await.context("the server has stopped")? {
                    Event::Fatal { partition: None | Some(METADATA_PARTITION), error, .. } => {
                        bail!("the node has failed: {error}")
                    }
                    Event::Lagged(_) => break,
                    _ => {}
                }
            }
        }
    }

    async fn become_ready(&self) -> Result<Infallible> {
        let revision = loop {
            match self.catch_up(Deadline::after(ATTEMPT_TIME)).await {
                Ok(revision) => break revision,
                Err(error) if error.is_transient() || error.is_outcome_unknown() => {}
                Err(error) => return Err(error).context("cannot catch up with the metadata group"),
            }
        };
        self.reconciled_with(revision).await;
        self.unopened.subscribe().wait_for(Option::is_none).await?;
        self.ready.store(true, Ordering::Relaxed);
        info!(replicas = self.server.status().partitions, "ready");
        std::future::pending().await
    }

    /// Founds the cluster if nobody has, and returns the metadata's current revision.
    async fn catch_up(&self, deadline: Deadline) -> Result<Index, Error> {
        loop {
            let view = self.metadata.current_view(deadline).await?;
            if view.cluster.is_some() {
                return Ok(view.revision());
            }
            let found = Change::Found {
                name: self.cluster_name.clone(),
                nodes: self.founders.nodes().to_vec(),
            };
            self.metadata.change(&found, deadline).await?;
        }
    }

    /// Resolves once the local replicas agree with this revision of the metadata, or a later one.
    pub(crate) async fn reconciled_with(&self, revision: Index) {
        let mut reconciled = self.reconciled.subscribe();
        reconciled.wait_for(|reached| *reached >= revision).await.expect("`self` holds the sender");
    }

    /// This node and those that it has heard within an election timeout.
    pub(crate) fn live_nodes(&self) -> Vec<NodeId> {
        let peers = self.server.status().peers.into_iter();
        let live = peers
            .filter(|peer| peer.silent_for.is_some_and(|silence| silence < self.election_timeout));
        live.map(|peer| peer.node).chain([self.id()]).collect()
    }

    /// Why the node is not ready, or `None` once it has been.
    pub(crate) fn obstacle(&self) -> Option<String> {
        if self.ready.load(Ordering::Relaxed) {
            return None;
        }
        let (id, peers) = (self.id(), self.server.status().peers);
        if peers.iter().any(|peer| peer.refusal == Some(Refusal::ThisNodeHasAnotherDisk)) {
            return Some(format!(
                "node {id} has an empty or different data folder, so it has forgotten its votes and takes no part: \
                 start it on its old folder, or if that is lost run `master node replace {id}`"
            ));
        }
        if let Some(unopened) = self.unopened.borrow().clone() {
            return Some(unopened);
        }
        if self.metadata.partition().has_quorum() {
            return Some(
                "the node is catching up with the metadata group and opening its replicas"
                    .to_owned(),
            );
        }
        let mut obstacle = "the metadata group has no leader".to_owned();
        for peer in peers {
            match (peer.refusal, peer.silent_for) {
                (Some(refusal), _) => {
                    obstacle += &format!("; no link to node {}: {refusal}", peer.node)
                }
                (None, None) => {
                    obstacle +=
                        &format!("; node {} at {} has not been heard", peer.node, peer.address)
                }
                (None, Some(_)) => {}
            }
        }
        Some(obstacle)
    }
}
