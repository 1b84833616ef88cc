//! Bounds the memory that answers take, from their first part until their client has read them.
//!
//! A read is charged as its parts arrive, and is refused when there is no room. So a read that waits
//! for a leader is charged only for what it holds. A batch that both writes and gets cannot be refused
//! once it has run, so it first waits for room for the most that it could get.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::{Semaphore, SemaphorePermit};

use super::RouteError;
use crate::base::deadline::Deadline;

/// An answer of up to this size is never refused, since a socket's buffer takes it at once.
pub(crate) const SMALL_ANSWER_BYTES: usize = 16 << 10;

/// The node's budget of memory for answers.
pub(crate) struct Answers {
    limit: usize,
    /// The sum of all charges, in bytes. It can exceed the limit.
    held: AtomicUsize,
    /// One permit for each byte that the answers of batches with writes may come to hold.
    reservable: Semaphore,
}

/// The bytes that one answer holds. Dropping the charge gives them back.
pub(crate) struct Charge {
    answers: Arc<Answers>,
    bytes: usize,
}

impl Answers {
    pub(in crate::service) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, held: AtomicUsize::new(0), reservable: Semaphore::new(limit) })
    }

    /// Starts an empty charge for one answer.
    pub(crate) fn charge(self: &Arc<Self>) -> Charge {
        Charge { answers: Arc::clone(self), bytes: 0 }
    }

    /// Whether a new charge of `bytes` would fit just now.
    pub(crate) fn has_room(&self, bytes: usize) -> bool {
        self.fits(bytes, self.held.load(Relaxed))
    }

    fn fits(&self, bytes: usize, others: usize) -> bool {
        bytes <= SMALL_ANSWER_BYTES || others + bytes <= self.limit
    }

    /// Waits until a batch with writes can reserve `bytes` for its answer. It fails at the deadline, or
    /// if answers already hold three quarters of the limit.
    pub(super) async fn reserve(
        &self,
        bytes: u32,
        deadline: Deadline,
    ) -> Result<SemaphorePermit<'_>, RouteError> {
        let room = deadline.limit(self.reservable.acquire_many(bytes)).await.and_then(Result::ok);
        room.filter(|_| self.held.load(Relaxed) < self.limit / 4 * 3)
            .ok_or(RouteError::AnswerMemoryFull)
    }
}

impl Charge {
    /// Sets the charge to `bytes`. It fails if the answer has grown, is not small, and takes the total
    /// past the limit. The bytes are counted even then, since the caller holds them.
    pub(crate) fn set(&mut self, bytes: usize) -> Result<(), RouteError> {
        let before = std::mem::replace(&mut self.bytes, bytes);
        let others = self.answers.held.fetch_add(bytes.wrapping_sub(before), Relaxed) - before;
        let fits = bytes <= before || self.answers.fits(bytes, others);
        if fits { Ok(()) } else { Err(RouteError::AnswerMemoryFull) }
    }

    pub(super) fn add(&mut self, bytes: usize) -> Result<(), RouteError> {
        self.set(self.bytes + bytes)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.answers.held.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MIB: usize = 1 << 20;

    #[tokio::test]
    async fn what_is_over_the_limit_still_counts_and_keeps_batches_from_writing() {
        let answers = Answers::new(4 * MIB);
        let reserve = |bytes| answers.reserve(bytes, Deadline::after(Duration::from_millis(20)));
        let reserved = reserve(3 << 20).await.unwrap();
        assert!(reserve(2 << 20).await.is_err());
        drop(reserved);

        let (mut first, mut second) = (answers.charge(), answers.charge());
        first.set(3 * MIB).unwrap();
        assert_eq!(second.set(4 * MIB), Err(RouteError::AnswerMemoryFull));
        first.set(MIB).unwrap();
        drop(first);
        assert!(answers.charge().set(MIB).is_err() && reserve(0).await.is_err());
        assert_eq!([SMALL_ANSWER_BYTES, MIB].map(|bytes| answers.has_room(bytes)), [true, false]);
        answers.charge().set(SMALL_ANSWER_BYTES).unwrap();
        drop(second);
        assert!(answers.charge().set(4 * MIB).is_ok() && reserve(4 << 20).await.is_ok());
    }
}
