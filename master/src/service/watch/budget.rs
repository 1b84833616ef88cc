//! Bounds the memory of the events that a node's watchers have yet to read.

use std::sync::Arc;

use crate::service::keys::{Answers, Charge};

/// While slow watchers hold all the memory, a page or an inbox has this weight or one key. Unless it has a large
/// value, it is then too small to be refused.
const SMALL_WEIGHT: usize = 4 << 10;

/// Memory that events share. It is asked for by the [weight](crate::state::kv::KeyChange::weight) of changes.
pub(super) struct EventBudget(Arc<Answers>);

impl EventBudget {
    pub(super) fn new(bytes: usize) -> Self {
        Self(Answers::new(bytes))
    }

    pub(super) fn has_room(&self, weight: usize) -> bool {
        self.0.has_room(bytes_for(weight))
    }

    /// The weight that a page or an inbox may have just now, which is `wanted` if there is room for that.
    pub(super) fn allowance(&self, wanted: usize) -> usize {
        if self.has_room(wanted) { wanted } else { SMALL_WEIGHT }
    }

    /// Takes the memory for changes of this weight, if there is room.
    pub(super) fn charge(&self, weight: usize) -> Option<Arc<Charge>> {
        let mut charge = self.0.charge();
        charge.set(bytes_for(weight)).ok().map(|()| charge.into())
    }
}

/// Each event is held both as it is and as text.
fn bytes_for(weight: usize) -> usize {
    weight * 7 / 3
}
