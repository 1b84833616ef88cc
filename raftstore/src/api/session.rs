//! The handle of a session.

use std::fmt::Debug;
use std::sync::Arc;

use bytes::Bytes;
use consensus::{Index, SessionId};

use super::{Pending, Promise};

/// A stream of commands to one partition, which apply **once, in order and without holes**. Open one with
/// [`Partition::session`](crate::Partition::session).
///
/// The session numbers its commands, and sends them again until they are answered. It follows the
/// partition through leader changes and moves. You may submit many commands before you await any.
///
/// If a command is not applied, no later one is. The session has then ended, and the later commands fail
/// with [`SessionEnded`](crate::Error::SessionEnded). That happens when a command is refused as too large
/// or as overloaded, and when the partition cannot be reached for the
/// [session timeout](crate::Config::session_timeout). Only then can a command's outcome be unknown.
///
/// The session stays open while this value lives, even if it submits nothing. Dropping it closes the
/// session in the background, once its commands have been answered.
#[derive(Debug)]
pub struct Session {
    id: SessionId,
    end: Box<dyn SessionEnd>,
    /// Keeps the server running.
    _server: Arc<dyn Debug + Send + Sync>,
}

/// The client's end of a session, as its handle sees it.
pub(crate) trait SessionEnd: Debug + Send + Sync {
    fn submit(&self, command: Bytes) -> Pending<Bytes>;

    fn submit_indexed(&self, command: Bytes) -> Pending<(Index, Bytes)>;

    /// Takes no more commands, and closes the session once those so far are answered.
    fn close(&self, promise: Option<Promise<()>>);
}

impl Session {
    pub(crate) fn new(
        id: SessionId,
        end: Box<dyn SessionEnd>,
        _server: Arc<dyn Debug + Send + Sync>,
    ) -> Self {
        Self { id, end, _server }
    }

    /// The id that the state machine sees in [`Command::session`](crate::Command::session).
    pub fn id(&self) -> SessionId {
        self.id
    }

    /// Queues a command behind those submitted before, and resolves to the state machine's reply.
    pub fn submit(&self, command: Bytes) -> Pending<Bytes> {
        self.end.submit(command)
    }

    /// Works like [`submit`](Self::submit), and also gives an index for
    /// [`wait_applied`](crate::Partition::wait_applied).
    pub fn submit_indexed(&self, command: Bytes) -> Pending<(Index, Bytes)> {
        self.end.submit_indexed(command)
    }

    /// Ends the session once its commands have been answered, and resolves when the state machine has
    /// been [told](crate::StateMachine::on_session_end).
    pub fn close(self) -> Pending<()> {
        let (promise, pending) = Pending::new();
        self.end.close(Some(promise));
        pending
    }

    /// Takes no more commands, and closes the session in the background.
    pub(crate) fn refuse_more(&self) {
        self.end.close(None);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.refuse_more();
    }
}
