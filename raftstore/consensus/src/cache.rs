//! The newest entries of one log, which are kept in memory until they have been applied and sent.

use std::collections::VecDeque;
use std::ops::{Deref, RangeBounds};

use crate::Entry;

static NO_ENTRIES: VecDeque<Entry> = VecDeque::new();

/// A queue of entries that keeps their total [weight](Entry::weight). The queue is boxed so that an
/// idle replica pays only for a pointer.
#[derive(Debug, Default)]
pub(crate) struct Cache(Option<Box<Held>>);

#[derive(Debug, Default)]
struct Held {
    entries: VecDeque<Entry>,
    weight: usize,
}

impl Deref for Cache {
    type Target = VecDeque<Entry>;

    fn deref(&self) -> &VecDeque<Entry> {
        self.0.as_ref().map_or(&NO_ENTRIES, |held| &held.entries)
    }
}

impl From<Vec<Entry>> for Cache {
    fn from(entries: Vec<Entry>) -> Self {
        let weight = entries.iter().map(Entry::weight).sum();
        Self((!entries.is_empty()).then(|| Box::new(Held { entries: entries.into(), weight })))
    }
}

impl Cache {
    pub(crate) fn weight(&self) -> usize {
        self.0.as_ref().map_or(0, |held| held.weight)
    }

    pub(crate) fn push(&mut self, entry: Entry) {
        let held = self.0.get_or_insert_default();
        held.weight += entry.weight();
        held.entries.push_back(entry);
    }

    /// Removes the entries at these positions, and gives each to `take`.
    pub(crate) fn remove(
        &mut self,
        positions: impl RangeBounds<usize>,
        mut take: impl FnMut(Entry),
    ) {
        if let Some(held) = &mut self.0 {
            for entry in held.entries.drain(positions) {
                held.weight -= entry.weight();
                take(entry);
            }
        }
    }

    /// Gives the memory back, if there are no entries.
    pub(crate) fn shrink(&mut self) {
        self.0.take_if(|held| held.entries.is_empty());
    }

    pub(crate) fn prefetch(&self) {
        self.0.iter().for_each(|held| crate::prefetch::<Held>(held));
    }
}
