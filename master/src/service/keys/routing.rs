//! Finds the partition that a command or a query goes to, and looks again when that refuses it.

use std::sync::Arc;

use raftstore::{PartitionId, RequestOptions};

use super::{ATTEMPT_TIME, Call, RouteError};
use crate::base::format;
use crate::state::kv::{Query, Reply, Transfer};
use crate::state::metadata::Volume;

/// The back-off grows for only so many rounds, to about 20 ms, since a region is frozen only briefly.
const LAST_LONGER_ROUND: u32 = 6;
/// From this round on, the metadata may be stuck or cut off, so partitions are asked where their keys have gone.
const FIRST_ASKING_ROUND: u32 = 24;

/// Where a command or a query goes.
#[derive(Clone, Copy)]
pub(super) enum Destination<'a> {
    /// To whichever partition owns a key, a lock or a sequence.
    Name(&'a str),
    Point(&'a str),
    /// To this partition. If it refuses, the caller must divide its work again.
    Partition(PartitionId),
}

impl Destination<'_> {
    pub(super) fn find(self, volume: &Volume) -> PartitionId {
        let (layout, slots) = (volume.layout(), volume.partitions());
        match self {
            Self::Name(name) => volume.partition(layout.slot_of(name, slots)),
            Self::Point(point) => volume.partition(layout.slot_at(point.as_bytes(), slots)),
            Self::Partition(id) => id,
        }
    }
}

impl<'a> Call<'a> {
    /// Returns the call with fresh routes, after these partitions have refused it for the `round`th time. It
    /// waits briefly, unless new routes are at hand.
    pub(super) async fn reroute(
        &self,
        refusers: &[PartitionId],
        round: u32,
    ) -> Result<Call<'a>, RouteError> {
        let mut volume = self.latest_volume().await?;
        if round > 0 || Arc::ptr_eq(&volume, &self.volume) {
            if !self.options.deadline.back_off(round.min(LAST_LONGER_ROUND)).await {
                return Err(RouteError::Moving);
            }
            volume = self.latest_volume().await?;
        }
        if round >= FIRST_ASKING_ROUND || self.router.metadata.leader().is_none() {
            // A partition that was found in this way is not in the view, so its giver is asked again too.
            let givers = volume.hand_overs().iter().map(|it| it.transfer.from);
            let givers: Vec<_> = givers.filter(|giver| !refusers.contains(giver)).collect();
            let has_strayed = self.volume.table() != volume.table();
            for &partition in refusers.iter().chain(givers.iter().filter(|_| has_strayed)) {
                // The view may be several hand-overs behind, and then this one follows from what was told before.
                let told = self
                    .last_transfer(partition)
                    .await
                    .and_then(|it| volume.after(&it).or_else(|| self.volume.after(&it)));
                volume = told.map_or(volume, Arc::new);
            }
        }
        Ok(Call { volume, ..*self })
    }

    /// The volume as this node now knows it, unless it has been replaced.
    pub(super) async fn latest_volume(&self) -> Result<Arc<Volume>, RouteError> {
        let volume =
            self.router.find_volume(&self.volume.settings.name, self.options.deadline).await?;
        if volume.id == self.volume.id { Ok(volume) } else { Err(RouteError::Replaced) }
    }

    async fn last_transfer(&self, of: PartitionId) -> Option<Transfer> {
        let query = format::encode(&Query::LastTransfer).into();
        let pending = self
            .router
            .locator
            .handle(of)
            .query_with(query, RequestOptions::new().timeout(ATTEMPT_TIME));
        match format::decode(&self.options.deadline.limit(pending).await?.ok()?) {
            Ok(Reply::LastTransfer(transfer)) => transfer,
            _ => None,
        }
    }
}
