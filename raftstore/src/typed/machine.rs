//! The [`TypedMachine`] trait, and the state machine that each such type is.

use std::any::type_name;
use std::io::Read;
use std::time::Duration;

use bytes::Bytes;
use consensus::SessionId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec;
use crate::api::{BoxError, Command, Snapshot, StateMachine};

/// The query to which a typed machine answers its [name](TypedMachine::name).
pub(super) const WHICH_MACHINE: &[u8] = b"which typed machine?";
const NOT_TYPED: &str = "refused: this partition takes only the commands of `RaftServer::typed`";

/// A state machine that lives in memory, and whose commands, replies and state are serde types. Every
/// `TypedMachine` is a [`StateMachine`], and its snapshot is the value itself. Reach it through
/// [`RaftServer::typed`](crate::RaftServer::typed).
///
/// Commands stay in logs, and the state in snapshots, so later programs must be able to decode both. A
/// replica that cannot decode one stops, and loses nothing.
pub trait TypedMachine: Serialize + DeserializeOwned + Send + 'static {
    /// What is submitted to the machine.
    type Command: Serialize + DeserializeOwned;
    /// What the machine answers.
    type Reply: Serialize + DeserializeOwned + Send;

    /// Applies a committed command. The result must depend only on the state and the arguments. `entry` has
    /// the command's index, time and session. To refuse a command, say so in the reply.
    fn apply(&mut self, command: Self::Command, entry: &Command) -> Self::Reply;

    /// Answers a command that changes nothing, for [`Typed::query`](crate::Typed::query). Return `None` for
    /// any other, as the default does for all.
    fn query(&self, command: Self::Command) -> Option<Self::Reply> {
        let _ = command;
        None
    }

    /// See [`StateMachine::next_wake`].
    fn next_wake(&self) -> Option<Duration> {
        None
    }

    /// See [`StateMachine::on_tick`].
    fn on_tick(&mut self, tick: &Command) {
        let _ = tick;
    }

    /// See [`StateMachine::on_session_end`].
    fn on_session_end(&mut self, session: SessionId, entry: &Command) {
        let _ = (session, entry);
    }

    /// Returns what is compared when the replicas are [verified](crate::Partition::verify), which by default
    /// is the whole state. The order within a map does not count. The order of a `HashSet` does, and differs
    /// between replicas, so use a `BTreeSet` or sort it here.
    fn compared(&self) -> impl Serialize {
        self
    }

    /// The name by which a handle checks that a partition runs this machine. It is never stored. The default
    /// is the type's whole path, so give a fixed name if nodes may differ in that, as they do during an
    /// upgrade that moves the type.
    fn name() -> &'static str {
        type_name::<Self>()
    }
}

fn undecodable<M: TypedMachine>(what: &str, cause: impl std::fmt::Display) -> BoxError {
    let advice = "run a program whose types can still decode it";
    format!("a `{}` cannot decode {what}: {advice}. The cause: {cause}", M::name()).into()
}

impl<M: TypedMachine> StateMachine for M {
    fn apply(&mut self, entry: &Command) -> Result<Bytes, BoxError> {
        let Some(command) = codec::decode(entry.data()) else {
            return Ok(NOT_TYPED.into());
        };
        // To skip the command would lose a write that other replicas may have applied.
        let command = command.map_err(|cause| undecodable::<M>("a command of its log", cause))?;
        let reply = codec::encode_reply(&TypedMachine::apply(self, command, entry));
        Ok(reply.unwrap_or_else(|cause| {
            tracing::error!("the reply of a `{}` cannot be sent: {cause}", M::name());
            codec::no_reply()
        }))
    }

    fn query(&self, query: &[u8]) -> Result<Bytes, BoxError> {
        if query == WHICH_MACHINE {
            return Ok(M::name().into());
        }
        let reply = TypedMachine::query(self, codec::decode(query).ok_or(NOT_TYPED)??);
        codec::encode_reply(
            &reply.ok_or("`TypedMachine::query` does not answer this command: submit it")?,
        )
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        let unfit = |cause| format!("a `{}` would not be restored: {cause}", M::name());
        let state = codec::encode_state(self);
        Ok(state.map_or_else(|cause| Snapshot::failing(unfit(cause).into()), Snapshot::from))
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
        let state = ciborium::from_reader(snapshot);
        *self = state.map_err(|cause| undecodable::<M>("its snapshot", cause))?;
        Ok(())
    }

    fn digest(&mut self) -> Result<Option<Snapshot>, BoxError> {
        Ok(Some(codec::encode_canonically(&self.compared())?.into()))
    }

    fn next_wake(&self) -> Option<Duration> {
        TypedMachine::next_wake(self)
    }

    fn on_tick(&mut self, tick: &Command) -> Result<(), BoxError> {
        TypedMachine::on_tick(self, tick);
        Ok(())
    }

    fn on_session_end(&mut self, session: SessionId, entry: &Command) -> Result<(), BoxError> {
        TypedMachine::on_session_end(self, session, entry);
        Ok(())
    }
}
