//! Backups: what one holds, its file format, and a node's part in taking and restoring one.
//!
//! The backup client, which is in `master backup` and `master restore`, drives both with the requests
//! in [`protocol`]. [`Backups`] answers them:
//!
//! - [`take`] lists the cluster's users and volumes, captures a volume at one instant, and reads backup
//!   chunks from each partition's leader. The client puts them in the [file](mod@file) with a [`Writer`].
//! - [`restore`] creates a volume with a [`floor`] above its old numbers, and loads the chunks that the
//!   client gets from a [`Reader`]. The volume serves nothing until the restore is finished.
//!
//! [`contents`] has the types that the file and the requests share. Each request is small, and safe to
//! repeat through any node. So no node keeps anything in memory for the client, except the exports
//! of the volume that is being read.
//!
//! Only the client does file I/O. A node reads the wall clock to date a backup and to choose a floor.

mod contents;
mod file;
mod floor;
mod protocol;
mod restore;
mod take;
#[cfg(test)]
mod tests;

use std::time::Duration;

use raftstore::{Bytes, PartitionId, Pending, RequestOptions};
use raftstore_api::Code;

use super::admin::{self, Failure, Volumes, refuse};
use super::keys::ATTEMPT_TIME;
use crate::base::deadline::Deadline;
use crate::base::format;
use crate::node::{Locator, Metadata, Node};
use crate::state::kv::{Chore, Reply};
use crate::state::metadata::{Change, Volume};
pub(crate) use contents::{PartitionChunk, SavedGrant, VolumeSpec};
pub(crate) use file::{Frame, Header, Mark, Reader, Writer};
pub(crate) use floor::UsedNumbers;
pub(crate) use protocol::{Answer, Catalog, Cursor, Listing, Request};

pub(crate) const ROUTE: &str = "/admin/backup";
/// The size of a batch of chunks. A request or an answer ends with the chunk that takes it to this
/// weight.
pub(crate) const BATCH_BYTES: usize = 4 << 20;
/// The most chunks, users or grants in one batch.
pub(crate) const MAX_BATCH_ITEMS: usize = 1000;
pub(crate) const MAX_REQUEST_BYTES: usize = 16 << 20;
/// How long a request waits for a partition.
const PARTITION_TIME: Duration = Duration::from_secs(10);

/// Answers the requests of `master backup` and `master restore`.
pub(crate) struct Backups {
    metadata: Metadata,
    locator: Locator,
    volumes: Volumes,
    cluster_name: String,
}

impl Backups {
    pub(crate) fn new(node: &Node, volumes: Volumes) -> Self {
        Self {
            metadata: node.metadata.clone(),
            locator: node.locator.clone(),
            volumes,
            cluster_name: node.identity.cluster_name.clone(),
        }
    }

    /// Answers one request. A failure with [`Code::NoLeader`] or [`Code::OutcomeUnknown`] may be
    /// transient, so the request is worth retrying.
    pub(crate) async fn serve(&self, request: Request) -> Result<Answer, Failure> {
        let done = |()| Answer::Done;
        match request {
            Request::Catalog => self.catalog().await.map(Answer::Catalog),
            Request::Capture(volume) => self.capture(volume).await,
            Request::Renew(volume, export) => {
                self.tell_all(volume, |all| Chore::Renew(export, all)).await.map(done)
            }
            Request::Release(volume, export) => {
                self.tell_all(volume, |all| Chore::Forget(export, all)).await.map(done)
            }
            Request::Read(cursor, partitions) => self.read_chunks(cursor, partitions).await,
            Request::Begin { backup, spec, owner, past, split_bytes } => {
                let volume = self.begin_restore(backup, (*spec, split_bytes), owner, past).await?;
                let replicas = self.metadata.view().size().replicas(volume.limits.replicas);
                Ok(Answer::Begun { volume: volume.id, replicas })
            }
            Request::Load { backup, volume, chunks } => {
                self.load_chunks(backup, volume, chunks).await.map(done)
            }
            Request::AddUsers(users) => self.add_users(users).await.map(done),
            Request::AddGrants { backup, volume, grants } => {
                self.add_grants(backup, volume, &grants).await.map(done)
            }
            Request::Finish(volumes) => {
                admin::commit(&self.metadata, Change::FinishRestore(volumes)).await.map(done)
            }
        }
    }
}

/// Repeats a call on a partition until it is answered, for up to [`PARTITION_TIME`].
async fn retry(
    volume: &Volume,
    id: PartitionId,
    attempt: impl Fn(RequestOptions) -> Pending<Bytes>,
) -> Result<Reply, Failure> {
    let attempt = || attempt(RequestOptions::new().timeout(ATTEMPT_TIME));
    match Deadline::after(PARTITION_TIME).retry(attempt).await {
        Ok(reply) => format::decode(&reply).map_err(|error| Failure::new(Code::Other, error)),
        Err(error) => {
            let why = error.map_or("it does not answer".to_owned(), |error| error.to_string());
            let name = &volume.settings.name;
            refuse(Code::NoLeader, format!("partition {id} of volume {name}: {why}"))
        }
    }
}
