//! The spaces in which a partition's kept replies lie: one *annex* for each [`Period`].
//!
//! Replies have random keys, are hardly ever read, and all those of a period go together. Among a partition's other
//! records, every merge would rewrite them, and each would need a mark of its removal. An annex is dropped as a dead
//! space is, by whole tables. Annexes lie after all other spaces, the newest first, so flushed tables end before the
//! older ones and are merged without them.
//!
//! A partition's record in the directory lists its annexes, so they are durable together with its index.

use std::collections::BTreeMap;
use std::ops::Range;

use itertools::chain;
use serde::{Deserialize, Serialize};

use super::records::{Key, SPACE_BYTES, SpaceId};
use crate::store::{Period, Table};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Annex {
    pub(super) space: SpaceId,
    /// The bytes of the keys and values that were written to it, which are garbage once it is dropped.
    pub(super) bytes: u64,
}

/// The annexes of one partition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Annexes(BTreeMap<Period, Annex>);

impl Annexes {
    pub(super) fn all(&self) -> impl Iterator<Item = Annex> {
        self.0.values().copied()
    }

    pub(super) fn space(&self, period: Period) -> Option<SpaceId> {
        self.0.get(&period).map(|annex| annex.space)
    }

    /// Counts a record of so many bytes, and returns the space that it goes to. `begin` makes a new one.
    pub(super) fn admit(
        &mut self,
        period: Period,
        bytes: usize,
        begin: impl FnOnce() -> SpaceId,
    ) -> SpaceId {
        let annex = self.0.entry(period).or_insert_with(|| Annex { space: begin(), bytes: 0 });
        annex.bytes += bytes as u64;
        annex.space
    }

    pub(super) fn remove(&mut self, period: Period) {
        self.0.remove(&period);
    }

    /// Those that `later` no longer has.
    pub(super) fn dropped_by(&self, later: &Self) -> impl Iterator<Item = Annex> {
        let is_gone = |(period, own): &(&Period, &Annex)| later.space(**period) != Some(own.space);
        self.0.iter().filter(is_gone).map(|(_, annex)| *annex)
    }

    /// Where the records lie that a range of the partition's own space stands for, in order.
    pub(super) fn ranges(&self, range: Range<Key>) -> Vec<Range<Key>> {
        let table = SpaceId::of(&range.start).table(Table::KeptReplies);
        let replies = table.start.max(range.start.clone())..table.end.min(range.end.clone());
        if self.0.is_empty() || replies.is_empty() {
            return vec![range];
        }
        let annexes =
            self.all().map(|it| it.space.moved(&replies.start)..it.space.moved(&replies.end));
        let ranges =
            chain!([range.start..replies.end.clone()], annexes, [replies.end.clone()..range.end]);
        ranges.filter(|range| !range.is_empty()).collect()
    }
}

/// The period of a full key, if it belongs in an annex.
pub(super) fn period_of(key: &[u8]) -> Option<Period> {
    Period::of_record(&key[SPACE_BYTES..])
}
