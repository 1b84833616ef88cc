//! Whether a node can serve: what it does before it is first ready, and why it is not ready now.

mod reach;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use raftstore::{PartitionId, PeerStatus, Refusal};
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{debug, info, warn};
use uuid::Uuid;

use crate::admin::Failure;
use crate::deadline::Deadline;
use crate::enrolment::Contact;
use crate::lagging::{LagWatch, Laggards};
use crate::metadata::{Change, NodeNumber, NodeRecord, Revision, View};
use crate::node::Node;
use reach::{GRACE_TIMEOUTS, LastVerdict, Reach};

const ATTEMPT_TIME: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// How often a node looks for replicas that stay behind, and for a change in its readiness.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

const STUCK: &str = "a worker is stuck, so its partitions take no requests: restart the node";

#[derive(Default)]
pub(crate) struct Readiness {
    /// `None` until the stored replicas have been reopened.
    pub(crate) replicas: watch::Sender<Option<Reconciled>>,
    has_been_ready: AtomicBool,
    laggards: Mutex<Arc<Laggards>>,
    verdict: LastVerdict,
}

/// How the last pass over this node's replicas went.
#[derive(Clone, Debug)]
pub(crate) struct Reconciled {
    /// Of the metadata that they agree with.
    pub(crate) revision: Revision,
    /// Which should be here and did not open, and why.
    pub(crate) unopened: Option<String>,
    /// Those, and the ones that have failed since they opened.
    pub(crate) stopped: Vec<PartitionId>,
    /// Those that had replaced a failed one, and had no vote yet.
    pub(crate) unfilled: Vec<PartitionId>,
}

impl Readiness {
    /// As of the last look, which is about a second old.
    pub(crate) fn laggards(&self) -> Arc<Laggards> {
        Arc::clone(&self.laggards.lock())
    }

    fn has_been_ready(&self) -> bool {
        self.has_been_ready.load(Ordering::Relaxed)
    }

    pub(crate) async fn wait_for(&self, test: impl Fn(&Reconciled) -> bool) {
        let mut passes = self.replicas.subscribe();
        let passed = passes.wait_for(|last| last.as_ref().is_some_and(&test)).await;
        passed.expect("`self` holds the sender");
    }
}

/// Makes the node ready, and then keeps what it knows of its own health up to date.
pub(crate) async fn become_ready(node: Arc<Node>) -> Result<Infallible> {
    let (_, _, never) =
        tokio::join!(start_with_metadata(&node), start_without_metadata(&node), watch_over(&node));
    never
}

async fn start_with_metadata(node: &Node) {
    let revision = loop {
        match node.catch_up(Deadline::after(ATTEMPT_TIME)).await {
            Ok(revision) => break revision,
            Err(failure) => debug!("not caught up with the metadata group: {}", failure.message),
        }
        sleep(RETRY_INTERVAL).await;
    };
    node.readiness.wait_for(|last| last.revision >= revision && last.unopened.is_none()).await;
    node.mark_ready();
}

/// A node serves keys from its own copy of the metadata, so it need not wait for a group that it
/// cannot reach. It first gives its peers the time to be heard.
async fn start_without_metadata(node: &Node) {
    sleep(GRACE_TIMEOUTS * node.settings.election_timeout).await;
    while !node.readiness.has_been_ready() {
        node.readiness.wait_for(|last| last.unopened.is_none()).await;
        let reach = Reach::new(node, node.server.status().peers);
        if !reach.has_metadata() && reach.has_most_partitions() {
            node.mark_ready();
        }
        sleep(RETRY_INTERVAL).await;
    }
}

async fn watch_over(node: &Node) -> Result<Infallible> {
    let (mut watch, mut was_ready) = (LagWatch::default(), true);
    loop {
        if let Some(laggards) = watch.look(node).await {
            *node.readiness.laggards.lock() = Arc::new(laggards);
        }
        if node.readiness.has_been_ready() {
            let obstacle = node.obstacle();
            match (std::mem::replace(&mut was_ready, obstacle.is_none()), obstacle) {
                (true, Some(obstacle)) => warn!("no longer ready: {obstacle}"),
                (false, None) => info!("ready again"),
                _ => {}
            }
        }
        sleep(LOOK_INTERVAL).await;
    }
}

