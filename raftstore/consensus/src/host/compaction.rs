//! Decides when a replica's state is *saved* (made durable by a snapshot or a flush), so that its log
//! can be cut.
//!
//! Each replica compacts by itself, as in chapter 5 of the Raft thesis. But thousands of logs share one
//! disk and one journal, so a save has four causes:
//!
//! - The replica's own log has grown enough.
//! - All logs together are over their budget.
//! - A caller or a follower [waits](super::snapshots) for the save.
//! - The save is *cheap*, because the snapshot is small. Such replicas are saved when they fall idle,
//!   and just before the journal's checkpoint, which then has no entries of theirs to copy.

use std::time::Duration;

use super::compactor::LogSettings;
use super::core::Core;
use super::snapshots::{fail_save_waiters, serve_save_waiters};
use super::{Effect, Record, Refusal, Save, Saved, Snapshot, StoredSnapshot, Task};
use crate::{CallerId, Index, Instant, Slot};

/// The least time between two searches for logs to cut, while the logs are over budget or the disk is
/// full.
const BUDGET_SWEEP_INTERVAL: Duration = Duration::from_millis(500);
/// The time between two sweeps for idle replicas. A replica is idle if its log has not grown from one
/// sweep to the next. The journal waits for longer than two of these intervals before it checkpoints an
/// idle node, so the cheap saves come first.
const IDLE_SWEEP_INTERVAL: Duration = Duration::from_millis(700);
/// An idle replica with less unsaved log than this is not saved, since it may be about to grow again.
const LEAST_IDLE_BYTES: u64 = 4 << 10;

/// Schedules the saves of all replicas on a host.
#[derive(Debug)]
pub(super) struct Compaction {
    pub(super) settings: LogSettings,
    /// The replicas whose log has grown lately.
    grown: Vec<Slot>,
    /// The caller that waits to start a checkpoint, and how many of the saves for it are still under
    /// way.
    checkpoint: Option<(CallerId, usize)>,
    /// The replicas that were asked to save for that checkpoint.
    asked: Vec<Slot>,
    next_budget_sweep: Instant,
    next_idle_sweep: Instant,
}

impl Compaction {
    pub(super) fn new(settings: LogSettings) -> Self {
        let (grown, asked, next_budget_sweep, next_idle_sweep) = Default::default();
        Self { settings, grown, checkpoint: None, asked, next_budget_sweep, next_idle_sweep }
    }

    /// Counts entries that are being handed to apply. Returns whether [`save_due`](Self::save_due) is
    /// to be called once they have been.
    #[inline]
    pub(super) fn grow<S: Snapshot>(
        &mut self,
        core: &mut Core<S>,
        slot: Slot,
        last: Index,
        bytes: usize,
    ) -> bool {
        core.totals.log_bytes += bytes as u64;
        let compactor = &mut core.replicas[slot].compactor;
        if !std::mem::replace(&mut compactor.is_listed, true) {
            self.grown.push(slot);
        }
        compactor.grow(last, bytes as u64)
    }

    /// Starts the save that a log's growth has made due. An on-disk state machine is only asked what it
    /// has flushed by itself, until its unsaved log is large enough to force a flush.
    pub(super) fn save_due<S: Snapshot>(&self, core: &mut Core<S>, slot: Slot) {
        let compactor = &core.replicas[slot].compactor;
        if compactor.on_disk && compactor.unsaved_bytes() < self.settings.snapshot_after_bytes {
            start_save(core, slot, Save::Poll)
        } else {
            make_durable(core, &self.settings, slot)
        }
    }

