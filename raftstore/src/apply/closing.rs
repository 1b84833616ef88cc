//! A replica's last task, which ends its state machine and releases its partition.
//!
//! Unless the whole node is stopping, the replica's last writes to the log are durable before this task
//! runs. So a deletion destroys the machine's data only after the tombstone is safe.

use std::sync::Arc;

use super::Runner;
use super::runner::catch_failure;
use crate::api::{Error, Event, Promise};
use crate::node::input::ShutdownMode;
use crate::node::replica::Replica;
use crate::node::series::REPLICA_FAILURES;

/// Why a replica closes.
#[derive(Clone, Debug)]
pub(crate) enum CloseReason {
    /// The user has stopped the replica. An on-disk machine is flushed.
    Stop,
    /// The replica's data is dropped, and an on-disk machine is destroyed.
    Delete(Deletion),
    /// This replica has failed.
    Fail(Error),
    /// The node is shutting down. An on-disk machine is flushed only if the shutdown is graceful.
    ShutDown(ShutdownMode),
    /// The whole node has failed.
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
    /// The error that the replica's handles return once it has begun to close.
    pub(crate) fn error(&self) -> Error {
        match self {
            Self::Stop => Error::Stopped,
            Self::Delete(_) => Error::Removed,
            Self::ShutDown(_) => Error::ShutDown,
            Self::Fail(error) | Self::NodeFailed(error) => error.clone(),
        }
    }
}

/// Why a replica is closing, and the promise of whoever asked for that.
pub(crate) struct Closing {
    pub(crate) reason: CloseReason,
    pub(crate) promise: Option<Promise<()>>,
}

impl Closing {
    /// Ends the state machine, releases the partition, and reports the outcome. `runner` is `None` if
    /// the machine was never opened or has failed already.
    pub(super) fn close(self, replica: &Arc<Replica>, runner: Option<Runner>) {
        let result = runner.map_or(Ok(()), |runner| self.end_machine(replica, runner));
        replica.mark_ended(Error::ShutDown);
        // Release the partition before telling anyone, since whoever hears that the replica has closed
        // may open it again at once.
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

    /// Makes the last call on the state machine that the reason requires, and drops the machine.
    fn end_machine(&self, replica: &Replica, mut runner: Runner) -> Result<(), Error> {
        if let CloseReason::Fail(error) | CloseReason::NodeFailed(error) = &self.reason {
            runner.fail(replica, error);
            return Ok(());
        }
        catch_failure(move || {
            runner.wind_up(replica, &self.reason.error());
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
