//! The errors of the data routes. Every one but `outcome_unknown` means that nothing was applied.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use raftstore::Error;
use serde_json::json;

use super::parameters::BadParameter;
use crate::router::RouteError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    BadRequest,
    Unauthorized,
    NoRoute,
    NoVolume,
    NoKey,
    BadMethod,
    TooLarge,
    RateLimited,
    NoLeader,
    Overloaded,
    DiskFull,
    OutcomeUnknown,
    VolumeFull,
}

impl Kind {
    fn status_and_code(self) -> (StatusCode, &'static str) {
        match self {
            Self::BadRequest => (StatusCode::BAD_REQUEST, "bad_request"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized"),
            Self::NoRoute => (StatusCode::NOT_FOUND, "no_route"),
            Self::NoVolume => (StatusCode::NOT_FOUND, "no_volume"),
            Self::NoKey => (StatusCode::NOT_FOUND, "no_key"),
            Self::BadMethod => (StatusCode::METHOD_NOT_ALLOWED, "bad_method"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Self::RateLimited => (StatusCode::TOO_MANY_REQUESTS, "rate_limited"),
            Self::NoLeader => (StatusCode::SERVICE_UNAVAILABLE, "no_leader"),
            Self::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, "overloaded"),
            Self::DiskFull => (StatusCode::SERVICE_UNAVAILABLE, "disk_full"),
            Self::OutcomeUnknown => (StatusCode::GATEWAY_TIMEOUT, "outcome_unknown"),
            Self::VolumeFull => (StatusCode::INSUFFICIENT_STORAGE, "volume_full"),
        }
    }
}

#[derive(Debug)]
pub(super) struct ApiError {
    kind: Kind,
    message: String,
}

impl ApiError {
    pub(super) fn new(kind: Kind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }
}

impl From<BadParameter> for ApiError {
    fn from(error: BadParameter) -> Self {
        Self::new(Kind::BadRequest, error)
    }
}

impl From<RouteError> for ApiError {
    fn from(error: RouteError) -> Self {
        match error {
            RouteError::NoVolume => Self::new(Kind::NoVolume, "there is no volume of that name"),
            RouteError::Unconfirmed => Self::new(
                Kind::NoLeader,
                "this node does not know the volume, and the metadata group has no leader to ask",
            ),
            RouteError::Partition(Error::OutcomeUnknown) => Self::new(
                Kind::OutcomeUnknown,
                "the write may or may not be applied: its leader changed, or timeout_ms ran out",
            ),
            RouteError::Partition(error @ (Error::Overloaded | Error::TooManyRequestIds)) => {
                Self::new(Kind::Overloaded, error)
            }
            RouteError::Partition(error @ Error::DiskFull) => Self::new(Kind::DiskFull, error),
            RouteError::Partition(error @ Error::TooLarge(_)) => Self::new(Kind::TooLarge, error),
            RouteError::Partition(error) => Self::new(Kind::NoLeader, error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, code) = self.kind.status_and_code();
        metrics::counter!("master_http_errors_total", "error" => code).increment(1);
        let mut response =
            (status, Json(json!({ "error": code, "message": self.message }))).into_response();
        if matches!(status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS) {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
