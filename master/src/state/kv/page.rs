//! A scan of a partition's keys or locks, and the page that it gives.

use std::time::Duration;

use raftstore::Index;
use serde::{Deserialize, Serialize};

use super::{Span, Version};
use crate::store::Direction;

/// What a scan lists.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Listing {
    Keys,
    KeysAndValues,
    /// The locks that are held. An item's version is the token, and its value is the owner.
    Locks,
}

/// A request for one page of the keys in a span.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Scan {
    pub(crate) span: Span,
    pub(crate) direction: Direction,
    pub(crate) listing: Listing,
    pub(crate) max_items: u32,
    /// The most that the items may [weigh](Item::weight) together.
    pub(crate) max_weight: u32,
    /// The scan does not wait for transactions that were prepared after this index. They were undecided
    /// when it began, so each of their keys had its old value then. Otherwise it could wait for ever.
    pub(crate) horizon: Option<Index>,
}

/// One page of a scan's results.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Page {
    pub(crate) items: Vec<Item>,
    /// The first key that there was no room for, and the weight of its item.
    pub(crate) next: Option<(String, u32)>,
}

/// One key that a scan has found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Item {
    pub(crate) key: String,
    pub(crate) version: Version,
    /// Empty in a scan without values.
    #[serde(with = "serde_bytes")]
    pub(crate) value: Vec<u8>,
    /// The time until the key expires, or the lease ends.
    pub(crate) left: Option<Duration>,
}

impl Item {
    /// An upper bound on the bytes of an item as JSON, with its key escaped and its value in base64.
    pub(crate) fn weight(key: &[u8], value_bytes: usize) -> u32 {
        let escaped = key.iter().filter(|byte| matches!(byte, ..b' ' | b'"' | b'\\')).count();
        (72 + key.len() + 5 * escaped + value_bytes.div_ceil(3) * 4) as u32
    }
}
