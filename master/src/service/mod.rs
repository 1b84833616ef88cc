//! Carries out requests, apart from how they are encoded.
//!
//! `http` decodes a request, checks it with [`rate_limits`] and [`access`] where those apply, and calls
//! one of the [`Services`]:
//!
//! | module | requests |
//! |---|---|
//! | [`keys`] | Reads and writes of keys, locks and sequences, which go to a volume's partitions |
//! | [`watch`] | Streams of the changes to keys |
//! | [`admin`] | An operator's changes to volumes, partitions, nodes and users |
//! | [`admission`] | The requests of other nodes to join the cluster |
//! | [`backup`] | The steps of `master backup` and `master restore` |
//! | [`status`] | Readiness, cluster health, the status page's data, and metrics |
//!
//! Keys and backups both run transactions, whose steps travel by the [`courier`]. Those of splits and merges
//! travel by the [`crew`].
//!
//! Each service is built from a [`Node`], and keeps only the handles that it needs. It reaches the
//! metadata, the partitions and the other nodes through those, asynchronously and with deadlines. This
//! layer imports `node`, `state`, `store` and `base`. Its only file is the backup file, which the
//! commands open.

pub(crate) mod access;
pub(crate) mod admin;
mod admission;
pub(crate) mod backup;
pub(crate) mod courier;
pub(crate) mod crew;
pub(crate) mod keys;
mod rate_limits;
pub(crate) mod status;
pub(crate) mod watch;

use std::sync::Arc;

use crate::node::Node;
use admin::{Nodes, Partitions, Reshaping, Users, Volumes};
use admission::Admission;
use backup::Backups;
use keys::KeyRouter;
use rate_limits::RateLimits;
use status::{ScrapeGauges, Status};
use watch::Watches;

/// Every service of a running node. The HTTP handlers share one of these.
pub(crate) struct Services {
    /// The handles that the services were built from, for routes that only show the metadata.
    pub(crate) node: Arc<Node>,
    pub(crate) keys: Arc<KeyRouter>,
    pub(crate) watches: Watches,
    pub(crate) volumes: Volumes,
    pub(crate) partitions: Partitions,
    pub(crate) reshaping: Reshaping,
    pub(crate) nodes: Nodes,
    pub(crate) users: Users,
    pub(crate) backups: Backups,
    pub(crate) admission: Admission,
    pub(crate) status: Status,
    pub(crate) gauges: ScrapeGauges,
    pub(crate) rate_limits: RateLimits,
}

impl Services {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        let (volumes, status) = (Volumes::new(&node), Status::new(&node));
        let keys = Arc::new(KeyRouter::new(&node));
        Self {
            watches: Watches::new(Arc::clone(&keys)),
            keys,
            partitions: Partitions::new(&node),
            reshaping: Reshaping::new(Arc::clone(&node), volumes.clone()),
            nodes: Nodes::new(&node),
            users: Users::new(&node),
            backups: Backups::new(&node, volumes.clone()),
            admission: Admission::new(&node),
            gauges: ScrapeGauges::new(&node, Arc::clone(&status.local)),
            rate_limits: RateLimits::new(node.metadata.clone()),
            volumes,
            status,
            node,
        }
    }
}
