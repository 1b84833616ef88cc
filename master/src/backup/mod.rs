//! Backups: what one holds, its [file](mod@file), and a node's part in [taking](take) and [restoring](restore) one.
//!
//! The command drives both, by [requests](protocol) that are each small and safe to repeat through
//! any node. So no node keeps anything for it, but for a partition's leader while that is being read.

mod contents;
mod file;
mod floor;
mod protocol;
mod restore;
mod take;
#[cfg(test)]
mod tests;

use std::time::Duration;

use raftstore::{Bytes, Pending, RequestOptions};

use crate::admin::{Code, Failure};
use crate::deadline::Deadline;
use crate::format;
use crate::kv::Reply;
use crate::metadata::{Change, Volume};
use crate::node::Node;
pub(crate) use contents::{Blueprint, Piece, SavedGrant};
pub(crate) use file::{Frame, Header, Reader, Writer};
pub(crate) use floor::Past;
pub(crate) use protocol::{Answer, Catalog, Cursor, Listing, Request};

pub(crate) const ROUTE: &str = "/admin/backup";
/// A request or an answer ends with the piece that takes it to this weight.
pub(crate) const BATCH_BYTES: usize = 4 << 20;
pub(crate) const MAX_BATCH_ITEMS: usize = 1000;
pub(crate) const MAX_REQUEST_BYTES: usize = 16 << 20;
/// How long a request waits for a partition.
const PARTITION_TIME: Duration = Duration::from_secs(10);
/// How long one handle is given to find a leader. The replicas may have moved since it was taken.
const ATTEMPT_TIME: Duration = Duration::from_millis(500);

impl Node {
    /// A failure with [`Code::NoLeader`] or [`Code::OutcomeUnknown`] may pass.
    pub(crate) async fn serve_backup(&self, request: Request) -> Result<Answer, Failure> {
        let done = |()| Answer::Done;
        match request {
            Request::Catalog => self.catalog().await.map(Answer::Catalog),
            Request::Read(cursor) => self.read_pieces(cursor).await,
            Request::Begin { backup, blueprint, owner, past } => {
                let volume = self.begin_restore(backup, *blueprint, owner, past).await?;
                let replicas = self.metadata.view().size().replicas(volume.terms.replicas);
                Ok(Answer::Begun { volume: volume.id, replicas })
            }
            Request::Load { backup, volume, pieces } => {
                self.load_pieces(backup, volume, pieces).await.map(done)
            }
            Request::AddUsers(users) => self.add_users(users).await.map(done),
            Request::AddGrants { backup, volume, grants } => {
                self.add_grants(backup, volume, &grants).await.map(done)
            }
            Request::Finish(volumes) => self.commit(Change::FinishRestore(volumes)).await.map(done),
        }
    }
}

/// Repeats a call on a partition until it is answered.
async fn persist(
    volume: &Volume,
    slot: u32,
    attempt: impl Fn(RequestOptions) -> Pending<Bytes>,
) -> Result<Reply, Failure> {
    let deadline = Deadline::after(PARTITION_TIME);
    loop {
        let pending = attempt(RequestOptions::new().timeout(ATTEMPT_TIME));
        let why = match deadline.limit(pending).await {
            Some(Ok(reply)) => {
                return format::decode(&reply).map_err(|error| Failure::new(Code::Other, error));
            }
            Some(Err(error)) => error.to_string(),
            None => "it does not answer".to_owned(),
        };
        if !deadline.pause().await {
            let (id, name) = (volume.partition(slot), &volume.settings.name);
            return Code::NoLeader.refuse(format!("partition {id} of volume {name}: {why}"));
        }
    }
}
