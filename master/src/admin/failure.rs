//! Why an operator's request was not met, by CubeFS's codes.

use raftstore::Error;

use crate::metadata::Refusal;

/// CubeFS's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Code {
    /// The only one whose message CubeFS's SDK shows.
    Other = 1,
    BadParameter = 2,
    /// CubeFS's "raft persistence".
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

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) code: Code,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn new(code: Code, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }
}

impl Code {
    pub(crate) fn refuse<T>(self, reason: impl ToString) -> Result<T, Failure> {
        Err(Failure::new(self, reason))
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
            Refusal::DuplicateUser => Code::DuplicateUser,
            Refusal::DuplicateAccessKey => Code::BadAccessKey,
            Refusal::NoUser => Code::NoUser,
            Refusal::UserOwnsVolume(_) => Code::UserOwnsVolumes,
            Refusal::IsOwner => Code::IsOwner,
            Refusal::Overtaken | Refusal::BadPlacement | Refusal::NoNumbersLeft(_) => Code::Other,
        };
        Self::new(code, refusal)
    }
}
