//! Checkpoints, which move what is live out of the journal so that its files can be reused.
//!
//! The thread in [`schedule`] decides when to call [`run`], which takes these steps. Their order is
//! what makes a crash at any point safe:
//!
//! 1. `copy` moves the live entries of each changed group into its tail or its segments, and [`table`]
//!    adds the group's record to the checkpoint file. Both write only to new files or past published
//!    ends.
//! 2. The files and folders are synced.
//! 3. The control file is rewritten, which publishes the checkpoint.
//! 4. The journal's files are recycled, and the files that nothing needs any more are unlinked.
//!
//! A busy log's checkpoint covers the journal up to a mark, and waits a moment before it copies. By
//! then, frames after the mark have compacted most entries before it and replaced most snapshots. The
//! checkpoint leaves those out. That is safe because the control file says that the later frames were
//! synced too, so no recovery can succeed without replaying them.
//!
//! A checkpoint blocks on the disk. It works from a copy of the catalog's overlay, so reads and writes
//! go on meanwhile.

mod copy;
pub(crate) mod schedule;
pub(crate) mod table;

use std::time::Instant;

use self::copy::Copier;
use self::table::TableWriter;
use crate::catalog::Overlay;
use crate::control::TableExtent;
use crate::fs::NamedFile;
use crate::group::{DirtyGroup, Group};
use crate::handle::Shared;
use crate::health::Shortage;
use crate::segment::Segment;
use crate::table::{Delta, Packed, Table};
use crate::{Error, GroupId};

/// Up to this many segments are synced one by one. More share a sync of the whole file system,
/// which costs one call but also waits for whatever else is dirty there.
const MAX_SINGLE_SYNCS: usize = 16;

/// How hard a checkpoint tries to give disk back.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    /// For a full disk. Repacks no segments and puts off replacing the checkpoint file, because both
    /// take space before they free any.
    Frugal,
    /// For a busy log. Repacks the sparse segments of idle groups only, since busy groups soon drop
    /// theirs anyway.
    Quick,
    /// For a quiet log, or on request. Repacks all sparse segments.
    Thorough,
}

/// The state that lasts from one checkpoint to the next. Its lock is held throughout a checkpoint, so
/// that only one runs at a time.
pub(crate) struct Checkpointer {
    pub(crate) next_segment: u64,
    pub(crate) is_closed: bool,
    /// The segments that no checkpoint needs any more, and that are yet to be unlinked.
    garbage: Vec<(GroupId, Segment)>,
    segment_bytes: metrics::Counter,
    seconds: metrics::Histogram,
}

impl Checkpointer {
    pub(crate) fn new(next_segment: u64) -> Self {
        Self {
            next_segment,
            is_closed: false,
            garbage: Vec::new(),
            segment_bytes: metrics::counter!("raftstore_wal_segment_bytes_total"),
            seconds: metrics::histogram!("raftstore_wal_checkpoint_seconds"),
        }
    }

    /// Unlinks unused segments while `goes_on` returns true. Its argument is the number unlinked so
    /// far.
    fn unlink_while(&mut self, shared: &Shared, goes_on: impl Fn(usize) -> bool) {
        for _ in (0..self.garbage.len()).take_while(|&count| goes_on(count)) {
            let (id, segment) = self.garbage.pop().expect("it has been counted");
            shared.segments.discard(id, &segment);
        }
        self.garbage.shrink_to_fit();
    }
}

