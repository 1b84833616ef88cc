//! The thread that writes memtables to the disk, and the calls by which spaces ask it to.
//!
//! It works in rounds: seal the memtable, write it out, and move every partition's durable index. So
//! any number of partitions, and of callers that wait, share a flush. With nothing staged it sleeps
//! without a timer.

use std::io;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::Engine;
use super::census::Census;
use super::known_sizes::KnownSizes;
use super::recent_keys::RecentKeys;
use super::watcher::Watcher;
use crate::store::Health;

/// How long changes may gather in the memtable. The log holds them meanwhile, so a longer time only
/// delays the count of bytes, while a shorter one makes small tables.
const LINGER: Duration = Duration::from_secs(30);
/// A pause in the writes that is this long ends the gathering.
const PAUSE: Duration = Duration::from_secs(1);
/// The most tables in level 0. The tree stores their number in one byte. Only a disk that is too full
/// for any compaction lets so many gather.
const MAX_FLUSHED_TABLES: usize = 250;
/// So many of those are kept for flushes that drop partitions, since that is what frees the disk.
const KEPT_FOR_DROPS: usize = 50;
/// About what a record of the directory takes in a table, besides its value.
const RECORD_BYTES: usize = 24;

/// The state that the thread shares with the spaces.
pub(super) struct Flusher {
    /// A memtable of this size is flushed at once.
    memtable_bytes: u64,
    state: Mutex<State>,
    work: Condvar,
    /// Signalled when a round starts or ends.
    progress: Condvar,
}

#[derive(Default)]
struct State {
    /// About how much has been written to the memtable.
    bytes: u64,
    /// Counts the writes since the last round. A stage with no changes is a write too.
    writes: u64,
    /// The next round is to start at once.
    is_urgent: bool,
    is_closed: bool,
    rounds_started: u64,
    rounds_finished: u64,
}

/// Whether a round that is not urgent should wait for the compactor. While that reclaims, it merges no flushed
/// tables, and too many of them make it give up. So each round waits as long as the work had taken before it.
fn gives_way(reclaiming_since: Option<Instant>, first_write: Instant, now: Instant) -> bool {
    reclaiming_since.is_some_and(|since| now - first_write < first_write - since)
}

impl Flusher {
    pub(super) fn new(memtable_bytes: u64) -> Self {
        let (state, work, progress) = Default::default();
        Self { memtable_bytes, state, work, progress }
    }

    /// Counts `bytes` that have been written to the memtable, and starts a flush if `is_urgent`.
    /// Returns whether the memtable is over its size. At half as much again, this waits for the next.
    pub(super) fn note_write(
        &self,
        bytes: u64,
        is_urgent: bool,
        health: &Health,
    ) -> io::Result<bool> {
        let mut state = self.state.lock();
        (state.bytes, state.writes) = (state.bytes + bytes, state.writes + 1);
        let is_full = state.bytes >= self.memtable_bytes;
        state.is_urgent |= is_urgent || is_full;
        if state.is_urgent || state.writes == 1 {
            self.work.notify_one();
        }
        let most = self.memtable_bytes + self.memtable_bytes / 2;
        self.progress.wait_while(&mut state, |state| state.bytes >= most && !state.is_closed);
        health.check().map(|()| is_full && state.rounds_started > state.rounds_finished)
    }

    /// Blocks until all that was written before the call is durable.
    pub(super) fn sync(&self, health: &Health) -> io::Result<()> {
        let mut state = self.state.lock();
        let round = state.rounds_started + 1;
        state.is_urgent = true;
        self.work.notify_one();
        self.progress.wait_while(&mut state, |it| it.rounds_finished < round && !it.is_closed);
        health.check()
    }

    /// Ends both threads, and every wait. It is called when the store closes or a thread has failed.
    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        self.work.notify_one();
        self.progress.notify_all();
    }

    /// How many rounds have finished.
    pub(super) fn rounds(&self) -> u64 {
        self.state.lock().rounds_finished
    }

    /// Waits until more than `rounds` have finished, or `limit` has passed. Returns false once closed.
    pub(super) fn wait_for_round(&self, rounds: u64, limit: Option<Duration>) -> bool {
        let mut state = self.state.lock();
        let is_waiting = |state: &mut State| state.rounds_finished == rounds && !state.is_closed;
        match limit {
            Some(limit) => _ = self.progress.wait_while_for(&mut state, is_waiting, limit),
            None => self.progress.wait_while(&mut state, is_waiting),
        }
        !state.is_closed
    }

    /// Waits until a round is due, and starts it. Returns false once closed.
    fn start_round(&self, watcher: &Watcher) -> bool {
        let mut state = self.state.lock();
        let may_wait = |state: &mut State| !state.is_urgent && !state.is_closed;
        self.work.wait_while(&mut state, |state| state.writes == 0 && may_wait(state));
        let (first_write, mut writes) = (Instant::now(), 0);
        while may_wait(&mut state)
            && (writes != state.writes && first_write.elapsed() < LINGER
                || gives_way(*watcher.reclaiming_since.lock(), first_write, Instant::now()))
        {
            writes = state.writes;
            self.work.wait_while_for(&mut state, may_wait, PAUSE);
        }
        (state.bytes, state.writes, state.is_urgent) = (0, 0, false);
        state.rounds_started += 1;
        self.progress.notify_all();
        !state.is_closed
    }
}

/// Runs the thread until the store closes or fails.
pub(super) fn run(engine: &Engine) -> io::Result<()> {
    let Engine { tree, directory, flusher, watcher, health, .. } = engine;
    let mut known = KnownSizes::new(flusher.memtable_bytes / 2);
    let mut recent = RecentKeys::new(flusher.memtable_bytes / 8);
    while flusher.start_round(watcher) {
        if let (changes, Some(sealed)) = tree.seal(|| directory.lock().seal()) {
            let census = Census::take(engine, &sealed, (&mut known, &mut recent))?;
            let records = directory.lock().count(&changes, &census);
            health.wait_for_room(|| {
                let is_dropping = changes.has_unlisted() || directory.lock().has_unlisted();
                let most = MAX_FLUSHED_TABLES - if is_dropping { 0 } else { KEPT_FOR_DROPS };
                Ok((tree.flushed().tables < most).then_some(()))
            })?;
            let sizes =
                records.iter().map(|(_, it)| RECORD_BYTES + it.as_deref().map_or(0, <[u8]>::len));
            let _room = health.claim_room(sealed.bytes() + sizes.sum::<usize>() as u64)?;
            health.check()?;
            recent.cover(tree.flush(sealed, records)?);
            directory.lock().confirm(changes, &census);
            watcher.note_flushed(tree.flushed());
            metrics::counter!("master_store_flushes_total").increment(1);
        }

        flusher.state.lock().rounds_finished += 1;
        flusher.progress.notify_all();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::volumes::throttle::LAGGING_TABLES;

    #[test]
    fn a_lease_that_is_renewed_during_a_reclaim_of_hours_makes_too_few_tables_to_interrupt_it() {
        let (start, renewal) = (Instant::now(), Duration::from_millis(2500));
        let tables = |reclaiming_since| {
            let mut first_write = None;
            let renewals = (1..10_000).map(|count| start + renewal * count);
            let is_flushed = |&now: &Instant| {
                first_write.get_or_insert(now);
                first_write
                    .take_if(|first| !gives_way(reclaiming_since, *first, now + PAUSE))
                    .is_some()
            };
            renewals.filter(is_flushed).count()
        };
        assert_eq!(tables(None), 9999);
        assert!((1..LAGGING_TABLES).contains(&tables(Some(start))));
    }
}
