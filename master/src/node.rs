//! A running node: its parts, and the work that it does in the background.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use raftstore::{Error, Event, NodeId, RaftServer};
use tokio::sync::Mutex;
use tokio::task::{JoinSet, block_in_place};

use crate::address::Address;
use crate::enrolment::{self, AddressBook, Caller, Directory, Seat};
use crate::locate::Remotes;
use crate::metadata::{METADATA_PARTITION, Metadata, MetadataFsm, Zone};
use crate::readiness::{self, Readiness};
use crate::store::Store;
use crate::usage::Meters;
use crate::{reconcile, reports, steward};

/// What the operator has said of this node.
#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) address: Address,
    pub(crate) zone: Zone,
    /// The other nodes that `--peers` or `--join` names.
    pub(crate) seeds: Vec<Address>,
    pub(crate) store_folder: PathBuf,
    pub(crate) cache_bytes: usize,
    pub(crate) election_timeout: Duration,
    pub(crate) repair_after: Duration,
}

pub(crate) struct Node {
    pub(crate) settings: Settings,
    pub(crate) seat: Seat,
    pub(crate) server: RaftServer,
    pub(crate) store: Store,
    pub(crate) metadata: Metadata,
    pub(crate) book: AddressBook,
    pub(crate) caller: Caller,
    pub(crate) remotes: Remotes,
    pub(crate) meters: Meters,
    pub(crate) readiness: Readiness,
    /// Creations overtake each other, so those through one node take turns.
    pub(crate) creating: Mutex<()>,
}

/// The error with which a node ends when the cluster has no more use for it.
#[derive(Debug, thiserror::Error)]
#[error("the node has been removed from its cluster, or replaced")]
pub(crate) struct Retired;

impl Node {
    /// Opens the store and the metadata group.
    pub(crate) async fn open(
        server: RaftServer,
        settings: Settings,
        seat: Seat,
        caller: Caller,
    ) -> Result<Self> {
        let (store, machine) = block_in_place(|| open_store(&server, &settings))?;
        let book = AddressBook::new(server.clone(), settings.address.clone(), &seat);
        let metadata = match Metadata::start(&server, machine, &seat.founders).await {
            Err(Error::Removed) => bail!(Retired),
            started => started.context("cannot open the metadata group")?,
        };
        book.adopt(Directory::of(&metadata.view()));
        Ok(Self {
            settings,
            seat,
            server,
            store,
            metadata,
            book,
            caller,
            remotes: Remotes::default(),
            meters: Meters::default(),
            readiness: Readiness::default(),
            creating: Mutex::default(),
        })
    }

    pub(crate) fn id(&self) -> NodeId {
        self.server.node_id()
    }

    /// Does the node's background work. It ends only if the node cannot go on, and says why.
    pub(crate) async fn run(self: &Arc<Self>) -> anyhow::Error {
        let (mut duties, node) = (JoinSet::new(), || Arc::clone(self));
        duties.spawn(enrolment::follow_roster(node()));
        duties.spawn(enrolment::greet_strangers(node()));
        duties.spawn(readiness::become_ready(node()));
        duties.spawn(reports::send(node()));
        reconcile::start(self, &mut duties);
        steward::start(self, &mut duties);
        let Err(failure) = tokio::select! {
            biased;
            () = self.book.retirement() => Err(Retired.into()),
            failure = self.watch_for_failure() => failure,
            cause = self.store.failure() => Err(anyhow!("the store has failed: {cause}")),
            Some(ended) = duties.join_next() => ended.unwrap_or_else(|panic| Err(panic.into())),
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
                match self.metadata.partition().status().await.err().unwrap_or(Error::Stopped) {
                    Error::Removed => bail!(Retired),
                    cause => bail!("the metadata group has stopped on this node: {cause}"),
                }
            }
            loop {
                match events.next().await.context("the server has stopped")? {
                    Event::Fatal { partition: None | Some(METADATA_PARTITION), error, .. } => {
                        bail!("the node has failed: {error}")
                    }
                    Event::Removed { partition: METADATA_PARTITION, .. } => bail!(Retired),
                    Event::Lagged(_) => break,
                    _ => {}
                }
            }
        }
    }

    /// This node and those that it has heard within an election timeout.
    pub(crate) fn heard_nodes(&self) -> Vec<NodeId> {
        let is_recent = |silence| silence < self.settings.election_timeout;
        let peers = self.server.status().peers.into_iter();
        let heard = peers.filter(|peer| peer.silent_for.is_some_and(is_recent));
        heard.map(|peer| peer.node).chain([self.id()]).collect()
    }
}

fn open_store(server: &RaftServer, settings: &Settings) -> Result<(Store, MetadataFsm)> {
    let folder = &settings.store_folder;
    if !server.stored_partitions().is_empty() && !folder.exists() {
        bail!("{} is missing, though the data folder holds a log: put it back", folder.display());
    }
    let open = || -> Result<_> {
        let store = Store::with_cache(folder, settings.cache_bytes)?;
        Ok((store.clone(), MetadataFsm::open(&store)?))
    };
    open().with_context(|| format!("cannot open the store in {}", folder.display()))
}
