//! The leader's side of log replication (thesis §3.5): find where a follower's log matches, and
//! then stream entries to it.
//!
//! Each follower is in one [`ReplicationMode`]. In `Probe`, the leader sends empty appends and
//! moves back after each rejection, until one is accepted. A rejection carries a hint, so the
//! search skips whole terms and not single entries. In `Replicate`, appends are pipelined
//! (§10.2.2), and leave while the leader's own write is still syncing (§10.2.1). If the match lies
//! before the start of the leader's log, the mode becomes `Snapshot`.
//!
//! Unlike the thesis, a leader sends no periodic appends as heartbeats. A bonded follower that
//! knows everything is sent nothing. And since many groups share a link, the bytes in flight are
//! bounded for each link as well as for each follower. An append with a large entry takes the
//! link's bulk channel, so that it does not hold up the small entries of other groups.

use super::progress::Progress;
use super::{Address, Group, Role, Sender};
use crate::context::Context;
use crate::links::Traffic;
use crate::log::Log;
use crate::output::Event;
use crate::{
    AppendOutcome, Body, Entry, Fetch, Index, NodeId, ReplicationMode, TaggedPosition, WorkerId,
};

/// The parts of a leader that appends are built from. They are borrowed apart from the followers,
/// whose progress changes with each append.
struct Source<'a> {
    sender: Sender,
    log: &'a Log,
    committed: Index,
    reserved: bool,
}

impl Source<'_> {
    /// Sends `follower` whatever it is due: entries, an empty append, or to a reserve member the
    /// membership.
    fn serve(&self, context: &mut Context, follower: &mut Progress) {
        if !follower.gets_log {
            if std::mem::take(&mut follower.must_send) {
                follower.sent = context.now;
                self.sender.send(
                    context,
                    follower.address,
                    Body::Standby(self.log.membership().clone()),
                );
            }
            return;
        }
        if follower.next <= self.log.compacted() {
            // The entries from `next` are compacted, but `next` may be only a guess. Probe at the
            // oldest position still known: only a rejection there shows that a snapshot is needed.
            if follower.mode != ReplicationMode::Snapshot {
                follower.probe(context, follower.next);
            }
            follower.next = self.log.compacted() + 1;
        }
        if follower.mode == ReplicationMode::Replicate {
            self.stream(context, follower);
        }
        if follower.must_send {
            // An empty append asks about the entries sent before it. It takes the same channel, or
            // it could overtake them and be rejected.
            let traffic = if follower.has_bulk() { Traffic::Bulk } else { Traffic::Small };
            self.append(context, follower, traffic, Vec::new());
        }
    }

    /// Sends entries from the follower's `next` until the log ends or a window is full. Entries
    /// that have left the cache are first fetched from disk, and go out in [`Group::send_fetched`].
    fn stream(&self, context: &mut Context, follower: &mut Progress) {
        let node = follower.address.node;
        while follower.next <= self.log.last() && follower.has_room(context) {
            let is_cached = follower.next >= self.log.first_cached();
            let (next, most) = (follower.next, context.settings.append_bytes);
            let entries = || self.log.cached(next, self.log.last(), most);
            let traffic = match is_cached {
                true => traffic_of(context, entries()),
                false if follower.awaits_channel => Traffic::Bulk,
                false => Traffic::Small,
            };
            if !follower.may_use(traffic) {
                return;
            }
            if !self.reserved && !context.links.has_room(node, traffic) {
                if !std::mem::replace(&mut follower.queued, true) {
                    context.links.wait_for_room(node, traffic, self.sender.group);
                }
                return;
            }
            follower.awaits_channel = false;
            if !is_cached {
                follower.start_fetch(context, traffic);
                let (through, follower) =
                    (self.log.first_cached() - 1, Some((node, self.sender.term)));
                return context.emit(
                    self.sender.group,
                    Event::Fetch(Fetch { from: next, through, follower }),
                );
            }
            self.append(context, follower, traffic, entries().cloned().collect());
        }
    }

    /// Sends one append, which may be empty, and counts its entries as in flight.
    fn append(
        &self,
        context: &mut Context,
        follower: &mut Progress,
        traffic: Traffic,
        entries: Vec<Entry>,
    ) {
        let previous = match follower.mode {
            // Every log accepts position 0. A rejection could arrive after the snapshot has been
            // delivered, and would start another.
            ReplicationMode::Snapshot => TaggedPosition::default(),
            _ => self.log.tagged_position(follower.next - 1),
        };
        if !entries.is_empty() {
            let bytes = entries.iter().map(Entry::weight).sum();
            let last = previous.position.index + entries.len() as u64;
            follower.record_append(context, last, traffic, bytes);
        }
        follower.sent = context.now;
        follower.must_send = false;
        self.sender.send(
            context,
            follower.address,
            Body::Append {
                previous,
                committed: self.committed,
                entries,
                is_bulk: traffic == Traffic::Bulk,
            },
        );
    }
}

