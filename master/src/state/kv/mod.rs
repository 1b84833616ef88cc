//! The state machine of a volume's partition, which holds keys, locks and sequences.
//!
//! [`open()`] builds a machine for one replica. A request then passes through these files:
//!
//! 1. The caller finds the partition that owns the key ([`shape`], [`routing`], [`route_table`]), and
//!    encodes a [`Write`] or a [`Query`] ([`protocol`], [`operation`], [`page`], [`share`]).
//! 2. [`machine`] decodes the request, and checks that its keys lie in the partition's [`region`]. A repeat
//!    of an earlier request is answered from [`kept_replies`] and [`kept_outcomes`].
//! 3. [`write_set`] runs a batch of operations on keys. [`locks`], their [`queue`]s and [`expiries`] go by the
//!    time of [`lease_clock`]. Versions, lock tokens and sequence ids come from [`version`].
//! 4. [`records`] encodes the result, and [`storage`] keeps it, in the node's store or in [`memory`].
//!
//! While a partition is watched, it keeps a [`history`] of its changes, and a [`frontier`] says how far a reader
//! has come.
//!
//! Work that spans partitions is a [`transaction`]. Partitions split and merge by a [`hand_over`], which
//! their sizes and their [`load`] call for. For a backup, [`export`] reads a partition out in chunks, and
//! [`backup_chunk`] loads them again.
//!
//! The folder imports `store`, `base`, `usage` and the metadata's record of a volume. A machine on the
//! store may block on the disk. Replicated state depends only on the log. The node's own clocks only say
//! when a transaction is overdue, and estimate the time that a lease or a key has left.

mod backup_chunk;
mod ends;
mod expiries;
mod export;
mod frontier;
pub(crate) mod hand_over;
mod history;
mod id_filter;
mod kept_outcomes;
mod kept_replies;
mod lease_clock;
mod load;
mod locks;
mod machine;
mod memory;
mod open;
mod operation;
mod page;
mod pending;
mod protocol;
mod queue;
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
mod timers;
mod transaction;
mod version;
mod write_set;

pub(crate) use backup_chunk::{BackupChunk, ChunkNumber, Content, Record};
pub(crate) use export::{Bookmark, EXPORT_TIME};
pub(crate) use frontier::{Frontier, PackedFrontier};
pub(crate) use hand_over::{HandOverId, Transfer};
pub(crate) use history::{ChangePage, ChangeScan, HISTORY_INTERVAL, KeyChange};
pub(crate) use machine::KeyValueFsm;
pub(crate) use open::open;
pub(crate) use operation::{Condition, Operation, Outcome, Target};
pub(crate) use page::{Item, Listing, Page, Scan};
pub(crate) use protocol::{Action, Batch, Description, Holder, Mode, Query, Reply, Write};
pub(crate) use queue::{LineId, PLACE_TIME, Ticket, UNDO_TIME, Waiter};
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
