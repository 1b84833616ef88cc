//! A worker's turn, ordered for the processor's cache.
//!
//! Thousands of groups do not fit in it, so each is asked for a few inputs ahead, and the shard is
//! flushed whenever a batch of groups has been touched, while those are still there. The results
//! gather in the frames and the journal batch, which leave at the turn's end.

use std::time::SystemTime;

use consensus::{Event, FAR_AHEAD, NEAR_AHEAD, prefetch};
use crossbeam_channel::Receiver;

use super::{Arrival, Hosted, Input, Worker};
use crate::archive::FormatError;
use crate::format::entry;
use crate::format::frame::Messages;
use crate::replica::Replica;
use crate::{NodeId, PartitionId, Room};

/// The most inputs in one turn, so that what the first of them caused is not held up for long.
const INPUTS_PER_TURN: usize = 4096;
const GROUPS_PER_FLUSH: usize = 128;

impl Worker {
    pub(super) fn take_turns(&mut self, inbox: &Receiver<Input>) {
        while !self.exiting
            && let Ok(first) = inbox.recv()
        {
            let is_tick = matches!(first, Input::Tick) && inbox.is_empty();
            for input in std::iter::once(first).chain(inbox.try_iter().take(INPUTS_PER_TURN)) {
                self.handle(input);
            }
            self.end_turn();
            let has_work =
                self.shard.timers() > 0 || !self.router.is_idle() || !self.mailbox().pool.is_idle();
            self.mailbox().set_idle(is_tick && !has_work);
        }
    }

    /// Reads the clocks for inputs that have already arrived. A reading from before an input arrived
    /// would backdate a lease in it, by as long as this thread has been paused since.
    fn read_clocks(&mut self) {
        self.now = self.node.peers.now();
        let since_epoch = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH);
        self.wall_clock = entry::timestamp(since_epoch.unwrap_or_default());
        self.shard.advance(self.now, self.wall_clock);
    }

    fn handle(&mut self, input: Input) {
        if matches!(input, Input::Messages(..) | Input::Calls(..) | Input::Synced(_) | Input::Tick)
        {
            self.read_clocks();
        }
        match input {
            Input::Request(request) => self.requests.push(request),
            Input::Messages(Arrival { peer, link, .. }, _)
            | Input::Calls(Arrival { peer, link, .. }, _)
                if !self.outbound.is_current(peer, link) => {}
            Input::Messages(arrival, messages) => {
                if let Err(error) = self.on_messages(arrival.peer, &messages)
                    && let Some(link) = self.outbound.link(arrival.peer)
                {
                    link.end(&error.to_string());
                }
            }
            Input::Calls(arrival, calls) => {
                calls.into_iter().for_each(|call| self.on_call(arrival.peer, arrival.link, call))
            }
            Input::Answer(answer) => self.send_answer(answer),
            Input::Synced(last) => {
                while let Some(id) = self.journal.next_synced(last) {
                    self.shard.synced(id);
                    self.flush_if_full();
                }
            }
            Input::Tick => self.tick(),
            Input::Run(work) => {
                // It may be a call, such as a stop, that was made after those requests.
                self.route_requests();
                work(self);
            }
        }
    }

    /// Takes the requests by partition, each one's in their order, so that they share an append.
    fn route_requests(&mut self) {
        self.read_clocks();
        let mut requests = std::mem::take(&mut self.requests);
        requests.sort_by_cached_key(|request| request.partition);
        let mut rest = requests.drain(..);
        while let Some(request) = rest.next() {
            self.shard.look_ahead(rest.as_slice(), |request| request.partition);
            if let Some(hosted) = rest
                .as_slice()
                .get(FAR_AHEAD)
                .and_then(|request| self.hosted.get(&request.partition))
            {
                prefetch::<Hosted>(hosted);
            }
            let is_last_of_partition =
                rest.as_slice().first().is_none_or(|next| next.partition != request.partition);
            self.route(request);
            if is_last_of_partition {
                self.flush_if_full();
            }
        }
        drop(rest);
        self.requests = requests;
    }

    fn on_messages(&mut self, peer: NodeId, messages: &Messages) -> Result<(), FormatError> {
        // What is left of a full disk's journal is for votes, compaction, deletions and the
        // reserved partitions. The leader sends the other commands again.
        let is_full = self.node.room() == Room::Exhausted;
        for (at, message) in messages.decode()?.enumerate() {
            self.shard.look_ahead(&messages.groups[at..], |group| *group);
            let message = message?;
            let needs_room = |command: &[u8]| {
                let hosted = self.hosted.get(&message.header.group);
                hosted.is_none_or(|hosted| hosted.replica.needs_room(command))
            };
            if !is_full || !message.body.has_command(needs_room) {
                self.shard.receive(peer, message);
            }
            self.flush_if_full();
        }
        Ok(())
    }

    fn flush_if_full(&mut self) {
        if self.shard.touched() >= GROUPS_PER_FLUSH {
            self.flush();
        }
    }

    fn flush(&mut self) {
        let closing = std::mem::take(&mut self.lifecycle.closing);
        // Events feed the shard again, so it is given the spare outbox meanwhile.
        let mut outbox = std::mem::replace(self.shard.flush(), std::mem::take(&mut self.spare));
        outbox.messages.drain(..).for_each(|(to, message)| self.outbound.message(to, message));
        outbox.writes.drain(..).for_each(|(id, write)| self.write(id, write));
        self.journal.include(outbox.write_id.take());
        self.on_events(&mut outbox.events);
        closing.into_iter().for_each(|closing| self.finish_closing(closing));
        self.spare = outbox;
    }

    fn on_events(&mut self, events: &mut Vec<(PartitionId, Event)>) {
        let mut rest = events.drain(..);
        while let Some((id, event)) = rest.next() {
            let ahead = |distance| {
                self.hosted
                    .get(&rest.as_slice().get(distance).map(|(id, _): &(PartitionId, Event)| *id)?)
            };
            ahead(FAR_AHEAD).into_iter().for_each(|hosted| prefetch::<Hosted>(hosted));
            if let Some(hosted) = ahead(NEAR_AHEAD) {
                prefetch::<Replica>(&hosted.replica);
                hosted.waiters.front().into_iter().for_each(prefetch);
            }
            self.on_event(id, event);
        }
    }

    /// Carries out all that the turn's inputs have led to, and whatever that leads to in turn.
    fn end_turn(&mut self) {
        self.route_requests();
        self.flush();
        while self.shard.touched() > 0
            || self.shard.has_messages()
            || !self.lifecycle.closing.is_empty()
        {
            self.flush();
        }
        self.outbound.flush();
        self.journal.submit();
        self.start_fetches();
        self.mailbox().pool.wake();
        *self.mailbox().census.lock() = self.census;
        self.lifecycle.end_turn();
    }
}
