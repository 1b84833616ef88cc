//! The error response of the data routes and the gate, and how the services' errors map to it.
//!
//! Every kind of error but `outcome_unknown` means that nothing was applied.

use std::fmt::Display;
use std::time::Duration;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use raftstore::Error;
use raftstore_api::{ErrorBody, ErrorKind};

use super::parameters::BadParameter;
use crate::service::access::Denial;
use crate::service::keys::{RouteError, WaitError};
use crate::service::watch::WatchError;

/// Registers a counter at zero for each kind of error that is not the request's fault.
pub(super) fn register_counters() {
    use ErrorKind::{DiskFull, NoLeader, OutcomeUnknown, Overloaded, VolumeFull};
    for kind in [NoLeader, Overloaded, DiskFull, OutcomeUnknown, VolumeFull] {
        counter(kind).increment(0);
    }
}

fn counter(kind: ErrorKind) -> metrics::Counter {
    metrics::counter!("master_http_errors_total", "error" => kind.as_str())
}

/// An error that is sent as a JSON body, with the HTTP status of its kind.
#[derive(Debug)]
pub(super) struct ApiError(pub(super) ErrorBody);

impl ApiError {
    pub(super) fn new(error: ErrorKind, message: impl ToString) -> Self {
        Self(ErrorBody { error, message: message.to_string(), owner: None })
    }

    pub(super) fn bad_request(message: impl ToString) -> Self {
        Self::new(ErrorKind::BadRequest, message)
    }

    pub(super) fn too_large(what: &str, limit_bytes: usize) -> Self {
        Self::new(
            ErrorKind::TooLarge,
            format!("the {what} is over the limit of {limit_bytes} bytes"),
        )
    }

    pub(super) fn lock_held(owner: String, left: Duration) -> Self {
        let message = format!("{owner} holds the lock for another {} ms", left.as_millis());
        Self(ErrorBody { error: ErrorKind::LockHeld, message, owner: Some(owner) })
    }

    /// Prefixes the message with the part of the request that is at fault.
    pub(super) fn about(self, part: impl Display) -> Self {
        Self(ErrorBody { message: format!("{part}: {}", self.0.message), ..self.0 })
    }
}

impl From<BadParameter> for ApiError {
    fn from(error: BadParameter) -> Self {
        Self::new(ErrorKind::BadRequest, error)
    }
}

impl From<Denial> for ApiError {
    fn from(denial: Denial) -> Self {
        Self::new(ErrorKind::Unauthorized, denial)
    }
}

impl From<WatchError> for ApiError {
    fn from(error: WatchError) -> Self {
        let kind = match error {
            WatchError::Expired => ErrorKind::CursorExpired,
            WatchError::TooWide(_) => ErrorKind::BadRequest,
            WatchError::TooMany | WatchError::Stopping => ErrorKind::Overloaded,
            WatchError::Route(error) => return error.into(),
        };
        Self::new(kind, error)
    }
}

impl From<WaitError> for ApiError {
    fn from(error: WaitError) -> Self {
        let kind = match error {
            WaitError::NodeFull | WaitError::QueueFull => ErrorKind::Overloaded,
            WaitError::Revoked => ErrorKind::Unauthorized,
            WaitError::Route(error) => return error.into(),
        };
        Self::new(kind, error)
    }
}

impl From<RouteError> for ApiError {
    fn from(error: RouteError) -> Self {
        let kind = match &error {
            RouteError::NoVolume => ErrorKind::NoVolume,
            RouteError::Restoring => ErrorKind::Restoring,
            RouteError::VolumeFull | RouteError::VolumeWasFull => ErrorKind::VolumeFull,
            RouteError::KeyReused => ErrorKind::KeyReused,
            RouteError::OutcomeUnknown
            | RouteError::Withheld
            | RouteError::Moved { is_in_doubt: true, .. } => ErrorKind::OutcomeUnknown,
            RouteError::NotTried
            | RouteError::Contended
            | RouteError::Moving
            | RouteError::Moved { .. }
            | RouteError::AnswerMemoryFull
            | RouteError::Partition(Error::Overloaded | Error::TooManyRequestIds) => {
                ErrorKind::Overloaded
            }
            RouteError::Partition(Error::DiskFull) => ErrorKind::DiskFull,
            RouteError::Partition(Error::TooLarge(_)) => ErrorKind::TooLarge,
            RouteError::Unconfirmed
            | RouteError::Unreserved
            | RouteError::Replaced
            | RouteError::Rebuilding
            | RouteError::Unreadable
            | RouteError::Partition(_) => ErrorKind::NoLeader,
        };
        Self::new(kind, error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        counter(self.0.error).increment(1);
        let status = self.0.error.status();
        let mut response = (status, Json(self.0)).into_response();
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
