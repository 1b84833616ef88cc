//! The state that all threads of a running node share.
//!
//! A [`Node`] holds the configuration, the log, the transport, the `registry` of open replicas, and a
//! `mailbox` for each worker. Handles, peers' frames and apply threads all reach a worker in the same
//! way: they put an [`Input`](input::Input) in its mailbox. A user's call travels as a `request` or as
//! part of a `batch`. It carries the responder that will answer it, and holds a share of the worker's
//! `budget` until then. Frames come through `peers`, which sorts them by worker and runs the
//! heartbeats.
//!
//! Some work outlasts one request, and runs as tasks: `calls` that are repeated, the client's end of a
//! `session`, `errands` to other nodes, and the hashing of `digests`.
//!
//! This folder makes no Raft decision and calls no state machine. It uses `transport` and the folders
//! below that, and knows nothing of the code in `apply`, `worker` and `server` that runs on this state.
//! It reads the node's monotonic clock, and touches the disk only to receive a snapshot file and in
//! [`Node::forget_disk`].

pub(crate) mod batch;
pub(crate) mod budget;
pub(crate) mod calls;
mod config;
pub(crate) mod digests;
pub(crate) mod errands;
pub(crate) mod input;
pub(crate) mod mailbox;
pub(crate) mod peers;
pub(crate) mod registry;
pub(crate) mod replica;
pub(crate) mod request;
pub(crate) mod series;
pub(crate) mod session;

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use consensus::{NodeId, PartitionId, ReplicaId};
use parking_lot::Mutex;
use wal::Wal;

pub use self::config::Config;
use self::digests::Digests;
use self::errands::Errands;
use self::input::Control;
use self::mailbox::Mailbox;
use self::peers::Peers;
use self::registry::Registry;
use self::replica::Replica;
use self::series::ROLLBACKS;
use crate::api::{Error, Event, Room, ServerStatus};
use crate::format::archive::FormatError;
use crate::format::{group, state, stored};
use crate::identity::{Identity, Stamps};
use crate::snapshot::Store;
use crate::transport::Transport;
use crate::transport::transfer::RateLimit;

/// The shared state of one running node. Every thread of the node holds it.
pub(crate) struct Node {
    pub(crate) config: Config,
    pub(crate) identity: Arc<Identity>,
    /// The records that catch a node which has started on an older copy of its data folder.
    pub(crate) stamps: Arc<Stamps>,
    pub(crate) wal: Wal,
    pub(crate) snapshots: Arc<Store>,
    /// Limits how fast the node sends snapshot files, to all peers together.
    pub(crate) snapshot_rate: RateLimit,
    pub(crate) transport: Transport,
    pub(crate) peers: Arc<Peers>,
    /// The node's own runtime, which runs the transport and blocking disk work.
    pub(crate) runtime: tokio::runtime::Handle,
    pub(crate) registry: Registry,
    pub(crate) errands: Errands,
    pub(crate) digests: Digests,
    /// The stored replicas that have been found to be contradicted since the node started.
    pub(crate) contradicted: Mutex<BTreeSet<PartitionId>>,
    /// Set when the node fails or begins to shut down. Later calls are refused with this error.
    pub(crate) stopped: OnceLock<Error>,
}

impl Node {
    pub(crate) fn id(&self) -> NodeId {
        self.config.node
    }

    /// The mailbox of the worker that owns this partition.
    pub(crate) fn mailbox(&self, id: PartitionId) -> &Mailbox {
        self.peers.mailboxes.of(id)
    }

    /// The partition's replica, whether it is opening, running or closing.
    pub(crate) fn replica(&self, id: PartitionId) -> Option<Arc<Replica>> {
        self.registry.get(id)
    }

    pub(crate) fn check_running(&self) -> Result<(), Error> {
        self.stopped.get().cloned().map_or(Ok(()), Err)
    }

