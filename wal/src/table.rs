//! The content of a checkpoint, in memory.
//!
//! Each group is kept as the checkpoint file encodes it, in one small allocation, because most groups
//! are idle. The totals that a checkpoint needs are kept up to date, so that it never visits those.
//! Groups are in order of id, so opening or checkpointing a million of them walks through memory in order.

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

    /// Takes the fields of a record, if they are those of a group.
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

    /// Like [`unpack`](Self::unpack), but `None`, and quickly, for a group with no segment.
    pub(crate) fn with_segments(&self) -> Option<Group> {
        outline(&self.0).expect("it has been checked").1.then(|| self.unpack())
    }

    /// The group's blobs are slices of this.
    pub(crate) fn unpack(&self) -> Group {
        decode_group(&Bytes::from_owner(Arc::clone(&self.0))).expect("it has been checked")
    }
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Table {
    groups: BTreeMap<GroupId, Packed>,
    pub(crate) tombstones: FxHashMap<GroupId, Bytes>,
    /// The groups whose segments are mostly dropped entries.
    sparse: FxHashSet<GroupId>,
    /// The size of all groups, and of their tails alone.
    bytes: usize,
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

    /// Replaces a group; with `None`, removes it.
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
