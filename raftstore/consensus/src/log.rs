//! A replica's log, as far as it is in memory: a *summary*, and a cache of the newest entries.
//!
//! The summary holds the index at which each term starts, and the memberships. It is enough for
//! Raft's log check and for elections, so neither reads the disk. The entries themselves are stored
//! by the host. The log records what the host has yet to be given, and [`Log::take_writes`] hands
//! that over.
//!
//! The log holds the entries after `compacted` up to `last`, and `durable <= written <= last`. An
//! entry is evicted from the cache only once it is durable, so every entry is in the cache or can
//! be fetched.

use std::sync::{Arc, LazyLock};

use smallvec::SmallVec;

use crate::cache::Cache;
use crate::{
    Entry, Index, Membership, Payload, Position, SnapshotMeta, TaggedPosition, Term, TermTag, Write,
};

/// The membership of a log that has never held one.
static NOBODY: LazyLock<Arc<Membership>> = LazyLock::new(Arc::default);

/// The summary keeps the starts of this many compacted terms, so that a replica which comes back
/// can be shown where its log diverges from this one.
const COMPACTED_TERMS_KEPT: usize = 8;

/// One replica's log.
///
/// The summary is stored inline while it is short: with thousands of groups, every pointer that a
/// message has to follow is a cache miss.
#[derive(Debug)]
pub(crate) struct Log {
    /// The index before the first entry. Its term is still known, for the log check of the entry
    /// after it.
    compacted: Index,
    last: Index,
    /// The first position of each term, in order. The first of them is at or before `compacted`.
    terms: SmallVec<[TaggedPosition; 2]>,
    /// Each membership with its index, in order. The first is at or before `compacted`, and has no
    /// members in a log that has never held a membership.
    memberships: SmallVec<[(Index, Arc<Membership>); 1]>,
    /// The newest entries, which end at `last`.
    cache: Cache,
    /// The host has been given the entries up to here to write.
    written: Index,
    /// The host has reported the entries up to here as synced.
    durable: Index,
    /// `compacted` has moved since the host was last told.
    compaction_pending: bool,
    /// A truncation or an install that the host has not been given.
    rewrite: Option<Box<Write>>,
    /// Whether `terms` or `memberships` differ from what the host was last given.
    summary_changed: bool,
}

impl Log {
    /// Opens the log of a stored replica. With no summary and both indexes 0, the log is empty.
    pub(crate) fn new(
        terms: Vec<TaggedPosition>,
        memberships: Vec<(Index, Arc<Membership>)>,
        compacted: Index,
        last: Index,
    ) -> Self {
        let start = terms.is_empty().then(TaggedPosition::default);
        let nobody = (compacted == Index(0)).then(|| (Index(0), Arc::clone(&NOBODY)));
        let mut log = Self {
            compacted,
            last,
            terms: start.into_iter().chain(terms).collect(),
            memberships: nobody.into_iter().chain(memberships).collect(),
            cache: Cache::default(),
            written: last,
            durable: last,
            compaction_pending: false,
            rewrite: None,
            summary_changed: false,
        };
        // The summary is written before the entries, so a crash can leave it ahead of them.
        log.trim_summary();
        log.forget_compacted();
        log
    }

    /// Gives a log that has just been opened its `newest` entries, which saves fetching them.
    pub(crate) fn cache_stored(&mut self, newest: Vec<Entry>) {
        self.cache = newest.into();
    }

    pub(crate) fn compacted(&self) -> Index {
        self.compacted
    }

    pub(crate) fn last(&self) -> Index {
        self.last
    }

    pub(crate) fn durable(&self) -> Index {
        self.durable
    }

    pub(crate) fn cache_bytes(&self) -> usize {
        self.cache.weight()
    }

    pub(crate) fn prefetch(&self) {
        self.cache.prefetch();
    }

    /// The index of the oldest cached entry, or `last + 1` if the cache is empty.
    pub(crate) fn first_cached(&self) -> Index {
        self.last + 1 - self.cache.len() as u64
    }

    /// The term of the entry at `index`, or `None` unless the index is from `compacted` to `last`.
    pub(crate) fn term_at(&self, index: Index) -> Option<Term> {
        Some(self.term_start(index)?.position.term)
    }

    fn term_start(&self, index: Index) -> Option<&TaggedPosition> {
        let start = self.terms.iter().rfind(|start| start.position.index <= index)?;
        (self.compacted..=self.last).contains(&index).then_some(start)
    }

