//! Bounds the requests in flight, and the answers that clients have not yet read.

use axum::body::{Body, Bytes, HttpBody, to_bytes};
use axum::response::{IntoResponse, Response};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{ApiError, Kind};
use crate::router::{ANSWERS, Charge, SMALL_ANSWER_BYTES};

pub(super) struct Pressure {
    requests: Semaphore,
    max_requests: usize,
}

/// An answer, which holds its share until its last byte has been sent.
struct Charged(Bytes, #[expect(dead_code, reason = "it is only held")] Charge<'static>);

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Pressure {
    pub(super) fn new(max_requests: usize) -> Self {
        Self { requests: Semaphore::new(max_requests), max_requests }
    }

    /// A place among the requests in flight.
    pub(super) fn admit(&self) -> Result<SemaphorePermit<'_>, ApiError> {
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
        let length = response.body().size_hint().lower() as usize;
        if length <= SMALL_ANSWER_BYTES {
            return response;
        }
        let mut charge = ANSWERS.charge();
        if let Err(refusal) = charge.set(length)
            && changed_nothing
        {
            return ApiError::from(refusal).into_response();
        }
        let (head, body) = response.into_parts();
        let bytes = to_bytes(body, usize::MAX).await.expect("an answer is whole, in memory");
        Response::from_parts(head, Body::from(Bytes::from_owner(Charged(bytes, charge))))
    }
}
