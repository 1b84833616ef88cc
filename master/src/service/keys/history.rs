//! Takes requests about a region's history to the partitions that own its parts.

use futures_util::{StreamExt, TryStreamExt, stream};
use raftstore::PartitionId;

use super::routing::Destination;
use super::{Call, RouteError};
use crate::base::format;
use crate::state::kv::{Action, ChangeScan, Query, Region, Reply, Version, Write};

/// How many partitions are asked at once.
const AT_ONCE: usize = 256;

/// What a partition is asked about its part of a region.
pub(crate) enum HistoryRequest {
    /// Turn history on, or keep it on.
    Watch,
    Position(Option<Version>),
    Changes(ChangeScan),
}

/// One partition's reply for its part of a region.
pub(crate) struct Part {
    pub(crate) region: Region,
    pub(crate) reply: Reply,
}

impl Call<'_> {
    /// Divides a region among the partitions, by the call's routes.
    pub(crate) fn parts<'a>(
        &'a self,
        region: &'a Region,
    ) -> impl Iterator<Item = (PartitionId, Region)> + 'a {
        let (volume, slots) = (&self.volume, self.volume.partitions());
        let onward = volume.layout().slot_at(region.range().start, slots)..slots;
        let parts =
            onward.map(|slot| (volume.partition(slot), volume.region(slot).intersection(region)));
        parts.skip_while(|(_, part)| part.is_empty()).take_while(|(_, part)| !part.is_empty())
    }

    /// Asks about all of a region.
    pub(crate) async fn ask_all(
        &self,
        region: &Region,
        request: &HistoryRequest,
    ) -> Result<Vec<Part>, RouteError> {
        let ask = |mut rest: Region| async move {
            // A split may divide the part further meanwhile.
            let mut parts = Vec::new();
            while !rest.is_empty() {
                let part = self.ask_first(&rest, request).await?;
                rest = rest.after(&part.region);
                parts.push(part);
            }
            Ok(parts)
        };
        let asks: Vec<_> = self.parts(region).map(|(_, part)| ask(part)).collect();
        stream::iter(asks).buffer_unordered(AT_ONCE).try_concat().await
    }

    /// Asks about as much of the start of a region as one partition owns.
    pub(crate) async fn ask_first(
        &self,
        region: &Region,
        request: &HistoryRequest,
    ) -> Result<Part, RouteError> {
        let (mut call, mut round) = (self.clone(), 0);
        loop {
            let (partition, region) = call.parts(region).next().ok_or(RouteError::Unreadable)?;
            match call.ask_part(partition, region.clone(), request).await {
                Err(RouteError::Moved { .. }) => {
                    call = Box::pin(call.reroute(&[partition], round)).await?
                }
                reply => return reply.map(|reply| Part { region, reply }),
            }
            round += 1;
        }
    }

    async fn ask_part(
        &self,
        partition: PartitionId,
        region: Region,
        request: &HistoryRequest,
    ) -> Result<Reply, RouteError> {
        let to = Destination::Partition(partition);
        let command = match request {
            HistoryRequest::Position(after) => {
                return self.ask(to, &Query::Position(region, *after)).await;
            }
            HistoryRequest::Changes(scan) => {
                return self.ask(to, &Query::Changes(region, scan.clone())).await;
            }
            HistoryRequest::Watch => Write::encode(Action::Watch(region)),
        };
        let attempt =
            |id, options| self.router.locator.handle(id).submit_with(command.clone(), options);
        let reply = self.retry(to, None, true, attempt).await.map_err(RouteError::of_read)?;
        format::decode(&reply).map_err(|_| RouteError::Unreadable)
    }
}
