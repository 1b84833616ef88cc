//! How a data folder comes to be a node of a cluster, and how nodes find each other.
//!
//! An empty folder has no Raft identity yet, so it asks for one over HTTP: to [found](apply) a
//! cluster with the other founders, or to be [admitted](admit) to one. Nodes whose links are
//! down [greet] each other the same way, which mends addresses that have changed.

mod admit;
mod apply;
mod book;
mod caller;
mod folder;
mod greet;
mod protocol;

pub(crate) use apply::{Applicant, Lobby};
pub(crate) use book::AddressBook;
pub(crate) use caller::Caller;
pub(crate) use folder::DataFolder;
pub(crate) use greet::{follow_roster, greet_strangers};
pub(crate) use protocol::{Application, Contact, Directory, Greeting, Seat, Verdict};

pub(crate) const JOIN_ROUTE: &str = "/peer/join";
pub(crate) const GREET_ROUTE: &str = "/peer/greet";
