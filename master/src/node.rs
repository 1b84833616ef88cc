//! A running node: its parts, and the work that it does in the background.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use raftstore::{Error, Event, NodeId, RaftServer};
use tokio::sync::Mutex;
use tokio::task::{JoinSet, block_in_place};
use tokio::time::sleep;
use uuid::Uuid;

use crate::address::Address;
use crate::enrolment::{self, AddressBook, Caller, Refills, Roll, Seat};
use crate::locate::Remotes;
use crate::metadata::{METADATA_PARTITION, Metadata, MetadataFsm, Zone};
use crate::readiness::{self, Readiness};
use crate::store::{Owner, Store};
use crate::usage::Meters;
use crate::{headroom, reconcile, reports, steward};

/// What the operator has said of this node.
#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) address: Address,
    pub(crate) zone: Zone,
    /// The other nodes that `--peers` or `--join` names.
    pub(crate) seeds: Vec<Address>,
    pub(crate) data_folder: PathBuf,
    pub(crate) store_folder: PathBuf,
    /// Names the data folder, which the store must belong to.
    pub(crate) ticket: Uuid,
    pub(crate) refills: Refills,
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

/// The error with which a node ends when it finds that it serves a second copy of its cluster.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Forked(pub(crate) String);

/// The error with which a node ends when only starting over can mend it.
#[derive(Debug, thiserror::Error)]
#[error("the node is restarting, since {0}")]
pub(crate) struct Restart(pub(crate) &'static str);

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
        book.adopt(Roll::of(machine.view()));
        let mut started =
            Metadata::start(&server, machine, &seat.founders, &settings.refills).await;
        if let Err(Error::Removed) = started {
            // It was a founder once, and comes back as a newcomer.
            let blank = block_in_place(|| MetadataFsm::open(&store))?;
            started = Metadata::start(&server, blank, &[], &settings.refills).await;
        }
        let metadata = match started {
            Ok(metadata) => metadata,
            Err(cause) if !server.stored_partitions().contains(&METADATA_PARTITION) => {
                bail!("cannot open the metadata group: {cause}")
            }
            Err(cause) => tokio::select! {
                biased;
                cause = store.failure() => return Err(store_failure(&settings, cause)),
                ending = reconcile::rebuild_metadata(&server, cause) => return Err(ending),
            },
        };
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
        duties.spawn(headroom::keep(node()));
        duties.spawn(reports::send(node()));
        reconcile::start(self, &mut duties);
        steward::start(self, &mut duties);
        let Err(failure) = tokio::select! {
            biased;
            ending = self.book.ending() => Err(ending),
            cause = self.store.failure() => Err(store_failure(&self.settings, cause)),
            failure = self.watch_for_failure() => failure,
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
                return Err(self.lose_metadata().await);
            }
            loop {
                match events.next().await.context("the server has stopped")? {
                    Event::Fatal { partition: None, error, .. } => {
                        bail!("the node has failed: {error}")
                    }
                    Event::Fatal { partition: Some(METADATA_PARTITION), .. }
                    | Event::Removed { partition: METADATA_PARTITION, .. }
                    | Event::Lagged(_) => break,
                    _ => {}
                }
            }
        }
    }

    /// How the node ends, now that its replica of the metadata group has.
    async fn lose_metadata(&self) -> anyhow::Error {
        match self.metadata.partition().status().await.err().unwrap_or(Error::Stopped) {
            Error::Removed => {
                // Most likely the node is retired, which it hears of meanwhile. If not, a crash cut
                // a rebuild short.
                sleep(5 * self.settings.election_timeout).await;
                Restart("its replica of the metadata was removed").into()
            }
            cause => reconcile::rebuild_metadata(&self.server, cause).await,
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
        let owner = Owner(settings.ticket);
        let is_claimed = owner.has_claimed(folder)?;
        let store = Store::with_cache(folder, settings.cache_bytes)?;
        // Closing sled flushes it, and aborts the process if that fails. The log makes it needless.
        std::mem::forget(store.clone());
        if !is_claimed {
            owner.claim(folder)?;
        }
        Ok((store.clone(), MetadataFsm::open(&store)?))
    };
    open().with_context(|| format!("cannot open the store in {}", folder.display()))
}

fn store_failure(settings: &Settings, cause: io::Error) -> anyhow::Error {
    if matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) {
        // Sled takes no more calls after a failed write, and cannot be closed either.
        return Restart("the disk filled up while the store was writing").into();
    }
    anyhow!("the store in {} has failed: {cause}", settings.store_folder.display())
}
