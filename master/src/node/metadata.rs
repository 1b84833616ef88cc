//! This node's replica of the metadata group, through which it reads and changes the metadata.

use std::collections::BTreeMap;
use std::sync::Arc;

use raftstore::{
    Error, MemberType, NodeId, Partition, PartitionConfig, PartitionId, RaftServer, RequestOptions,
};
use raftstore_api::NodeNumber;
use tokio::sync::watch;
use uuid::Uuid;

use super::folder::Refills;
use crate::base::deadline::Deadline;
use crate::base::format;
use crate::state::metadata::{
    Answer, Change, METADATA_PARTITION, MetadataFsm, Outcome, Question, Refusal, Report, Summary,
    View, VolumeId,
};
use crate::state::usage::Weight;

/// A handle to the metadata group. The metadata is read as a [`View`], which is an immutable copy, and
/// is changed by committing a [`Change`].
#[derive(Clone)]
pub(crate) struct Metadata {
    partition: Arc<dyn Partition>,
    /// The latest view that the local replica has applied.
    applied: watch::Receiver<Arc<View>>,
    /// The latest view that a sync of the store would make durable.
    staged: watch::Receiver<Arc<View>>,
}

fn is_worth_repeating(error: &Error) -> bool {
    error.is_transient() || error.is_outcome_unknown()
}

impl Metadata {
    /// Starts this node's replica of the metadata group. A founder starts with the founders as members,
    /// and any other node starts blank and waits to be added.
    pub(crate) async fn start(
        server: &RaftServer,
        machine: MetadataFsm,
        founders: &[NodeId],
        refills: &Refills,
    ) -> Result<Self, Error> {
        let (applied, staged) = (machine.applied.subscribe(), machine.staged.subscribe());
        let config = match founders.contains(&server.node_id()) {
            true => PartitionConfig::bootstrap(METADATA_PARTITION, founders.iter().copied()),
            false => PartitionConfig::join(METADATA_PARTITION),
        };
        let config = refills.permit(config).reserved().starts_empty();
        Ok(Self { partition: server.create_partition(config, machine).await?, applied, staged })
    }

    pub(crate) fn partition(&self) -> &dyn Partition {
        &*self.partition
    }

    pub(crate) fn leader(&self) -> Option<NodeId> {
        self.partition.leader_term().0
    }

    pub(crate) fn voters(&self) -> Vec<NodeId> {
        let members = self.partition.members().into_iter();
        members.filter(|one| one.member_type == MemberType::Active).map(|one| one.node).collect()
    }

    /// Returns the local replica's latest view. This needs no quorum, and the view may be behind.
    pub(crate) fn view(&self) -> Arc<View> {
        Arc::clone(&self.applied.borrow())
    }

    /// Resolves once the local view satisfies `test`. If the replica stops first, it never resolves.
    pub(crate) async fn wait_for(&self, test: impl Fn(&View) -> bool) -> Arc<View> {
        let passed =
            self.applied.clone().wait_for(|view| test(view)).await.map(|view| view.clone());
        match passed {
            Ok(view) => view,
            Err(_) => std::future::pending().await,
        }
    }

    /// Subscribes to the latest view that [`Store::sync_metadata`](crate::store::Store::sync_metadata) would make
    /// durable.
    pub(crate) fn staged_views(&self) -> watch::Receiver<Arc<View>> {
        self.staged.clone()
    }

    /// Returns a view with every change that had been acknowledged when the call was made. This is a
    /// linearizable read, so it needs a quorum.
    pub(crate) async fn current_view(&self, deadline: Deadline) -> Result<Arc<View>, Error> {
        loop {
            match deadline.limit(self.partition.read_barrier()).await.ok_or(Error::NoLeader)? {
                Ok(()) => return Ok(self.view()),
                Err(error) if !is_worth_repeating(&error) => return Err(error),
                Err(_) if deadline.pause().await => {}
                Err(_) => return Err(Error::NoLeader),
            }
        }
    }

