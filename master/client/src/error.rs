//! How a call fails.

use http::StatusCode;
use raftstore_api::{Effect, Envelope, ErrorBody, ErrorKind};
use serde::de::IgnoredAny;

use crate::Reply;

/// The most of an unexpected reply that an error quotes.
const MAX_QUOTED_CHARS: usize = 1000;

/// Why a call failed. Every case but [`Error::OutcomeUnknown`] and [`Error::Unfinished`] means that
/// nothing changed.
#[derive(Debug, thiserror::Error)]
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
    /// The [`Code`](raftstore_api::Code) of an admin route.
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