    /// The position of the entry at `index`. Panics unless the index is from `compacted` to `last`.
    pub(crate) fn position(&self, index: Index) -> Position {
        self.tagged_position(index).position
    }

    /// Like [`position`](Self::position), with the tag of the entry's term.
    pub(crate) fn tagged_position(&self, index: Index) -> TaggedPosition {
        let start = self.term_start(index).expect("the index is in the log");
        TaggedPosition { position: Position { index, ..start.position }, tag: start.tag }
    }

    pub(crate) fn last_position(&self) -> Position {
        self.position(self.last)
    }

    /// Raft's log check: whether this log has an entry at that index with that term, and the term's
    /// tags do not differ.
    pub(crate) fn contains(&self, entry: TaggedPosition) -> bool {
        self.term_start(entry.position.index).is_some_and(|start| {
            start.position.term == entry.position.term && !start.tag.differs_from(entry.tag)
        })
    }

    /// The first index of this log's *twin* of the term of `other`, if it has one. A twin has the
    /// same term number but another tag, so a different leadership made its entries.
    pub(crate) fn start_of_twin_term(&self, other: TaggedPosition) -> Option<Index> {
        let start = self.terms.iter().rfind(|start| start.position.term == other.position.term)?;
        start.tag.differs_from(other.tag).then_some(start.position.index)
    }

    /// An index at which this log is sure to differ from any log that holds `other`. `None` means
    /// only that the summary proves no difference.
    pub(crate) fn sure_difference(&self, other: TaggedPosition) -> Option<Index> {
        let Position { term, index } = other.position;
        let differs_there = match self.terms.iter().rfind(|start| start.position.index <= index) {
            Some(start) => index <= self.last && start.position.term != term,
            // The entry's term has been forgotten. Terms only grow along a log, so it was no later
            // than the oldest term that is still known.
            None => term > self.terms[0].position.term,
        };
        self.start_of_twin_term(other).into_iter().chain(differs_there.then_some(index)).min()
    }

    /// The first index and the last position of each term in the summary, as far as `through`.
    pub(crate) fn spans(&self, through: Index) -> impl Iterator<Item = (Index, TaggedPosition)> {
        let ends = self.terms.iter().skip(1).map(|next| next.position.index - 1).chain([through]);
        let known = self.terms.iter().zip(ends);
        known.filter(move |(start, _)| (Index(1)..=through).contains(&start.position.index)).map(
            move |(start, end)| {
                let position = Position { index: end.min(through), ..start.position };
                (start.position.index, TaggedPosition { position, tag: start.tag })
            },
        )
    }

    /// The last entry here that a log could share if it ends at `other`: neither its index nor its
    /// term is higher. Returns `None` if that entry is compacted. Followers and leaders both use
    /// this to skip whole terms while they look for a match.
    pub(crate) fn last_possible_match(&self, other: Position) -> Option<Position> {
        let mut index = other.index.min(self.last);
        if let Some(too_new) = self.terms.iter().find(|start| start.position.term > other.term) {
            index = index.min(too_new.position.index - 1);
        }
        self.term_at(index).map(|term| Position { term, index })
    }

    /// The membership in force, with its index. That is the last one in the log, committed or not.
    pub(crate) fn latest_membership(&self) -> &(Index, Arc<Membership>) {
        self.memberships.last().expect("a log always has a membership")
    }

    pub(crate) fn membership(&self) -> &Arc<Membership> {
        &self.latest_membership().1
    }

    /// The membership that was in force at `index`, which must not be before `compacted`.
    pub(crate) fn membership_at(&self, index: Index) -> &Arc<Membership> {
        &self.membership_entry_at(index).1
    }

    /// Like [`membership_at`](Self::membership_at), with the index from which this log knows the
    /// membership to be in force.
    pub(crate) fn membership_entry_at(&self, index: Index) -> &(Index, Arc<Membership>) {
        let found = self.memberships.iter().rfind(|(at, _)| *at <= index);
        found.expect("the index is in the log")
    }

    /// The entries from `from` to `through`, which must be cached. It yields at least one, and
    /// stops after the entry that brings their weight to `max_bytes`.
    pub(crate) fn cached(
        &self,
        from: Index,
        through: Index,
        max_bytes: usize,
    ) -> impl Iterator<Item = &Entry> {
        let start = (from - self.first_cached()) as usize;
        let wanted = self.cache.range(start..=start + (through - from) as usize);
        let mut bytes = 0;
        wanted.take_while(move |entry| {
            let has_room = bytes == 0 || bytes < max_bytes;
            bytes += entry.weight();
            has_room
        })
    }

