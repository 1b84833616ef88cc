//! What a node does before it calls itself ready, and what it says until then.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use raftstore::{PartitionId, Refusal};
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{debug, info};
use uuid::Uuid;

use crate::admin::Failure;
use crate::deadline::Deadline;
use crate::enrolment::Contact;
use crate::metadata::{Change, NodeNumber, NodeRecord, Revision, View};
use crate::node::Node;

const ATTEMPT_TIME: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Readiness {
    /// `None` until the stored replicas have been reopened.
    pub(crate) replicas: watch::Sender<Option<Reconciled>>,
    is_ready: AtomicBool,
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
    pub(crate) async fn wait_for(&self, test: impl Fn(&Reconciled) -> bool) {
        let mut passes = self.replicas.subscribe();
        let passed = passes.wait_for(|last| last.as_ref().is_some_and(&test)).await;
        passed.expect("`self` holds the sender");
    }
}

pub(crate) async fn become_ready(node: Arc<Node>) -> Result<Infallible> {
    let revision = loop {
        match node.catch_up(Deadline::after(ATTEMPT_TIME)).await {
            Ok(revision) => break revision,
            Err(failure) => debug!("not caught up with the metadata group: {}", failure.message),
        }
        sleep(RETRY_INTERVAL).await;
    };
    node.readiness.wait_for(|last| last.revision >= revision && last.unopened.is_none()).await;
    node.readiness.is_ready.store(true, Ordering::Relaxed);
    info!(replicas = node.server.status().partitions, "ready");
    std::future::pending().await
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

    /// Why the node is not ready, or `None` once it has been.
    pub(crate) fn obstacle(&self) -> Option<String> {
        if self.readiness.is_ready.load(Ordering::Relaxed) {
            return None;
        }
        let (number, peers) = (NodeNumber::of(self.id()), self.server.status().peers);
        let has_new_log = |refusal: &Option<_>| *refusal == Some(Refusal::ThisNodeHasAnotherDisk);
        if let Some(peer) = peers.iter().find(|peer| has_new_log(&peer.refusal)) {
            return Some(format!(
                "node {number} has lost its log, so it has forgotten its votes and takes no part: start it on its \
                 old data folder, or if that is lost empty this one and run `master node replace {number} --addr {}`",
                peer.address
            ));
        }
        if let Some(Reconciled { unopened: Some(unopened), .. }) =
            &*self.readiness.replicas.borrow()
        {
            return Some(unopened.clone());
        }
        if self.metadata.leader().is_some() {
            return Some(
                "the node is catching up with the metadata group and opening its replicas"
                    .to_owned(),
            );
        }
        let mut obstacle = "the metadata group has no leader".to_owned();
        for peer in peers {
            let (number, address) = (NodeNumber::of(peer.node), peer.address);
            match (peer.refusal, peer.silent_for) {
                (Some(refusal), _) => obstacle += &format!("; no link to node {number}: {refusal}"),
                (None, None) => {
                    obstacle += &format!("; node {number} at {address} has not been heard")
                }
                (None, Some(_)) => {}
            }
        }
        Some(obstacle)
    }
}
