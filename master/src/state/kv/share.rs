//! One partition's part of a client's batch.

use raftstore::RequestId;
use serde::{Deserialize, Serialize};

use super::{Batch, Outcome, Region};

/// Some operations of a request, with what it takes to run them rightly while partitions split and merge.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Share<'a> {
    /// An operation on a range acts only on these points, and needs the partition to own those that it reaches.
    pub(crate) region: Region,
    /// The position of each operation in the request.
    pub(crate) places: Vec<u32>,
    #[serde(borrow)]
    pub(crate) batch: Batch<'a>,
}

/// A request whose outcomes are kept under `id`, so that a repeat gets them. A repeat may be divided among the
/// partitions in another way, so it is `hash` that tells it from another request.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeyedRequest {
    pub(crate) id: RequestId,
    pub(crate) hash: [u8; 16],
}

/// The operation that has made an atomic batch fail.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Refusal {
    /// Its position in the request.
    pub(crate) place: u32,
    pub(crate) outcome: Outcome,
}

/// How an atomic batch has ended, as one partition tells a repeat.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Answer {
    /// The outcomes of this partition's share.
    Done(Vec<Outcome>),
    Refused(Refusal),
}
