//! The thread that merges tables, so that reads stay quick and deleted data gives its disk space back.
//!
//! After each flush it runs leveled compaction until no level is over its size. While small tables keep
//! coming, it lets more of them *gather* first.
//!
//! Leveling by itself removes deleted data only as more is written. So once a tenth of the tables' bytes are garbage and writes
//! pause, the thread *reclaims* them, by merging everything.
//!
//! A merge writes its result before it deletes its input. The watcher interrupts one that would fill the
//! disk, and the thread then *stalls* until there is more room or more garbage.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Engine;
use super::tree::{FLUSHED_TABLES, Flushed, Merge};
use super::watcher::Interruption;

/// Flushed tables that are smaller than this together are merged with each other. Merging them into
/// the next level would rewrite far more than they hold.
const SMALL_BYTES: u64 = 8 << 20;
/// Less garbage than this is not worth a merge.
const LEAST_GARBAGE_BYTES: u64 = 1 << 20;
/// The bounds of a [`Pause`].
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(50);
/// A longer pause is asked for during a multiple of the time that an interruption has wasted. The multiple is this
/// much for each second of the pause, so steady writes are disturbed less and less often.
const PATIENCE_PER_SECOND: u32 = 3;
/// Tables that have gathered are merged once no flush has come for this long.
const GATHERING_PAUSE: Duration = Duration::from_secs(5);
/// Tables gather only with this much room on the disk, so that they never take what their merge needs.
const GATHERING_ROOM: u64 = 2 << 30;
/// A stall ends when room and garbage together have grown by this much.
const UNSTALLING_BYTES: u64 = 8 << 20;

type Merged<T> = io::Result<Result<T, Interruption>>;

struct Compactor<'a> {
    engine: &'a Engine,
    pause: Pause,
    /// The [prospects](Self::prospects) at which leveling, and reclaiming, last ran out of room.
    leveling_stall: Option<u64>,
    reclaiming_stall: Option<u64>,
}

/// The pause in the flushes that reclaiming waits for. It grows each time that writers interrupt the work, but only
/// for a while, since a store that is written now and then may never have a long one.
#[derive(Clone, Copy, Default)]
struct Pause {
    /// The longer time, and until when it applies.
    longer: Option<(Duration, Instant)>,
}

impl Pause {
    fn length(self, now: Instant) -> Duration {
        self.longer.filter(|&(_, until)| now < until).map_or(SHORTEST_PAUSE, |(length, _)| length)
    }

    fn after_interruption(self, started: Instant, now: Instant) -> Self {
        let length = LONGEST_PAUSE.min(self.longer.map_or(SHORTEST_PAUSE, |(it, _)| it) * 4);
        let patience = (now - started) * PATIENCE_PER_SECOND * length.as_secs() as u32;
        Self { longer: Some((length, now + patience)) }
    }
}

/// Runs the thread until the store closes or fails.
pub(super) fn run(engine: &Engine) -> io::Result<()> {
    let mut compactor =
        Compactor { engine, pause: Pause::default(), leveling_stall: None, reclaiming_stall: None };
    let mut is_busy = false;
    loop {
        let rounds = engine.flusher.rounds();
        let is_gathering = compactor.level(is_busy)?;
        let has_work = compactor.has_garbage() || compactor.leveling_stall.is_some();
        let pause = if is_gathering {
            Some(GATHERING_PAUSE)
        } else {
            has_work.then(|| compactor.pause.length(Instant::now()))
        };
        if !engine.flusher.wait_for_round(rounds, pause) {
            return Ok(());
        }
        is_busy = engine.flusher.rounds() != rounds;
        if !is_busy && !is_gathering && compactor.has_garbage() {
            compactor.reclaim()?;
        }
    }
}

/// Whether there are enough flushed tables for a merge, but they are so small that more should gather first.
fn should_gather(flushed: Flushed, room: u64) -> bool {
    let enough = usize::from(FLUSHED_TABLES);
    flushed.tables >= enough && flushed.backlog() < enough && room >= GATHERING_ROOM
}

