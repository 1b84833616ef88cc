//! What the parts of a running node share, and how they find partitions and peers.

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
