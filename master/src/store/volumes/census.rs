//! Works out how a sealed memtable changes the size of each space.
//!
//! That takes the size of every record that the memtable replaces. Looking those up here, in order of
//! key, costs a fraction of what it would at each write. It also means that a plain put reads nothing.

use std::io;

use super::Engine;
use super::known_sizes::KnownSizes;
use super::recent_keys::RecentKeys;
use super::records::{SPACE_BYTES, SpaceId, Stored};
use super::tree::Sealed;
use crate::store::{Extent, Table};

/// The spaces that a memtable has records of, with their extents once it is flushed.
#[derive(Default)]
pub(super) struct Census {
    pub(super) extents: Vec<(SpaceId, Extent)>,
    /// By how much the memtable makes records smaller, or removes them.
    pub(super) deleted_bytes: u64,
}

impl Census {
    pub(super) fn take(
        Engine { directory, tree, .. }: &Engine,
        sealed: &Sealed,
        (known, recent): (&mut KnownSizes, &mut RecentKeys),
    ) -> io::Result<Self> {
        recent.forget_merged(&tree.unmerged_tables());
        let (all, older) = (tree.flushed_records(&[]), tree.flushed_records(recent.tables()));
        let mut census = Self::default();
        let size = |value: Option<&[u8]>| {
            value.map(|it| Stored::decode(it).map(|it| it.value_bytes())).transpose()
        };
        for (key, value) in sealed.changes() {
            let (space, in_space) = (SpaceId::of(&key), &key[SPACE_BYTES..]);
            // A long value counts with its record, and the other uncounted tables only as they shrink.
            let is_removal = value.is_none() && in_space[0] != Table::LongValues as u8;
            let is_counted = Extent::weight_of_key(in_space).is_some();
            if !is_removal && !is_counted {
                continue;
            }
            if census.extents.last().is_none_or(|(last, _)| *last != space) {
                census.extents.push((space, directory.lock().extent(space)));
            }
            let flushed = if is_counted && recent.insert(&key) { &older } else { &all };
            let (new, look_up) = (size(value.as_deref())?, || size(flushed(&key)?.as_deref()));
            let old = if is_counted { known.replace(&key, new, look_up) } else { look_up() }?;
            census.extents.last_mut().expect("it has been pushed").1.count(in_space, old, new);
            let [before, after] =
                [old, new].map(|bytes| bytes.map_or(0, |bytes| key.len() + bytes));
            census.deleted_bytes += before.saturating_sub(after) as u64;
        }
        Ok(census)
    }
}
