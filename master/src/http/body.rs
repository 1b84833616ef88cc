//! Reads a request's body, up to a limit, and within a memory budget that all requests share.
//!
//! The budget is charged as bytes arrive, so a client cannot spend it merely by announcing a length. A
//! refused body of moderate size is still read to its end and thrown away. Otherwise the connection
//! would close while its client was sending, and the client would see a reset in place of the refusal.
//!
//! Large bodies also take turns: only so many bytes of them are admitted at once. A body that waits
//! for its turn stays in its client and in the socket, where it costs this node nothing. So a crowd
//! of large bodies neither fills the budget, which small requests need too, nor takes the processor
//! from the bodies that are being written.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::{HeaderMap, header};
use futures_util::StreamExt;
use raftstore_api::ErrorKind;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::timeout;

use super::ApiError;
use crate::base::deadline::Deadline;

/// The most bytes of a refused body that are read and thrown away.
const MAX_DRAINED_BYTES: usize = 64 << 20;
/// How long [`Budget::discard`] reads before it gives up.
const DISCARD_TIME: Duration = Duration::from_secs(2);

/// A body of this size or more is large, and needs a turn.
const LARGE_BYTES: usize = 128 << 10;
/// The longest wait for a turn. It is short, so that a request which gets one can still end in time.
const TURN_WAIT: Duration = Duration::from_secs(2);
/// A turn ends after this long even if its request has not. So a slow client, or a partition with
/// no leader, cannot hold up other large bodies for long.
const TURN_TIME: Duration = Duration::from_secs(1);

/// The memory that request bodies may take. Clones share it.
#[derive(Clone, Debug)]
pub(super) struct Budget {
    /// A permit for each byte of body that the node may hold.
    bytes: Arc<Semaphore>,
    /// A permit for each byte of the large bodies that may have their turn at once.
    turns: Arc<Semaphore>,
    /// How many permits `turns` has in all. A larger body takes all of them.
    turn_bytes: usize,
}

/// A large body's turn. It lasts until this value is dropped, or until [`TURN_TIME`] has passed.
#[derive(Debug)]
struct LargeBodyPermit {
    _held: oneshot::Sender<()>,
}

impl Budget {
    pub(super) fn new(bytes: usize, turn_bytes: usize) -> Self {
        Self {
            bytes: Arc::new(Semaphore::new(bytes)),
            turns: Arc::new(Semaphore::new(turn_bytes)),
            turn_bytes,
        }
    }

    /// Reads and drops the body of a refused request, so that its client gets to see the refusal.
    pub(super) async fn discard(&self, headers: &HeaderMap, body: Body) {
        _ = read(headers, body, "body", 0, self, Deadline::after(DISCARD_TIME)).await;
    }

    /// Waits for a turn for a body of `bytes`. Returns `None` if none comes in time.
    async fn turn(&self, bytes: usize, deadline: Deadline) -> Option<LargeBodyPermit> {
        let permit = Arc::clone(&self.turns).acquire_many_owned(bytes.min(self.turn_bytes) as u32);
        let permit = timeout(TURN_WAIT.min(deadline.leader_wait() / 2), permit).await.ok()?.ok()?;
        let (_held, dropped) = oneshot::channel();
        tokio::spawn(async move {
            _ = timeout(TURN_TIME, dropped).await;
            drop(permit);
        });
        Some(LargeBodyPermit { _held })
    }
}

/// A body in memory. It holds its share of the budget until it is dropped.
#[derive(Debug)]
pub(super) struct Buffered {
    bytes: Vec<u8>,
    share: OwnedSemaphorePermit,
    turn: Option<LargeBodyPermit>,
}

impl Buffered {
    fn empty(budget: &Budget) -> Option<Self> {
        Some(Self {
            bytes: Vec::new(),
            share: Arc::clone(&budget.bytes).try_acquire_many_owned(0).ok()?,
            turn: None,
        })
    }

