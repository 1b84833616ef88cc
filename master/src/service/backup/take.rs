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
use crate::state::metadata::{Refusal, User, View, Volume, VolumeId};

/// An answer that is not yet a full batch is sent after this long, so that progress shows.
const BATCHING_TIME: Duration = Duration::from_millis(500);

fn partitions(volume: &Volume) -> impl Iterator<Item = PartitionId> {
    volume.initial.slots().map(|slot| volume.partition(slot))
}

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
        // Otherwise a partition with no leader would stop the writes of all the others, at each try.
        let leaders = self.locator.survey(&view, volume, SURVEY_TIME).await;
        if let Some(slot) = leaders.iter().position(Option::is_none) {
            let id = volume.partition(slot as u32);
            return refuse(
                Code::NoLeader,
                format!("partition {id} of volume {name} has no leader"),
            );
        }
        let parts = partitions(volume).map(|partition| Part { partition, work: Work::Export });
        // As the oldest of all, it never gives way to a batch.
        let transaction = transaction(Timestamp(0), parts.collect(), None);
        let courier = self.courier(volume, deadline_for(volume, 2 * transaction.patience));
        let Ok(Verdict::Committed(export, _)) = transaction.run(&courier).await else {
            let cause = format!("the partitions of volume {name} did not all stand still in time");
            return refuse(Code::NoLeader, cause);
        };
        let bookmark = Bookmark { export, chunk: ChunkNumber::FIRST };
        Ok(Answer::Captured(Cursor { volume: id, slot: 0, bookmark }))
    }

    /// Makes one try at a chore for all of a volume's partitions.
    pub(super) async fn tell_all(
        &self,
        id: VolumeId,
        chore: impl FnOnce(Vec<PartitionId>) -> Chore,
    ) -> Result<(), Failure> {
        if let Some(volume) = self.metadata.current_view(Deadline::standard()).await?.volume(id) {
            let deadline = Deadline::after(patience(volume.partitions() as usize));
            chore(partitions(volume).collect()).run(&self.courier(volume, deadline)).await;
        }
        Ok(())
    }

    fn courier(&self, volume: &Volume, deadline: Deadline) -> NodeCourier {
        NodeCourier { locator: self.locator.clone(), epoch: volume.route_epoch, deadline }
    }

    /// Reads chunks from `cursor` on, one partition after another, until the batch is full, the volume
    /// ends, or [`BATCHING_TIME`] has passed.
    pub(super) async fn read_chunks(&self, mut cursor: Cursor) -> Result<Answer, Failure> {
        let view = self.metadata.current_view(Deadline::standard()).await?;
        let Some(volume) = view.volume(cursor.volume) else { return Ok(Answer::VolumeDeleted) };
        let (mut chunks, mut weight, started) = (Vec::new(), 0, Instant::now());
        while cursor.slot < volume.partitions()
            && weight < BATCH_BYTES
            && chunks.len() < MAX_BATCH_ITEMS
            && started.elapsed() < BATCHING_TIME
        {
            let Cursor { slot, bookmark, .. } = cursor;
            let query = Bytes::from(format::encode(&Query::Export(volume.route_epoch, bookmark)));
            let ask =
                |options| self.locator.handle(volume, slot).query_with(query.clone(), options);
            match retry(volume, slot, ask).await {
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
                Ok(Reply::OutOfOrder) => return Ok(Answer::ExportLost),
                Ok(_) => return refuse(Code::Other, "the volume's routes have changed"),
                Err(failure) => return Err(failure),
            }
        }
        Ok(Answer::Chunks(chunks, cursor))
    }
}
