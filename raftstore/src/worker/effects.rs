//! Carries out the effects that the host returns, by passing each to the journal, a link, the apply
//! pool or a caller.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use consensus::host::{self, Effect, Effects, Forward, Notice};
use consensus::{CallerId, Index, PartitionId, Release, Slot};

use super::callers::Waiter;
use super::{Worker, snapshots};
use crate::api::Event;
use crate::apply::{Job, Task};
use crate::format::call::{Call, CallBody, Outcome, WireOperation};
use crate::format::{group, state};
use crate::node::errands::Incoming;
use crate::node::request::{Caller, Responder};
use crate::node::series::CONFLICTS;
use crate::snapshot::Content;

/// After a burst, each list of effects keeps the capacity for at most this many items.
const KEPT_EFFECTS: usize = 4096;

impl Worker {
    /// Carries out all the effects, and keeps their emptied lists for the host's next flush.
    pub(super) fn carry_out(&mut self, mut effects: Effects<Content>) {
        effects.records.drain(..).for_each(|record| self.journal.write(record));
        self.journal.include(effects.write_id.take());
        effects.others.drain(..).for_each(|effect| self.on_effect(effect));
        effects.packets.drain(..).for_each(|(to, packet)| self.outbound.packet(to, packet));
        effects.records.shrink_to(KEPT_EFFECTS);
        effects.others.shrink_to(KEPT_EFFECTS);
        effects.packets.shrink_to(KEPT_EFFECTS);
        self.spare = effects;
    }

    fn on_effect(&mut self, effect: Effect<Content>) {
        match effect {
            Effect::Answer(caller, result) => self.callers.answer(&self.node, caller, result),
            Effect::Redirect(caller, leader_hint) => {
                if let Caller::Peer(peer) = self.callers.take_request(caller).0.caller {
                    peer.answer(Outcome::Redirected(leader_hint.into()));
                }
            }
            Effect::Truncated(caller, index) => {
                if let Waiter::Truncation(_, promise) = self.callers.take(caller) {
                    promise.settle(Ok(index));
                }
            }
            Effect::Forward(forward) => {
                let Forward { leader, term, partition, ticket, timeout, operation, is_bulk } =
                    *forward;
                let operation =
                    WireOperation::of(&operation).expect("a barrier is never forwarded");
                let timeout_ms = timeout.as_millis() as u64;
                let ask = CallBody::Ask { ticket: ticket.0, term: term.0, timeout_ms, operation };
                self.outbound.call(leader, Call::new(partition, ask), is_bulk);
            }
            Effect::Locate(node, id) => {
                self.outbound.call(node, Call::new(id, CallBody::Locate), false)
            }
            Effect::Task(slot, task) => self.on_task(slot, task),
            Effect::Release(release) => self.on_release(release),
            Effect::Fetch(slot, fetch) => {
                self.fetches.push(Arc::clone(&self.replicas[slot]), fetch)
            }
            Effect::SendSnapshot(slot, outgoing) => {
                snapshots::send(&self.outbound, &self.replicas[slot], *outgoing)
            }
            Effect::Discard(content) => content.discard(),
            Effect::View(slot, view) => {
                *self.replicas[slot].view.lock() = view;
                self.attend_to_waiters(slot);
            }
            Effect::Closing(slot, reason) => self.replicas.note_self_closing(slot, reason),
            Effect::Closed { slot, is_interrupted } => {
                self.awaited.forget(slot);
                self.jobs.push(self.replicas.remove(slot, is_interrupted))
            }
            Effect::Notice(partition, notice) => self.on_notice(partition, notice),
        }
    }