    /// Stops the node for good. Its peers see it fall silent, as if it had crashed.
    pub(crate) fn fail(self: &Arc<Self>, error: Error) {
        if self.stopped.set(error.clone()).is_ok() {
            tracing::error!("this node stops: {error}");
            if let Error::RolledBack(_) = error {
                metrics::counter!(ROLLBACKS).increment(1);
                self.publish(Event::RolledBack { node: self.id() });
            }
            self.publish(Event::Fatal { partition: None, error });
        }
        let node = Arc::clone(self);
        self.runtime.spawn(async move { node.transport.close().await });
    }

    pub(crate) fn publish(&self, event: Event) {
        self.peers.events.publish(event);
    }

    /// Whether the partition has a replica here, be it stored, opening, running or closing.
    pub(crate) fn holds(&self, id: PartitionId) -> bool {
        self.replica(id).is_some() || self.wal.group(group(id)).is_some()
    }

    /// The replica id in the partition's tombstone, or [`ReplicaId::NONE`] if it has no tombstone.
    pub(crate) fn tombstone(&self, id: PartitionId) -> Result<ReplicaId, FormatError> {
        self.wal
            .tombstone(group(id))
            .map_or(Ok(ReplicaId::NONE), |bytes| stored::decode_tombstone(&bytes))
    }

    /// The partitions that are in the log or are running, in order of id. A new replica can be running
    /// before the log holds anything of it.
    pub(crate) fn stored_partitions(&self) -> Vec<PartitionId> {
        let mut ids: Vec<_> =
            self.wal.groups().into_iter().map(|group| PartitionId(group.0)).collect();
        ids.extend(
            self.registry
                .all()
                .iter()
                .filter(|replica| replica.is_running())
                .map(|replica| replica.id),
        );
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// Forgets which disk `peer` had, so that it may link again with an empty one. This blocks on the
    /// disk.
    ///
    /// The call fails while any replica here lists `peer` as a member. Such a replica would count on
    /// votes and entries that the peer has forgotten.
    pub(crate) fn forget_disk(&self, peer: NodeId) -> Result<(), Error> {
        for id in self.stored_partitions() {
            let membership = match (
                self.replica(id).filter(|replica| replica.is_running()),
                self.wal.group(group(id)),
            ) {
                (Some(replica), _) => Some(Arc::clone(&replica.view.lock().membership)),
                (None, Some(info)) => state::state_of(&info)
                    .map_err(Error::failed)?
                    .memberships
                    .pop()
                    .map(|(_, latest)| latest),
                (None, None) => None,
            };
            if membership.is_some_and(|membership| membership.member(peer).is_some()) {
                return Err(Error::StillAMember(id));
            }
        }
        self.identity.forget(peer).map_err(Error::failed)
    }

    /// Tells the workers that the address book has changed.
    pub(crate) fn share_address_book(&self) {
        self.peers.mailboxes.tell_all(|| Control::AddressBook);
    }

    /// Whether `peer` would notice if this node came back with an empty disk, or no longer matters.
    pub(crate) fn has_met(&self, peer: NodeId) -> bool {
        self.identity.is_introduced(peer) || self.identity.has_lost(peer)
    }

    /// How much disk space is left, by the user's last report and by what the log has found.
    pub(crate) fn room(&self) -> Room {
        self.snapshots.room.get()
    }

    /// Whether a worker has stopped taking its ticks, or the tick loop has stopped sending them.
    fn is_stuck(&self) -> bool {
        let (now, limit) = (self.peers.now(), self.config.consensus().stall_timeout());
        let mut last_alive = self.peers.mailboxes.iter().filter_map(|it| *it.last_alive.lock());
        last_alive.any(|then| then + limit < now)
    }

    pub(crate) fn status(&self) -> ServerStatus {
        let totals = self.peers.mailboxes.totals();
        let others = self.transport.nodes().into_iter().filter(|(node, _)| *node != self.id());
        ServerStatus {
            node: self.id(),
            partitions: totals.partitions,
            leading: totals.leading,
            leaderless: totals.leaderless,
            disk_full: self.room() != Room::Plenty,
            stuck: self.stopped.get().is_none() && self.is_stuck(),
            stopped: self.stopped.get().cloned(),
            peers: others.map(|(node, address)| self.peers.status(node, address)).collect(),
        }
    }
}
