//! The public handle, [`Wal`]. It starts and stops the log's three threads: the journal's writer, the
//! grower that prepares journal files, and the checkpointer.

use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use bytes::Bytes;
use crossbeam_channel::Sender;
use parking_lot::Mutex;

use crate::catalog::Catalog;
use crate::checkpoint::{self, Checkpointer, Scope};
use crate::control::Control;
use crate::fs::NamedFolder;
use crate::health::Health;
use crate::journal::grower;
use crate::journal::pool::Pool;
use crate::journal::writer::{Request, Write, Writer};
use crate::options::CheckpointHook;
use crate::recovery::{self, ABORT_MARKER};
use crate::segment::Segments;
use crate::{Batch, Error, GroupId, GroupInfo, Index, Options, ReadError, reading};

/// The logs of many groups in one folder. Clones share them.
///
/// Every method that looks at the log sees all batches that have been reported durable. All but
/// [`write`](Self::write) and [`is_full`](Self::is_full) may block.
///
/// Dropping the last handle without [`close`](Self::close) stops the threads and leaves the folder
/// as a crash would.
#[derive(Clone)]
pub struct Wal(Arc<Running>);

/// What the threads and the handles share.
pub(crate) struct Shared {
    pub(crate) folder: NamedFolder,
    pub(crate) control: Control,
    pub(crate) segments: Segments,
    pub(crate) pool: Pool,
    pub(crate) catalog: Catalog,
    pub(crate) checkpointer: Mutex<Checkpointer>,
    pub(crate) health: Health,
    pub(crate) before_checkpoint: CheckpointHook,
}

impl Shared {
    /// Stops the log for good.
    pub(crate) fn fail(&self, error: &Error) {
        self.pool.stop();
        self.health.fail(error);
    }
}

/// An open log, which all clones of a [`Wal`] share. The threads hold only [`Shared`], so dropping the
/// last handle drops this value and stops them.
struct Running {
    shared: Arc<Shared>,
    requests: Sender<Request>,
    threads: Mutex<Threads>,
}

/// The log's threads, until they have been joined.
#[derive(Default)]
struct Threads {
    writer: Option<JoinHandle<Result<(), Error>>>,
    background: Vec<JoinHandle<()>>,
    /// The outcome of the first close.
    closed: Option<Result<(), Error>>,
}

impl Wal {
    /// Opens the log in `dir`, making it if need be, and recovers from any crash. The caller must
    /// keep every other process and log out of the folder.
    pub fn open(dir: &Path, options: Options) -> Result<Self, Error> {
        options.check()?;
        let shared = Arc::new(recovery::recover(dir, options)?);
        let (requests, queue) = crossbeam_channel::unbounded();
        let writer = Writer::new(queue, shared.control.manifest().salt);
        let mut running = Running { shared, requests, threads: Mutex::default() };
        let (shared, threads) = (&running.shared, running.threads.get_mut());
        threads.writer = Some(spawn("wal-journal", dir, shared, |shared| writer.run(shared))?);
        threads.background.push(spawn("wal-grow", dir, shared, grower::run)?);
        threads.background.push(spawn("wal-checkpoint", dir, shared, checkpoint::schedule::run)?);
        Ok(Self(Arc::new(running)))
    }

    /// Queues a batch. This never blocks, so the caller must bound the bytes in flight.
    ///
    /// Batches are atomic, and become durable in the order of the calls. `durable` runs on the
    /// journal thread after the sync; it must be quick, and must not checkpoint or close the log.
    /// After a failure or a close it is dropped without being called.
    pub fn write(&self, batch: Batch, durable: impl FnOnce() + Send + 'static) {
        let _ = self.0.requests.send(Request::Write(Write { batch, durable: Box::new(durable) }));
    }

    /// The groups that exist, in order.
    pub fn groups(&self) -> Vec<GroupId> {
        self.0.shared.catalog.groups()
    }

    /// Describes a group, without touching the disk.
    pub fn group(&self, id: GroupId) -> Option<GroupInfo> {
        self.0.shared.catalog.group(id)
    }

    /// The tombstone that the group's last [`Batch::remove`] left, if there was one.
    pub fn tombstone(&self, id: GroupId) -> Option<Bytes> {
        self.0.shared.catalog.tombstone(id)
    }

