//! CubeFS's envelope: `{"code", "msg", "data"}`, with HTTP 200 for a refusal too.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use raftstore::Error;
use serde::Serialize;

use crate::http::parameters::BadParameter;
use crate::metadata::Refusal;
use crate::volumes::VolumeError;

/// CubeFS's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Code {
    /// The only one whose message CubeFS's SDK shows.
    Other = 1,
    BadParameter = 2,
    /// CubeFS's "raft persistence".
    OutcomeUnknown = 4,
    NoVolume = 7,
    DuplicateVolume = 14,
    TooFewNodes = 26,
    NoLeader = 33,
    WrongAuthKey = 34,
}

#[derive(Serialize)]
struct Envelope<'a, T> {
    code: u8,
    msg: &'a str,
    data: T,
}

pub(super) type Answer = Result<Response, Failure>;

pub(super) fn success(data: impl Serialize) -> Answer {
    Ok(Json(Envelope { code: 0, msg: "success", data }).into_response())
}

#[derive(Debug)]
pub(super) struct Failure {
    code: Code,
    message: String,
}

impl Failure {
    pub(super) fn new(code: Code, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        // As in CubeFS, the status sends its SDK on to the next node, which may have a leader.
        let status =
            if self.code == Code::NoLeader { StatusCode::BAD_REQUEST } else { StatusCode::OK };
        (status, Json(Envelope { code: self.code as u8, msg: &self.message, data: () }))
            .into_response()
    }
}

impl From<BadParameter> for Failure {
    fn from(error: BadParameter) -> Self {
        Self::new(Code::BadParameter, error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::NoLeader => Self::new(
                Code::NoLeader,
                "no leader: this node cannot reach a quorum of the metadata group",
            ),
            Error::OutcomeUnknown => Self::new(
                Code::OutcomeUnknown,
                "the change may or may not be made: the metadata group did not answer",
            ),
            other => Self::new(Code::Other, other),
        }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::NotFounded => Code::NoLeader,
            Refusal::DuplicateVolume | Refusal::NameRetired(_) => Code::DuplicateVolume,
            Refusal::NoVolume => Code::NoVolume,
            Refusal::BadPlacement
            | Refusal::TooManyVolumes { .. }
            | Refusal::TooManyReplicas { .. } => Code::Other,
        };
        Self::new(code, refusal)
    }
}

impl From<VolumeError> for Failure {
    fn from(error: VolumeError) -> Self {
        match error {
            VolumeError::Metadata(error) => error.into(),
            VolumeError::Refused(refusal) => refusal.into(),
            VolumeError::TooFewNodes { .. } => Self::new(Code::TooFewNodes, error),
            VolumeError::Leaderless { .. } | VolumeError::StillServing { .. } => {
                Self::new(Code::Other, error)
            }
        }
    }
}
