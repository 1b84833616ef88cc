//! The entries of a log, and the proposals that become entries.
//!
//! Besides Raft's term and command, every entry carries a reading of the [partition
//! clock](crate::clock), so that all replicas see the same time when they apply it.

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
    /// An entry that carries only the time, here by the leader's wall clock. A leader's first entry
    /// is a tick, whose commit also commits the entries of earlier terms. Later ticks wake the
    /// state machine.
    Tick(Timestamp),
    /// A membership, in force on a replica from the moment that its log holds it.
    Membership(Arc<Membership>),
    /// A user's command for the state machine.
    Command(Command),
}

/// A user's command for the state machine, as a leader has put it in the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command {
    /// The leader's wall clock when it took the command. Wall clocks can jump, so nothing may
    /// expire by it.
    pub time: Timestamp,
    /// The id by which a repeat of this command is recognised and skipped, if the user gave one.
    pub request: Option<RequestId>,
    /// The user's bytes.
    pub data: Bytes,
}

/// A command that no leader has taken yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proposal {
    /// The id by which a repeat of this command is recognised and skipped, if the user gave one.
    pub request: Option<RequestId>,
    /// The user's bytes.
    pub data: Bytes,
}

/// A reading of a wall clock, in milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(pub u64);

impl Entry {
    /// The bytes that the entry counts for in a budget: its payload, and the size of the struct
    /// itself.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + match &self.payload {
                Payload::Tick(_) => 0,
                Payload::Membership(membership) => size_of_val(membership.members()),
                Payload::Command(command) => command.data.len(),
            }
    }
}
