//! A node's part in taking a backup. It has all of a volume's partitions begin their exports at one
//! instant, and then reads from each partition's leader, wherever that is.

use std::collections::HashMap;

use itertools::Itertools;
use raftstore::{Bytes, PartitionId};
use raftstore_api::{Code, VolumeName};
use tokio::time::{Duration, Instant};

use super::{
    Answer, BATCH_BYTES, Backups, Catalog, Cursor, Listing, MAX_BATCH_ITEMS, PartitionChunk,
    SavedGrant, VolumeSpec, retry,
};
use crate::base::deadline::Deadline;
use crate::base::format;
use crate::base::timestamp::Timestamp;
use crate::node::{SURVEY_TIME, deadline_for};
use crate::service::admin::{Failure, refuse};
use crate::service::courier::{NodeCourier, patience, transaction};
use crate::state::kv::{Bookmark, Chore, ChunkNumber, Part, Query, Reply, Verdict, Work};
use crate::state::metadata::{Refusal, User, View, VolumeId};

/// An answer that is not yet a full batch is sent after this long, so that progress shows.
const BATCHING_TIME: Duration = Duration::from_millis(500);

/// The grants on each volume.
fn saved_grants(view: &View) -> HashMap<&VolumeName, Vec<SavedGrant>> {
    let saved = view.grants().map(|grant| {
        let User { profile, created } = &view.users[&grant.user];
        let (user, access_key) = (profile.id.clone(), profile.access_key.clone());
        (
            &grant.volume,
            SavedGrant { user, access_key, user_created: *created, permission: grant.permission },
        )
    });
    saved.into_group_map()
}

impl Backups {
    /// Lists the users and volumes of the current view.
    pub(super) async fn catalog(&self) -> Result<Catalog, Failure> {
        let view = self.metadata.current_view(Deadline::standard()).await?;
        let cluster = view.cluster.as_ref().ok_or(Refusal::NotFounded)?;
        let mut grants = saved_grants(&view);
        let volumes = view.volumes.values().map(|volume| Listing {
            id: volume.id,
            spec: VolumeSpec::of(volume),
            awaits: view.awaited_backup(volume),
            ceiling: view.highest_number(volume, cluster),
            grants: grants.remove(&volume.settings.name).unwrap_or_default(),
            split_bytes: volume.split_bytes(),
        });
        Ok(Catalog {
            cluster_name: self.cluster_name.clone(),
            time: Timestamp::now(),
            users: view.users.values().cloned().collect(),
            volumes: volumes.collect(),
        })
    }

    /// Has each of the volume's partitions begin an export. Writes wait until all have.
    pub(super) async fn capture(&self, id: VolumeId) -> Result<Answer, Failure> {
        let view = self.metadata.current_view(Deadline::standard()).await?;
        let Some(volume) = view.volume(id) else { return Ok(Answer::VolumeDeleted) };
        let name = &volume.settings.name;
        if view.doubts_routes(volume) {
            return refuse(
                Code::NoLeader,
                format!("the routes of volume {name} are being rebuilt"),
            );
        }
        // Otherwise a partition with no leader would stop the writes of all the others, at each try.
        let leaders = self.locator.survey(&view, volume, SURVEY_TIME).await;
        if let Some(slot) = leaders.iter().position(Option::is_none) {
            let id = volume.partition(slot as u32);
            return refuse(
                Code::NoLeader,
                format!("partition {id} of volume {name} has no leader"),
            );
        }
        let parts = volume
            .routed()
            .zip(0..)
            .map(|(partition, slot)| Part { partition, work: Work::Export(volume.region(slot)) });
        // As the oldest of all, it never gives way to a batch.
        let transaction = transaction(Timestamp(0), parts.collect(), None);
        let courier = self.courier(deadline_for(volume, 2 * transaction.patience));
        let Ok(Verdict::Committed(export, _)) = transaction.run(&courier).await else {
            let cause = format!("the partitions of volume {name} did not all stand still in time");
            return refuse(Code::NoLeader, cause);
        };
        let bookmark = Bookmark { export, chunk: ChunkNumber::FIRST };
        let cursor = Cursor { volume: id, slot: 0, bookmark };
        Ok(Answer::Captured(cursor, VolumeSpec::of(volume).into(), volume.routed().collect()))
    }

    /// Makes one try at a chore for all of a volume's partitions. One that keeps an export is not merged away.
    pub(super) async fn tell_all(
        &self,
        id: VolumeId,
        chore: impl FnOnce(Vec<PartitionId>) -> Chore,
    ) -> Result<(), Failure> {
        if let Some(volume) = self.metadata.current_view(Deadline::standard()).await?.volume(id) {
            let deadline = Deadline::after(patience(volume.partitions() as usize));
            chore(volume.routed().collect()).run(&self.courier(deadline)).await;
        }
        Ok(())
    }

    fn courier(&self, deadline: Deadline) -> NodeCourier {
        NodeCourier { locator: self.locator.clone(), deadline }
    }

    /// Reads chunks from `cursor` on, one partition after another, until the batch is full, the partitions
    /// end, or [`BATCHING_TIME`] has passed.
    pub(super) async fn read_chunks(
        &self,
        mut cursor: Cursor,
        partitions: Vec<PartitionId>,
    ) -> Result<Answer, Failure> {
        let view = self.metadata.current_view(Deadline::standard()).await?;
        let Some(volume) = view.volume(cursor.volume) else { return Ok(Answer::VolumeDeleted) };
        let (mut chunks, mut weight, started) = (Vec::new(), 0, Instant::now());
        let first_slot = cursor.slot;
        while let Some(&id) = partitions.get((cursor.slot - first_slot) as usize)
            && weight < BATCH_BYTES
            && chunks.len() < MAX_BATCH_ITEMS
            && started.elapsed() < BATCHING_TIME
        {
            let Cursor { slot, bookmark, .. } = cursor;
            if view.partition(id).is_none_or(|placed| placed.volume.id != volume.id) {
                return Ok(Answer::ExportLost);
            }
            let query = Bytes::from(format::encode(&Query::Export(bookmark)));
            let ask = |options| self.locator.handle(id).query_with(query.clone(), options);
            match retry(volume, id, ask).await {
                Ok(Reply::Exported(chunk)) => {
                    cursor.slot += u32::from(chunk.is_last);
                    cursor.bookmark.chunk =
                        if chunk.is_last { ChunkNumber::FIRST } else { chunk.number.next() };
                    weight += chunk.weight();
                    chunks.push(PartitionChunk { slot, chunk });
                }
                // Send the chunks that have been read. If the failure lasts, the next request reports
                // it.
                _ if !chunks.is_empty() => break,
                Ok(_) => return Ok(Answer::ExportLost),
                Err(failure) => return Err(failure),
            }
        }
        Ok(Answer::Chunks(chunks, cursor))
    }
}
