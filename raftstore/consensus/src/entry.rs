//! What a log holds.

use std::sync::Arc;

use bytes::Bytes;

use crate::{Membership, RequestId, Term};

/// One entry of a log. Its index is implied by where it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The term of the leader that made it.
    pub term: Term,
    /// What it carries.
    pub payload: Payload,
}

/// What an entry carries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Payload {
    /// A new leader's first entry, which commits those of earlier terms.
    Noop,
    /// A membership, in force on a replica from the moment that its log holds it.
    Membership(Arc<Membership>),
    /// Work for the state machine.
    Command(Command),
}

/// Work for the state machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command {
    /// The leader's wall clock when it took the command: the only time that apply may know.
    pub time: Timestamp,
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
                Payload::Noop => 0,
                Payload::Membership(membership) => size_of_val(membership.members()),
                Payload::Command(command) => command.data.len(),
            }
    }
}