    /// The weight of the cached entries after `index`.
    pub(crate) fn weight_after(&self, index: Index) -> usize {
        self.cache.iter().rev().take((self.last - index) as usize).map(Entry::weight).sum()
    }

    /// Takes the entries up to `through` out of the cache. They must be durable.
    pub(crate) fn take_cached(&mut self, through: Index) -> Vec<Entry> {
        let count = through + 1 - self.first_cached();
        let mut entries = Vec::with_capacity(count as usize);
        self.cache.remove(..count as usize, |entry| entries.push(entry));
        entries
    }

    /// Adds an entry at the end, updates the summary, and returns the entry's index.
    pub(crate) fn push(&mut self, entry: Entry) -> Index {
        self.last = self.last + 1;
        if self.terms.last().is_none_or(|start| start.position.term != entry.term) {
            let position = Position { term: entry.term, index: self.last };
            self.terms.push(TaggedPosition { position, tag: TermTag::of_first(&entry) });
            self.summary_changed = true;
        }
        if let Payload::Membership(membership) = &entry.payload {
            self.memberships.push((self.last, membership.clone()));
            self.summary_changed = true;
        }
        self.cache.push(entry);
        self.last
    }

    /// Adds an entry that a lane has already given to the host.
    pub(crate) fn push_written(&mut self, entry: Entry) {
        self.written = self.push(entry);
    }

    /// Moves the end of the log to `last`, past commands that a lane has made durable and released.
    /// They are all of the log's last term, so the summary stays as it is.
    pub(crate) fn skip_to(&mut self, last: Index) {
        self.cache.remove(.., drop);
        (self.last, self.written, self.durable) = (last, last, last);
    }

    /// Whether the host has been given every entry.
    pub(crate) fn is_written(&self) -> bool {
        self.written == self.last
    }

    /// Whether the next write does more than add entries: it changes the summary, truncates or
    /// installs.
    pub(crate) fn has_structural_write(&self) -> bool {
        self.summary_changed || self.has_rewrite()
    }

    /// Drops the entries after `keep`.
    pub(crate) fn truncate(&mut self, keep: Index) {
        let kept = self.cache.len().saturating_sub((self.last - keep) as usize);
        self.cache.remove(kept.., drop);
        self.last = keep;
        self.durable = self.durable.min(keep);
        if keep < self.written {
            self.written = keep;
            self.rewrite = Some(Box::new(Write::Truncate(keep)));
        }
        self.trim_summary();
    }

    /// Replaces the whole log with a snapshot. The snapshot includes the entries up to `committed`,
    /// so those of them that were durable still count as durable. The rest does once the install
    /// has synced.
    pub(crate) fn install(&mut self, snapshot: SnapshotMeta, committed: Index) {
        let index = snapshot.position.index;
        let memberships = vec![(index, snapshot.membership.clone())];
        *self = Self {
            durable: self.durable.min(committed),
            summary_changed: true,
            ..Self::new(vec![snapshot.tagged_position()], memberships, index, index)
        };
        self.rewrite = Some(Box::new(Write::Install(snapshot)));
    }

    /// Forgets the entries up to `through`, and has the host drop them too.
    pub(crate) fn compact(&mut self, through: Index) {
        self.compacted = through;
        self.evict(through);
        self.compaction_pending = true;
    }

    /// Returns the write for a pending compaction, and only then shrinks the summary. A summary
    /// that is written before the compaction must describe the whole log, because a crash can come
    /// between the two.
    pub(crate) fn take_compaction(&mut self) -> Option<Write> {
        std::mem::take(&mut self.compaction_pending).then(|| {
            self.forget_compacted();
            Write::Compact(self.compacted)
        })
    }

    /// Drops the compacted part of the summary, except for the last few terms and the membership in
    /// force at `compacted`.
    fn forget_compacted(&mut self) {
        let through = self.compacted;
        let old_terms = self.terms.partition_point(|start| start.position.index <= through);
        self.terms.drain(..old_terms.saturating_sub(COMPACTED_TERMS_KEPT));
        let old_memberships = self.memberships.partition_point(|(at, _)| *at <= through);
        self.memberships.drain(..old_memberships - 1);
        self.terms.shrink_to_fit();
        self.memberships.shrink_to_fit();
    }

