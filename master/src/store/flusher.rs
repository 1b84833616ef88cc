//! The one thread that moves every partition's overlay to the disk.
//!
//! It works in rounds: take all that is staged, write it, flush once. So any number of partitions,
//! and of callers that wait, share a flush. With nothing staged it sleeps without a timer. A failed
//! round is final, because a sync that is tried again may report success for bytes that it lost.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem, slice};

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use super::disk::Disk;
use super::overlay::{Move, Overlay};

/// How long changes may gather. The log holds them meanwhile, so this delays only compaction
/// and the count of bytes.
const MIN_LINGER: Duration = Duration::from_secs(2);
const MAX_LINGER: Duration = Duration::from_secs(30);
/// A round rewrites a leaf once for all its changes, so after a long one they gather for longer.
const LINGER_PER_ROUND_TIME: u32 = 20;
/// A batch blocks readers of its leaves, so a round is cut between partitions at about this size.
const BATCH_BYTES: usize = 256 << 10;

pub(super) struct Flusher {
    /// This much starts a round at once. With half as much again waiting for the next round, staging
    /// waits too.
    round_bytes: usize,
    queue: Mutex<Queue>,
    work: Condvar,
    /// Signalled when a round starts, makes progress or ends.
    progress: Condvar,
    failure: watch::Sender<Option<String>>,
}

#[derive(Default)]
struct Queue {
    overlays: Vec<Arc<Overlay>>,
    bytes: usize,
    /// The next round is to start at once.
    urgent: bool,
    closed: bool,
    /// The part of the round under way that has yet to be written, from 1 to 0.
    unwritten: f64,
    rounds_started: u64,
    rounds_finished: u64,
}

impl Queue {
    fn is_due(&self) -> bool {
        self.urgent || self.closed
    }

    fn is_idle(&self) -> bool {
        self.overlays.is_empty() && !self.is_due()
    }
}

impl Flusher {
    pub(super) fn new(round_bytes: usize) -> Self {
        let (queue, work, progress, failure) = Default::default();
        Self { round_bytes, queue, work, progress, failure }
    }

    /// Counts `bytes` more of staged changes. `overlay` is their overlay, or `None` if it is queued
    /// already.
    pub(super) fn add(&self, overlay: Option<Arc<Overlay>>, bytes: usize) {
        let mut queue = self.queue.lock();
        let was_idle = queue.overlays.is_empty();
        queue.overlays.extend(overlay);
        queue.bytes += bytes;
        queue.urgent |= queue.bytes >= self.round_bytes;
        if was_idle || queue.is_due() {
            self.work.notify_one();
        }
    }

    /// Blocks while the disk is too far behind. The last third of the room is given out as a round
    /// progresses, so that nobody waits for the whole of a long round.
    pub(super) fn wait_for_room(&self) -> io::Result<()> {
        self.wait(|queue| {
            (queue.bytes as f64) < self.round_bytes as f64 * (1.5 - queue.unwritten / 2.0)
        })
    }

    pub(super) fn note_progress(&self, unwritten: f64) {
        self.queue.lock().unwritten = unwritten;
        self.progress.notify_all();
    }

    /// Has the next round start as soon as it can, and returns its number.
    pub(super) fn hurry(&self) -> u64 {
        let mut queue = self.queue.lock();
        queue.urgent = true;
        self.work.notify_one();
        queue.rounds_started + 1
    }

    /// Blocks until a round has taken up all that was staged before the call.
    pub(super) fn wait_for_round(&self) -> io::Result<()> {
        let round = self.hurry();
        self.wait(|queue| queue.rounds_started >= round)
    }

    /// Blocks until all that was staged or written before the call is durable, held overlays apart.
    pub(super) fn sync(&self) -> io::Result<()> {
        let round = self.hurry();
        self.wait(|queue| queue.rounds_finished >= round)
    }

    fn wait(&self, is_over: impl Fn(&Queue) -> bool) -> io::Result<()> {
        let mut queue = self.queue.lock();
        while !is_over(&queue) {
            if let Some(cause) = &*self.failure.borrow() {
                return Err(io::Error::other(format!("the store has failed: {cause}")));
            }
            self.progress.wait(&mut queue);
        }
        Ok(())
    }