    /// Starts every save that is cheap, and answers `caller` when their cuts are durable.
    pub(super) fn prepare_checkpoint<S: Snapshot>(&mut self, core: &mut Core<S>, caller: CallerId) {
        if let Some((earlier, _)) = self.checkpoint.take() {
            core.emit(Effect::Answer(earlier, Ok(())));
        }
        // A machine that is stuck in a save holds up no later checkpoint.
        for slot in std::mem::take(&mut self.asked) {
            core.replicas.at(slot).into_iter().for_each(|it| it.compactor.is_asked = false);
        }
        for &slot in &self.grown {
            let compactor = core.replicas.at(slot).map(|replica| &replica.compactor);
            if compactor.is_some_and(|it| !it.is_saving && it.is_cheap_to_save(&self.settings)) {
                take_snapshot(core, &self.settings, slot);
                let compactor = &mut core.replicas[slot].compactor;
                compactor.is_asked = compactor.is_saving;
                self.asked.extend(compactor.is_asked.then_some(slot));
            }
        }
        self.checkpoint = Some((caller, self.asked.len()));
        self.count_asked(core, false);
    }

    /// Notes that a save has ended or its replica has closed, and answers the checkpoint's caller if no
    /// save is left to wait for. `was_asked` says whether the checkpoint was waiting for this one.
    pub(super) fn count_asked<S>(&mut self, core: &mut Core<S>, was_asked: bool) {
        let finished = self.checkpoint.take_if(|(_, left)| {
            *left -= usize::from(was_asked);
            *left == 0
        });
        if let Some((caller, _)) = finished {
            self.asked = Vec::new();
            core.after_sync(Effect::Answer(caller, Ok(())));
        }
    }

    pub(super) fn tick<S: Snapshot>(&mut self, core: &mut Core<S>, is_disk_full: bool) {
        let now = core.shard.now();
        let is_over = core.totals.log_bytes > self.settings.total_bytes;
        if (is_over || is_disk_full) && now >= self.next_budget_sweep {
            self.next_budget_sweep = now + BUDGET_SWEEP_INTERVAL;
            self.enforce_budget(core, is_over);
        }
        if now >= self.next_idle_sweep {
            self.next_idle_sweep = now + IDLE_SWEEP_INTERVAL;
            self.save_idle(core);
        }
    }

    /// Handles the end of a save: records the snapshot if the replica relies on one, cuts the log, and
    /// serves whoever waited.
    pub(super) fn on_saved<S: Snapshot>(
        &mut self,
        core: &mut Core<S>,
        slot: Slot,
        saved: Saved<S>,
    ) {
        let partition = core.replicas[slot].id;
        let compactor = &mut core.replicas[slot].compactor;
        compactor.is_saving = false;
        let was_asked = std::mem::take(&mut compactor.is_asked);
        let (mut fresh, mut replaced) = (None, None);
        match saved {
            Saved::Durable(index) => compactor.durable = compactor.durable.max(index),
            // The log no longer reaches back to this snapshot, because an install has superseded it.
            Saved::Snapshot(meta, _)
                if core.shard.snapshot_meta(partition, meta.position.index).is_none() => {}
            Saved::Snapshot(meta, content) => {
                core.totals.snapshots_taken += 1;
                compactor.snapshot_bytes = content.bytes();
                if !compactor.on_disk {
                    compactor.durable = meta.position.index;
                    replaced = compactor.work.as_mut().and_then(|work| work.recorded.take());
                    if !content.is_inline() {
                        compactor.work().recorded = Some(content.clone());
                    }
                    let (meta, content) = (meta.clone(), content.clone());
                    let stored = StoredSnapshot {
                        partition,
                        meta,
                        content,
                        is_transient: false,
                        is_installed: false,
                    };
                    core.effects.records.push(Record::Snapshot(Box::new(stored)));
                }
                fresh = Some((meta, content));
            }
            Saved::Failed(cause) => {
                compactor.schedule(&self.settings);
                fail_save_waiters(core, slot, &Refusal::SaveFailed(cause));
                return self.count_asked(core, was_asked);
            }
        }
        let is_for_budget = std::mem::take(&mut compactor.is_for_budget);
        let (through, retention) = compactor.plan(&self.settings, is_for_budget);
        compactor.schedule(&self.settings);
        // The cut follows the snapshot's record in the journal, so no crash can keep the cut alone.
        // Likewise the old file is discarded only once the record that replaces it is durable.
        core.shard.compact(partition, through, retention);
        replaced.into_iter().for_each(|replaced| core.after_sync(Effect::Discard(replaced)));
        serve_save_waiters(core, &self.settings, slot, fresh);
        self.count_asked(core, was_asked);
    }

