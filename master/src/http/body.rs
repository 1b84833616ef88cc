//! Reads a request's body, up to a limit, and within a budget that all requests share.
//!
//! A client that is still sending when the connection closes sees a reset, not the refusal. So a
//! refused body of moderate size is read to its end and thrown away. The budget is charged as bytes
//! arrive, so a client cannot spend it merely by announcing a length.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::{HeaderMap, header};
use futures_util::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{ApiError, Kind};
use crate::deadline::Deadline;

const MAX_DRAINED_BYTES: usize = 64 << 20;
const DISCARD_TIME: Duration = Duration::from_secs(2);

/// A permit for each byte of body that the node may hold.
pub(super) static BUDGET: Semaphore = Semaphore::const_new(256 << 20);

/// A body, which holds its share of the budget until it is dropped.
#[derive(Debug)]
pub(super) struct Buffered<'a> {
    bytes: Vec<u8>,
    share: SemaphorePermit<'a>,
}

impl<'a> Buffered<'a> {
    fn empty(budget: &'a Semaphore) -> Option<Self> {
        Some(Self { bytes: Vec::new(), share: budget.try_acquire_many(0).ok()? })
    }

    /// `None` if the budget has no room, and then the share is given back at once.
    fn extended(mut self, chunk: &[u8], budget: &'a Semaphore) -> Option<Self> {
        self.share.merge(budget.try_acquire_many(chunk.len().try_into().ok()?).ok()?);
        self.bytes.extend_from_slice(chunk);
        Some(self)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// `what` names the body in the error.
pub(super) async fn read<'a>(
    headers: &HeaderMap,
    body: Body,
    what: &str,
    limit: usize,
    budget: &'a Semaphore,
    deadline: Deadline,
) -> Result<Buffered<'a>, ApiError> {
    let too_large = || ApiError::too_large(what, limit);
    let overloaded = || ApiError::new(Kind::Overloaded, "the node holds too many request bodies");
    // A client that expects a go-ahead has sent nothing yet, so there is nothing to drain.
    let worth_reading =
        if headers.contains_key(header::EXPECT) { limit } else { MAX_DRAINED_BYTES };
    if body.size_hint().lower() > worth_reading as u64 {
        return Err(too_large());
    }
    let (mut chunks, mut kept, mut length) = (body.into_data_stream(), Buffered::empty(budget), 0);
    let problem = loop {
        match deadline.limit(chunks.next()).await {
            Some(Some(Ok(chunk))) => {
                length += chunk.len();
                if length > MAX_DRAINED_BYTES {
                    return Err(too_large());
                }
                kept = kept.filter(|_| length <= limit);
                kept = kept.and_then(|kept| kept.extended(&chunk, budget));
            }
            _ if length > limit => return Err(too_large()),
            Some(None) => return kept.ok_or_else(overloaded),
            Some(Some(Err(_))) => break "was cut short",
            None => break "did not arrive within timeout_ms",
        }
    };
    Err(ApiError::new(Kind::BadRequest, format!("the {what} {problem}")))
}

/// Reads the body of a request that has been refused, so that its client sees why.
pub(super) async fn discard(headers: &HeaderMap, body: Body) {
    _ = read(headers, body, "body", 0, &BUDGET, Deadline::after(DISCARD_TIME)).await;
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use axum::response::IntoResponse;
    use futures_util::stream;

    use super::*;

    /// Sends chunks of 10 bytes, and checks that all were read. A refusal gives its status.
    async fn upload(budget: &Semaphore, chunks: usize) -> Result<Buffered<'_>, u16> {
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
        let budget = Semaphore::new(100);
        let held = upload(&budget, 7).await.unwrap();
        assert_eq!(upload(&budget, 8).await.unwrap_err(), 503);
        assert_eq!(upload(&budget, 9).await.unwrap_err(), 413);

        let rest = upload(&budget, 3).await.unwrap();
        assert_eq!(budget.available_permits(), 0);
        assert_eq!(upload(&budget, 0).await.unwrap().bytes(), b"");
        drop((held, rest));
        assert_eq!(upload(&budget, 8).await.unwrap().bytes(), b"0123456789".repeat(8));
        assert_eq!(budget.available_permits(), 100);
    }
}
