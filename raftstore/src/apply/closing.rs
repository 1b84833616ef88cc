//! A replica's last task. Its log's last writes, a tombstone included, are durable before it runs.

use std::sync::Arc;

use super::Runner;
use super::runner::contain;
use crate::api::{Error, Event, Promise};
use crate::node::input::ShutdownMode;
use crate::node::replica::Replica;
use crate::node::series::REPLICA_FAILURES;

/// Why a replica closes.
#[derive(Clone, Debug)]
pub(crate) enum CloseReason {
    Stop,
    Delete(Deletion),
    Fail(Error),
    ShutDown(ShutdownMode),
    NodeFailed(Error),
}

/// Why a replica's data is dropped.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Deletion {
    #[error("its removal from the partition has committed")]
    Removed,
    #[error("the program that embeds the library asked for that")]
    Asked,
}

impl CloseReason {
    /// What the replica's handles say from then on.
    pub(crate) fn error(&self) -> Error {
        match self {
            Self::Stop => Error::Stopped,
            Self::Delete(_) => Error::Removed,
            Self::ShutDown(_) => Error::ShutDown,
            Self::Fail(error) | Self::NodeFailed(error) => error.clone(),
        }
    }
}

pub(crate) struct Closing {
    pub(crate) reason: CloseReason,
    pub(crate) promise: Option<Promise<()>>,
}

impl Closing {
    pub(super) fn close(self, replica: &Arc<Replica>, runner: Option<Runner>) {
        let result = runner.map_or(Ok(()), |runner| self.end_machine(replica, runner));
        replica.mark_ended(Error::ShutDown);
        // Whoever hears of the end may open the partition again at once.
        replica.node.registry.release(replica.id);
        let partition = replica.id;
        let failure = match self.reason {
            CloseReason::Fail(error) => Some(error),
            CloseReason::Delete(reason) => {
                tracing::info!(%partition, "deleted this node's replica: {reason}");
                replica.node.publish(Event::Removed { partition });
                result.clone().err()
            }
            CloseReason::Stop | CloseReason::ShutDown(_) | CloseReason::NodeFailed(_) => {
                result.clone().err()
            }
        };
        if let Some(error) = failure {
            metrics::counter!(REPLICA_FAILURES).increment(1);
            tracing::error!(%partition, "{}", error.to_string().escape_debug());
            replica.node.publish(Event::Fatal { partition: Some(partition), error });
        }
        if let Some(promise) = self.promise {
            promise.settle(result);
        }
    }

    fn end_machine(&self, replica: &Replica, mut runner: Runner) -> Result<(), Error> {
        if let CloseReason::Fail(error) | CloseReason::NodeFailed(error) = &self.reason {
            runner.fail(error);
            return Ok(());
        }
        contain(move || {
            runner.thaw();
            match self.reason {
                CloseReason::Delete(_) => runner.destroy(),
                CloseReason::Stop | CloseReason::ShutDown(ShutdownMode::Graceful)
                    if runner.on_disk =>
                {
                    runner.flush(replica.applied.get())
                }
                _ => Ok(()),
            }
        })
    }
}
