//! A node's part in taking a backup. It reads from each partition's leader, wherever that is.

use std::collections::HashMap;

use itertools::Itertools;
use raftstore::Bytes;
use raftstore_api::{Code, VolumeName};
use tokio::time::{Duration, Instant};

use super::{
    Answer, BATCH_BYTES, Backups, Catalog, Cursor, Listing, MAX_BATCH_ITEMS, PartitionChunk,
    SavedGrant, VolumeSpec, retry,
};
use crate::base::deadline::Deadline;
use crate::base::format;
use crate::base::timestamp::Timestamp;
use crate::service::admin::{Failure, refuse};
use crate::state::kv::{Query, Reply};
use crate::state::metadata::{Refusal, User, View};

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
        });
        Ok(Catalog {
            cluster_name: self.cluster_name.clone(),
            time: Timestamp::now(),
            users: view.users.values().cloned().collect(),
            volumes: volumes.collect(),
        })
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
                Ok(Reply::Exported(chunk, bookmark)) => {
                    cursor.slot += u32::from(chunk.is_last);
                    cursor.bookmark = (!chunk.is_last).then_some(bookmark);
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
