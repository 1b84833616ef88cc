//! Snapshots that somebody waits for: finding one to send to a follower, cutting the log for a caller,
//! and installing one that a leader has sent (InstallSnapshot, in section 5.1 of the Raft thesis).
//!
//! An install goes in this order: the file is verified and synced, the journal records it, and the
//! state machine restores it. A crash before the record loses only a file, and a crash after it makes
//! the next open restore again.

use super::compaction::{make_durable, take_snapshot};
use super::compactor::{LogSettings, SaveWaiter};
use super::core::Core;
use super::{Effect, OutgoingSnapshot, Record, Refusal, Snapshot, StoredSnapshot, Task};
use crate::{CallerId, Header, Index, NodeId, Retention, Slot, SnapshotMeta};

/// Cuts the log up to `index` for a caller, after a save if one is needed. No entries are kept for
/// followers, and none is cut that has not been handed to the state machine.
pub(super) fn truncate<S: Snapshot>(
    core: &mut Core<S>,
    settings: &LogSettings,
    slot: Slot,
    index: Index,
    caller: CallerId,
) {
    let compactor = &mut core.replicas[slot].compactor;
    let waiter = SaveWaiter::Truncate(index.min(compactor.handed), caller);
    compactor.work().save_waiters.push(waiter);
    serve_save_waiters(core, settings, slot, None);
}

/// Sends a snapshot to the follower on `to`, whose entries have been compacted. Takes one first if
/// there is none to send.
pub(super) fn repair<S: Snapshot>(
    core: &mut Core<S>,
    settings: &LogSettings,
    slot: Slot,
    to: NodeId,
    header: Header,
) {
    let work = core.replicas[slot].compactor.work();
    // If a snapshot is already on its way there, its end will make Raft look at the follower again.
    if !work.sending.contains(&to) {
        work.save_waiters
            .retain(|waiter| !matches!(waiter, SaveWaiter::Send(node, _) if *node == to));
        work.save_waiters.push(SaveWaiter::Send(to, header));
        serve_save_waiters(core, settings, slot, None);
    }
}

/// Serves those who wait for the replica's state to be saved, or starts the save that they need.
/// `fresh` is a snapshot that has just been taken.
pub(super) fn serve_save_waiters<S: Snapshot>(
    core: &mut Core<S>,
    settings: &LogSettings,
    slot: Slot,
    fresh: Option<(SnapshotMeta, S)>,
) {
    let replica = &mut core.replicas[slot];
    let (id, durable, on_disk) = (replica.id, replica.compactor.durable, replica.compactor.on_disk);
    let Some(work) = &mut replica.compactor.work else {
        return;
    };
    work.is_suspect &= fresh.is_none();
    let stored = work.recorded.clone().filter(|_| !work.is_suspect && !on_disk);
    let snapshot = fresh.or_else(|| core.shard.snapshot_meta(id, durable).zip(stored));
    let mut unserved = Vec::new();
    for waiter in std::mem::take(&mut work.save_waiters) {
        match (waiter, &snapshot) {
            (SaveWaiter::Truncate(index, caller), _) if index <= durable => {
                let reached = core.shard.compact(id, index, Retention::default());
                core.after_sync(Effect::Truncated(caller, reached));
            }
            (SaveWaiter::Send(to, header), Some((meta, content))) => send(
                core,
                slot,
                OutgoingSnapshot { to, header, meta: meta.clone(), content: content.clone() },
            ),
            (waiter, _) => unserved.push(waiter),
        }
    }
    if unserved.iter().any(|waiter| matches!(waiter, SaveWaiter::Send(..))) {
        take_snapshot(core, settings, slot);
    } else if !unserved.is_empty() {
        make_durable(core, settings, slot);
    }
    let compactor = &mut core.replicas[slot].compactor;
    compactor.work().save_waiters = unserved;
    compactor.tidy();
}

/// Tells all who wait for a save that it will not come.
pub(super) fn fail_save_waiters<S>(core: &mut Core<S>, slot: Slot, refusal: &Refusal) {
    let replica = &mut core.replicas[slot];
    let (id, work) = (replica.id, replica.compactor.work.as_mut());
    for waiter in work.map(|work| std::mem::take(&mut work.save_waiters)).unwrap_or_default() {
        match waiter {
            SaveWaiter::Truncate(_, caller) => core.refuse(caller, refusal.clone()),
            SaveWaiter::Send(to, _) => core.shard.snapshot_sent(id, to, false),
        }
    }
}

/// Has the runtime send a snapshot. An inline one counts as delivered at once, since it travels in
/// order with the log's messages.
fn send<S: Snapshot>(core: &mut Core<S>, slot: Slot, outgoing: OutgoingSnapshot<S>) {
    let (id, to) = (outgoing.header.group, outgoing.to);
    if !core.shard.is_linked(to) {
        return core.shard.snapshot_sent(id, to, false);
    }
    match outgoing.content.is_inline() {
        true => core.shard.snapshot_sent(id, to, true),
        false => core.replicas[slot].compactor.work().sending.push(to),
    }
    core.emit(Effect::SendSnapshot(slot, Box::new(outgoing)));
}

/// Handles the end of a snapshot file's transfer to `to`.
pub(super) fn on_sent<S: Snapshot>(
    core: &mut Core<S>,
    settings: &LogSettings,
    slot: Slot,
    to: NodeId,
    delivered: bool,
) {
    let replica = &mut core.replicas[slot];
    let work = replica.compactor.work();
    work.sending.retain(|node| *node != to);
    work.is_suspect |= !delivered;
    core.shard.snapshot_sent(replica.id, to, delivered);
    serve_save_waiters(core, settings, slot, None);
}

/// Records the snapshot that Raft has accepted as the replica's own. The snapshot that it replaces is
/// discarded only once that record is durable, since a restart would need it until then.
pub(super) fn record_install<S: Snapshot>(core: &mut Core<S>, slot: Slot, meta: SnapshotMeta) {
    let replica = &mut core.replicas[slot];
    let (partition, is_transient) = (replica.id, replica.compactor.on_disk);
    let work = replica.compactor.work();
    let content = work.incoming.take().expect("an install follows a snapshot");
    let replaced = work.recorded.replace(content.clone());
    let stored = StoredSnapshot { partition, meta, content, is_transient, is_installed: true };
    core.effects.records.push(Record::Snapshot(Box::new(stored)));
    replaced.into_iter().for_each(|replaced| core.after_sync(Effect::Discard(replaced)));
}

/// Has the state machine restore the installed snapshot that ends at `index`. The install is durable by
/// now.
pub(super) fn restore<S: Snapshot>(
    core: &mut Core<S>,
    settings: &LogSettings,
    slot: Slot,
    index: Index,
) {
    let Some(meta) = core.shard.snapshot_meta(core.replicas[slot].id, index) else {
        return;
    };
    let compactor = &mut core.replicas[slot].compactor;
    let on_disk = compactor.on_disk;
    let recorded = &mut compactor.work().recorded;
    let content = recorded.clone().expect("a restore follows an install");
    // After the restore, only an in-memory machine's snapshot file is still of use: for a restart, or
    // to send to a follower.
    recorded.take_if(|content| on_disk || content.is_inline());
    core.totals.log_bytes -= compactor.restart(index, content.bytes(), settings);
    // The snapshot at index 1 may be a founder's own first state, which nobody has sent.
    core.totals.snapshots_installed += u64::from(index > Index(1));
    core.task(slot, Task::Restore(Box::new((meta, content))));
    serve_save_waiters(core, settings, slot, None);
}