/// Checkpoints every frame that is durable at the call. It runs `wait` before it copies, and leaves out
/// whatever becomes obsolete meanwhile. On a full disk it frees what it can and tries once more.
pub(crate) fn run(shared: &Shared, scope: Scope, wait: impl FnOnce()) -> Result<(), Error> {
    let mut checkpointer = shared.checkpointer.lock();
    shared.health.check()?;
    if checkpointer.is_closed {
        return Err(Error::Closed);
    }
    let mut overlay = shared.catalog.overlay().clone();
    wait();
    overlay.drop_obsolete(&shared.catalog.overlay());
    let first_new_segment = checkpointer.next_segment;
    let mut outcome = attempt(shared, &mut checkpointer, &overlay, scope);
    if outcome.as_ref().is_err_and(Error::is_out_of_space) {
        checkpointer.unlink_while(shared, |_| true);
        outcome = release_dropped_segments(shared, &overlay)
            .and_then(|()| attempt(shared, &mut checkpointer, &overlay, Scope::Frugal));
    }
    let is_short = outcome.as_ref().is_err_and(Error::is_out_of_space);
    shared.health.set_shortage(Shortage::Checkpoint, is_short);
    match &outcome {
        Ok(()) => shared.pool.recycle(overlay.end()),
        Err(error) if error.is_fatal() => shared.fail(error),
        Err(_) => shared.pool.failed_to_checkpoint(),
    }
    // Unlinking thousands of files takes a while. If that made the next checkpoint late, that
    // checkpoint could not wait for compactions, and would make as many files again. So a busy log
    // unlinks at least as many files as it has just made, and stops there if the journal is filling up.
    let made = (checkpointer.next_segment - first_new_segment) as usize;
    let must_finish = scope != Scope::Quick || shared.health.is_full();
    checkpointer.unlink_while(shared, |count| {
        must_finish || count < made || !shared.pool.is_under_pressure(4)
    });
    outcome
}

/// Copies, syncs and publishes one checkpoint of `overlay`, and installs it in the catalog.
fn attempt(
    shared: &Shared,
    checkpointer: &mut Checkpointer,
    overlay: &Overlay,
    scope: Scope,
) -> Result<(), Error> {
    let started = Instant::now();
    let table = shared.catalog.table();
    let old = shared.control.manifest().table;
    let mut changed: Vec<_> = overlay.groups.iter().map(|(id, it)| (*id, it.as_ref())).collect();
    changed.sort_unstable_by_key(|(id, _)| *id);
    let replaced = changed.iter().filter_map(|(id, _)| table.packed(*id));
    let tail_bytes = table.tail_bytes() - replaced.map(Packed::tail_bytes).sum::<usize>();
    let mut copier =
        Copier::new(&shared.segments, &mut checkpointer.next_segment, tail_bytes, scope);

    let prepared = copy_groups(&mut copier, &table, overlay, changed, scope).and_then(|delta| {
        if overlay.frames.is_empty() && delta.groups.is_empty() {
            return Ok(None);
        }
        let (file, extent) = write_table(shared, old, &table, &delta, scope)?;
        sync(shared, &copier, &file, extent.generation != old.generation)?;
        Ok(Some((delta, extent)))
    });
    let (delta, extent) = match prepared {
        Ok(Some(prepared)) => prepared,
        Ok(None) => return Ok(()),
        Err(error) => {
            copier.created.iter().for_each(|(id, segment)| shared.segments.discard(*id, segment));
            shared.folder.discard(&table::file_name(next_generation(old)));
            return Err(error);
        }
    };
    checkpointer.segment_bytes.increment(copier.copied_bytes);

    shared.control.publish(|manifest| {
        manifest.replay_from = overlay.end();
        manifest.synced_before = overlay.relies_on;
        manifest.table = extent;
        manifest.next_segment = checkpointer.next_segment;
    })?;

    let dropped = dropped_segments(
        &table,
        delta.groups.iter().map(|(id, it)| (*id, it.as_ref().and_then(Packed::with_segments))),
    );
    drop(table);
    shared.catalog.install(delta, overlay.frames.len());
    checkpointer.garbage.extend(dropped);
    if extent.generation != old.generation {
        shared.folder.discard(&table::file_name(old));
    }
    checkpointer.seconds.record(started.elapsed());
    Ok(())
}

