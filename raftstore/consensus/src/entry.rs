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
    /// What the command carries besides the user's bytes.
    pub label: Option<Label>,
    /// The user's bytes.
    pub data: Bytes,
}

/// A command that no leader has taken yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proposal {
    /// What the command carries besides the user's bytes.
    pub label: Option<Label>,
    /// The user's bytes.
    pub data: Bytes,
}

/// Sixteen bytes that travel with a command, and that the runtime reads when it applies the command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// What the bytes mean.
    pub kind: LabelKind,
    /// The bytes, which Raft never looks at.
    pub bytes: [u8; Self::BYTES],
}

/// What a [`Label`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LabelKind {
    /// A [`RequestId`], by which a repeat of the command is recognised and skipped.
    Request,
    /// An instruction of the runtime's own, such as the command's place in a session.
    Directive,
}

impl Label {
    /// The size of every label.
    pub const BYTES: usize = 16;

    /// The request id, if the label is one.
    pub fn request(self) -> Option<RequestId> {
        (self.kind == LabelKind::Request).then_some(RequestId(self.bytes))
    }
}

impl From<RequestId> for Label {
    fn from(RequestId(bytes): RequestId) -> Self {
        Self { kind: LabelKind::Request, bytes }
    }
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
