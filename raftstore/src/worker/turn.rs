//! A worker's turn: it gathers its inputs, reads the clocks once, gives the inputs to the host, and
//! sends off what results.
//!
//! Thousands of groups do not fit in the processor's cache, so the turn is ordered to suit the cache.
//! Outside the lanes, each group is prefetched a few inputs before it is needed. The host is also
//! flushed whenever [`GROUPS_PER_FLUSH`] groups have had an input, while they are still in the cache.

use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use consensus::host::{self, Operation, Source};
use consensus::{NodeId, Packet, Proposal};
use crossbeam_channel::Receiver;

use super::Worker;
use super::callers::Waiter;
use crate::apply::{CloseReason, Job};
use crate::format::archive::FormatError;
use crate::format::entry;
use crate::format::frame::Messages;
use crate::node::batch::Batch;
use crate::node::input::{Arrival, Control, Input};
use crate::node::request::{Caller, Request, Responder};

/// A turn takes no more inputs once it has this many, where each command of a batch counts as one. The
/// limit keeps the effects of the first inputs from being held up for long.
const INPUTS_PER_TURN: usize = 4096;
/// How many groups may have an input before the host is flushed in the middle of a turn.
const GROUPS_PER_FLUSH: usize = 128;
/// The most blocks that may be held back from the apply pool. See [`Worker::may_hold_jobs`].
const HELD_BLOCKS: usize = 8;

impl Worker {
    /// Takes turns until the worker is told to exit. Between turns it sleeps until an input comes.
    pub(super) fn take_turns(&mut self, inbox: &Receiver<Input>) {
        let mut inputs = Vec::new();
        while !self.is_exiting
            && let Ok(first) = inbox.recv()
        {
            let mut count = 0;
            for input in std::iter::once(first).chain(inbox.try_iter()) {
                count += if let Input::Batch(batch) = &input { batch.len() } else { 1 };
                inputs.push(input);
                if count >= INPUTS_PER_TURN {
                    break;
                }
            }
            let is_tick = matches!(inputs[..], [Input::Tick]);
            self.read_clocks();
            self.host.set_room(self.node.room().into());
            self.host.expect_commands(inputs.iter().filter_map(|input| match input {
                Input::Request(request) => Some(request.partition),
                _ => None,
            }));
            for input in inputs.drain(..) {
                self.handle(input);
                self.flush_if_full();
            }
            self.end_turn();
            self.mailbox().set_idle(
                is_tick && self.jobs.is_empty() && self.host.is_idle() && self.pool.is_idle(),
            );
        }
    }

