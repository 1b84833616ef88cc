//! What the parts of a running node share, and how they find partitions and peers.
//!
//! A node starts by locking its [data folder](folder), which records who the node is. Once it has an
//! identity and a running library, `control` builds a [`Node`] from these handles:
//!
//! - [`Metadata`] reads and changes the metadata, through the local replica of the metadata group.
//! - [`Locator`] turns a partition's placement in the metadata into a handle that reaches its leader.
//! - [`Peers`] knows the other nodes' addresses and which nodes are heard, and calls them over HTTP.
//! - [`ReconcileStatus`] tells how far the local replicas agree with the metadata.
//!
//! This layer imports `state` and `base`, and runs no background task. `folder` blocks on the disk. The
//! other modules wait for the network asynchronously, and read the monotonic clock for their timeouts.

pub(crate) mod folder;
mod locator;
mod metadata;
pub(crate) mod peers;
mod reconciled;

use std::path::PathBuf;
use std::time::Duration;

use raftstore::RaftServer;
use raftstore_api::{Address, Zone};
use uuid::Uuid;

use crate::base::telemetry::Telemetry;
use folder::Refills;
pub(crate) use locator::{Locator, SURVEY_TIME, deadline_for};
pub(crate) use metadata::Metadata;
use peers::{NodeIdentity, Peers};
pub(crate) use reconciled::{ReconcileStatus, Reconciled};

/// The handles of a running node. It is plain data: each service and each background task is built
/// from it, and keeps only the handles that its job needs.
pub(crate) struct Node {
    pub(crate) settings: Settings,
    pub(crate) identity: NodeIdentity,
    pub(crate) server: RaftServer,
    pub(crate) metadata: Metadata,
    pub(crate) locator: Locator,
    pub(crate) peers: Peers,
    pub(crate) reconciled: ReconcileStatus,
    pub(crate) telemetry: Telemetry,
}

/// This node's configuration, as worked out from its options and its data folder.
#[derive(Clone)]
pub(crate) struct Settings {
    /// The address that this node advertises to the others.
    pub(crate) address: Address,
    pub(crate) zone: Zone,
    /// The other nodes that `--peers` or `--join` names.
    pub(crate) seeds: Vec<Address>,
    pub(crate) data_folder: PathBuf,
    pub(crate) store_folder: PathBuf,
    /// The data folder's random id. The store must belong to the folder with this ticket.
    pub(crate) ticket: Uuid,
    pub(crate) refills: Refills,
    pub(crate) cache_bytes: usize,
    pub(crate) election_timeout: Duration,
    /// How long a node may be silent before the controller counts it as lost.
    pub(crate) repair_after: Duration,
    /// How often each partition's replicas are compared, or zero for never.
    pub(crate) verify_every: Duration,
}

/// The error with which a node ends when its cluster has removed or replaced it.
#[derive(Debug, thiserror::Error)]
#[error("the node has been removed from its cluster, or replaced")]
pub(crate) struct Retired;

/// The error with which a node ends when it finds that it serves a second copy of its cluster.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Forked(pub(crate) String);

/// The error with which a node ends when a file that all its replicas depend on is damaged.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Damaged(pub(crate) String);

/// The error with which a node ends when only a restart can mend it. It holds the reason.
#[derive(Debug, thiserror::Error)]
#[error("the node is restarting, since {0}")]
pub(crate) struct Restart(pub(crate) &'static str);