    /// Resolves, to the cause, if the store ever fails.
    pub(super) async fn failure(&self) -> String {
        let mut failure = self.failure.subscribe();
        let cause = failure.wait_for(Option::is_some).await.expect("`self` holds the sender");
        cause.clone().expect("just waited for")
    }

    pub(super) fn fail(&self, cause: String) {
        let _queue = self.queue.lock();
        self.failure.send_modify(|failure| _ = failure.get_or_insert(cause));
        self.progress.notify_all();
    }

    /// Ends [`run`](Self::run). What is still staged is left to the log.
    pub(super) fn close(&self) {
        self.queue.lock().closed = true;
        self.work.notify_one();
    }

    pub(super) fn run(&self, disk: &Disk) {
        // Sled panics on some kinds of damage, and those who wait must hear of that too.
        let ended = panic::catch_unwind(AssertUnwindSafe(|| self.run_rounds(disk)));
        if let Err(error) = ended.unwrap_or_else(|_| Err(io::Error::other("sled panicked"))) {
            self.fail(error.to_string());
        }
    }

    fn run_rounds(&self, disk: &Disk) -> io::Result<()> {
        let mut linger = MIN_LINGER;
        while let Some(overlays) = self.start_round(linger) {
            let started = Instant::now();
            write_round(disk, overlays, |unwritten| self.note_progress(unwritten))?;
            linger = (started.elapsed() * LINGER_PER_ROUND_TIME).clamp(MIN_LINGER, MAX_LINGER);
            self.queue.lock().rounds_finished += 1;
            self.progress.notify_all();
            if disk.is_untidy() && self.stays_idle() {
                disk.tidy()?;
            }
        }
        Ok(())
    }

    fn stays_idle(&self) -> bool {
        let mut queue = self.queue.lock();
        self.work.wait_while_for(&mut queue, |queue| queue.is_idle(), MIN_LINGER).timed_out()
    }

    fn start_round(&self, linger: Duration) -> Option<Vec<Arc<Overlay>>> {
        let mut queue = self.queue.lock();
        self.work.wait_while(&mut queue, |queue| queue.is_idle());
        self.work.wait_while_for(&mut queue, |queue| !queue.is_due(), linger);
        if queue.closed {
            return None;
        }
        (queue.bytes, queue.urgent) = (0, false);
        queue.rounds_started += 1;
        self.progress.notify_all();
        Some(mem::take(&mut queue.overlays))
    }

    #[cfg(test)]
    pub(super) fn is_due(&self) -> bool {
        self.queue.lock().is_due()
    }

    #[cfg(test)]
    pub(super) fn rounds(&self) -> u64 {
        self.queue.lock().rounds_started
    }
}

fn write_round(
    disk: &Disk,
    overlays: Vec<Arc<Overlay>>,
    note_progress: impl Fn(f64),
) -> io::Result<()> {
    let (mut moves, mut large): (Vec<_>, Vec<_>) =
        overlays.into_iter().filter_map(Overlay::start_move).partition(|it| it.fits_a_batch(disk));
    let total: usize = moves.iter().chain(&large).map(|moving| moving.bytes).sum();
    let mut left = total;
    let mut note_written = |moves: &[Move]| {
        left -= moves.iter().map(|moving| moving.bytes).sum::<usize>();
        note_progress(left as f64 / total.max(1) as f64);
    };
    note_written(&[]);
    let (mut bytes, mut reach) = (0, 0);
    let ends_batch = |next: &Move| {
        (bytes, reach) = (bytes + next.bytes, reach + next.reach());
        let is_full = bytes >= BATCH_BYTES || reach >= disk.budget().batch_bytes / 2;
        if is_full {
            (bytes, reach) = (0, 0);
        }
        is_full
    };
    for moves in moves.split_inclusive_mut(ends_batch) {
        disk.write(|batch| moves.iter_mut().try_for_each(|moving| moving.write(batch)))?;
        note_written(moves);
    }
    for moving in &mut large {
        moving.write_in_steps(disk)?;
        note_written(slice::from_ref(moving));
    }
    disk.flush()?;
    moves.into_iter().chain(large).for_each(Move::finish);
    Ok(())
}