impl Compactor<'_> {
    /// Deletes the tables of dead spaces, and merges until no level is over its size. While the store `is_busy`, it
    /// may leave flushed tables to gather, and then returns true.
    fn level(&mut self, is_busy: bool) -> io::Result<bool> {
        let Engine { tree, directory, watcher, .. } = self.engine;
        loop {
            self.counting_garbage(|| {
                tree.drop_tables(|first, last| directory.lock().are_dead(first, last))
            })?;
            let flushed = tree.flushed();
            let is_stalled = self.is_stalled(self.leveling_stall)?;
            // During a stall, merging the flushed tables with each other at least keeps them few.
            let is_small = flushed.bytes < if is_stalled { watcher.room()? } else { SMALL_BYTES };
            let is_gathering =
                is_busy && self.leveling_stall.is_none() && should_gather(flushed, watcher.room()?);
            let merged = if is_small && flushed.tables >= FLUSHED_TABLES.into() {
                self.merge(Merge::Flushed)?
            } else if is_stalled {
                return Ok(false);
            } else if is_gathering {
                self.merge(Merge::Deeper)?
            } else {
                self.merge(Merge::Leveled)?
            };
            if !is_stalled {
                self.leveling_stall = self.stall_after(&merged)?;
                watcher.is_stalled.store(self.leveling_stall.is_some(), Relaxed);
            }
            if merged != Ok(true) {
                return Ok(is_gathering);
            }
        }
    }

    fn has_garbage(&self) -> bool {
        self.garbage_bytes() >= LEAST_GARBAGE_BYTES.max(self.engine.tree.disk_bytes() / 10)
    }

    fn reclaim(&mut self) -> io::Result<()> {
        if self.is_stalled(self.reclaiming_stall)? {
            return Ok(());
        }
        let (since, started) = (&self.engine.watcher.reclaiming_since, Instant::now());
        *since.lock() = Some(started);
        let merged = self.merge_everything()?;
        *since.lock() = None;
        self.reclaiming_stall = self.stall_after(&merged)?;
        self.pause = match merged {
            Err(Interruption::Writers) => self.pause.after_interruption(started, Instant::now()),
            _ => Pause::default(),
        };
        Ok(())
    }

    /// Merges all tables. If the disk cannot hold a second copy of the live data, it takes small steps
    /// first, which carry deletions down to the records that they delete.
    fn merge_everything(&self) -> Merged<bool> {
        let mut merged = self.merge_everything_if_it_fits()?;
        if merged == Err(Interruption::NoRoom) {
            let before = self.engine.tree.disk_bytes();
            while self.counting_garbage(|| self.merge(Merge::Downward))? == Ok(true) {}
            if self.engine.tree.disk_bytes() < before {
                merged = self.merge_everything_if_it_fits()?;
            }
        }
        Ok(merged)
    }

    fn merge_everything_if_it_fits(&self) -> Merged<bool> {
        let (Engine { tree, directory, watcher, .. }, garbage_bytes) =
            (self.engine, self.garbage_bytes());
        // Garbage is counted before compression, so a merge that passes this may still be interrupted.
        if watcher.room()? < tree.disk_bytes().saturating_sub(garbage_bytes) {
            return Ok(Err(Interruption::NoRoom));
        }
        let merged = self.merge(Merge::Everything)?;
        Ok(merged.inspect(|_| directory.lock().garbage_bytes -= garbage_bytes))
    }

    fn merge(&self, merge: Merge) -> Merged<bool> {
        let Engine { tree, watcher, .. } = self.engine;
        // The watcher never sees the marks of removed keys, which only a merge of everything leaves out.
        if merge != Merge::Everything && watcher.room()? < tree.tombstone_bytes() {
            return Ok(Err(Interruption::NoRoom));
        }
        let merged = tree.merge(merge)?;
        watcher.note_flushed(tree.flushed());
        metrics::gauge!("master_store_table_bytes").set(tree.disk_bytes() as f64);
        Ok(merged)
    }

    /// Runs `work`, and takes the disk space that it frees off the garbage. That space includes overwritten
    /// records, which were never counted. So a quarter of the garbage is always assumed to remain.
    fn counting_garbage<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let (before, result) = (self.engine.tree.disk_bytes(), work()?);
        let freed = before.saturating_sub(self.engine.tree.disk_bytes());
        let garbage_bytes = &mut self.engine.directory.lock().garbage_bytes;
        *garbage_bytes -= freed.min(*garbage_bytes / 4 * 3);
        Ok(result)
    }

    fn garbage_bytes(&self) -> u64 {
        self.engine.directory.lock().garbage_bytes
    }

    /// A measure of whether a merge can fit. Garbage counts, because a merge does not write it.
    fn prospects(&self) -> io::Result<u64> {
        Ok(self.engine.watcher.room()?.saturating_add(self.garbage_bytes()))
    }

    fn stall_after(&self, merged: &Result<bool, Interruption>) -> io::Result<Option<u64>> {
        (*merged == Err(Interruption::NoRoom)).then(|| self.prospects()).transpose()
    }

    fn is_stalled(&self, stall: Option<u64>) -> io::Result<bool> {
        stall.map_or(Ok(false), |then| Ok(self.prospects()? < then + UNSTALLING_BYTES))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interrupted_reclaim_waits_for_a_longer_pause_but_not_for_ever() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let once = Pause::default().after_interruption(at(0), at(60));
        let twice = once.after_interruption(at(800), at(810));
        let lengths = [(once, 779), (once, 780), (twice, 1289), (twice, 1290)];
        assert_eq!(lengths.map(|(pause, now)| pause.length(at(now)).as_secs()), [4, 1, 16, 1]);
    }

    #[test]
    fn small_tables_gather_only_on_a_disk_with_room_to_spare() {
        let small = Flushed { tables: 8, bytes: 32 << 20 };
        assert_eq!([70 << 20, 10 << 30].map(|room| should_gather(small, room)), [false, true]);
    }
}
