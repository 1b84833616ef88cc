//! Writes a node's log to standard error, which may have no reader.
//!
//! A write to a full pipe blocks, and a node must not stall on that. So lines wait in a bounded
//! queue for a thread of their own, and are dropped and counted once the queue is full.

use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use tracing_appender::non_blocking::{ErrorCounter, NonBlocking, NonBlockingBuilder, WorkerGuard};

const QUEUED_LINES: usize = 4096;
/// How long the queue gets to drain at exit. It is part of the 10 s within which a node stops.
const DRAIN_TIME: Duration = Duration::from_secs(1);
/// How long a line that skips the queue may take.
const URGENT_TIME: Duration = Duration::from_secs(3);

/// The handle of the log's queue and its writer thread.
pub(super) struct Sink {
    dropped: ErrorCounter,
    /// The guard of the writer thread. Dropping it drains the queue.
    writer_thread: Mutex<Option<WorkerGuard>>,
    /// Set while an urgent line has timed out and is still being written. Further urgent lines are
    /// then skipped, since they would only wait too.
    is_blocked: AtomicBool,
}

impl Sink {
    /// Returns the sink, and the writer that feeds its queue.
    pub(super) fn start() -> (Self, NonBlocking) {
        let builder = NonBlockingBuilder::default().lossy(true).thread_name("log");
        let (writer, guard) = builder.buffered_lines_limit(QUEUED_LINES).finish(io::stderr());
        let sink = Self {
            dropped: writer.error_counter(),
            writer_thread: Mutex::new(Some(guard)),
            is_blocked: AtomicBool::new(false),
        };
        (sink, writer)
    }

    pub(super) fn dropped_lines(&self) -> u64 {
        self.dropped.dropped_lines() as u64
    }

    /// Writes what is queued, waiting at most [`DRAIN_TIME`], and takes no more lines.
    pub(super) fn close(&self) {
        // The guard is dropped on another thread. If the queue is full it complains on standard
        // output, and that may block as well.
        let guard = self.writer_thread.lock().take();
        ends_within(DRAIN_TIME, move || drop(guard));
    }

    /// Writes a line ahead of the queue and waits for it, since the process may be about to end.
    pub(super) fn write_urgently(&'static self, line: String) {
        let write = move || {
            _ = io::stderr().write_all(line.as_bytes());
            self.is_blocked.store(false, Relaxed);
        };
        if !self.is_blocked.load(Relaxed) && !ends_within(URGENT_TIME, write) {
            self.is_blocked.store(true, Relaxed);
        }
    }
}

/// Runs `work` on a thread of its own, and waits for at most `time`. Returns whether it ended by then.
fn ends_within(time: Duration, work: impl FnOnce() + Send + 'static) -> bool {
    let (done, ended) = mpsc::channel();
    let spawned = thread::Builder::new().spawn(move || {
        work();
        _ = done.send(());
    });
    spawned.is_ok() && ended.recv_timeout(time).is_ok()
}