impl Node {
    /// Founds the cluster if nobody has, and records this node's address and zone if they are new.
    /// Returns the metadata's current revision.
    async fn catch_up(&self, deadline: Deadline) -> Result<Revision, Failure> {
        if self.metadata.current_view(deadline).await?.cluster.is_none() {
            let record = |Contact { id, address }| NodeRecord::founder(id, address);
            let nodes = self.seat.directory.contacts.iter().cloned().map(record).collect();
            let (name, uuid) = (self.seat.cluster_name.clone(), Uuid::new_v4());
            self.metadata.change(&Change::Found { name, uuid, nodes }, deadline).await??;
        }
        let announce = |view: &View| {
            let (address, zone) = (self.settings.address.clone(), self.settings.zone.clone());
            let known = view.member(self.id());
            let own = known.map(|known| NodeRecord { address, zone, ..known.clone() });
            let news = own.filter(|own| Some(own) != known);
            let change =
                news.map(|own| Change::SetNodes { roster: view.roster(), nodes: vec![own] });
            Ok((change, view.revision()))
        };
        self.metadata.decide(deadline, announce).await
    }

    fn mark_ready(&self) {
        if !self.readiness.has_been_ready.swap(true, Ordering::Relaxed) {
            info!(replicas = self.server.status().partitions, "ready");
        }
    }

    /// Why the process needs a restart, if it does. A lost quorum is no such reason.
    pub(crate) fn hang(&self) -> Option<&'static str> {
        self.server.status().stuck.then_some(STUCK)
    }

    /// Why the node is not ready, or `None` if it is.
    pub(crate) fn obstacle(&self) -> Option<String> {
        let status = self.server.status();
        if status.stuck {
            return Some(STUCK.to_owned());
        }
        if !self.readiness.has_been_ready() {
            return Some(self.obstacle_to_starting(status.peers));
        }
        let reach = Reach::new(self, status.peers);
        (!reach.has_metadata() && !reach.has_most_partitions()).then(|| {
            format!(
                "the node is cut off from the metadata group and from most partitions{}",
                reach.describe_silent_peers()
            )
        })
    }

    fn obstacle_to_starting(&self, peers: Vec<PeerStatus>) -> String {
        let number = NodeNumber::of(self.id());
        let has_new_log = |refusal: &Option<_>| *refusal == Some(Refusal::ThisNodeHasAnotherDisk);
        if let Some(peer) = peers.iter().find(|peer| has_new_log(&peer.refusal)) {
            return format!(
                "node {number} has lost its log, so it has forgotten its votes and takes no part: start it on its \
                 old data folder, or if that is lost empty this one and run `master node replace {number} --addr {}`",
                peer.address
            );
        }
        if let Some(Reconciled { unopened: Some(unopened), .. }) =
            &*self.readiness.replicas.borrow()
        {
            return unopened.clone();
        }
        if self.metadata.leader().is_some() {
            return "the node is catching up with the metadata group and opening its replicas"
                .to_owned();
        }
        format!(
            "the metadata group has no leader{}",
            Reach::new(self, peers).describe_silent_peers()
        )
    }

    /// This node's replicas that have failed, did not open, or are being rebuilt.
    pub(crate) fn stopped_replicas(&self) -> Vec<PartitionId> {
        let (view, last_pass) = (self.metadata.view(), self.readiness.replicas.borrow());
        let stopped = last_pass.iter().flat_map(|pass| {
            let unfilled = pass.unfilled.iter().filter(|&&id| self.is_unfilled(&view, id));
            pass.stopped.iter().chain(unfilled)
        });
        stopped.copied().collect()
    }
}
