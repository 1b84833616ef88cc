//! The journal thread. It gathers the queued batches into one frame, writes and syncs that frame, and
//! runs the batches' callbacks.
//!
//! A frame is in the catalog before any of its batches is acknowledged, so a caller can read what has
//! been reported durable.

use std::time::{Duration, Instant};

use bytes::BytesMut;
use crossbeam_channel::Receiver;
use metrics::{Counter, Histogram};

use super::JournalFile;
use super::arena::Arena;
use super::frame::{self, BLOCK_BYTES, HEADER_BYTES};
use crate::handle::Shared;
use crate::{Batch, Error};

/// The most bytes to gather into one frame. A larger frame would delay its first batch for little gain.
const GATHER_BYTES: usize = 16 << 20;

/// A frame with at least this many bytes of records is built in the arena, where the catalog will keep
/// it. A smaller one is built in a scratch buffer and only its records are copied, so that its padding
/// is not kept too.
const IN_PLACE_BYTES: usize = 32 << 10;

/// After this long with no write, spare memory is given back.
const IDLE_TIME: Duration = Duration::from_secs(1);

/// A batch, and the callback to run once it is durable.
pub(crate) struct Write {
    pub(crate) batch: Batch,
    pub(crate) durable: Box<dyn FnOnce() + Send>,
}

/// What a handle sends to the journal thread.
pub(crate) enum Request {
    Write(Write),
    Stop,
}

/// The state of the journal thread.
pub(crate) struct Writer {
    requests: Receiver<Request>,
    /// A request that was taken from the queue and is handled next, such as one that did not fit a
    /// frame.
    held: Option<Request>,
    gathered: Vec<Write>,
    /// The scratch buffer for small frames.
    aside: BytesMut,
    arena: Arena,
    salt: u64,
    sync_seconds: Histogram,
    journal_bytes: Counter,
}

impl Writer {
    pub(crate) fn new(requests: Receiver<Request>, salt: u64) -> Self {
        Self {
            requests,
            held: None,
            gathered: Vec::new(),
            aside: BytesMut::new(),
            arena: Arena::default(),
            salt,
            sync_seconds: metrics::histogram!("raftstore_wal_sync_seconds"),
            journal_bytes: metrics::counter!("raftstore_wal_journal_bytes_total"),
        }
    }

    /// Writes frames until it is asked to stop. Succeeds if every write before that request was
    /// acknowledged.
    pub(crate) fn run(mut self, shared: &Shared) -> Result<(), Error> {
        while let Some(Request::Write(first)) = self.next_request() {
            let bytes = first.batch.len();
            self.gathered.push(first);
            if bytes > Batch::MAX_BYTES {
                shared.fail(&Error::BatchTooLarge(bytes));
            } else if bytes > 0 {
                let file = shared.pool.borrow(frame::size(bytes) as u64).ok_or(Error::Abandoned)?;
                let bytes = self.gather(bytes, file.room());
                self.write_frame(shared, file, bytes).inspect_err(|error| shared.fail(error))?;
            }
            shared
                .health
                .acknowledge(|| self.gathered.drain(..).for_each(|write| (write.durable)()))?;
        }
        Ok(())
    }

    /// Waits for the next request, and frees the arena if none comes within [`IDLE_TIME`].
    fn next_request(&mut self) -> Option<Request> {
        if self.held.is_none() && !self.arena.is_empty() {
            self.held = self.requests.recv_timeout(IDLE_TIME).ok();
        }
        self.held.take().or_else(|| {
            self.arena = Arena::default();
            self.requests.recv().ok()
        })
    }

    /// Gathers more queued writes, for as long as the frame fits in `room`. `bytes` is the size of the
    /// records so far, and the result is their final size.
    fn gather(&mut self, mut bytes: usize, room: u64) -> usize {
        let limit = GATHER_BYTES.min(room as usize - HEADER_BYTES);
        for request in self.requests.try_iter() {
            match request {
                Request::Write(write) if bytes + write.batch.len() <= limit => {
                    bytes += write.batch.len();
                    self.gathered.push(write);
                }
                other => {
                    self.held = Some(other);
                    break;
                }
            }
        }
        bytes
    }

    fn write_frame(
        &mut self,
        shared: &Shared,
        mut file: JournalFile,
        bytes: usize,
    ) -> Result<(), Error> {
        let sequence = shared.pool.end();
        let (is_in_place, room) = (bytes >= IN_PLACE_BYTES, frame::size(bytes) + BLOCK_BYTES);
        let memory = if is_in_place {
            self.arena.room(room)
        } else {
            self.aside.reserve(room);
            &mut self.aside
        };
        let parts = self.gathered.iter().flat_map(|write| write.batch.parts());
        let frame = frame::encode(memory, self.salt, sequence, parts);
        let records = frame.slice(HEADER_BYTES..HEADER_BYTES + bytes);
        let records = if is_in_place { records } else { self.arena.keep(&records) };

        let started = Instant::now();
        file.file.overwrite_durably(file.offset, &frame)?;
        self.sync_seconds.record(started.elapsed());
        self.journal_bytes.increment(frame.len() as u64);

        file.offset += frame.len() as u64;
        file.end = sequence.plus(1);
        shared.catalog.push(records);
        shared.pool.give_back(file);

        Ok(())
    }
}
