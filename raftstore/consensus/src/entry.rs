//! What a log holds.

use std::sync::Arc;

use bytes::Bytes;

use crate::{Elapsed, Membership, RequestId, Term};

/// One entry of a log. Its index is implied by where it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The term of the leader that made it.
    pub term: Term,
    /// The partition clock when the leader made it.
    pub clock: Elapsed,
    /// What it carries.
    pub payload: Payload,
}

/// What an entry carries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Payload {
    /// Nothing but the time, here by the leader's wall clock. A new leader's first entry is a tick,
    /// which commits the entries of earlier terms. Later ones wake the state machine.
    Tick(Timestamp),
    /// A membership, in force on a replica from the moment that its log holds it.
    Membership(Arc<Membership>),
    /// Work for the state machine.
    Command(Command),
}

/// Work for the state machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command {
    /// The leader's wall clock when it took the command. Nothing may expire by it.
    pub time: Timestamp,
    /// Makes a repeat of this command harmless.
    pub request: Option<RequestId>,
    /// The user's bytes.
    pub data: Bytes,
}

/// A command that no leader has taken yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proposal {
    /// Makes a repeat of this command harmless.
    pub request: Option<RequestId>,
    /// The user's bytes.
    pub data: Bytes,
}

/// Milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(pub u64);

impl Entry {
    /// What the entry counts for in a budget: its bytes and their bookkeeping.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + match &self.payload {
                Payload::Tick(_) => 0,
                Payload::Membership(membership) => size_of_val(membership.members()),
                Payload::Command(command) => command.data.len(),
            }
    }
}