    /// Drops durable entries up to `through` from memory.
    pub(crate) fn evict(&mut self, through: Index) {
        let count = (through.min(self.durable) + 1).0.saturating_sub(self.first_cached().0);
        self.cache.remove(..count as usize, drop);
    }

    /// Gives an empty cache's memory back.
    pub(crate) fn shrink(&mut self) {
        self.cache.shrink();
    }

    pub(crate) fn terms(&self) -> &[TaggedPosition] {
        &self.terms
    }

    /// The memberships worth storing: all but the empty one that a new log starts under.
    pub(crate) fn memberships(&self) -> impl Iterator<Item = &(Index, Arc<Membership>)> {
        self.memberships.iter().filter(|(at, _)| *at > Index(0))
    }

    pub(crate) fn take_summary_changed(&mut self) -> bool {
        std::mem::take(&mut self.summary_changed)
    }

    pub(crate) fn has_rewrite(&self) -> bool {
        self.rewrite.is_some()
    }

    /// Returns the writes that bring the host's copy up to date, and counts them as written. A
    /// truncation or an install comes first, and then the unwritten entries.
    pub(crate) fn take_writes(&mut self) -> impl Iterator<Item = Write> {
        let first = std::mem::replace(&mut self.written, self.last) + 1;
        let unwritten = self.cache.range((first - self.first_cached()) as usize..);
        let appends = unwritten
            .zip(first.0..)
            .map(|(entry, index)| Write::Append(Index(index), entry.clone()));
        self.rewrite.take().map(|write| *write).into_iter().chain(appends)
    }

    pub(crate) fn mark_durable(&mut self, through: Index) {
        self.durable = self.durable.max(through);
    }

    /// Drops the terms and memberships that start after the end of the log.
    fn trim_summary(&mut self) {
        let before = self.terms.len() + self.memberships.len();
        self.terms.retain(|start| start.position.index <= self.last);
        self.memberships.retain(|(at, _)| *at <= self.last);
        self.summary_changed |= self.terms.len() + self.memberships.len() != before;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_of(terms: &[u64]) -> Log {
        let mut log = Log::new(Vec::new(), Vec::new(), Index(0), Index(0));
        for &term in terms {
            let payload = Payload::Tick(Default::default());
            log.push(Entry { term: Term(term), clock: Default::default(), payload });
        }
        log
    }

    fn at(term: u64, index: u64) -> Position {
        Position { term: Term(term), index: Index(index) }
    }

    #[test]
    fn a_conflict_skips_whole_terms() {
        let log = log_of(&[1, 2, 2, 5, 5, 5, 6]);
        assert_eq!(log.last_possible_match(at(4, 7)), Some(at(2, 3)));
        assert_eq!(log.last_possible_match(at(5, 5)), Some(at(5, 5)));
        assert_eq!(log.last_possible_match(at(9, 20)), Some(at(6, 7)));
    }

    #[test]
    fn a_match_below_the_compaction_point_is_unknown() {
        let mut log = log_of(&[1, 2, 2, 5]);
        log.take_writes().count();
        log.mark_durable(Index(4));
        log.compact(Index(3));
        assert_eq!(log.last_possible_match(at(2, 2)), None);
        assert_eq!(log.last_possible_match(at(1, 9)), None);
        assert_eq!(log.last_possible_match(at(2, 9)), Some(at(2, 3)));
    }

    #[test]
    fn a_summary_written_before_a_compaction_still_opens_the_longer_log() {
        let memberships = [1, 3].map(|index| (Index(index), Arc::default()));
        let mut log = Log::new(Vec::new(), memberships.into(), Index(2), Index(4));
        log.compact(Index(4));
        let summary = log.memberships().cloned().collect();
        let reopened = Log::new(log.terms().to_vec(), summary, Index(2), Index(4));
        assert_eq!(reopened.memberships().count(), 2);
        assert!(log.take_compaction().is_some());
        assert_eq!(log.memberships().count(), 1);
    }

    #[test]
    fn a_summary_ahead_of_the_entries_is_cut_and_written_again() {
        let terms = [at(0, 0), at(1, 1), at(3, 5)]
            .map(|position| TaggedPosition { position, ..TaggedPosition::default() });
        let mut log = Log::new(terms.into(), Vec::new(), Index(0), Index(4));
        assert_eq!(log.last_position(), at(1, 4));
        assert!(log.take_summary_changed());
    }
}
