//! The journal thread: drain the queue, write one frame, sync it, and call back.
//!
//! A frame is in the catalog before any of its batches is acknowledged.

use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use metrics::{Counter, Histogram};

use super::JournalFile;
use super::arena::Arena;
use super::frame::{self, BlockBuffer};
use crate::handle::Shared;
use crate::{Batch, Error};

/// Gathering stops here, since a larger frame would delay its first batch for little gain.
const GATHER_BYTES: usize = 4 << 20;

/// After this long with no write, spare memory is given back.
const IDLE_TIME: Duration = Duration::from_secs(1);

pub(crate) struct Write {
    pub(crate) batch: Batch,
    pub(crate) durable: Box<dyn FnOnce() + Send>,
}

pub(crate) enum Request {
    Write(Write),
    Stop,
}

pub(crate) struct Writer {
    requests: Receiver<Request>,
    /// Taken from the queue, and left over from the last frame.
    held: Option<Request>,
    gathered: Vec<Write>,
    buffer: BlockBuffer,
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
            buffer: BlockBuffer::default(),
            arena: Arena::default(),
            salt,
            sync_seconds: metrics::histogram!("raftstore_wal_sync_seconds"),
            journal_bytes: metrics::counter!("raftstore_wal_journal_bytes_total"),
        }
    }

    /// Succeeds if every write before the request to stop was acknowledged.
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

    fn next_request(&mut self) -> Option<Request> {
        if self.held.is_none() && !self.arena.is_empty() {
            self.held = self.requests.recv_timeout(IDLE_TIME).ok();
        }
        self.held.take().or_else(|| {
            self.arena = Arena::default();
            self.requests.recv().ok()
        })
    }

    /// Adds queued writes to the `bytes` gathered while the frame fits `room`. Returns the sum.
    fn gather(&mut self, mut bytes: usize, room: u64) -> usize {
        let limit = GATHER_BYTES.min(room as usize - frame::HEADER_BYTES);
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
        // This copy is what the catalog keeps, so that a batch's spare capacity is not kept too.
        let parts = self.gathered.iter().map(|write| write.batch.records());
        let records = self.arena.join(parts, bytes);
        let frame = frame::encode(&mut self.buffer, self.salt, sequence, &records);

        let started = Instant::now();
        file.file.overwrite_durably(file.offset, frame)?;
        self.sync_seconds.record(started.elapsed());
        self.journal_bytes.increment(frame.len() as u64);

        file.offset += frame.len() as u64;
        file.end = sequence.plus(1);
        shared.catalog.push(records);
        shared.pool.give_back(file);
        if bytes > GATHER_BYTES {
            self.buffer = BlockBuffer::default();
        }
        Ok(())
    }
}