    /// Submits a change, and retries across leader changes until the deadline. All attempts share one
    /// request id, so the change is applied at most once.
    pub(crate) async fn change(
        &self,
        change: &Change,
        deadline: Deadline,
    ) -> Result<Outcome, Error> {
        let command = raftstore::Bytes::from(format::encode(change));
        let request_id = Uuid::new_v4().into_bytes();
        // Once an attempt's outcome is unknown, a later failure does not show that nothing was applied.
        let mut in_doubt = false;
        loop {
            let options =
                RequestOptions::new().request_id(request_id).timeout(deadline.leader_wait());
            let reply = deadline.limit(self.partition.submit_with(command.clone(), options)).await;
            let error = match reply.unwrap_or(Err(Error::OutcomeUnknown)) {
                Ok(reply) => return format::decode(&reply).map_err(|_| Error::OutcomeUnknown),
                Err(error) => error,
            };
            in_doubt |= error.is_outcome_unknown();
            if !is_worth_repeating(&error) || !deadline.pause().await {
                return Err(if in_doubt { Error::OutcomeUnknown } else { error });
            }
        }
    }

    /// Runs a read-modify-write cycle on the metadata. The closure gets the current view, and returns
    /// the change to make, if any, and a value for the caller.
    ///
    /// If a concurrent change supersedes this one, or the cluster is not founded yet, the cycle repeats
    /// until the deadline. The value that is returned is that of the last cycle.
    pub(crate) async fn decide<T, E: From<Error> + From<Refusal>>(
        &self,
        deadline: Deadline,
        mut decide: impl FnMut(&View) -> Result<(Option<Change>, T), E>,
    ) -> Result<T, E> {
        loop {
            let view = self.current_view(deadline).await?;
            let outcome = match view.cluster {
                None => Err(Refusal::NotFounded),
                Some(_) => match decide(&view)? {
                    (Some(change), value) => self.change(&change, deadline).await?.map(|()| value),
                    (None, value) => Ok(value),
                },
            };
            match outcome {
                Err(Refusal::Superseded | Refusal::NotFounded) if deadline.pause().await => {}
                outcome => return Ok(outcome?),
            }
        }
    }

    /// Sends this node's report to the group's leader, and returns whether the leader took it. If it
    /// did not, the next report must be a full one, with number 0.
    pub(crate) async fn report(&self, report: Report, deadline: Deadline) -> bool {
        self.ask(&Question::Report(report), deadline).await == Ok(Answer::Noted)
    }

    /// Returns the leader's summary of the node reports. A leader that was just elected is given until
    /// the deadline to hear from all nodes, and then an incomplete summary is returned.
    pub(crate) async fn summary(&self, deadline: Deadline) -> Result<Summary, Error> {
        let mut partial = None;
        loop {
            match self.ask(&Question::Summary, deadline).await {
                Ok(Answer::Summary(summary)) if summary.is_complete => return Ok(summary),
                Ok(Answer::Summary(summary)) => partial = Some(summary),
                Err(error) if !is_worth_repeating(&error) => return Err(error),
                _ => {}
            }
            if !deadline.pause().await {
                return partial.ok_or(Error::NoLeader);
            }
        }
    }

    /// Returns the bytes in each replica of a partition, by its node's last report. Empty replicas are
    /// left out.
    pub(crate) async fn sizes(
        &self,
        partition: PartitionId,
        deadline: Deadline,
    ) -> Result<BTreeMap<NodeNumber, u64>, Error> {
        match self.ask(&Question::Sizes(partition), deadline).await {
            Ok(Answer::Sizes(sizes)) => Ok(sizes),
            _ => Err(Error::NoLeader),
        }
    }

    /// Returns the weights of the partitions of one volume or of all, by the nodes' last reports. Those that
    /// are empty and idle are left out.
    pub(crate) async fn weights(
        &self,
        volume: Option<VolumeId>,
        deadline: Deadline,
    ) -> Result<Vec<(PartitionId, Weight)>, Error> {
        match self.ask(&Question::Weights(volume), deadline).await {
            Ok(Answer::Weights(weights)) => Ok(weights),
            _ => Err(Error::NoLeader),
        }
    }

    /// Sends one query to the group's leader, with no retry.
    async fn ask(&self, question: &Question, deadline: Deadline) -> Result<Answer, Error> {
        let options = RequestOptions::new().timeout(deadline.leader_wait());
        let pending = self.partition.query_with(format::encode(question).into(), options);
        let reply = deadline.limit(pending).await.ok_or(Error::NoLeader)??;
        format::decode(&reply).map_err(|error| Error::QueryFailed(error.to_string()))
    }
}
