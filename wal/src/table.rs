//! The content of the last checkpoint, in memory.
//!
//! Most groups are idle, so each is kept as the checkpoint file encodes it, in one small allocation.
//! The totals that a checkpoint needs are updated at each change, so that a checkpoint need not visit
//! idle groups to find them. Groups are in order of id, so opening or checkpointing a million of them
//! walks through memory in order.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::GroupId;
use crate::checkpoint::table::{decode_group, encode_group, outline};
use crate::group::Group;
use crate::segment::Segment;

/// An encoded group that is known to decode.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Packed(Arc<[u8]>);

impl Packed {
    pub(crate) fn new(group: &Group) -> Self {
        let blobs =
            group.state.len() + group.snapshot.as_ref().map_or(0, Bytes::len) + group.tail.len();
        let mut fields = Vec::with_capacity(blobs + 32);
        encode_group(&mut fields, group);
        Self(fields.into())
    }

    /// Copies the fields of a record from the checkpoint file. Returns `None` unless they decode as a
    /// group.
    pub(crate) fn check(fields: &[u8]) -> Option<Self> {
        let packed = Self(fields.into());
        decode_group(&Bytes::from_owner(Arc::clone(&packed.0))).map(|_| packed)
    }

    pub(crate) fn fields(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn tail_bytes(&self) -> usize {
        outline(&self.0).expect("it has been checked").0
    }

    /// Decodes the group if it has segments. For any other group this returns `None` without a full
    /// decode.
    pub(crate) fn with_segments(&self) -> Option<Group> {
        outline(&self.0).expect("it has been checked").1.then(|| self.unpack())
    }

    /// Decodes the group. Its blobs are slices of this allocation.
    pub(crate) fn unpack(&self) -> Group {
        decode_group(&Bytes::from_owner(Arc::clone(&self.0))).expect("it has been checked")
    }
}

/// Every group and tombstone, as of the last checkpoint.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Table {
    groups: BTreeMap<GroupId, Packed>,
    pub(crate) tombstones: FxHashMap<GroupId, Bytes>,
    /// The groups whose segments are mostly dropped entries.
    sparse: FxHashSet<GroupId>,
    /// The encoded size of all groups.
    bytes: usize,
    /// The part of `bytes` that the groups' tails take.
    tail_bytes: usize,
}

impl Table {
    pub(crate) fn get(&self, id: GroupId) -> Option<Group> {
        self.packed(id).map(Packed::unpack)
    }

    pub(crate) fn segments(&self, id: GroupId) -> Vec<Segment> {
        self.packed(id)
            .and_then(Packed::with_segments)
            .map(|group| group.segments)
            .unwrap_or_default()
    }

    pub(crate) fn packed(&self, id: GroupId) -> Option<&Packed> {
        self.groups.get(&id)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (GroupId, &Packed)> {
        self.groups.iter().map(|(id, packed)| (*id, packed))
    }

    pub(crate) fn sparse(&self) -> impl Iterator<Item = GroupId> {
        self.sparse.iter().copied()
    }

    pub(crate) fn len(&self) -> usize {
        self.groups.len()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn tail_bytes(&self) -> usize {
        self.tail_bytes
    }

    /// Replaces a group, or removes it if `packed` is `None`.
    pub(crate) fn set(&mut self, id: GroupId, packed: Option<Packed>) {
        self.sparse.remove(&id);
        let old = match packed {
            Some(packed) => {
                self.bytes += packed.0.len();
                self.tail_bytes += packed.tail_bytes();
                self.sparse.extend(packed.with_segments().filter(Group::is_sparse).map(|_| id));
                self.groups.insert(id, packed)
            }
            None => self.groups.remove(&id),
        };
        if let Some(old) = old {
            self.bytes -= old.0.len();
            self.tail_bytes -= old.tail_bytes();
        }
    }
}

/// How one checkpoint differs from the one before. `None` is a group that was removed.
#[derive(Default)]
pub(crate) struct Delta {
    pub(crate) groups: BTreeMap<GroupId, Option<Packed>>,
    pub(crate) tombstones: FxHashMap<GroupId, Bytes>,
}
