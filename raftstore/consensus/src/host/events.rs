//! Turns the output of a shard's flush into effects. On the way, the host counts each log's growth,
//! follows changes of leader, and finishes the requests that waited for Raft.

use super::{
    CloseMode, Effect, Host, Notice, Record, Refusal, SelfClosing, Snapshot, Task, snapshots,
};
use crate::output::{Event, Outbox, Output};
use crate::{Change, Entry, PartitionId, Release, Slot, View, Write};

/// How many runs ahead a replica is prefetched when a block is released. Counting a run takes so little
/// time that a shorter distance would not hide the wait for memory.
const RUNS_AHEAD: usize = 12;

impl<S: Snapshot> Host<S> {
    /// Turns the shard's outbox into effects, and leaves it empty.
    pub(super) fn take_in(&mut self, outbox: &mut Outbox) {
        self.core.effects.packets.append(&mut outbox.packets);
        outbox.changes.drain(..).for_each(|change| self.on_change(change));
        self.core.effects.write_id = outbox.write_id.take();
        for output in outbox.outputs.drain(..) {
            match output {
                Output::Group(id, event) => self.on_event(id, event),
                Output::Release(release) => self.on_release(release),
            }
        }
    }

    /// Adds a change to the records for the journal. An install is preceded by its snapshot's record.
    fn on_change(&mut self, change: Change) {
        let core = &mut self.core;
        let slot = |id| core.shard.slot(id).expect("a replica stays until its last writes");
        match &change {
            Change::Group(id, Write::Install(meta)) => {
                let slot = slot(*id);
                snapshots::record_install(core, slot, meta.clone())
            }
            Change::Group(id, Write::Compact(through)) => {
                let slot = slot(*id);
                core.totals.log_bytes -= core.replicas[slot].compactor.forget_through(*through);
            }
            Change::Group(..) | Change::Block(_) => {}
        }
        core.effects.records.push(Record::Log(change));
    }

    /// Passes a committed block on to the state machines, and counts each run towards its log's size.
    fn on_release(&mut self, release: Release) {
        let mut due = Vec::new();
        for (at, (run, slot)) in release.block.runs().iter().zip(&release.slots).enumerate() {
            if let Some(Some(ahead)) = release.slots.get(at + RUNS_AHEAD) {
                self.core.replicas.prefetch(*ahead);
            }
            let Some(slot) = *slot else {
                continue;
            };
            self.core.totals.entries_committed += run.commands.len() as u64;
            if self.compaction.grow(&mut self.core, slot, run.last(), release.block.weight_of(run))
            {
                due.push(slot);
            }
        }
        // The saves are queued after the block, because their snapshots are to include its entries.
        self.core.emit(Effect::Release(release));
        due.into_iter().for_each(|slot| self.compaction.save_due(&mut self.core, slot));
    }

    fn on_event(&mut self, id: PartitionId, event: Event) {
        let (core, settings) = (&mut self.core, &self.compaction.settings);
        let mut notify = |notice| core.effects.others.push(Effect::Notice(id, notice));
        match (event, core.shard.slot(id)) {
            (Event::Conflict(peer), _) => notify(Notice::Conflict(peer)),
            (Event::Inquiry(peer, header, last), _) => notify(Notice::Inquiry(peer, header, last)),
            (Event::Wanted(peer, header), _) => notify(Notice::Wanted(peer, header)),
            (Event::Superseded(peer), _) => notify(Notice::Superseded(peer)),
            (Event::AwaitsSurvivor(peer), _) => notify(Notice::AwaitsSurvivor(peer)),
            (Event::Abandoned(callers), _) => {
                callers.into_iter().for_each(|caller| core.refuse(caller, Refusal::OutcomeUnknown))
            }
            (Event::Finished(ticket, result), _) => {
                let again = self.router.serving.finish(core, ticket, result);
                again.into_iter().for_each(|queued| self.router.park(queued));
            }
            (_, None) => unreachable!("a replica stays until its last events"),
            (Event::Apply { first, entries, committed, callers }, Some(slot)) => {
                let (count, bytes) =
                    (entries.len() as u64, entries.iter().map(Entry::weight).sum());
                core.totals.entries_committed += count;
                core.task(slot, Task::Apply { first, entries, committed, callers });
                if count > 0 && self.compaction.grow(core, slot, first + (count - 1), bytes) {
                    self.compaction.save_due(core, slot);
                }
                // A large entry may just have committed, which makes room for large commands that wait.
                if bytes >= core.shard.settings().large_bytes {
                    self.router.retry_for_room(core);
                }
            }
            (Event::Restore(index), Some(slot)) => snapshots::restore(core, settings, slot, index),
            (Event::AwaitApply(index), Some(slot)) => core.task(slot, Task::Report(index)),
            (Event::Fetch(fetch), Some(slot)) => core.emit(Effect::Fetch(slot, fetch)),
            (Event::SendSnapshot(to, header), Some(slot)) => {
                snapshots::repair(core, settings, slot, to, header)
            }
            (Event::View(view), Some(slot)) => self.on_view(slot, view),
            (Event::Removed, Some(slot)) => {
                self.close_itself(slot, SelfClosing::Removed, CloseMode::Delete)
            }
            (Event::Contradicted { leader, index }, Some(slot)) => {
                self.close_itself(slot, SelfClosing::Contradicted(leader, index), CloseMode::Keep)
            }
        }
    }

    /// Notes a replica's view. If its leader has changed, tells the state machine and retries the
    /// partition's parked requests.
    fn on_view(&mut self, slot: Slot, view: View) {
        let (core, leader, term) = (&mut self.core, view.leader, view.term);
        core.emit(Effect::View(slot, view));
        let (here, replica) = (core.shard.node(), &mut core.replicas[slot]);
        let is_news = leader != replica.leader || (leader.is_some() && term != replica.term);
        core.totals.change_leader(here, replica.leader, leader);
        (replica.leader, replica.term) = (leader, term);
        if is_news {
            let id = replica.id;
            core.totals.leader_changes += 1;
            core.totals.leaders_found += u64::from(leader.is_some());
            core.totals.elections_won += u64::from(leader == Some(here));
            core.task(slot, Task::Leader(leader, term));
            self.router.retry(core, id);
        }
    }

    fn close_itself(&mut self, slot: Slot, reason: SelfClosing, mode: CloseMode) {
        if !self.core.replicas[slot].is_leaving {
            self.core.emit(Effect::Closing(slot, reason));
            self.lifecycle.close(&mut self.core, slot, mode);
        }
    }
}
