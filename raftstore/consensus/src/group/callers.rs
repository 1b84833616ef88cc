//! Who waits for the proposals in a replica's log.
//!
//! A caller goes to the state machine together with its entry. If the replica can no longer tell
//! whether that entry is the caller's, the caller is told that the outcome is unknown.

use std::collections::VecDeque;

use super::Group;
use crate::context::Context;
use crate::output::Event;
use crate::{CallerId, Index};

/// In order of index. The queue is boxed so that an idle replica pays only for a pointer.
#[derive(Debug, Default)]
#[expect(clippy::box_collection)]
pub(super) struct Callers(Option<Box<VecDeque<(Index, CallerId)>>>);

impl Callers {
    pub(super) fn push(&mut self, index: Index, caller: CallerId) {
        self.0.get_or_insert_default().push_back((index, caller));
    }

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
    /// Gives up on the callers whose entry's index passes `test`.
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
