//! How the two families of routes report a refusal.
#![allow(missing_docs, reason = "a code's name says what it means")]

use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::parameters::choice;

/// The answer of every admin route. As in CubeFS, a refusal usually has HTTP status 200 too
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(bound = "")]
pub struct Envelope<T> {
    /// 0 for success, and otherwise CubeFS's code of the refusal
    pub code: u8,
    pub msg: String,
    /// Null in a refusal
    #[schema(value_type = Value)]
    pub data: Option<T>,
    /// Present and true if the change was made in spite of the code, but has not taken full effect yet
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub applied: bool,
}

/// Why an admin route refused a request, by CubeFS's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// Any other refusal. It is the only code whose message CubeFS's SDK shows.
    Other = 1,
    BadParameter = 2,
    /// The change may or may not have been made. CubeFS calls this "raft persistence".
    OutcomeUnknown = 4,
    NoVolume = 7,
    NoMetaPartition = 10,
    NoPartition = 11,
    NoNode = 12,
    DuplicateVolume = 14,
    NoWritableNode = 23,
    CannotGoOffline = 25,
    TooFewNodes = 26,
    TooFewReplicas = 32,
    NoLeader = 33,
    WrongAuthKey = 34,
    NoAccessKey = 40,
    DuplicateUser = 45,
    NoUser = 46,
    /// CubeFS's "no policy".
    NotOwner = 50,
    UserOwnsVolumes = 53,
    BadUserId = 55,
    BadUserType = 56,
    BadAccessKey = 59,
    BadSecretKey = 60,
    IsOwner = 61,
}

/// The error of a data route. Every error but `outcome_unknown` means that nothing was applied
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    pub error: ErrorKind,
    pub message: String,
    /// With `lock_held`, who holds the lock
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
}

choice! {
    /// Why a data route refused a request
    ErrorKind {
        BadRequest = "bad_request",
        Unauthorized = "unauthorized",
        NoRoute = "no_route",
        NoVolume = "no_volume",
        NoKey = "no_key",
        BadMethod = "bad_method",
        LockHeld = "lock_held",
        CursorExpired = "cursor_expired",
        PreconditionFailed = "precondition_failed",
        TooLarge = "too_large",
        BadEncoding = "bad_encoding",
        KeyReused = "idempotency_key_reused",
        RateLimited = "rate_limited",
        NoLeader = "no_leader",
        Overloaded = "overloaded",
        DiskFull = "disk_full",
        Restoring = "restoring",
        OutcomeUnknown = "outcome_unknown",
        VolumeFull = "volume_full",
    }
}

impl ErrorKind {
    /// The HTTP status that the error is sent with.
    pub fn status(self) -> StatusCode {
        match self {
            Self::BadRequest => StatusCode::BAD_REQUEST,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::NoRoute | Self::NoVolume | Self::NoKey => StatusCode::NOT_FOUND,
            Self::BadMethod => StatusCode::METHOD_NOT_ALLOWED,
            Self::LockHeld => StatusCode::CONFLICT,
            Self::CursorExpired => StatusCode::GONE,
            Self::PreconditionFailed => StatusCode::PRECONDITION_FAILED,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::BadEncoding => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            Self::KeyReused => StatusCode::UNPROCESSABLE_ENTITY,
            Self::RateLimited => StatusCode::TOO_MANY_REQUESTS,
            Self::NoLeader | Self::Overloaded | Self::DiskFull | Self::Restoring => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Self::OutcomeUnknown => StatusCode::GATEWAY_TIMEOUT,
            Self::VolumeFull => StatusCode::INSUFFICIENT_STORAGE,
        }
    }
}
