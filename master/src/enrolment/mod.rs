//! How a data folder comes to be a node of a cluster, and how nodes find each other.
//!
//! An empty folder has no Raft identity yet, so it asks for one over HTTP: to [found](apply) a
//! cluster with the other founders, or to be [admitted](admit) to one. Nodes whose links are
//! down [greet] each other the same way, which mends addresses that have changed, and shows a
//! node if it [serves a second copy](roll) of its cluster.

mod admit;
mod apply;
mod book;
mod caller;
mod folder;
mod greet;
mod protocol;
mod roll;
mod seal;

pub(crate) use apply::{Applicant, Lobby};
pub(crate) use book::AddressBook;
pub(crate) use caller::Caller;
pub(crate) use folder::{DataFolder, Refills};
pub(crate) use greet::{follow_roster, greet_strangers};
pub(crate) use protocol::{
    Application, Contact, Directory, Greeting, GroupStatus, Life, Seat, Verdict,
};
pub(crate) use roll::Roll;
pub(crate) use seal::{Challenge, Seal};

pub(crate) const JOIN_ROUTE: &str = "/peer/join";
pub(crate) const GREET_ROUTE: &str = "/peer/greet";
pub(crate) const STATUS_ROUTE: &str = "/peer/status";
/// Room for a directory of the most nodes with the longest addresses.
pub(crate) const MAX_MESSAGE_BYTES: usize = 512 << 10;
