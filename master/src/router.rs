//! Takes a request to the partition that owns its key, on whichever nodes that is.
//!
//! A request is tried again only while it is known not to have been applied, or if it is a read.
//! The metadata group is asked only about a volume that this node does not know, so data keeps
//! flowing while that group has no quorum.

use std::sync::Arc;

use raftstore::{Bytes, Error, RequestOptions};

use crate::deadline::Deadline;
use crate::format;
use crate::kv::{Query, Reply, Write};
use crate::metadata::{Volume, VolumeName};
use crate::node::Node;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation<'a> {
    Put(&'a [u8]),
    Delete,
    Get,
    /// Reads this node's replica if it has one, however far behind.
    StaleGet,
}

#[derive(Debug)]
pub(crate) enum RouteError {
    NoVolume,
    /// The volume is not known here, and the metadata group cannot say whether it exists.
    Unconfirmed,
    /// [`Error::OutcomeUnknown`] only for a write.
    Partition(Error),
}

impl Node {
    /// Carries out an operation on a key, and returns the bytes of its [`Reply`].
    pub(crate) async fn execute(
        &self,
        name: &VolumeName,
        key: &str,
        operation: Operation<'_>,
        deadline: Deadline,
    ) -> Result<Bytes, RouteError> {
        loop {
            // Each attempt looks again, since the last may have failed on a volume being deleted.
            let volume = self.volume(name, deadline).await?;
            let error = match self.attempt(&volume, key, operation, deadline).await {
                Ok(reply) if matches!(format::decode(&reply), Ok(Reply::WrongRoute)) => {
                    Error::NoLeader
                }
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            if !is_passing(&error) || !deadline.pause().await {
                return Err(RouteError::Partition(error));
            }
        }
    }

    async fn volume(
        &self,
        name: &VolumeName,
        deadline: Deadline,
    ) -> Result<Arc<Volume>, RouteError> {
        if let Some(volume) = self.metadata.view().volumes.get(name) {
            return Ok(Arc::clone(volume));
        }
        let view =
            self.metadata.current_view(deadline).await.map_err(|_| RouteError::Unconfirmed)?;
        view.volumes.get(name).cloned().ok_or(RouteError::NoVolume)
    }

    async fn attempt(
        &self,
        volume: &Volume,
        key: &str,
        operation: Operation<'_>,
        deadline: Deadline,
    ) -> Result<Bytes, Error> {
        let slot = volume.settings.shape.layout.slot_of(key, volume.partitions());
        let (partition, epoch) = (self.handle(volume, slot), volume.route_epoch);
        let options = RequestOptions::new().timeout(deadline.leader_wait());
        let submit = |write: Write| partition.submit_with(format::encode(&write).into(), options);
        let get = || format::encode(&Query::Get { epoch, key }).into();
        let pending = match operation {
            Operation::Put(value) => submit(Write::Put { epoch, key, value }),
            Operation::Delete => submit(Write::Delete { epoch, key }),
            Operation::StaleGet if let Some(local) = self.local_copy(volume, slot) => {
                local.query_local(get())
            }
            Operation::Get | Operation::StaleGet => partition.query_with(get(), options),
        };
        match (deadline.limit(pending).await.unwrap_or(Err(Error::OutcomeUnknown)), operation) {
            (Err(Error::OutcomeUnknown), Operation::Get | Operation::StaleGet) => {
                Err(Error::NoLeader)
            }
            (result, _) => result,
        }
    }
}

/// Whether the request was not applied, and failed on a partition that is starting, electing or
/// going away. An overloaded one is not tried again: that is for the client to pace.
fn is_passing(error: &Error) -> bool {
    matches!(
        error,
        Error::NoLeader
            | Error::UnknownPartition(_)
            | Error::Stopped
            | Error::Removed
            | Error::NotLocal
    )
}
