//! Assembles a running node from its parts, spawns its background tasks, and watches for the
//! failures that end it.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use raftstore::{Error, Event, RaftServer};
use tokio::task::block_in_place;
use tokio::time::sleep;

use super::reports::Reporter;
use super::{
    Tasks, addresses, controller, disk_reserve, handing_over, readiness, reconcile, settling,
};
use crate::base::disk_space;
use crate::base::telemetry::Telemetry;
use crate::node::peers::{AddressBook, MemberList, NodeIdentity, PeerClient, Peers};
use crate::node::{Damaged, Locator, Metadata, Node, ReconcileStatus, Restart, Settings};
use crate::service::Services;
use crate::state::kv::Dues;
use crate::state::metadata::{METADATA_PARTITION, MetadataFsm};
use crate::state::usage::Meters;
use crate::store::{self, Owner, Store};

/// The store takes no more writes after one has failed, and only opening it again frees what that left.
const FILLED_UP: Restart = Restart("the disk filled up while the store was writing");

/// A node whose store and metadata group are open.
pub(crate) struct RunningNode {
    pub(crate) services: Arc<Services>,
    store: Store,
}

impl RunningNode {
    /// Opens the store and the metadata group, and builds the services. The replicas of volumes are
    /// opened later, by the tasks that [`run`](Self::run) spawns.
    pub(crate) async fn open(
        server: RaftServer,
        settings: Settings,
        identity: NodeIdentity,
        peer_client: PeerClient,
        telemetry: Telemetry,
    ) -> Result<Self> {
        let (store, machine) = block_in_place(|| open_store(&server, &settings))?;
        let book = AddressBook::new(server.clone(), settings.address.clone(), &identity);
        book.adopt(MemberList::of(machine.view()));
        let mut started =
            Metadata::start(&server, machine, &identity.founders, &settings.refills).await;
        if let Err(Error::Removed) = started {
            // The node was a founder of the metadata group, and its replica was later removed. It
            // must not found the group again, so it starts blank and joins.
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
        let election_timeout = settings.election_timeout;
        let node = Node {
            locator: Locator::new(server.clone(), metadata.clone()),
            peers: Peers {
                server: server.clone(),
                book: book.into(),
                client: peer_client,
                election_timeout,
            },
            reconciled: ReconcileStatus::default(),
            settings,
            identity,
            server,
            metadata,
            telemetry,
        };
        Ok(Self { services: Services::new(node.into()).into(), store })
    }

    /// Runs the node's background tasks. It returns only if the node cannot go on, with the reason.
    pub(crate) async fn run(&self) -> anyhow::Error {
        let (Services { node, status, .. }, store) = (&*self.services, &self.store);
        let (mut tasks, meters, dues) = (Tasks::new(), Meters::default(), Dues::default());
        tasks.spawn(addresses::follow_members(node.metadata.clone(), node.peers.clone()));
        tasks.spawn(addresses::greet_silent_nodes(
            node.metadata.clone(),
            node.peers.clone(),
            node.settings.seeds.clone(),
        ));
        tasks.spawn(readiness::become_ready(Arc::clone(node), Arc::clone(&status.local)));
        tasks.spawn(disk_reserve::keep(node.server.clone(), store.clone(), node.settings.clone()));
        tasks.spawn(Reporter::new(node, Arc::clone(&status.local), meters.clone()).run());
        tasks.spawn(settling::settle_overdue(
            node.server.clone(),
            node.locator.clone(),
            dues.clone(),
        ));
        reconcile::start(node, status, store.clone(), (meters, dues), &mut tasks);
        tasks.spawn(handing_over::drive_all(Arc::clone(node)));
        controller::start(&self.services, &mut tasks);
        let Err(failure) = tokio::select! {
            biased;
            ending = node.peers.book.ending() => Err(ending),
            cause = store.failure() => Err(store_failure(&node.settings, cause)),
            failure = watch_for_failure(node) => failure,
            Some(ended) = tasks.join_next() => ended.unwrap_or_else(|panic| Err(panic.into())),
        };
        failure
    }
}

impl Drop for RunningNode {
    /// Watches never end by themselves, and would hold up a stop.
    fn drop(&mut self) {
        self.services.watches.close();
    }
}

/// Returns an error once the library has stopped, or this node's replica of the metadata has ended.
async fn watch_for_failure(node: &Node) -> Result<Infallible> {
    let mut events = node.server.events();
    loop {
        // The state is checked as well as the events, since an event is missed if it comes before
        // the subscription or while the subscription lags.
        if let Some(error) = node.server.status().stopped {
            bail!("the node has failed: {error}");
        }
        if node.server.partition(METADATA_PARTITION).is_none() {
            return Err(lose_metadata(node).await);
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

/// Returns the error that the node ends with, after its replica of the metadata group has ended.
async fn lose_metadata(node: &Node) -> anyhow::Error {
    match node.metadata.partition().status().await.err().unwrap_or(Error::Stopped) {
        Error::Removed => {
            // Most likely the node has been removed from the cluster. It hears so during this wait,
            // and then ends as retired. If it hears nothing, a crash cut a rebuild short.
            sleep(5 * node.settings.election_timeout).await;
            Restart("its replica of the metadata was removed").into()
        }
        cause => reconcile::rebuild_metadata(&node.server, cause).await,
    }
}

/// Opens the store, which must belong to this data folder, and the metadata's state machine in it.
fn open_store(server: &RaftServer, settings: &Settings) -> Result<(Store, MetadataFsm)> {
    let folder = &settings.store_folder;
    if !server.stored_partitions().is_empty() && !folder.exists() {
        bail!("{} is missing, though the data folder holds a log: put it back", folder.display());
    }
    let open = || -> Result<_> {
        let owner = Owner(settings.ticket);
        let is_claimed = owner.has_claimed(folder)?;
        let store = Store::with_cache(folder, settings.cache_bytes)?;
        // The store is leaked so that it is never closed. Closing sled flushes it, and aborts the
        // process if that fails. The flush is needless, since the log has every write.
        std::mem::forget(store.clone());
        if !is_claimed {
            owner.claim(folder)?;
        }
        Ok((store.clone(), MetadataFsm::open(&store)?))
    };
    open().map_err(|error| opening_failure(settings, error))
}

/// Returns the error that the node ends with when its store does not open.
pub(super) fn opening_failure(settings: &Settings, error: anyhow::Error) -> anyhow::Error {
    sort_failure(
        error.context(format!("cannot open the store in {}", settings.store_folder.display())),
    )
}

/// Returns the error that the node ends with after its store has failed.
fn store_failure(settings: &Settings, cause: io::Error) -> anyhow::Error {
    let what = format!("the store in {} has failed", settings.store_folder.display());
    sort_failure(anyhow!(cause).context(what))
}

/// Marks the store's errors that the node can get over: a full disk by a restart, and damage by a rebuild.
fn sort_failure(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(cause) if disk_space::is_full(cause) => FILLED_UP.into(),
        Some(cause) if store::is_damage(cause) => Damaged(format!("{error:#}")).into(),
        _ => error,
    }
}
