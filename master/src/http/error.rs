//! The errors of the data routes. Every one but `outcome_unknown` means that nothing was applied.

use std::fmt::Display;
use std::time::Duration;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use raftstore::Error;
use serde::Serialize;
use utoipa::ToSchema;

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
    LockHeld,
    PreconditionFailed,
    TooLarge,
    BadEncoding,
    KeyReused,
    RateLimited,
    NoLeader,
    Overloaded,
    DiskFull,
    Restoring,
    OutcomeUnknown,
    VolumeFull,
}

impl Kind {
    /// Those that are no fault of the request's.
    pub(super) const OF_THE_CLUSTER: [Self; 5] =
        [Self::NoLeader, Self::Overloaded, Self::DiskFull, Self::OutcomeUnknown, Self::VolumeFull];

    pub(super) fn counter(self) -> metrics::Counter {
        metrics::counter!("master_http_errors_total", "error" => self.status_and_code().1)
    }

    fn status_and_code(self) -> (StatusCode, &'static str) {
        match self {
            Self::BadRequest => (StatusCode::BAD_REQUEST, "bad_request"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized"),
            Self::NoRoute => (StatusCode::NOT_FOUND, "no_route"),
            Self::NoVolume => (StatusCode::NOT_FOUND, "no_volume"),
            Self::NoKey => (StatusCode::NOT_FOUND, "no_key"),
            Self::BadMethod => (StatusCode::METHOD_NOT_ALLOWED, "bad_method"),
            Self::LockHeld => (StatusCode::CONFLICT, "lock_held"),
            Self::PreconditionFailed => (StatusCode::PRECONDITION_FAILED, "precondition_failed"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Self::BadEncoding => (StatusCode::UNSUPPORTED_MEDIA_TYPE, "bad_encoding"),
            Self::KeyReused => (StatusCode::UNPROCESSABLE_ENTITY, "idempotency_key_reused"),
            Self::RateLimited => (StatusCode::TOO_MANY_REQUESTS, "rate_limited"),
            Self::NoLeader => (StatusCode::SERVICE_UNAVAILABLE, "no_leader"),
            Self::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, "overloaded"),
            Self::DiskFull => (StatusCode::SERVICE_UNAVAILABLE, "disk_full"),
            Self::Restoring => (StatusCode::SERVICE_UNAVAILABLE, "restoring"),
            Self::OutcomeUnknown => (StatusCode::GATEWAY_TIMEOUT, "outcome_unknown"),
            Self::VolumeFull => (StatusCode::INSUFFICIENT_STORAGE, "volume_full"),
        }
    }
}

#[derive(Debug)]
pub(super) struct ApiError {
    kind: Kind,
    message: String,
    owner: Option<String>,
}

/// Every error but `outcome_unknown` means that the request was not applied.
#[derive(Serialize, ToSchema)]
pub(super) struct ErrorBody {
    pub(super) error: &'static str,
    pub(super) message: String,
    /// With `lock_held`, who holds it
    #[serde(skip_serializing_if = "Option::is_none")]
    owner: Option<String>,
}

impl ApiError {
    pub(super) fn new(kind: Kind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string(), owner: None }
    }

    pub(super) fn bad_request(message: impl ToString) -> Self {
        Self::new(Kind::BadRequest, message)
    }

    pub(super) fn too_large(what: &str, limit_bytes: usize) -> Self {
        Self::new(Kind::TooLarge, format!("the {what} is over the limit of {limit_bytes} bytes"))
    }

    pub(super) fn lock_held(owner: String, left: Duration) -> Self {
        let message = format!("{owner} holds the lock for another {} ms", left.as_millis());
        Self { kind: Kind::LockHeld, message, owner: Some(owner) }
    }

    /// Says which part of the request is at fault.
    pub(super) fn about(self, part: impl Display) -> Self {
        Self { message: format!("{part}: {}", self.message), ..self }
    }

    pub(super) fn into_parts(self) -> (StatusCode, ErrorBody) {
        let (status, error) = self.kind.status_and_code();
        (status, ErrorBody { error, message: self.message, owner: self.owner })
    }
}

impl From<BadParameter> for ApiError {
    fn from(error: BadParameter) -> Self {
        Self::new(Kind::BadRequest, error)
    }
}

impl From<RouteError> for ApiError {
    fn from(error: RouteError) -> Self {
        let kind = match &error {
            RouteError::NoVolume => Kind::NoVolume,
            RouteError::Restoring => Kind::Restoring,
            RouteError::VolumeFull | RouteError::VolumeWasFull => Kind::VolumeFull,
            RouteError::KeyReused => Kind::KeyReused,
            RouteError::OutcomeUnknown | RouteError::Withheld => Kind::OutcomeUnknown,
            RouteError::NotTried
            | RouteError::PiledUp
            | RouteError::Partition(Error::Overloaded | Error::TooManyRequestIds) => {
                Kind::Overloaded
            }
            RouteError::Partition(Error::DiskFull) => Kind::DiskFull,
            RouteError::Partition(Error::TooLarge(_)) => Kind::TooLarge,
            RouteError::Unconfirmed
            | RouteError::Unreserved
            | RouteError::Rerouted
            | RouteError::Unreadable
            | RouteError::Partition(_) => Kind::NoLeader,
        };
        Self::new(kind, error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        self.kind.counter().increment(1);
        let (status, body) = self.into_parts();
        let mut response = (status, Json(body)).into_response();
        if matches!(status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS) {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        if status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
