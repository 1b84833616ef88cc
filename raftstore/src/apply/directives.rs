//! Applies the entries that carry a [`Directive`]: those of sessions, and those that start a verification.

use std::ops::Range;

use bytes::Bytes;
use consensus::{SessionId, Turn};

use super::Runner;
use super::machine::Step;
use super::runner::catch_failure;
use crate::api::{BoxError, Command, Error, Logged, Snapshot};
use crate::format::archive;
use crate::format::directive::Directive;
use crate::format::stored::StoredMembership;

impl Runner {
    /// Adds a session's next command to the batch. Anything else first applies the commands gathered so
    /// far, which keeps the log's order. The entry's data is at `span` of `buffer`.
    #[inline]
    pub(super) fn admit_directive(
        &mut self,
        step: &mut Step<'_>,
        logged: Logged,
        directive: Directive,
        (buffer, span): (&Bytes, Range<usize>),
    ) -> Result<(), BoxError> {
        let mut turn = Turn::Ended;
        if let Directive::Command { session, sequence, answered } = directive {
            let heard = (logged.position.term, logged.clock);
            turn = self.extras().sessions.admit(session, heard, answered, sequence);
            if turn == Turn::Next {
                step.scratch.commands.push(logged, buffer, span);
                step.scratch.commands.last().set_session(session);
                return Ok(());
            }
        }
        self.apply_commands(step)?;
        let outcome = self.obey(step, logged, directive, turn)?;
        step.scratch.outcomes.push((logged.position.index, outcome));
        Ok(())
    }

    /// Carries out a directive that gives the machine no command, and returns its caller's result. `turn`
    /// is the reason why a session's command is skipped.
    #[cold]
    fn obey(
        &mut self,
        step: &mut Step<'_>,
        logged: Logged,
        directive: Directive,
        turn: Turn,
    ) -> Result<Result<Bytes, Error>, BoxError> {
        let (index, heard) = (logged.position.index, (logged.position.term, logged.clock));
        let done_or = |is_done: bool, error| is_done.then(Bytes::new).ok_or(error);
        Ok(match directive {
            Directive::Open { timeout_ms } => {
                let is_open = self.extras().sessions.open(SessionId(index.0), timeout_ms, heard);
                done_or(is_open, Error::TooManySessions)
            }
            Directive::Command { session, sequence, .. } => match turn {
                Turn::Repeat => {
                    self.extras().sessions.reply(session, sequence).ok_or(Error::ReplyLost)
                }
                Turn::Early => Err(Error::Busy),
                Turn::Next | Turn::Ended => Err(Error::session_expired()),
            },
            Directive::Renew { session, answered } => {
                let is_alive = self.extras().sessions.renew(session, heard, answered);
                done_or(is_alive, Error::session_expired())
            }
            Directive::Close { session } => {
                if self.extras().sessions.close(session) {
                    self.machine
                        .on_session_end(session, &Command::logged(logged, Bytes::new(), 0..0))?;
                }
                Ok(Bytes::new())
            }
            Directive::Verify => {
                // An on-disk machine may freeze only what has been staged.
                if step.replica.applied.get() < index - 1 {
                    self.conclude(step, index - 1, true)?;
                }
                let replica = step.replica;
                if replica.node.digests.has_place(replica.id) {
                    // Every replica would fail alike, so a failure here only leaves them unchecked.
                    let view = catch_failure(|| self.machine.digest())
                        .unwrap_or_else(|error| Some(Snapshot::failing(error.into())));
                    let Some(view) = view else {
                        return Ok(Err(Error::NoDigest));
                    };
                    replica.node.keep_digest(replica.id, index, view);
                }
                // The reply is no part of the state, so it may depend on what this replica knows.
                let members = StoredMembership::from(&*replica.view.lock().membership);
                Ok(archive::encode(&members).into())
            }
        })
    }
}
