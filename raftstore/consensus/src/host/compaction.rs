//! When a replica's state is made durable, and its log then cut.
//!
//! A save has four causes: the replica's own log has grown enough, all logs together are over their
//! budget, a caller or a follower [wants](super::snapshots) it, or it is cheap. A save is cheap when
//! the snapshot is small. Such replicas are saved just before the journal's checkpoint, which then has
//! no entries of theirs to copy, and when they fall idle.

use std::time::Duration;

use super::compactor::LogSettings;
use super::core::Core;
use super::snapshots::{fail_save_waiters, serve_save_waiters};
use super::{Effect, Record, Refusal, Save, Saved, Snapshot, StoredSnapshot, Task};
use crate::{CallerId, Index, Instant, Slot};

const BUDGET_SWEEP_INTERVAL: Duration = Duration::from_millis(500);
/// A replica is idle if its log has not grown between two of these. The journal waits for longer than
/// two before it checkpoints an idle node.
const IDLE_SWEEP_INTERVAL: Duration = Duration::from_millis(700);
/// An idle replica with less unsaved log than this keeps it, since it may be about to grow again.
const LEAST_IDLE_BYTES: u64 = 4 << 10;

#[derive(Debug)]
pub(super) struct Compaction {
    pub(super) settings: LogSettings,
    /// The replicas whose log has grown lately.
    grown: Vec<Slot>,
    /// The checkpoint that has asked for saves, and how many of those are under way.
    checkpoint: Option<(CallerId, usize)>,
    /// The replicas that it has asked.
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

    /// A save has ended, or its replica has. `was_asked` says whether a checkpoint waits for it.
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
            self.squeeze(core, is_over);
        }
        if now >= self.next_idle_sweep {
            self.next_idle_sweep = now + IDLE_SWEEP_INTERVAL;
            self.save_idle(core);
        }
    }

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
            // An install has overtaken it.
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
        let is_squeezed = std::mem::take(&mut compactor.is_squeezed);
        let (through, retention) = compactor.plan(&self.settings, is_squeezed);
        compactor.schedule(&self.settings);
        core.shard.compact(partition, through, retention);
        replaced.into_iter().for_each(|replaced| core.after_sync(Effect::Discard(replaced)));
        serve_save_waiters(core, &self.settings, slot, fresh);
        self.count_asked(core, was_asked);
    }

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

    /// Compacts the logs that hold more than their share, when all together are over their budget.
    ///
    /// So it does on a full disk, where no write may come to prompt it. Then it drops only what is
    /// saved already, since saving takes room.
    fn squeeze<S: Snapshot>(&self, core: &mut Core<S>, is_over: bool) {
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
                // Most of it is saved already, and kept for followers.
                let (through, retention) = compactor.plan(&self.settings, true);
                core.shard.compact(replica.id, through, retention);
            }
        }
        for slot in chosen {
            core.replicas[slot].compactor.is_squeezed = true;
            match is_over {
                true => make_durable(core, &self.settings, slot),
                false => start_save(core, slot, Save::Poll),
            }
        }
    }
}

pub(super) fn make_durable<S: Snapshot>(core: &mut Core<S>, settings: &LogSettings, slot: Slot) {
    match core.replicas[slot].compactor.on_disk {
        true => start_save(core, slot, Save::Flush),
        false => take_snapshot(core, settings, slot),
    }
}

pub(super) fn take_snapshot<S: Snapshot>(core: &mut Core<S>, settings: &LogSettings, slot: Slot) {
    let replica = &core.replicas[slot];
    let is_large = !replica.compactor.is_inline(settings);
    // There is no metadata while an install waits for its restore, which serves the wants too.
    if let Some(meta) = core.shard.snapshot_meta(replica.id, replica.compactor.handed) {
        start_save(core, slot, Save::Snapshot { meta, is_large });
    }
}

fn start_save<S>(core: &mut Core<S>, slot: Slot, save: Save) {
    if !std::mem::replace(&mut core.replicas[slot].compactor.is_saving, true) {
        core.task(slot, Task::Save(save));
    }
}
