//! The plain types of the public API: errors, events, statuses, and the traits for a state machine
//! and for a partition's handle.
//!
//! The other folders fill these types in and hand them to the user, and the crate's root exports
//! them. This is the lowest layer. It imports no other folder, starts no thread, and does no I/O.

mod error;
mod event;
mod machine;
mod partition;
mod refusal;
mod room;
mod status;

pub use error::{BoxError, Error, FolderError, StartError};
pub(crate) use event::Publisher;
pub use event::{Event, Events};
pub(crate) use machine::{BATCH_REPLY_BYTES, Logged, apply_some};
pub use machine::{Command, ReceiptChange, Snapshot, StateMachine};
pub use partition::{
    MAX_BATCH_COMMANDS, MAX_BYTES, Partition, PartitionConfig, Pending, RequestOptions,
};
pub(crate) use partition::{Promise, sealed::Sealed};
pub use refusal::Refusal;
pub use room::Room;
pub use status::{
    Availability, Lag, Member, MemberStatus, PartitionStatus, PeerStatus, Progress, ServerStatus,
};
