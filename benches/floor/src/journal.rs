//! The journal thread: one write and one sync for all that has queued, from every node.
//!
//! The file is written out at the start and reused as a ring, so a sync never has metadata to save.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use bench_harness::REPLICAS;
use bytes::Bytes;
use memmap2::MmapMut;
use parking_lot::Mutex;
use rustix::fs::{OFlags, fcntl_setfl};
use tokio::sync::watch;

use crate::record::Counter;
use crate::{WINDOW_BYTES, or_exit};

const BLOCK_BYTES: usize = 4096;
/// The size of the file and of its buffer. At most a window of each node's stream can be queued, so
/// any batch fits.
const RING_BYTES: usize = (REPLICAS + 1) * WINDOW_BYTES;

/// The number of a stream, and its next bytes.
type Delivery = (usize, Vec<Bytes>);

pub(crate) struct Journal {
    /// An input for each node's stream.
    pub(crate) inputs: [JournalInput; REPLICAS],
    counts: Arc<Mutex<Vec<u64>>>,
}

/// One stream's way into the journal.
#[derive(Clone)]
pub(crate) struct JournalInput {
    stream: usize,
    queue: mpsc::Sender<Delivery>,
    /// How many bytes of the stream are synced and counted.
    pub(crate) synced: watch::Receiver<u64>,
}

impl JournalInput {
    pub(crate) fn append(&self, pieces: Vec<Bytes>) -> Result<()> {
        Ok(self.queue.send((self.stream, pieces))?)
    }
}

impl Journal {
    pub(crate) fn start(folder: &Path, partitions: u64) -> Result<Self> {
        let ring = Ring::create(folder)?;
        let (queue, deliveries) = mpsc::channel();
        let synced: [_; REPLICAS] = std::array::from_fn(|_| watch::Sender::new(0));
        let inputs = std::array::from_fn(|stream| JournalInput {
            stream,
            queue: queue.clone(),
            synced: synced[stream].subscribe(),
        });
        let counts = Arc::new(Mutex::new(vec![0; partitions as usize]));
        let shared = Arc::clone(&counts);
        std::thread::Builder::new()
            .name("journal".into())
            .spawn(move || or_exit(run(ring, &deliveries, &synced, &shared)))?;
        Ok(Self { inputs, counts })
    }

    pub(crate) fn counts(&self) -> Vec<u64> {
        self.counts.lock().clone()
    }
}

fn run(
    mut ring: Ring,
    deliveries: &mpsc::Receiver<Delivery>,
    synced: &[watch::Sender<u64>; REPLICAS],
    counts: &Mutex<Vec<u64>>,
) -> Result<()> {
    let mut counters = <[Counter; REPLICAS]>::default();
    while let Ok(first) = deliveries.recv() {
        // Records are counted while their bytes are in the cache, which is cheapest. The lock is
        // held until the sync, so nobody sees a count that is not durable.
        let mut counts = counts.lock();
        let mut added = [0; REPLICAS];
        for (stream, pieces) in [first].into_iter().chain(deliveries.try_iter()) {
            for piece in pieces {
                ring.stage(&piece);
                counters[stream].count(&piece, &mut counts);
                added[stream] += piece.len() as u64;
            }
        }
        ring.sync()?;
        for (synced, added) in synced.iter().zip(added).filter(|(_, added)| *added > 0) {
            synced.send_modify(|bytes| *bytes += added);
        }
    }
    Ok(())
}

struct Ring {
    file: File,
    offset: usize,
    /// The bytes to write next. This is a memory mapping, because direct writes need aligned memory.
    buffer: MmapMut,
    staged_bytes: usize,
}

impl Ring {
    fn create(folder: &Path) -> Result<Self> {
        std::fs::create_dir_all(folder)?;
        let file = File::create(folder.join("journal"))?;
        // As in the real log, the file stays buffered if the file system refuses direct I/O.
        let _ = fcntl_setfl(&file, OFlags::DIRECT);
        let buffer = MmapMut::map_anon(RING_BYTES)?;
        file.write_all_at(&buffer, 0)?;
        file.sync_all()?;
        File::open(folder)?.sync_all()?;
        Ok(Self { file, offset: 0, buffer, staged_bytes: 0 })
    }

    fn stage(&mut self, piece: &[u8]) {
        self.buffer[self.staged_bytes..][..piece.len()].copy_from_slice(piece);
        self.staged_bytes += piece.len();
    }

    fn sync(&mut self) -> Result<()> {
        let length = std::mem::take(&mut self.staged_bytes).next_multiple_of(BLOCK_BYTES);
        if self.offset + length > RING_BYTES {
            self.offset = 0;
        }
        let blocks = &self.buffer[..length];
        self.file.write_all_at(blocks, self.offset as u64)?;
        self.offset += length;
        Ok(self.file.sync_data()?)
    }
}