    /// Reads the clocks for this turn. This must come after the turn's inputs have been gathered. A
    /// reading from before an input arrived would backdate any lease in that input, by as long as this
    /// thread was paused in between, and the lease would end too soon.
    fn read_clocks(&mut self) {
        let now = self.node.peers.now();
        let since_epoch = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH);
        self.host.advance(now, entry::timestamp(since_epoch.unwrap_or_default()));
        self.metrics.now = now;
    }

    fn handle(&mut self, input: Input) {
        match input {
            Input::Request(request) => self.request(request),
            Input::Batch(batch) => self.submit_batch(batch),
            Input::Messages(Arrival { peer, link, .. }, _)
            | Input::Shard(Arrival { peer, link, .. }, _)
            | Input::Calls(Arrival { peer, link, .. }, _)
                if !self.outbound.is_current(peer, link) => {}
            Input::Messages(arrival, messages) => {
                if let Err(error) = self.on_messages(arrival.peer, &messages)
                    && let Some(link) = self.outbound.link(arrival.peer)
                {
                    link.end(&error.to_string());
                }
            }
            Input::Shard(arrival, message) => {
                self.host.receive(arrival.peer, Packet::Shard(message))
            }
            Input::Calls(arrival, calls) => {
                calls.into_iter().for_each(|call| self.on_call(&arrival, call))
            }
            Input::Answer(answer) => self.outbound.answer(*answer),
            Input::Synced(last) => {
                while let Some(id) = self.journal.next_synced(last) {
                    self.host.synced(id);
                    self.flush_if_full();
                }
            }
            Input::Tick => self.tick(),
            Input::Report(replica, report) => self.on_report(&replica, *report),
            Input::ReplicaControl(replica, control) => self.on_replica_control(replica, control),
            Input::Control(control) => self.on_control(control),
        }
    }

    /// Gives a request to the host. A command from a local handle tries the cheaper way into a lane
    /// first.
    pub(super) fn request(
        &mut self,
        Request { partition, mut operation, source, timeout, responder }: Request,
    ) {
        let is_command = matches!(operation, Operation::Submit(_));
        let caller = self.callers.insert(Waiter::Request(
            responder,
            is_command.then(|| self.metrics.proposed()).flatten(),
        ));
        if let (Operation::Submit(proposal), Source::Local | Source::Anywhere) =
            (&mut operation, &source)
        {
            let taken =
                Proposal { label: proposal.label, data: std::mem::take(&mut proposal.data) };
            match self.host.submit_in_lane(partition, taken, caller) {
                Ok(()) => return,
                Err(refused) => *proposal = refused,
            }
        }
        self.host.request(host::Request { partition, operation, source, timeout, caller });
    }

    /// Gives the host each command of a batch.
    ///
    /// A command that goes straight into a lane stays charged to its batch, since the lane's window
    /// bounds it. Any other command is charged to its own partition, so that one partition cannot crowd
    /// out the others.
    fn submit_batch(&mut self, batch: Batch) {
        self.host.expect_commands(batch.partitions());
        for (partition, data, result) in batch.into_commands() {
            let responder = Responder { caller: Caller::InBatch(result), charge: None };
            let caller = self.callers.insert(Waiter::Request(responder, self.metrics.proposed()));
            let Err(proposal) =
                self.host.submit_in_lane(partition, Proposal { label: None, data }, caller)
            else {
                continue;
            };
            let (mut responder, _) = self.callers.take_request(caller);
            if let Caller::InBatch(result) = &mut responder.caller {
                result.release_charge();
            }
            let (charge, source) = match self.host.running(partition) {
                Some(slot) => {
                    (self.replicas[slot].account().take_over(proposal.data.len()), Source::Local)
                }
                None => {
                    let account = self.mailbox().budget.remote_account(partition);
                    (account.take_over(proposal.data.len()), Source::Anywhere)
                }
            };
            match charge {
                Ok(charge) => responder.charge = Some(charge),
                Err(error) => {
                    responder.respond(Err(error));
                    continue;
                }
            }
            let (operation, timeout) =
                (Operation::Submit(proposal), self.node.config.request_timeout);
            self.request(Request { partition, operation, source, timeout, responder });
            self.flush_if_full();
        }
    }

    /// Decodes a frame of Raft messages, and gives the host those for this worker's groups. A peer with
    /// another number of workers mixes them with messages for other workers, and the host would answer
    /// such a message as if the node ran no replica of its group.
    fn on_messages(&mut self, peer: NodeId, messages: &Messages) -> Result<(), FormatError> {
        for (at, message) in messages.decode()?.enumerate() {
            self.host.look_ahead(&messages.groups[at..], |group| *group);
            let message = message?;
            if self.node.peers.mailboxes.position_of(message.header.group) == usize::from(self.id.0)
            {
                self.host.receive(peer, Packet::Group(message));
                self.flush_if_full();
            }
        }
        Ok(())
    }

    fn on_control(&mut self, control: Control) {
        match control {
            Control::Open(ready) => self.open(*ready),
            Control::Delete(id, promise) => self.delete(id, promise),
            Control::LinkUp(link) => {
                self.host.link_up(link.peer());
                self.outbound.insert(link);
                self.admit_founders();
            }
            Control::LinkDown(peer, heard) => {
                self.host.link_down(peer, heard);
                self.outbound.remove(peer);
                // Flush while the peer has no link, so that packets meant for the old link are dropped
                // and not sent on the next one.
                self.flush();
            }
            Control::FullPeers(peers) => self.host.set_full_peers(peers),
            Control::AddressBook => self.host.set_nodes(self.address_book()),
            Control::Snapshot(file) if self.outbound.is_current(file.peer, file.link) => {
                self.host.receive_snapshot(file.peer, file.header, file.meta, file.content);
            }
            Control::Snapshot(_) => {}
            Control::Fetched(fetched) => {
                for (replica, report) in self.fetches.finish(fetched) {
                    self.on_report(&replica, report);
                }
            }
            Control::Lags(promise) => promise.settle(Ok(self.lags())),
            Control::Checkpoint(_pending) => {
                self.host.prepare_checkpoint(self.callers.insert(Waiter::Checkpoint { _pending }))
            }
            Control::HandOver(_pending) => {
                self.host.hand_over(self.callers.insert(Waiter::Handover { _pending }))
            }
            Control::ShutDown(mode) => self.stop(&CloseReason::ShutDown(mode)),
            Control::Fail(error) => {
                self.has_failed = true;
                self.node.fail(error.clone());
                self.stop(&CloseReason::NodeFailed(error));
            }
            Control::Exit => self.is_exiting = true,
            #[cfg(test)]
            Control::Hang(released) => _ = released.recv(),
        }
    }

    /// Publishes the digests for the heartbeats, runs the host's timers, submits any jobs that were
    /// held back, and frees spare memory.
    fn tick(&mut self) {
        self.mailbox().tick_is_queued.store(false, Relaxed);
        *self.mailbox().digests.lock() = self.host.digests().collect();
        self.admit_founders();
        self.host.tick();
        self.submit_jobs();
        self.fetches.tick();
        self.callers.shrink();
        self.replicas.forget_caught_up();
    }

    /// Starts the waiting founders that have met all their fellow founders, if this node has met a peer
    /// since the last check. Ticks call this too, because a meeting does not always lead to a link.
    fn admit_founders(&mut self) {
        let introductions = self.node.identity.introductions();
        if std::mem::replace(&mut self.introductions, introductions) != introductions {
            self.host.admit_founders(|peer| self.node.has_met(peer));
        }
    }

    fn address_book(&self) -> Vec<NodeId> {
        self.node.transport.nodes().into_iter().map(|(id, _)| id).collect()
    }

    /// Flushes the host if [`GROUPS_PER_FLUSH`] groups have had an input since the last flush.
    fn flush_if_full(&mut self) {
        if self.host.touched() >= GROUPS_PER_FLUSH {
            self.flush();
        }
    }

    /// Carries out the effects of the inputs so far, without ending the turn.
    pub(super) fn flush(&mut self) {
        let effects = std::mem::replace(self.host.flush(), std::mem::take(&mut self.spare));
        self.carry_out(effects);
    }

    fn submit_jobs(&mut self) {
        self.awaited.has_job = false;
        if !self.jobs.is_empty() {
            let jobs = std::mem::take(&mut self.jobs);
            self.pool.submit(jobs);
        }
    }

    /// Whether the jobs so far are only a few small blocks that nobody waits for. Those are not worth
    /// waking an apply thread, so they go with the next job that is, or with the next tick.
    fn may_hold_jobs(&self) -> bool {
        !self.awaited.has_job
            && self.jobs.len() <= HELD_BLOCKS
            && self.jobs.iter().all(Job::is_minor)
    }

    /// Carries out the host's effects until it has no more. Then sends off the turn's frames, journal
    /// batch and jobs, and answers the callers that waited for the turn's end.
    fn end_turn(&mut self) {
        loop {
            let effects = std::mem::replace(self.host.end_turn(), std::mem::take(&mut self.spare));
            self.carry_out(effects);
            if self.has_failed {
                self.host.give_up_on_journal();
            }
            if !self.host.has_work() {
                break;
            }
        }
        self.outbound.flush();
        self.journal.submit();
        let totals = self.host.totals();
        self.metrics.count(totals);
        *self.mailbox().totals.lock() = totals;
        if !self.may_hold_jobs() {
            self.submit_jobs();
        }
        self.fetches.start(&self.node, self.id, &self.pool);
        self.callers.send_answers();
        self.replicas.announce_opened();
    }
}
