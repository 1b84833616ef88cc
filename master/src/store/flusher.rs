//! The one thread that moves every partition's overlay to the disk.
//!
//! It works in rounds: take all that is staged, write it, flush once. So any number of partitions,
//! and of callers that wait, share a flush. With nothing staged it sleeps without a timer. A failed
//! round is final, because a sync that is tried again may report success for bytes that it lost.

use std::io;
use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use super::disk::Disk;
use super::overlay::{Move, Overlay};

/// How long changes may gather. The log holds them meanwhile, so this delays only compaction.
const LINGER: Duration = Duration::from_secs(2);
/// This much starts a round at once.
const ROUND_BYTES: usize = 16 << 20;
/// With this much waiting for the next round, staging waits too.
pub(super) const MAX_QUEUED_BYTES: usize = 2 * ROUND_BYTES;
/// A batch blocks readers of its leaves, so a round is cut between partitions at about this size.
const BATCH_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Flusher {
    queue: Mutex<Queue>,
    work: Condvar,
    /// Signalled when a round starts or ends.
    progress: Condvar,
    failure: watch::Sender<Option<String>>,
}

#[derive(Default)]
struct Queue {
    overlays: Vec<Arc<Overlay>>,
    bytes: usize,
    /// Somebody waits for the next round.
    urgent: bool,
    closed: bool,
    rounds_started: u64,
    rounds_finished: u64,
}

impl Queue {
    fn is_due(&self) -> bool {
        self.urgent || self.closed || self.bytes >= ROUND_BYTES
    }
}

impl Flusher {
    /// Counts `bytes` more, of an overlay that is given unless it is queued already.
    pub(super) fn add(&self, overlay: Option<Arc<Overlay>>, bytes: usize) {
        let mut queue = self.queue.lock();
        let was_idle = queue.overlays.is_empty();
        queue.overlays.extend(overlay);
        queue.bytes += bytes;
        if was_idle || queue.is_due() {
            self.work.notify_one();
        }
    }

    /// Blocks while the disk is too far behind.
    pub(super) fn wait_for_room(&self) -> io::Result<()> {
        self.wait(|queue| queue.bytes < MAX_QUEUED_BYTES)
    }

    /// Blocks until all that was staged or written before the call is durable, held overlays apart.
    pub(super) fn sync(&self) -> io::Result<()> {
        let round = {
            let mut queue = self.queue.lock();
            queue.urgent = true;
            queue.rounds_started + 1
        };
        self.work.notify_one();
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
        while let Some(overlays) = self.start_round() {
            // Sled panics on some kinds of damage, and those who wait must hear of that too.
            let written = panic::catch_unwind(AssertUnwindSafe(|| write_round(disk, overlays)));
            if let Err(error) = written.unwrap_or_else(|_| Err(io::Error::other("sled panicked"))) {
                return self.fail(error.to_string());
            }
            self.queue.lock().rounds_finished += 1;
            self.progress.notify_all();
        }
    }

    fn start_round(&self) -> Option<Vec<Arc<Overlay>>> {
        let mut queue = self.queue.lock();
        self.work.wait_while(&mut queue, |queue| queue.overlays.is_empty() && !queue.is_due());
        self.work.wait_while_for(&mut queue, |queue| !queue.is_due(), LINGER);
        if queue.closed {
            return None;
        }
        (queue.bytes, queue.urgent) = (0, false);
        queue.rounds_started += 1;
        self.progress.notify_all();
        Some(mem::take(&mut queue.overlays))
    }

    #[cfg(test)]
    pub(super) fn rounds(&self) -> u64 {
        self.queue.lock().rounds_started
    }
}

fn write_round(disk: &Disk, overlays: Vec<Arc<Overlay>>) -> io::Result<()> {
    let moves: Vec<Move> = overlays.into_iter().filter_map(Overlay::start_move).collect();
    let mut bytes = 0;
    let ends_batch = |next: &Move| {
        bytes += next.bytes;
        bytes >= BATCH_BYTES && mem::take(&mut bytes) > 0
    };
    for batch in moves.split_inclusive(ends_batch) {
        let changes = batch.iter().flat_map(|moving| moving.layer.iter());
        disk.write(changes.map(|(key, value)| (&key[..], value.as_deref())))?;
    }
    disk.flush()?;
    moves.into_iter().for_each(Move::finish);
    Ok(())
}
