//! How a call fails.

use http::StatusCode;
use raftstore_api::data::BatchResult;
use raftstore_api::{Address, Code, Effect, Envelope, ErrorBody, ErrorKind};
use serde::de::IgnoredAny;

use crate::{Miss, Reply};

/// The most of an unexpected reply that an error quotes.
const MAX_QUOTED_CHARS: usize = 1000;

/// Why a call failed. Every case but [`Error::OutcomeUnknown`] and [`Error::Unfinished`] means that
/// nothing changed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A node refused the request itself, so no other node was tried.
    #[error("{}", .0.message)]
    Refused(Refusal),
    /// No node could serve the request now. The text gives each node's reason.
    #[error("{0}")]
    Unavailable(String),
    /// The change may or may not have been made.
    #[error("the outcome is unknown: {0}")]
    OutcomeUnknown(String),
    /// An admin change was made, but has not yet taken effect on every node. The cluster finishes it.
    #[error("{0}")]
    Unfinished(String),
    /// The options or the request cannot be used, so nothing was sent.
    #[error("{0}")]
    Invalid(String),
}

/// A node's refusal of a request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Refusal {
    /// The HTTP status.
    pub status: StatusCode,
    /// The error of a data route.
    pub kind: Option<ErrorKind>,
    /// The [`Code`] of an admin route.
    pub code: Option<u8>,
    /// The node's reason.
    pub message: String,
}

impl Error {
    /// The error that a data route refused the request with, if one did.
    pub fn kind(&self) -> Option<ErrorKind> {
        if let Self::Refused(refusal) = self { refusal.kind } else { None }
    }

    pub(crate) fn invalid(cause: impl ToString) -> Self {
        Self::Invalid(cause.to_string())
    }

    /// The error of a request that has arrived, and whose answer says nothing for certain.
    pub(crate) fn in_doubt(effect: Effect, why: String) -> Self {
        if effect == Effect::Change { Self::OutcomeUnknown(why) } else { Self::Unavailable(why) }
    }
}

impl Refusal {
    /// Reads the reason in a reply: an error's message, an envelope's, or plain text such as a proxy's.
    pub fn of(reply: &Reply) -> Self {
        let (status, body) = (reply.status(), reply.body());
        if let Ok(ErrorBody { error, message, .. }) = serde_json::from_slice(body) {
            Self { status, kind: Some(error), code: None, message }
        } else if let Ok(Envelope::<IgnoredAny> { code, msg, .. }) = serde_json::from_slice(body) {
            Self { status, kind: None, code: Some(code), message: msg }
        } else {
            let text = String::from_utf8_lossy(body);
            let message = format!("HTTP {status}: {:.MAX_QUOTED_CHARS$}", text.trim());
            Self { status, kind: None, code: None, message }
        }
    }
}

/// Says what one node's reply means, or the lack of one. Another node may be tried after `Unavailable`.
pub(crate) fn judge(
    node: &Address,
    effect: Effect,
    reply: Result<Reply, Miss>,
) -> Result<Reply, Error> {
    let (may_be_applied, why) = match reply {
        Err(miss) => (miss.may_have_arrived(), miss.to_string()),
        Ok(reply) if reply.status().is_success() || reply.status() == StatusCode::NOT_MODIFIED => {
            return Ok(reply);
        }
        Ok(reply) => match (reply.status(), Refusal::of(&reply)) {
            (StatusCode::GATEWAY_TIMEOUT, it) => (true, it.message),
            // A proxy's error does not tell whether the proxy had passed the request on.
            (status, it) if status.is_server_error() && it.kind.is_none() => (true, it.message),
            (StatusCode::SERVICE_UNAVAILABLE, it) => (false, it.message),
            (_, it) if it.code == Some(Code::NoLeader as u8) => (false, it.message),
            (_, it) => return Err(Error::Refused(it)),
        },
    };
    let why = format!("{node}: {why}");
    Err(if may_be_applied { Error::in_doubt(effect, why) } else { Error::Unavailable(why) })
}

/// Turns the failure of one operation of a batch into the error that it would have got alone.
pub(crate) fn judge_result(result: BatchResult) -> Result<BatchResult, Error> {
    let Some(kind) = result.error else { return Ok(result) };
    let (status, message) = (kind.status(), result.message.unwrap_or_default());
    Err(match status {
        StatusCode::GATEWAY_TIMEOUT => Error::OutcomeUnknown(message),
        StatusCode::SERVICE_UNAVAILABLE => Error::Unavailable(message),
        _ => Error::Refused(Refusal { status, kind: Some(kind), code: None, message }),
    })
}

/// Turns a refusal of one of these kinds into `None`.
pub(crate) fn unless<T>(kinds: &[ErrorKind], result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.kind().is_some_and(|kind| kinds.contains(&kind)) => Ok(None),
        result => result.map(Some),
    }
}
