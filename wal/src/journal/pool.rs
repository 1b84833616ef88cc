//! The pool of journal files, and the one place where the log's threads wait for each other.
//!
//! A file goes from spare to current to filled, and is spare again once a checkpoint covers its
//! last frame. The writer takes files, the checkpointer frees them, and the grower adds and drops
//! them. No I/O is done under the lock.

use std::mem;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::JournalFile;
use super::frame::BLOCK_BYTES;
use crate::ids::Sequence;

/// The size of a journal's first file, unless the bound calls for a smaller one.
const FIRST_FILE_BYTES: u64 = 256 << 10;

/// What the grower should do next.
pub(crate) enum Job {
    Add {
        size: u64,
        /// The writer has no spare file to go on to.
        is_urgent: bool,
    },
    Drop(JournalFile),
    /// No file is needed, so an earlier failure to add one can be forgotten.
    Recover,
}

/// What the checkpointer needs to know of the journal.
#[derive(Clone, Copy)]
pub(crate) struct Progress {
    /// The sequence number after the last durable frame.
    pub(crate) end: Sequence,
    /// The writer is going to need the files that a checkpoint would free.
    pub(crate) needs_room: bool,
}

/// How far the log has got in shutting down.
#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Running,
    /// The log is closing. The writer finishes its queue, but gives up if it needs disk space.
    Draining,
    Stopped,
}

/// The journal's files, and the flags through which the threads signal each other.
#[derive(Default)]
struct State {
    /// The limit on `total`, from [`Options::journal_bytes`](crate::Options::journal_bytes).
    bound: u64,
    /// The size of all files, including the one that the writer has borrowed.
    total: u64,
    /// The files that are free for reuse, smallest first.
    spare: Vec<JournalFile>,
    /// The file that is being filled, except while the writer has borrowed it.
    current: Option<JournalFile>,
    /// The files that wait for a checkpoint.
    filled: Vec<JournalFile>,
    end: Sequence,
    /// The first frame that no checkpoint covers.
    checkpointed: Sequence,
    /// The size of the frame for which the writer awaits a file.
    wanted: Option<u64>,
    should_shrink: bool,
    cannot_grow: bool,
    cannot_checkpoint: bool,
    checkpointer_sleeps: bool,
    phase: Phase,
}

fn total_size(files: &[JournalFile]) -> u64 {
    files.iter().map(|file| file.extent.size).sum()
}

impl State {
    /// Puts a file among the spare ones if a checkpoint covers all its frames, or else among the
    /// filled.
    fn retire(&mut self, mut file: JournalFile) {
        if file.end <= self.checkpointed {
            file.offset = 0;
            self.spare.push(file);
            self.spare.sort_by_key(|file| file.extent.size);
        } else {
            self.filled.push(file);
        }
    }

    /// The size of a frame that is waiting, and that no spare file can take.
    fn unmet(&self) -> Option<u64> {
        self.wanted.filter(|&wanted| self.spare.iter().all(|file| file.room() < wanted))
    }

    /// The size of the next file to add. Each file doubles the journal until files reach an eighth of
    /// the bound, so they stay few. A frame that is waiting gets a file that fits it.
    fn next_size(&self) -> u64 {
        let regular = self.total.max(FIRST_FILE_BYTES).min(self.bound / 8);
        (regular - regular % BLOCK_BYTES as u64).max(self.unmet().unwrap_or(0))
    }

    fn may_grow(&self) -> bool {
        self.total + self.next_size() <= self.bound
    }

    fn needs_room(&self) -> bool {
        self.has_filled(self.bound / 2)
    }

    /// Whether the filled files add up to `bytes`, or there are some and the writer can get no other
    /// file.
    fn has_filled(&self, bytes: u64) -> bool {
        let has_no_other_file = self.cannot_grow || (self.unmet().is_some() && !self.may_grow());
        !self.filled.is_empty() && (total_size(&self.filled) >= bytes || has_no_other_file)
    }

    /// Whether the writer would have to wait until someone else frees disk space.
    fn is_stuck(&self) -> bool {
        if self.filled.is_empty() {
            self.cannot_grow
        } else {
            self.cannot_checkpoint && (self.cannot_grow || !self.may_grow())
        }
    }

    /// Decides whether the grower should add a file, drop one, or do nothing.
    fn next_job(&mut self) -> Option<Job> {
        let is_urgent = self.spare.is_empty() || self.unmet().is_some();
        let add = Job::Add { size: self.next_size(), is_urgent };
        if self.unmet().is_some() {
            // A frame is waiting that fits no spare file. At the bound, spare files are dropped to make
            // room for a larger one. Once none is left, the new file may exceed the bound.
            return match (self.may_grow(), self.filled.is_empty()) {
                (true, _) => Some(add),
                (false, true) => self.drop_largest().or(Some(add)),
                (false, false) => None,
            };
        }
        let is_roomy = self.should_shrink && self.total > self.bound / 32 && self.spare.len() > 1;
        if self.wanted.is_none() && (self.total > self.bound || is_roomy) {
            return self.drop_largest();
        }
        // The spare files are also the room for compactions and votes once the disk is full.
        let is_tight = total_size(&self.spare) <= total_size(&self.filled) / 2;
        (is_tight && self.may_grow()).then_some(add)
    }

    fn drop_largest(&mut self) -> Option<Job> {
        let file = self.spare.pop()?;
        self.total -= file.extent.size;
        Some(Job::Drop(file))
    }
}

