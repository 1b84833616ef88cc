//! Carries the steps of a [hand-over](crate::state::kv::hand_over) to partitions and to the metadata, on
//! whichever nodes those are.

use std::time::Duration;

use raftstore::{Bytes, Error, Index, PartitionId, Pending, RaftServer, RequestOptions};
use tracing::{debug, warn};

use super::keys::{ATTEMPT_TIME, is_transient};
use crate::base::deadline::Deadline;
use crate::base::format;
use crate::node::{Locator, Metadata, Node};
use crate::state::kv::hand_over::{Crew, Reading, Standing, Step};
use crate::state::kv::{Action, HandOverId, Query, Reply, Transfer, Write};
use crate::state::metadata::{Change, GrowthChange, VolumeId};

/// How long a partition may take over one step, which allows for an election or for its founding.
const STEP_TIME: Duration = Duration::from_secs(10);
/// The pauses grow for only so many rounds, to about 50 ms.
const LAST_LONGER_ROUND: u32 = 8;

/// The [`Crew`] of a running node, for one volume.
#[derive(Clone)]
pub(crate) struct NodeCrew {
    server: RaftServer,
    locator: Locator,
    metadata: Metadata,
    volume: VolumeId,
}

impl NodeCrew {
    pub(crate) fn new(node: &Node, volume: VolumeId) -> Self {
        Self {
            server: node.server.clone(),
            locator: node.locator.clone(),
            metadata: node.metadata.clone(),
            volume,
        }
    }

    /// Commits a change to the volume's growth. It is `Busy` if another change has overtaken or superseded it.
    pub(crate) async fn commit(&self, change: GrowthChange) -> Result<(), Error> {
        let outcome =
            self.metadata.change(&Change::Grow(self.volume, change), Deadline::standard()).await?;
        outcome
            .inspect_err(|refusal| debug!(%refusal, "a change to a volume's routes was refused"))
            .map_err(|_| Error::Busy)
    }

    /// Asks a partition's leader.
    pub(crate) async fn ask(
        &self,
        partition: PartitionId,
        query: Query<'_>,
    ) -> Result<Reply, Error> {
        let query = Bytes::from(format::encode(&query));
        self.insist(partition, |options| {
            self.locator.handle(partition).query_with(query.clone(), options)
        })
        .await
    }

    /// Whether this node's replica has reported its size as of an index, or `None` if it is gone.
    pub(crate) async fn is_measured(&self, partition: PartitionId, index: Index) -> Option<bool> {
        Some(self.ask_own(partition, Query::IsMeasured(index)).await? == Reply::IsMeasured(true))
    }

    async fn ask_own(&self, partition: PartitionId, query: Query<'_>) -> Option<Reply> {
        let pending = self.server.partition(partition)?.query_local(format::encode(&query).into());
        format::decode(&Deadline::after(STEP_TIME).limit(pending).await?.ok()?).ok()
    }

    /// Repeats a call that does no harm twice, until it is answered or the partition has been deleted.
    async fn insist(
        &self,
        partition: PartitionId,
        attempt: impl Fn(RequestOptions) -> Pending<Bytes>,
    ) -> Result<Reply, Error> {
        let deadline = Deadline::after(STEP_TIME);
        loop {
            let pending = attempt(RequestOptions::new().timeout(ATTEMPT_TIME));
            let error = match deadline.limit(pending).await.unwrap_or(Err(Error::OutcomeUnknown)) {
                Ok(reply) => return format::decode(&reply).map_err(|_| Error::OutcomeUnknown),
                Err(error) => error,
            };
            let may_pass =
                is_transient(&error) || error.is_outcome_unknown() || error == Error::Overloaded;
            if !may_pass || self.locator.is_deleted(partition) || !deadline.pause().await {
                return Err(error);
            }
        }
    }
}

impl Crew for NodeCrew {
    async fn send(&self, to: PartitionId, id: HandOverId, step: Step) -> Result<Standing, Error> {
        let command = Write::encode(Action::HandOver(id, step));
        match self
            .insist(to, |options| self.locator.handle(to).submit_with(command.clone(), options))
            .await?
        {
            Reply::HandOver(standing) => Ok(standing),
            _ => Ok(Standing::Stale),
        }
    }

    async fn read(&self, of: &Transfer, is_first: bool) -> Option<Reading> {
        match self.ask_own(of.from, Query::Parcel { of: of.clone(), is_first }).await? {
            Reply::Parcel(reading) => reading,
            _ => None,
        }
    }

    async fn route(&self, id: HandOverId) -> Result<(), Error> {
        let routed = self.commit(GrowthChange::Route(id)).await;
        routed.inspect_err(
            |cause| warn!(%cause, "a hand-over has moved keys, but its route is not committed yet"),
        )
    }

    async fn pause(&self, round: u32) {
        Deadline::standard().back_off(round.min(LAST_LONGER_ROUND)).await;
    }
}
