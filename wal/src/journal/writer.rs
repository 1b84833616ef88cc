//! The journal thread: drain the queue, write one frame, sync it, and call back.
//!
//! A frame is in the catalog before any of its batches is acknowledged.

use std::time::{Duration, Instant};

use bytes::BytesMut;
use crossbeam_channel::Receiver;
use metrics::{Counter, Histogram};

use super::JournalFile;
use super::arena::Arena;
use super::frame::{self, BLOCK_BYTES, HEADER_BYTES};
use crate::handle::Shared;
use crate::{Batch, Error};

/// Gathering stops here, since a larger frame would delay its first batch for little gain.
const GATHER_BYTES: usize = 16 << 20;

/// A frame with this many bytes of records is built where the catalog will keep it. A smaller one is
/// built aside and its records are copied, so that its padding is not kept too.
const IN_PLACE_BYTES: usize = 32 << 10;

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
