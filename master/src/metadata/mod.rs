//! The metadata group: the cluster's nodes and volumes, replicated to every node.

mod machine;
mod name;
mod placement;
mod protocol;
mod records;
#[cfg(test)]
mod tests;
mod view;

use std::sync::Arc;

use raftstore::{
    Error, NodeId, Partition, PartitionConfig, PartitionId, RaftServer, RequestOptions,
};
use tokio::sync::watch;
use uuid::Uuid;

use crate::deadline::Deadline;
use crate::format;
pub(crate) use machine::MetadataFsm;
pub(crate) use name::VolumeName;
pub(crate) use placement::{Birth, Placement, Rule};
pub(crate) use protocol::{Change, Limits, Outcome, Refusal};
pub(crate) use records::{
    Cluster, NodeRecord, RetiredVolume, Timestamp, Volume, VolumeId, VolumeSettings,
};
pub(crate) use view::{Deleted, View};

pub(crate) const METADATA_PARTITION: PartitionId = PartitionId(1);
pub(crate) const FIRST_DATA_PARTITION: PartitionId = PartitionId(2);

/// This node's replica of the metadata group.
pub(crate) struct Metadata {
    partition: Arc<dyn Partition>,
    applied: watch::Receiver<Arc<View>>,
    staged: watch::Receiver<Arc<View>>,
}

impl Metadata {
    pub(crate) async fn start(
        server: &RaftServer,
        machine: MetadataFsm,
        founders: impl IntoIterator<Item = NodeId>,
    ) -> Result<Self, Error> {
        let (applied, staged) = (machine.applied.subscribe(), machine.staged.subscribe());
        let config = PartitionConfig::bootstrap(METADATA_PARTITION, founders).reserved();
        Ok(Self { partition: server.create_partition(config, machine).await?, applied, staged })
    }

    pub(crate) fn partition(&self) -> &dyn Partition {
        &*self.partition
    }

    /// What this node knows now. It needs no quorum, and may be behind.
    pub(crate) fn view(&self) -> Arc<View> {
        Arc::clone(&self.applied.borrow())
    }

    /// Resolves once this node's view passes `test`, or its replica has stopped.
    pub(crate) async fn wait_for(&self, test: impl Fn(&View) -> bool) {
        // The caller looks at the view again, whichever it was.
        let _ = self.applied.clone().wait_for(|view| test(view)).await;
    }

    /// The views that [`Store::sync`](crate::store::Store::sync) makes durable, as they come.
    pub(crate) fn staged_views(&self) -> watch::Receiver<Arc<View>> {
        self.staged.clone()
    }

    /// A view with every change that had been acknowledged when the call was made.
    pub(crate) async fn current_view(&self, deadline: Deadline) -> Result<Arc<View>, Error> {
        loop {
            match deadline.limit(self.partition.read_barrier()).await.ok_or(Error::NoLeader)? {
                Ok(()) => return Ok(self.view()),
                Err(error) if !error.is_transient() && !error.is_outcome_unknown() => {
                    return Err(error);
                }
                Err(_) if deadline.pause().await => {}
                Err(_) => return Err(Error::NoLeader),
            }
        }
    }

    /// Makes a change at most once, trying again across leader changes until the deadline.
    pub(crate) async fn change(
        &self,
        change: &Change,
        deadline: Deadline,
    ) -> Result<Outcome, Error> {
        let command = raftstore::Bytes::from(format::encode(change));
        let request_id = Uuid::new_v4().into_bytes();
        // After one attempt in doubt, a later refusal does not show that nothing was applied.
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
            if !(error.is_transient() || error.is_outcome_unknown()) || !deadline.pause().await {
                return Err(if in_doubt { Error::OutcomeUnknown } else { error });
            }
        }
    }
}
