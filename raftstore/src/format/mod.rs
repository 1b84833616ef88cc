//! The bytes that Raft's values become, on disk and on the wire.
//!
//! The layers above pass values in and get bytes back, or the reverse:
//!
//! - [`entry`] encodes a log entry, in the same way for the log and for the wire, and
//!   [`directive`] what the library itself puts in one.
//! - [`state`] encodes the two records that the log keeps for each replica, and [`stored`] the smaller
//!   values, such as memberships, tombstones and receipts.
//! - [`frame`] encodes what goes over a link: a heartbeat, Raft messages, a [`shard`] message or
//!   [`call`]s, some of which are [`errand`]s.
//!
//! Most of these use one of two versioned encodings: [`archive`] (rkyv), which can be read in place, or
//! `packed` (postcard), which is smaller.
//!
//! The types here mirror the consensus crate's, so that those can change while the formats do not. Once
//! a type has been released, it may only gain a variant at its end. Any other change needs a new
//! version.
//!
//! This folder does no I/O, reads no clock, and imports only `api`.

pub(crate) mod archive;
pub(crate) mod call;
pub(crate) mod directive;
pub(crate) mod entry;
pub(crate) mod errand;
pub(crate) mod frame;
mod packed;
pub(crate) mod shard;
pub(crate) mod state;
pub(crate) mod stored;
#[cfg(test)]
mod tests;

use consensus::PartitionId;

/// The id of the group under which the log stores a partition.
pub(crate) fn group(id: PartitionId) -> wal::GroupId {
    wal::GroupId(id.0)
}
