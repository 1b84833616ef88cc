//! A volume's partition: which keys it owns, what it can be asked, and its state machine.

mod draft;
mod export;
mod lease_clock;
mod locks;
mod machine;
mod parcel;
mod protocol;
mod records;
mod routing;
mod shape;
mod span;
mod start;
mod storage;
#[cfg(test)]
mod tests;
mod version;

pub(crate) use draft::MAX_RANGE_KEYS;
pub(crate) use export::Bookmark;
pub(crate) use parcel::{Content, Parcel, ParcelNumber, Record};
pub(crate) use protocol::{
    Action, Batch, Condition, Description, Holder, Item, Mode, Operation, Outcome, Page, Query,
    Reply, Scan, Write,
};
pub(crate) use routing::RouteEpoch;
use routing::Share;
pub(crate) use shape::{Engine, Layout, Shape};
pub(crate) use span::Span;
pub(crate) use start::start;
pub(crate) use version::{EpochNumber, Version, VersionEpoch, Watermark};

/// The most bytes in a key, or in the name of a lock or a sequence.
pub(crate) const MAX_KEY_BYTES: usize = 4 << 10;
pub(crate) const MAX_VALUE_BYTES: usize = 4 << 20;
/// The most bytes in the owner of a lock.
pub(crate) const MAX_OWNER_BYTES: usize = 256;
