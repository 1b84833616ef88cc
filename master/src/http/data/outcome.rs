//! Turns an operation's outcome into a success or an error, in the same way for one key and for a batch.

use raftstore_api::ErrorKind;
use raftstore_api::limits::MAX_GOTTEN_BYTES;

use crate::http::ApiError;
use crate::state::kv::{Outcome, Version};

/// What a client is told of an operation that succeeded.
#[derive(Default)]
pub(super) struct Success {
    pub(super) version: Option<Version>,
    pub(super) value: Option<Vec<u8>>,
    /// The time until a key that has been read expires.
    pub(super) ttl_ms: Option<u64>,
    /// How many keys a range deletion removed.
    pub(super) deleted: Option<u64>,
}

pub(super) fn into_success(outcome: Outcome) -> Result<Success, ApiError> {
    let unmet = |cause: &str| Err(ApiError::new(ErrorKind::PreconditionFailed, cause));
    match outcome {
        Outcome::Found(version, value) => {
            Ok(Success { version: Some(version), value: Some(value.into()), ..Success::default() })
        }
        Outcome::FoundExpiring(version, value, left) => {
            let (value, ttl_ms) = (Some(value.into()), Some(left.as_millis() as u64));
            Ok(Success { version: Some(version), value, ttl_ms, deleted: None })
        }
        Outcome::Written(version) => Ok(Success { version: Some(version), ..Success::default() }),
        Outcome::Incremented(version, number) => {
            let value = Some(number.to_string().into());
            Ok(Success { version: Some(version), value, ..Success::default() })
        }
        Outcome::Deleted | Outcome::Checked => Ok(Success::default()),
        Outcome::RangeDeleted { keys, .. } => {
            Ok(Success { deleted: Some(keys), ..Success::default() })
        }
        Outcome::NoKey => Err(ApiError::new(ErrorKind::NoKey, "there is no such key")),
        Outcome::Unmet(None) => unmet("the key does not exist"),
        Outcome::Unmet(Some(version)) => unmet(&format!("the key exists at version {version}")),
        Outcome::NotEmpty => unmet("a key with this prefix exists"),
        Outcome::LockLost => unmet("the lock is not held with this token"),
        Outcome::NotANumber => unmet("the value is not a signed 64-bit number in decimal text"),
        Outcome::Overflow => unmet("the sum would not fit a signed 64-bit number"),
        Outcome::OverAllowance => Err(ApiError::too_large(
            "sum of the values that the batch gets",
            MAX_GOTTEN_BYTES as usize,
        )),
        Outcome::Exhausted => Err(exhausted()),
    }
}

/// The error for a partition or a sequence that has no numbers left to give out.
pub(super) fn exhausted() -> ApiError {
    ApiError::new(ErrorKind::VolumeFull, "the partition or the sequence has used up its numbers")
}