/// The journal's files under one lock, with the condition variable on which the three threads wait.
pub(crate) struct Pool {
    state: Mutex<State>,
    changed: Condvar,
}

impl Pool {
    /// Makes a pool of the `files` that recovery found. They hold the frames from `checkpointed` to
    /// just before `end`.
    pub(crate) fn new(
        bound: u64,
        files: Vec<JournalFile>,
        checkpointed: Sequence,
        end: Sequence,
    ) -> Self {
        let total = total_size(&files);
        let mut state = State { bound, total, end, checkpointed, ..State::default() };
        for file in files {
            if file.end == end {
                state.current = Some(file);
            } else {
                state.retire(file);
            }
        }
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }

    /// Lends the writer a file with room for `bytes`, and waits for one if need be. `None` tells the
    /// writer to give up.
    pub(super) fn borrow(&self, bytes: u64) -> Option<JournalFile> {
        let mut state = self.state.lock();
        if state.phase == Phase::Stopped {
            return None;
        }
        state.should_shrink = false;
        match state.current.take() {
            Some(file) if file.room() >= bytes => return Some(file),
            Some(file) => state.retire(file),
            None => {}
        }
        state.wanted = Some(bytes);
        self.changed.notify_all();
        loop {
            if let Some(position) = state.spare.iter().position(|file| file.room() >= bytes) {
                state.wanted = None;
                self.changed.notify_all();
                return Some(state.spare.remove(position));
            }
            if state.phase == Phase::Stopped || (state.phase == Phase::Draining && state.is_stuck())
            {
                return None;
            }
            self.changed.wait(&mut state);
        }
    }

    /// Takes back the file, which holds one more durable frame.
    pub(super) fn give_back(&self, file: JournalFile) {
        let mut state = self.state.lock();
        state.end = file.end;
        state.current = Some(file);
        if mem::take(&mut state.checkpointer_sleeps) {
            self.changed.notify_all();
        }
    }

    /// Waits for the grower's next job. `None` tells it to stop.
    pub(super) fn next_job(&self) -> Option<Job> {
        let mut state = self.state.lock();
        while state.phase != Phase::Stopped {
            match state.next_job() {
                Some(job) => return Some(job),
                None if mem::take(&mut state.cannot_grow) => return Some(Job::Recover),
                None => self.changed.wait(&mut state),
            }
        }
        None
    }

    pub(super) fn add(&self, file: JournalFile) {
        self.change(|state| {
            state.cannot_grow = false;
            state.total += file.extent.size;
            state.retire(file);
        });
    }

    /// Notes that a file could not be added, and waits for `pause` or for the pool to change.
    pub(super) fn failed_to_grow(&self, pause: Duration) {
        let mut state = self.state.lock();
        if !mem::replace(&mut state.cannot_grow, true) {
            self.changed.notify_all();
        }
        if state.phase != Phase::Stopped {
            self.changed.wait_for(&mut state, pause);
        }
    }

    /// Waits until the journal has moved past `end`, or the log stops.
    pub(crate) fn sleep_at(&self, end: Sequence) {
        let mut state = self.state.lock();
        while state.end == end && state.phase != Phase::Stopped {
            state.checkpointer_sleeps = true;
            self.changed.wait(&mut state);
        }
    }

    /// Makes the checkpointer wait for `pause`. The wait ends early if the journal needs room, unless
    /// the last checkpoint failed. `None` tells the checkpointer to stop.
    pub(crate) fn watch(&self, pause: Duration) -> Option<Progress> {
        let mut state = self.state.lock();
        let is_calm = |state: &mut State| {
            state.phase != Phase::Stopped && (state.cannot_checkpoint || !state.needs_room())
        };
        self.changed.wait_while_for(&mut state, is_calm, pause);
        (state.phase != Phase::Stopped)
            .then(|| Progress { end: state.end, needs_room: state.needs_room() })
    }

    /// Whether a checkpoint should hurry. It should if filled files take `eighths` eighths of the
    /// bound, if the writer can get no other file, or if the log is closing.
    pub(crate) fn is_under_pressure(&self, eighths: u64) -> bool {
        let state = self.state.lock();
        state.phase != Phase::Running || state.has_filled(state.bound / 8 * eighths)
    }

    /// Frees the files whose frames all lie before `end`, which a checkpoint has published.
    pub(crate) fn recycle(&self, end: Sequence) {
        self.change(|state| {
            state.cannot_checkpoint = false;
            state.checkpointed = end;
            mem::take(&mut state.filled).into_iter().for_each(|file| state.retire(file));
        });
    }

    pub(crate) fn failed_to_checkpoint(&self) {
        self.change(|state| state.cannot_checkpoint = true);
    }

    /// Has the grower give back most of an idle journal.
    pub(crate) fn shrink(&self) {
        self.change(|state| {
            if state.end == state.checkpointed && state.total > state.bound / 32 {
                state.should_shrink = true;
                if let Some(file) = state.current.take() {
                    state.retire(file);
                }
            }
        });
    }

    /// Starts the close. From here on, the writer waits for room only while a checkpoint or the grower
    /// can provide some.
    pub(crate) fn drain(&self) {
        self.change(|state| {
            if state.phase == Phase::Running {
                state.phase = Phase::Draining;
            }
        });
    }

    pub(crate) fn stop(&self) {
        self.change(|state| state.phase = Phase::Stopped);
    }

    /// The sequence number after the last durable frame.
    pub(crate) fn end(&self) -> Sequence {
        self.state.lock().end
    }
}
