//! The callers that wait for commands in a replica's log.
//!
//! A caller goes to the state machine together with its entry, and is answered from there. A caller
//! is known only by the index of its entry, and another leader may put a different entry at that
//! index. So when the replica can no longer be sure of applying the caller's own entry, it
//! *abandons* the caller, who is told that the outcome is unknown. A retry is then safe only with a
//! request id (thesis §6.3, and [`crate::requests`]).

use std::collections::VecDeque;

use super::Group;
use crate::context::Context;
use crate::output::Event;
use crate::{CallerId, Index};

/// The waiting callers, in order of their entries' indexes. The queue is boxed so that an idle
/// replica pays only for a pointer.
#[derive(Debug, Default)]
#[expect(clippy::box_collection)]
pub(super) struct Callers(Option<Box<VecDeque<(Index, CallerId)>>>);

impl Callers {
    pub(super) fn push(&mut self, index: Index, caller: CallerId) {
        self.0.get_or_insert_default().push_back((index, caller));
    }

    /// Removes and returns the callers of the entries up to `last`.
    pub(super) fn take_through(&mut self, last: Index) -> Vec<(Index, CallerId)> {
        let Some(queue) = &mut self.0 else {
            return Vec::new();
        };
        queue.drain(..queue.partition_point(|(index, _)| *index <= last)).collect()
    }

    pub(super) fn shrink(&mut self) {
        self.0.take_if(|queue| queue.is_empty());
    }
}

impl Group {
    /// Gives up on the callers whose entry's index passes `test`. The host tells them that the
    /// outcome is unknown.
    pub(super) fn abandon(&mut self, context: &mut Context, test: impl Fn(Index) -> bool) {
        let Some(queue) = &mut self.callers.0 else {
            return;
        };
        let lost = queue.iter().filter(|(index, _)| test(*index));
        let lost: Vec<_> = lost.map(|(_, caller)| *caller).collect();
        if !lost.is_empty() {
            queue.retain(|(index, _)| !test(*index));
            context.emit(self.id, Event::Abandoned(lost));
        }
    }
}
