//! The state machine of a volume's partition, which holds keys, locks and sequences.
//!
//! [`open()`] builds a machine for one replica. A request then passes through these files:
//!
//! 1. The caller finds the partition that owns the key ([`shape`], [`routing`], [`route_table`]), and
//!    encodes a [`Write`] or a [`Query`] ([`protocol`], [`share`]).
//! 2. [`machine`] decodes the request, and checks that its keys lie in the partition's [`region`]. A repeat
//!    of an earlier request is answered from [`kept_replies`] and [`kept_outcomes`].
//! 3. [`write_set`] runs a batch of operations on keys, and [`locks`] changes leases by the time of
//!    [`lease_clock`]. Versions, lock tokens and sequence ids come from [`version`].
//! 4. [`records`] encodes the result, and [`storage`] keeps it, in the node's store or in memory.
//!
//! Work that spans partitions is a [`transaction`]. Partitions split and merge by a [`hand_over`], which
//! their sizes and their [`load`] call for. For a backup, [`export`] reads a partition out in chunks, and
//! [`backup_chunk`] loads them again.
//!
//! The folder imports `store`, `base`, `usage` and the metadata's record of a volume. A machine on the
//! store may block on the disk. Replicated state depends only on the log. The node's own clocks only say
//! when a transaction is overdue, and estimate a lease's remaining time.

mod backup_chunk;
mod export;
pub(crate) mod hand_over;
mod id_filter;
mod kept_outcomes;
mod kept_replies;
mod lease_clock;
mod load;
mod locks;
mod machine;
mod open;
mod protocol;
mod records;
mod region;
mod route_table;
mod routing;
mod shape;
mod share;
mod span;
mod storage;
#[cfg(test)]
mod tests;
mod transaction;
mod version;
mod write_set;

pub(crate) use backup_chunk::{BackupChunk, ChunkNumber, Content, Record};
pub(crate) use export::{Bookmark, EXPORT_TIME};
pub(crate) use hand_over::{HandOverId, Transfer};
pub(crate) use machine::KeyValueFsm;
pub(crate) use open::open;
pub(crate) use protocol::{
    Action, Batch, Condition, Description, Holder, Item, Mode, Operation, Outcome, Page, Query,
    Reply, Scan, Target, Write,
};
pub(crate) use region::{Region, Scheme};
pub(crate) use route_table::RouteTable;
pub(crate) use routing::RouteEpoch;
pub(crate) use shape::{Engine, Layout, MAX_POINT_BYTES, Shape};
pub(crate) use share::{Answer, KeyedRequest, Refusal, Share};
pub(crate) use span::Span;
pub(crate) use transaction::{
    Age, Chore, Courier, Dues, Failure, Part, Place, Proposal, Standing, Step, Transaction,
    TransactionId, Verdict, Work,
};
pub(crate) use version::{EpochNumber, NumberBound, Version, VersionEpoch};
pub(crate) use write_set::MAX_RANGE_KEYS;