/// Stores each changed group, and repacks sparse groups as `scope` allows. Returns how the table
/// changes.
fn copy_groups(
    copier: &mut Copier<'_>,
    table: &Table,
    overlay: &Overlay,
    changed: Vec<(GroupId, Option<&DirtyGroup>)>,
    scope: Scope,
) -> Result<Delta, Error> {
    let mut delta = Delta { tombstones: overlay.tombstones.clone(), ..Delta::default() };
    for (id, dirty) in changed {
        let published = table.segments(id).pop();
        let stored = dirty.map(|dirty| {
            let repack = scope == Scope::Thorough && dirty.group.is_sparse();
            copier
                .store(id, dirty, &overlay.frames, published.as_ref(), repack)
                .map(|group| Packed::new(&group))
        });
        delta.groups.insert(id, stored.transpose()?);
    }
    for id in table.sparse().filter(|id| scope != Scope::Frugal && !overlay.groups.contains_key(id))
    {
        let group = table.get(id).expect("a sparse group is in the table");
        let repacked = copier.store(id, &DirtyGroup::from(group.clone()), &[], None, true)?;
        if repacked != group {
            delta.groups.insert(id, Some(Packed::new(&repacked)));
        }
    }
    Ok(delta)
}

fn next_generation(extent: TableExtent) -> TableExtent {
    TableExtent { generation: extent.generation + 1, size: 0 }
}

/// Appends `delta` to the checkpoint file, or writes the whole table as the file's next generation.
fn write_table(
    shared: &Shared,
    old: TableExtent,
    table: &Table,
    delta: &Delta,
    scope: Scope,
) -> Result<(NamedFile, TableExtent), Error> {
    if old.size == 0 || (scope != Scope::Frugal && table::is_due_for_rewrite(old, table, delta)) {
        TableWriter::new(&shared.folder, next_generation(old))?.write(table, delta)
    } else {
        TableWriter::new(&shared.folder, old)?.write(&Table::default(), delta)
    }
}

/// Makes durable all that the checkpoint has written, including the names of new files.
fn sync(
    shared: &Shared,
    copier: &Copier<'_>,
    table: &NamedFile,
    is_new_table: bool,
) -> Result<(), Error> {
    let segments = &shared.segments.folder;
    if copier.written.len() > MAX_SINGLE_SYNCS {
        segments.sync_file_system()?;
    } else {
        for (id, segment) in &copier.written {
            match segments.open(&segment.file_name(*id), segment.capacity as u64) {
                Ok(file) => file.sync()?,
                // The file may have been removed under its mapping. With the mapping forgotten, the
                // next attempt fails to open the file, and starts another segment.
                Err(error) => {
                    shared.segments.forget(segment);
                    return Err(error);
                }
            }
        }
        if !copier.created.is_empty() {
            segments.sync()?;
        }
    }
    table.sync()?;
    if is_new_table { shared.folder.sync() } else { Ok(()) }
}

/// The segments of `table` that the `changed` groups no longer use.
fn dropped_segments(
    table: &Table,
    changed: impl Iterator<Item = (GroupId, Option<Group>)>,
) -> Vec<(GroupId, Segment)> {
    let mut dropped = Vec::new();
    for (id, group) in changed {
        let kept = group.map(|group| group.segments).unwrap_or_default();
        for segment in table.segments(id) {
            if kept.binary_search_by_key(&segment.serial, |kept| kept.serial).is_err() {
                dropped.push((id, segment));
            }
        }
    }
    dropped
}

/// Unlinks the segments that the overlay's frames have dropped, without a checkpoint. A checkpoint
/// normally does that, but needs disk space first.
///
/// The last checkpoint still lists these segments. Once the control file says that the overlay's frames
/// were synced, no recovery can succeed without replaying them, and so none can need a segment that
/// they dropped.
fn release_dropped_segments(shared: &Shared, overlay: &Overlay) -> Result<(), Error> {
    if shared.control.manifest().synced_before < overlay.relies_on {
        shared.control.publish(|manifest| manifest.synced_before = overlay.relies_on)?;
    }
    let changed = overlay
        .groups
        .iter()
        .map(|(id, dirty)| (*id, dirty.as_ref().map(|dirty| dirty.group.clone())));
    let dropped = dropped_segments(&shared.catalog.table(), changed);
    dropped.iter().for_each(|(id, segment)| shared.segments.discard(*id, segment));
    Ok(())
}