    /// Appends a chunk and charges the budget for it. If the budget has no room, this returns
    /// `None`, and the body's whole share is given back at once.
    fn extended(mut self, chunk: &[u8], budget: &Budget) -> Option<Self> {
        self.share.merge(
            Arc::clone(&budget.bytes).try_acquire_many_owned(chunk.len().try_into().ok()?).ok()?,
        );
        self.bytes.extend_from_slice(chunk);
        Some(self)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// Reads a whole body of at most `limit` bytes into memory. `what` names the body in an error.
///
/// It fails as `too_large` over the limit, as `overloaded` if the body gets no turn or no room in
/// the budget, and as `bad_request` if the body is late or cut short.
pub(super) async fn read(
    headers: &HeaderMap,
    body: Body,
    what: &str,
    limit: usize,
    budget: &Budget,
    deadline: Deadline,
) -> Result<Buffered, ApiError> {
    let too_large = || ApiError::too_large(what, limit);
    let overloaded =
        || ApiError::new(ErrorKind::Overloaded, "the node holds too many request bodies");
    // A client that sent `Expect` waits for a go-ahead before its body, so there is nothing to drain.
    let worth_reading =
        if headers.contains_key(header::EXPECT) { limit } else { MAX_DRAINED_BYTES };
    if body.size_hint().lower() > worth_reading as u64 {
        return Err(too_large());
    }
    let announced = body.size_hint().lower() as usize;
    let expected = body.size_hint().exact().map_or(limit, |exact| exact as usize);
    let mut kept = Buffered::empty(budget).filter(|_| announced <= limit);
    let (mut chunks, mut length) = (body.into_data_stream(), 0);
    let problem = loop {
        // A large body whose length is announced waits for its turn before any of it is read. One
        // of unknown length waits once it has grown large.
        let is_large = length.max(announced) >= LARGE_BYTES;
        if let Some(waiting) = kept.take_if(|kept| is_large && kept.turn.is_none()) {
            let turn = Box::pin(budget.turn(expected, deadline)).await;
            kept = turn.map(|turn| Buffered { turn: Some(turn), ..waiting });
        }
        match deadline.limit(chunks.next()).await {
            Some(Some(Ok(chunk))) => {
                length += chunk.len();
                if length > MAX_DRAINED_BYTES {
                    return Err(too_large());
                }
                kept = kept.filter(|_| length <= limit).and_then(|it| it.extended(&chunk, budget));
            }
            _ if length > limit => return Err(too_large()),
            Some(None) => return kept.ok_or_else(overloaded),
            Some(Some(Err(_))) => break "was cut short",
            None => break "did not arrive within timeout_ms",
        }
    };
    Err(ApiError::new(ErrorKind::BadRequest, format!("the {what} {problem}")))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use axum::response::IntoResponse;
    use futures_util::stream;

    use super::*;

    /// Sends chunks of 10 bytes, and checks that all were read. The error is a refusal's HTTP status.
    async fn upload(budget: &Budget, chunks: usize) -> Result<Buffered, u16> {
        let sent = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&sent);
        let body = Body::from_stream(stream::iter(0..chunks).map(move |_| {
            counter.fetch_add(1, Ordering::Relaxed);
            Ok::<_, Infallible>("0123456789")
        }));
        let deadline = Deadline::after(Duration::from_secs(60));
        let result = read(&HeaderMap::new(), body, "value", 80, budget, deadline).await;
        assert_eq!(sent.load(Ordering::Relaxed), chunks);
        result.map_err(|error| error.into_response().status().as_u16())
    }

    #[tokio::test]
    async fn a_body_over_the_budget_is_drained_and_refused_until_another_is_dropped() {
        let budget = Budget::new(100, 100);
        let held = upload(&budget, 7).await.unwrap();
        assert_eq!(upload(&budget, 8).await.unwrap_err(), 503);
        assert_eq!(upload(&budget, 9).await.unwrap_err(), 413);

        let rest = upload(&budget, 3).await.unwrap();
        assert_eq!(budget.bytes.available_permits(), 0);
        assert_eq!(upload(&budget, 0).await.unwrap().bytes(), b"");
        drop((held, rest));
        assert_eq!(upload(&budget, 8).await.unwrap().bytes(), b"0123456789".repeat(8));
        assert_eq!(budget.bytes.available_permits(), 100);
    }

    async fn upload_large(budget: &Budget, body: Body) -> Result<Buffered, u16> {
        let deadline = Deadline::after(Duration::from_secs(60));
        let result =
            read(&HeaderMap::new(), body, "value", 2 * LARGE_BYTES, budget, deadline).await;
        result.map_err(|error| error.into_response().status().as_u16())
    }

    #[tokio::test(start_paused = true)]
    async fn a_large_body_waits_unread_for_its_turn_and_small_ones_pass_it() {
        let budget = Budget::new(10 * LARGE_BYTES, LARGE_BYTES);
        let large = || upload_large(&budget, vec![0; LARGE_BYTES].into());
        let first = large().await.unwrap();
        let started = tokio::time::Instant::now();
        let finish_first = async {
            tokio::time::sleep(TURN_TIME / 2).await;
            assert_eq!(budget.bytes.available_permits(), 9 * LARGE_BYTES);
            assert!(upload(&budget, 8).await.is_ok());
            drop(first);
        };
        assert_eq!(tokio::join!(large(), finish_first).0.unwrap().bytes().len(), LARGE_BYTES);
        assert!((TURN_TIME / 2..TURN_TIME).contains(&started.elapsed()));
    }

    #[tokio::test(start_paused = true)]
    async fn unanswered_requests_give_up_their_turns_and_the_end_of_a_long_line_is_refused() {
        let budget = Budget::new(10 * LARGE_BYTES, LARGE_BYTES);
        let line = (0..4).map(|_| upload_large(&budget, vec![0; LARGE_BYTES].into()));
        let bodies = futures_util::future::join_all(line).await;
        assert!(bodies[0].is_ok() && bodies[1].is_ok());
        assert!(matches!(bodies[3], Err(503)));
    }

    #[tokio::test]
    async fn a_large_body_that_stops_arriving_gives_up_its_turn() {
        let budget = Budget::new(10 * LARGE_BYTES, LARGE_BYTES);
        let start = stream::iter([Ok::<_, Infallible>(vec![0; LARGE_BYTES])]);
        let stalled = upload_large(&budget, Body::from_stream(start.chain(stream::pending())));
        tokio::select! {
            biased;
            _ = stalled => panic!("the stalled body has held up the other"),
            other = upload_large(&budget, vec![0; LARGE_BYTES].into()) => assert!(other.is_ok()),
        }
    }
}
