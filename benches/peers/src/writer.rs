//! The write thread: one synced `LogBatch` for every group that became ready during the last sync.
//!
//! As in TiKV, it sends the messages that waited for the sync itself, and another thread purges.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::{Condvar, Mutex};
use raft_engine::{Command, Config, Engine, LogBatch, ReadableSize};

use crate::link::Links;
use crate::store::Event;
use crate::wire::Frames;

const PURGE_INTERVAL: Duration = Duration::from_millis(200);
const FILE_SIZE: ReadableSize = ReadableSize::mb(32);

/// What one sync covers, and what waits for it.
#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) log: LogBatch,
    pub(crate) messages: Frames,
    /// Each partition that wrote, with the number of its `Ready`.
    pub(crate) readies: Vec<(usize, u64)>,
}

impl Batch {
    /// Compactions alone can wait for company.
    fn is_awaited(&self) -> bool {
        !self.readies.is_empty() || !self.messages.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct Writer {
    next: Mutex<Batch>,
    filled: Condvar,
}

impl Writer {
    pub(crate) fn start(
        folder: &Path,
        links: Arc<Links>,
        events: mpsc::Sender<Event>,
    ) -> Result<Arc<Self>> {
        let engine = Arc::new(open_engine(folder)?);
        let writer = Arc::new(Self::default());
        let (shared, purged) = (Arc::clone(&writer), Arc::clone(&engine));
        crate::spawn("writer", move || shared.run(&engine, &links, &events))?;
        crate::spawn("purger", move || {
            loop {
                std::thread::sleep(PURGE_INTERVAL);
                // The groups that this names for compaction do it unasked, as soon as they can.
                purged.purge_expired_files()?;
            }
        })?;
        Ok(writer)
    }

    /// Adds to the next batch in place, so that batches are never merged or copied.
    pub(crate) fn fill(&self, add: impl FnOnce(&mut Batch) -> Result<()>) -> Result<()> {
        let mut next = self.next.lock();
        add(&mut next)?;
        if next.is_awaited() {
            drop(next);
            self.filled.notify_one();
        }
        Ok(())
    }

    fn run(&self, engine: &Engine, links: &Links, events: &mpsc::Sender<Event>) -> Result<()> {
        let mut batch = Batch::default();
        loop {
            let mut next = self.next.lock();
            self.filled.wait_while(&mut next, |next| !next.is_awaited());
            std::mem::swap(&mut batch, &mut next);
            drop(next);
            engine.write(&mut batch.log, !batch.readies.is_empty())?;
            links.send(&mut batch.messages);
            if !batch.readies.is_empty() {
                events.send(Event::Synced(batch.readies.split_off(0)))?;
            }
        }
    }
}

/// Opens an engine that only overwrites files which are on disk, so no sync has metadata to save.
fn open_engine(folder: &Path) -> Result<Engine> {
    let engine = Engine::open(Config {
        dir: folder.to_str().context("the path is not UTF-8")?.into(),
        // The commands are random bytes.
        batch_compression_threshold: ReadableSize(0),
        enable_log_recycle: true,
        prefill_for_recycle: true,
        prefill_limit: Some(ReadableSize::mb(352)),
        purge_threshold: ReadableSize::mb(256),
        target_file_size: FILE_SIZE,
        ..Config::default()
    })?;
    ensure!(engine.is_empty(), "the peer cannot restart from its data");
    // The engine does not prefill its first file, or sync the others. Left so, a short run would
    // pay for both, and would not show the steady state.
    let (mut filler, no_group) = (LogBatch::default(), u64::MAX);
    filler.put(no_group, b"filler".into(), vec![0; FILE_SIZE.0 as usize])?;
    filler.add_command(no_group, Command::Clean);
    engine.write(&mut filler, true)?;
    for file in folder.read_dir()? {
        File::open(file?.path())?.sync_all()?;
    }
    Ok(engine)
}
