//! The plain types of the public API, which the crate's root exports.
//!
//! `machine` has the trait that a user implements, and `partition` has the trait through which a user
//! sends requests, singly or in a `session`. What comes back is in `error`, `event`, `refusal`, `status`
//! and `verification`, whose types the
//! higher layers fill in. `room` has the levels of free disk space that a user can report.
//!
//! This is the lowest layer. It imports no other folder, starts no thread, and does no I/O.

mod error;
mod event;
mod machine;
mod partition;
mod refusal;
mod room;
mod session;
mod status;
mod verification;

pub use error::{BoxError, Error, FolderError, StartError};
pub(crate) use event::Publisher;
pub use event::{Event, Events};
pub(crate) use machine::{BATCH_REPLY_BYTES, Logged, apply_some};
pub use machine::{Command, IntoMachine, ReceiptChange, Snapshot, StateMachine};
pub use partition::{
    Consistency, MAX_BATCH_COMMANDS, MAX_BYTES, Partition, PartitionConfig, Pending, RequestOptions,
};
pub(crate) use partition::{Promise, Start, sealed::Sealed};
pub use refusal::Refusal;
pub use room::Room;
pub use session::Session;
pub(crate) use session::SessionEnd;
pub use status::{
    Availability, Lag, Member, MemberStatus, PartitionStatus, PeerStatus, Progress, ServerStatus,
};
pub use verification::Verification;
