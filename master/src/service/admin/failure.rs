//! The error of an operator's request, and how the library's errors and the metadata's refusals map to
//! CubeFS's error codes.

use raftstore::Error;
use raftstore_api::Code;

use crate::state::metadata::Refusal;

/// Why a request was not met: a code for programs, and a message for the operator.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) code: Code,
    pub(crate) message: String,
    /// Whether the change was made all the same.
    pub(crate) applied: bool,
}

impl Failure {
    pub(crate) fn new(code: Code, message: impl ToString) -> Self {
        Self { code, message: message.to_string(), applied: false }
    }
}

pub(crate) fn refuse<T>(code: Code, reason: impl ToString) -> Result<T, Failure> {
    Err(Failure::new(code, reason))
}

/// The answer to a change that is committed, but that did not take full effect in time.
pub(super) fn unfinished<T>(reason: impl ToString) -> Result<T, Failure> {
    Err(Failure { applied: true, ..Failure::new(Code::Other, reason) })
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
            Refusal::DuplicateUser => Code::DuplicateUser,
            Refusal::DuplicateAccessKey => Code::BadAccessKey,
            Refusal::NoUser => Code::NoUser,
            Refusal::UserOwnsVolume(_) => Code::UserOwnsVolumes,
            Refusal::IsOwner => Code::IsOwner,
            Refusal::Superseded | Refusal::BadPlacement | Refusal::NoNumbersLeft(_) => Code::Other,
        };
        Self::new(code, refusal)
    }
}