    /// Turns one of the host's tasks into a job for the apply pool, with responders in place of caller
    /// ids.
    fn on_task(&mut self, slot: Slot, task: host::Task<Content>) {
        let task = match task {
            host::Task::Apply { first, entries, committed, callers } => {
                let last = first + entries.len() as u64 - 1;
                self.replicas.note_commit(slot, committed, last);
                self.awaited.note_job(slot, last);
                if entries.is_empty() {
                    return;
                }
                let waiters = callers
                    .into_iter()
                    .map(|(index, caller)| (index, self.committed(caller)))
                    .collect();
                Task::Apply { first, entries, waiters, queued: self.metrics.queued() }
            }
            host::Task::Read(query, caller) => {
                Task::Read(query, self.callers.take_request(caller).0)
            }
            host::Task::Await(index, caller) => {
                let (responder, _) = self.callers.take_request(caller);
                return self.await_index(slot, index, responder);
            }
            host::Task::Restore(snapshot) => Task::Restore(snapshot),
            host::Task::Save(save) => Task::Save(Box::new(save), self.replicas.take_turn(slot)),
            host::Task::Leader(leader, term) => {
                self.node.publish(Event::Leader {
                    partition: self.replicas[slot].id,
                    leader,
                    term,
                });
                Task::Leader(leader, term)
            }
            host::Task::Report(index) => Task::Report(index),
        };
        self.jobs.push(Job::Task(self.replicas.key(slot), task));
    }

    /// Queues a lane's committed block for the apply pool, as one job. On a leader the job carries the
    /// responders of the block's commands.
    fn on_release(&mut self, Release { block, slots, callers }: Release) {
        let keys: Vec<_> =
            slots.iter().map(|slot| slot.map(|slot| self.replicas.key(slot))).collect();
        if !self.awaited.is_empty() {
            for (run, slot) in block.runs().iter().zip(&slots) {
                slot.iter().for_each(|&slot| self.awaited.note_job(slot, run.last()));
            }
        }
        let mut responders = VecDeque::with_capacity(callers.len());
        if !callers.is_empty() {
            for (run, _) in block.runs().iter().zip(&keys).filter(|(_, key)| key.is_some()) {
                responders
                    .extend(callers[run.positions()].iter().map(|&caller| self.committed(caller)));
            }
        }
        self.jobs.push(Job::Block { block, keys, responders, queued: self.metrics.queued() });
    }

    /// Takes the responder of a command that has committed, and records the time to commit if the
    /// command was sampled.
    #[inline]
    fn committed(&mut self, caller: CallerId) -> Responder {
        let (responder, arrived) = self.callers.take_request(caller);
        arrived
            .into_iter()
            .for_each(|arrived| self.metrics.commit_seconds.record(arrived.elapsed()));
        responder
    }

    fn on_notice(&mut self, partition: PartitionId, notice: Notice) {
        match notice {
            Notice::Conflict(peer) => {
                metrics::counter!(CONFLICTS).increment(1);
                tracing::error!(%partition, %peer, "the peer's replica comes from another founding of this partition, so the two ignore each other: they were given different founders, or the id was used twice");
                self.node.publish(Event::Conflict { partition, node: peer });
            }
            // A stranded replica asks about a partition that is not open here. The stored state can
            // still show it that the members have changed.
            Notice::Inquiry(peer, inquiry, last) => {
                let summary = |info: wal::GroupInfo| {
                    state::decode_state(&info.state)
                        .map(|state| state.replica_summary(Index(info.last.0)))
                };
                match self.node.wal.group(group(partition)).map(summary).transpose() {
                    Ok(summary) => self.host.answer_inquiry(peer, inquiry, last, summary.flatten()),
                    Err(error) => {
                        tracing::warn!(%partition, "cannot tell a survivor what this node holds: {error}")
                    }
                }
            }
            Notice::Wanted(peer, header) => {
                let errands = &self.node.errands;
                if errands.is_hosting.load(Relaxed) && !self.node.holds(partition) {
                    errands.deliver(Incoming::Wanted(peer, header));
                }
            }
            Notice::Superseded(peer) => {
                tracing::warn!(%partition, %peer, "this replica missed a change of members that the peer holds, so it stays out of the recovery")
            }
            Notice::AwaitsSurvivor(peer) => {
                tracing::warn!(%peer, "partitions that have lost their quorum wait to hear from this node: start it, or recover again with it among the lost")
            }
        }
    }
}
