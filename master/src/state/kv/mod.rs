//! A volume's partition: which keys it owns, what it can be asked, and its state machine.

mod backup_chunk;
mod export;
mod lease_clock;
mod locks;
mod machine;
mod open;
mod protocol;
mod records;
mod routing;
mod shape;
mod span;
mod storage;
#[cfg(test)]
mod tests;
mod version;
mod write_set;

pub(crate) use backup_chunk::{BackupChunk, ChunkNumber, Content, Record};
pub(crate) use export::Bookmark;
pub(crate) use open::open;
pub(crate) use protocol::{
    Action, Batch, Condition, Description, Holder, Item, Mode, Operation, Outcome, Page, Query,
    Reply, Scan, Write,
};
pub(crate) use routing::RouteEpoch;
use routing::Share;
pub(crate) use shape::{Engine, Layout, Shape};
pub(crate) use span::Span;
pub(crate) use version::{EpochNumber, Version, VersionEpoch, Watermark};
pub(crate) use write_set::MAX_RANGE_KEYS;
