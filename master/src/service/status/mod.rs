//! Finds out how this node and its cluster are doing.
//!
//! [`LocalStatus`] knows whether this node is ready, and sums up its troubles as a [`Condition`].
//! [`Status`] puts a [`Question`] to the nodes, and these modules put the answers together:
//!
//! | module | result |
//! |---|---|
//! | [`health`] | The cluster's problems and warnings, by which replicas work ([`ReplicaHealth`]) |
//! | [`stopping`] | Whether a node is safe to stop |
//! | [`map`](mod@map), [`partition`] | The status page's map of all partitions, and its details of one |
//!
//! The questions go over HTTP, straight to each node, so they need no quorum of any group. [`gauges`]
//! sets the metrics from what this node knows, and asks nobody.
//!
//! Nothing here runs unless somebody asks, except that `control` has a [`LagWatch`] look at the
//! replicas each second. Nothing is stored on disk. Some calls visit every partition, and block while
//! they do.

mod condition;
mod gauges;
mod health;
mod id_set;
mod lagging;
mod local;
mod map;
mod partition;
mod questions;
mod reach;
mod replica;
mod replica_health;
mod stopping;
mod summary;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use raftstore::{NodeId, RaftServer};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::deadline::Deadline;
use crate::base::format::Format;
use crate::base::telemetry::Telemetry;
use crate::node::peers::{Live, Peers};
use crate::node::{Metadata, Node};
use crate::state::metadata::View;
use condition::{Condition, MissingLink};
pub(crate) use gauges::{ScrapeGauges, register_metrics};
pub(crate) use health::ClusterHealth;
use id_set::IdSet;
use lagging::{CATCH_UP_TIME, Laggards, ReplicaName};
pub(crate) use lagging::{LagWatch, stragglers};
pub(crate) use local::LocalStatus;
pub(crate) use map::map;
pub(crate) use partition::partition_details;
pub(crate) use questions::HealthQuestion;
use questions::LogHolders;
pub(crate) use reach::GRACE_TIMEOUTS;
pub(crate) use replica::ReplicaQuestion;
use replica_health::ReplicaHealth;
pub(crate) use stopping::reasons_not_to_stop;
pub(crate) use summary::SummaryQuestion;

/// How long all the nodes together have to answer.
const ANSWER_TIME: Duration = Duration::from_secs(3);
const CONCURRENT_CALLS: usize = 32;

/// A question that any node can answer about itself. Other nodes send it to `ROUTE`.
pub(crate) trait Question: Format + Serialize + Send + Sync {
    type Answer: Format + DeserializeOwned + Send;
    const ROUTE: &'static str;

    /// Works out the answer, on the node that is asked.
    fn answer(&self, status: &Status) -> impl Future<Output = Self::Answer> + Send;
}

/// Asks the nodes, this one among them, about themselves.
#[derive(Clone)]
pub(crate) struct Status {
    server: RaftServer,
    metadata: Metadata,
    peers: Peers,
    telemetry: Telemetry,
    pub(crate) local: Arc<LocalStatus>,
}

impl Status {
    pub(crate) fn new(node: &Node) -> Self {
        Self {
            server: node.server.clone(),
            metadata: node.metadata.clone(),
            peers: node.peers.clone(),
            telemetry: node.telemetry.clone(),
            local: LocalStatus::new(node).into(),
        }
    }

    /// Asks every live node for its condition, and judges the cluster by the answers. `has_leader` says
    /// whether the metadata group has a leader.
    pub(crate) async fn cluster_health(
        &self,
        view: &View,
        live: &Live,
        has_leader: bool,
    ) -> ClusterHealth {
        let conditions = self.conditions_of(live.nodes().collect()).await;
        tokio::task::block_in_place(|| {
            ClusterHealth::of(view, &self.metadata.voters(), has_leader, live, &conditions)
        })
    }

    /// Puts a question to `nodes`, and returns the answers that come within [`ANSWER_TIME`].
    pub(crate) async fn ask_all<Q: Question>(
        &self,
        nodes: Vec<NodeId>,
        question: Q,
    ) -> BTreeMap<NodeId, Q::Answer> {
        let (deadline, question) = (Deadline::after(ANSWER_TIME), &question);
        let ask = |node| async move {
            // Without this check a call would still be started after the deadline, with nobody to wait
            // for it.
            Some(deadline.leader_wait()).filter(|left| !left.is_zero())?;
            Some((node, deadline.limit(self.ask(question, node)).await??))
        };
        let answers: Vec<_> =
            stream::iter(nodes).map(ask).buffer_unordered(CONCURRENT_CALLS).collect().await;
        answers.into_iter().flatten().collect()
    }

    async fn ask<Q: Question>(&self, question: &Q, node: NodeId) -> Option<Q::Answer> {
        if node == self.peers.own_id() {
            return Some(question.answer(self).await);
        }
        self.peers.ask(node, Q::ROUTE, question).await
    }
}
