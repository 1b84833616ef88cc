//! A volume's partition: which keys it owns, what it can be asked, and its state machine.

mod machine;
mod protocol;
mod routing;
mod shape;
mod start;
mod version;

pub(crate) use machine::KeyValueFsm;
pub(crate) use protocol::{Description, Query, Reply, Write};
pub(crate) use routing::{RouteEpoch, Share, hash_slot};
pub(crate) use shape::{Engine, Layout, Shape};
pub(crate) use start::start;
pub(crate) use version::{Version, VersionEpoch};