    /// Copies out consecutive entries, starting at `from`. It stops at `through`, at the group's
    /// last entry, or before the total would pass `max_bytes`, but returns at least one.
    pub fn read(
        &self,
        id: GroupId,
        from: Index,
        through: Index,
        max_bytes: usize,
    ) -> Result<Vec<Bytes>, ReadError> {
        let Shared { catalog, segments, .. } = &*self.0.shared;
        reading::read(catalog, segments, id, from..=through, max_bytes)
    }

    /// Whether the disk is too full for checkpoints, or for the journal to get its next file.
    ///
    /// The caller should then refuse new commands, and leave the rest of the journal to votes,
    /// compactions and removals. It clears by itself once there is space.
    pub fn is_full(&self) -> bool {
        self.0.shared.health.is_full()
    }

    /// Counts the journal writes that have been synced since the folder was made. The count has grown
    /// by the time that a batch is reported durable, and no crash makes it fall.
    pub fn synced_writes(&self) -> u64 {
        self.0.shared.pool.end().0
    }

    /// Checkpoints all that is durable now, and unlinks what has been compacted or removed.
    pub fn checkpoint(&self) -> Result<(), Error> {
        checkpoint::run(&self.0.shared, Scope::Thorough, || {})
    }

    /// Runs a checkpoint as a busy log would, and calls `wait` where that would pause for compactions.
    #[cfg(test)]
    pub(crate) fn checkpoint_around(&self, wait: impl FnOnce()) -> Result<(), Error> {
        checkpoint::run(&self.0.shared, Scope::Quick, wait)
    }

    /// Finishes the queued writes, stops the threads, and records a clean close. Later writes are
    /// dropped, and a later close returns the same result.
    pub fn close(&self) -> Result<(), Error> {
        let Running { shared, requests, threads } = &*self.0;
        let mut threads = threads.lock();
        if let Some(outcome) = &threads.closed {
            return outcome.clone();
        }
        shared.pool.drain();
        let drained = threads.stop(shared, requests);
        shared.checkpointer.lock().is_closed = true;
        let outcome = shared.health.check().and(drained).and_then(|()| {
            shared.control.publish(|manifest| manifest.synced_before = shared.pool.end())?;
            shared.folder.remove(ABORT_MARKER)?;
            shared.folder.sync()
        });
        if let Err(error) = &outcome
            && error.is_fatal()
        {
            shared.fail(error);
        }
        threads.closed.insert(outcome).clone()
    }
}

impl fmt::Debug for Wal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Wal").field(&self.0.shared.folder.path_of("")).finish()
    }
}

impl Threads {
    /// Stops and joins the threads. Succeeds if the writer finished every write in its queue.
    fn stop(&mut self, shared: &Shared, requests: &Sender<Request>) -> Result<(), Error> {
        let _ = requests.send(Request::Stop);
        let drained = self.writer.take().and_then(join).unwrap_or(Err(Error::Abandoned));
        shared.pool.stop();
        self.background.drain(..).for_each(|thread| join(thread).unwrap_or_default());
        drained
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.shared.pool.stop();
        let _ = self.threads.get_mut().stop(&self.shared, &self.requests);
    }
}

/// Starts one of the log's threads. A panic on that thread, in a callback for instance, fails the log.
/// Otherwise writes would wait for ever.
fn spawn<T: Send + 'static>(
    name: &'static str,
    dir: &Path,
    shared: &Arc<Shared>,
    run: impl FnOnce(&Shared) -> T + Send + 'static,
) -> Result<JoinHandle<T>, Error> {
    let shared = shared.clone();
    let guarded = move || {
        panic::catch_unwind(AssertUnwindSafe(|| run(&shared))).unwrap_or_else(|payload| {
            shared.fail(&Error::Panicked(name));
            panic::resume_unwind(payload)
        })
    };
    thread::Builder::new()
        .name(name.to_owned())
        .spawn(guarded)
        .map_err(|cause| Error::io("start a thread for", dir, cause))
}

/// Waits for `thread`, unless it is the calling thread. That happens when a callback drops the last
/// handle, and a thread cannot wait for itself.
fn join<T>(thread: JoinHandle<T>) -> Option<T> {
    (thread.thread().id() != thread::current().id()).then(|| thread.join().ok())?
}