/// The channel for an append with these entries: bulk if any of them is large.
fn traffic_of<'a>(context: &Context, mut entries: impl Iterator<Item = &'a Entry>) -> Traffic {
    let is_large =
        |entry: &Entry| entry.weight() - size_of::<Entry>() >= context.settings.large_bytes;
    if entries.any(is_large) { Traffic::Bulk } else { Traffic::Small }
}

impl Group {
    /// On a leader, sends every linked follower what it is due.
    pub(super) fn replicate(&mut self, context: &mut Context) {
        if let Some((source, followers)) = self.source() {
            for follower in followers {
                if context.links.is_up(follower.address.node) {
                    source.serve(context, follower);
                }
            }
        }
    }

    /// Resumes sending, because the window to `peer` has room and this group is first in its queue.
    pub(crate) fn on_room(&mut self, context: &mut Context, peer: NodeId) {
        if let Role::Leader(leadership) = &mut self.role
            && let Some(follower) = leadership.follower(peer)
        {
            follower.queued = false;
            self.replicate(context);
        }
    }

    /// Sends entries that were read from disk to the follower on `node`, if it still waits for
    /// them. The caller has checked that the term is the same as when they were asked for. A leader
    /// only adds to its log, so the entries are still right.
    pub(super) fn send_fetched(
        &mut self,
        context: &mut Context,
        node: NodeId,
        from: Index,
        entries: Vec<Entry>,
    ) {
        let Some((source, followers)) = self.source() else {
            return;
        };
        let waiting = followers
            .iter_mut()
            .find(|follower| follower.address.node == node && follower.next == from);
        if let Some(follower) = waiting
            && let Some(expected) = follower.end_fetch(context)
            && from > source.log.compacted()
            && !entries.is_empty()
        {
            // The entries' channel is known only now. If they must wait for it, they are dropped,
            // and read again when it is free.
            let traffic = traffic_of(context, entries.iter());
            let has_room =
                traffic == expected || source.reserved || context.links.has_room(node, traffic);
            if has_room && follower.may_use(traffic) {
                source.append(context, follower, traffic, entries);
            } else {
                follower.awaits_channel = traffic == Traffic::Bulk;
            }
        }
    }

    /// Handles a follower's answer in this term. A match advances its progress and ends a probe. A
    /// rejection moves the probe back, or starts a snapshot if the logs can match only in the
    /// compacted part.
    pub(super) fn on_append_reply(
        &mut self,
        context: &mut Context,
        from: Address,
        outcome: AppendOutcome,
        committed: Index,
        vouches: bool,
        worker: Option<WorkerId>,
    ) {
        let sender = self.sender();
        let Role::Leader(leadership) = &mut self.role else {
            return;
        };
        let Some(follower) = leadership.replica(from) else {
            return;
        };
        follower.heard = context.now;
        follower.unanswered = 0;
        follower.has_answered = true;
        follower.worker = worker;
        follower.committed = committed;
        if vouches {
            follower.bond.tie(&mut context.links, from.node, self.id, self.term);
        }
        match outcome {
            AppendOutcome::Matched(matched) if matched <= self.log.last() => {
                follower.acknowledge(context, matched);
                if follower.mode != ReplicationMode::Replicate
                    && follower.matched >= self.log.compacted()
                {
                    follower.mode = ReplicationMode::Replicate;
                    follower.next = follower.matched + 1;
                }
            }
            AppendOutcome::Rejected { previous, hint } if follower.expects_rejection(previous) => {
                if let Some(candidate) = self.log.last_possible_match(hint) {
                    follower.probe(context, candidate.index.min(previous - 1) + 1);
                } else if follower.matched >= self.log.compacted() {
                    follower.probe(context, follower.matched + 1);
                } else {
                    follower.probe(context, self.log.compacted() + 1);
                    follower.mode = ReplicationMode::Snapshot;
                    follower.must_send = false;
                    self.send_committed_terms(context, from);
                    context.emit(self.id, Event::SendSnapshot(from.node, sender.header(from)));
                }
            }
            AppendOutcome::Matched(_) | AppendOutcome::Rejected { .. } => {}
        }
    }

    fn source(&mut self) -> Option<(Source<'_>, &mut [Progress])> {
        let source = Source {
            sender: self.sender(),
            log: &self.log,
            committed: self.committed,
            reserved: self.reserved,
        };
        match &mut self.role {
            Role::Leader(leadership) => Some((source, &mut leadership.followers)),
            _ => None,
        }
    }
}
