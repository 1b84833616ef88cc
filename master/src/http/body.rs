//! Reads a request's body, up to a limit.
//!
//! A client that is still sending when the connection closes sees a reset, not the 413. So a body
//! that is moderately over the limit is read to its end and thrown away.

use axum::body::{Body, HttpBody};
use axum::http::{HeaderMap, header};
use futures_util::StreamExt;

use super::{ApiError, Kind};
use crate::deadline::Deadline;

const MAX_DRAINED_BYTES: usize = 64 << 20;

/// `what` names the body in the error.
pub(super) async fn read(
    headers: &HeaderMap,
    body: Body,
    what: &str,
    limit: usize,
    deadline: Deadline,
) -> Result<Vec<u8>, ApiError> {
    let too_large =
        || ApiError::new(Kind::TooLarge, format!("the {what} is over the limit of {limit} bytes"));
    // A client that expects a go-ahead has sent nothing yet, so there is nothing to drain.
    let worth_reading =
        if headers.contains_key(header::EXPECT) { limit } else { MAX_DRAINED_BYTES };
    if body.size_hint().lower() > worth_reading as u64 {
        return Err(too_large());
    }
    let (mut chunks, mut bytes, mut length) = (body.into_data_stream(), Vec::new(), 0);
    let problem = loop {
        match deadline.limit(chunks.next()).await {
            Some(Some(Ok(chunk))) => {
                length += chunk.len();
                if length <= limit {
                    bytes.extend_from_slice(&chunk);
                } else if length > MAX_DRAINED_BYTES {
                    return Err(too_large());
                }
            }
            _ if length > limit => return Err(too_large()),
            Some(None) => return Ok(bytes),
            Some(Some(Err(_))) => break "was cut short",
            None => break "did not arrive within timeout_ms",
        }
    };
    Err(ApiError::new(Kind::BadRequest, format!("the {what} {problem}")))
}