    /// Takes the replicas that have stopped growing off the list, and saves those that are cheap to
    /// save.
    fn save_idle<S: Snapshot>(&mut self, core: &mut Core<S>) {
        self.grown.retain(|&slot| {
            let Some(compactor) = core.replicas.at(slot).map(|replica| &mut replica.compactor)
            else {
                return false;
            };
            compactor.is_listed = std::mem::take(&mut compactor.has_grown);
            let is_listed = compactor.is_listed;
            if !is_listed
                && compactor.is_cheap_to_save(&self.settings)
                && compactor.unsaved_bytes() >= LEAST_IDLE_BYTES
            {
                take_snapshot(core, &self.settings, slot);
            }
            is_listed
        });
        if self.grown.is_empty() {
            self.grown.shrink_to_fit();
        }
    }

    /// Compacts the logs that are larger than half the average, when all logs together are over their
    /// budget (`is_over`).
    ///
    /// This also runs on a full disk, where no write may come to prompt a compaction. Unless the logs
    /// are over budget too, it then drops only what is saved already, since saving takes room.
    fn enforce_budget<S: Snapshot>(&self, core: &mut Core<S>, is_over: bool) {
        let share = core.totals.log_bytes / core.totals.partitions.max(1) as u64 / 2;
        let mut chosen = Vec::new();
        for (slot, replica) in core.replicas.iter() {
            let compactor = &replica.compactor;
            // A snapshot that is larger than the log would cost more disk than it gives back.
            let least =
                if compactor.on_disk { share } else { share.max(compactor.snapshot_bytes / 2) };
            if compactor.log_bytes <= least || compactor.is_saving {
                continue;
            }
            if compactor.unsaved_bytes() > least && (is_over || compactor.on_disk) {
                chosen.push(slot);
            } else {
                // Most of this log is saved already, and was kept only for followers.
                let (through, retention) = compactor.plan(&self.settings, true);
                core.shard.compact(replica.id, through, retention);
            }
        }
        for slot in chosen {
            core.replicas[slot].compactor.is_for_budget = true;
            match is_over {
                true => make_durable(core, &self.settings, slot),
                false => start_save(core, slot, Save::Poll),
            }
        }
    }
}

/// Starts a save that covers all that has been handed to the state machine: a flush for an on-disk
/// machine, and a snapshot for any other.
pub(super) fn make_durable<S: Snapshot>(core: &mut Core<S>, settings: &LogSettings, slot: Slot) {
    match core.replicas[slot].compactor.on_disk {
        true => start_save(core, slot, Save::Flush),
        false => take_snapshot(core, settings, slot),
    }
}

/// Starts a snapshot at the last entry that has been handed to the state machine.
pub(super) fn take_snapshot<S: Snapshot>(core: &mut Core<S>, settings: &LogSettings, slot: Slot) {
    let replica = &core.replicas[slot];
    let is_large = !replica.compactor.is_inline(settings);
    // There is no metadata while an install waits for its restore. That restore will serve whoever
    // waits for a save.
    if let Some(meta) = core.shard.snapshot_meta(replica.id, replica.compactor.handed) {
        start_save(core, slot, Save::Snapshot { meta, is_large });
    }
}

/// Queues a save, unless the replica already has one under way.
fn start_save<S>(core: &mut Core<S>, slot: Slot, save: Save) {
    if !std::mem::replace(&mut core.replicas[slot].compactor.is_saving, true) {
        core.task(slot, Task::Save(save));
    }
}
