//! Bounds the requests in flight, and the answers that clients have not yet read.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody, to_bytes};
use axum::response::{IntoResponse, Response};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use super::{ApiError, Kind};

const UNREAD_BYTES: usize = 256 << 20;
/// A socket's buffer takes an answer of this size at once.
const SMALL_BYTES: u64 = 16 << 10;

pub(super) struct Pressure {
    requests: Semaphore,
    max_requests: usize,
    /// A permit for each byte.
    unread: Arc<Semaphore>,
}

/// An answer, which holds its share until its last byte has been sent.
struct Charged(Bytes, #[expect(dead_code, reason = "it is only held")] OwnedSemaphorePermit);

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Pressure {
    pub(super) fn new(max_requests: usize) -> Self {
        let (requests, unread) =
            (Semaphore::new(max_requests), Arc::new(Semaphore::new(UNREAD_BYTES)));
        Self { requests, max_requests, unread }
    }

    /// A place among the requests in flight. A batch can both write and fetch, and cannot be refused
    /// once it has run, so it is refused here while answers are piling up.
    pub(super) fn admit(&self, is_batch: bool) -> Result<SemaphorePermit<'_>, ApiError> {
        if is_batch && self.unread.available_permits() < UNREAD_BYTES / 4 {
            return Err(piled_up());
        }
        self.requests.try_acquire().map_err(|_| {
            let reason = format!(
                "the node has {} requests in flight, which is --max-requests",
                self.max_requests
            );
            ApiError::new(Kind::Overloaded, reason)
        })
    }

    /// Charges a large answer. With no room for it, that of a request which changed nothing is refused.
    pub(super) async fn charge(&self, response: Response, changed_nothing: bool) -> Response {
        let length = response.body().size_hint().lower();
        if length <= SMALL_BYTES {
            return response;
        }
        match Arc::clone(&self.unread)
            .try_acquire_many_owned(length.min(UNREAD_BYTES as u64) as u32)
        {
            Ok(share) => {
                let (head, body) = response.into_parts();
                let bytes =
                    to_bytes(body, usize::MAX).await.expect("an answer is whole, in memory");
                Response::from_parts(head, Body::from(Bytes::from_owner(Charged(bytes, share))))
            }
            Err(_) if changed_nothing => piled_up().into_response(),
            Err(_) => response,
        }
    }
}

fn piled_up() -> ApiError {
    ApiError::new(
        Kind::Overloaded,
        "the node holds too many answers that their clients have not read",
    )
}
