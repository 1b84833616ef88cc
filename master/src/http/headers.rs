//! Checks the request headers that change what a request means, and so must never be ignored.
//!
//! Clients and proxies add many other headers, such as `User-Agent`, `Accept` and
//! `X-Forwarded-For`. No sender relies on those being obeyed, so any route takes them.

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use itertools::Itertools;
use raftstore_api::ErrorKind;

use super::ApiError;

/// The headers that change a request's meaning. A route takes one only if it declares it.
const MEANINGFUL: [&str; 17] = [
    "If-Match",
    "If-None-Match",
    "If-Modified-Since",
    "If-Unmodified-Since",
    "If-Range",
    "Range",
    "Content-Range",
    "Content-MD5",
    "Content-Digest",
    "Repr-Digest",
    "Digest",
    "Idempotency-Key",
    "Last-Event-ID",
    "X-HTTP-Method-Override",
    "X-HTTP-Method",
    "X-Method-Override",
    "Skip-Owner-Validation",
];

/// The headers that say how a body is encoded, each with the one encoding that a node reads.
const ENCODINGS: [(&str, &str); 3] = [
    ("Content-Encoding", "identity"),
    ("X-Cfs-Content-Encoding", "identity"),
    ("Transfer-Encoding", "chunked"),
];

/// Refuses a body that is compressed, or has any other encoding that the node does not read.
pub(super) fn check_encoding(headers: &HeaderMap) -> Result<(), ApiError> {
    for (given, value) in headers {
        if let Some((name, plain)) =
            ENCODINGS.iter().find(|it| it.0.eq_ignore_ascii_case(given.as_str()))
            && !value.is_empty()
            && !value.as_bytes().eq_ignore_ascii_case(plain.as_bytes())
        {
            let problem =
                format!("header {name}: it must be {plain}, since no body is decompressed");
            return Err(ApiError::new(ErrorKind::BadEncoding, problem));
        }
    }
    Ok(())
}

/// Refuses a meaningful header that is not among `declared`, the headers that the route obeys. It
/// also refuses a meaningful header or `Authorization` that is repeated with different values.
pub(super) fn check(headers: &HeaderMap, declared: &[String]) -> Result<(), String> {
    for given in headers.keys() {
        let meaningful = MEANINGFUL.into_iter().find(|it| it.eq_ignore_ascii_case(given.as_str()));
        let name = match meaningful {
            Some(name) if declared.iter().any(|it| it == name) => name,
            Some(name) => return Err(format!("header {name}: the route does not obey it")),
            None if given == AUTHORIZATION => "Authorization",
            None => continue,
        };
        if !headers.get_all(given).iter().all_equal() {
            return Err(format!(
                "header {name}: it is given more than once, with different values"
            ));
        }
    }
    Ok(())
}
