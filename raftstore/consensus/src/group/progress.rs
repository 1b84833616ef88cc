//! What a leader knows about one follower, and the flow control towards it.

use smallvec::SmallVec;

use super::Address;
use crate::context::Context;
use crate::links::{Bond, Traffic};
use crate::{FollowerStatus, Index, Instant, Member, ReplicationMode, Round, WorkerId};

#[derive(Debug)]
pub(super) struct Progress {
    pub(super) address: Address,
    pub(super) gets_log: bool,
    pub(super) mode: ReplicationMode,
    /// The follower's log is durably the leader's up to here. It never goes back.
    pub(super) matched: Index,
    pub(super) next: Index,
    /// The commit index that the follower has acknowledged on this link.
    pub(super) committed: Index,
    /// The last round of reads that it has confirmed.
    pub(super) confirmed: Round,
    pub(super) bond: Bond,
    /// The follower's worker, if its last answer offered that for a lane.
    pub(super) worker: Option<WorkerId>,
    pub(super) heard: Instant,
    pub(super) sent: Instant,
    /// Retries since it last answered.
    pub(super) unanswered: u8,
    /// It is to be sent something in this turn, even if there are no entries for it.
    pub(super) nudge: bool,
    /// It has answered; a reserve member, since it was last told the membership.
    pub(super) informed: bool,
    /// The group is in the link's queue, waiting for room.
    pub(super) queued: bool,
    /// Large entries were read from disk before the bulk channel could be used.
    pub(super) awaits_channel: bool,
    /// The entries from `next` are being read from disk, and hold one append's room in this window.
    fetching: Option<Traffic>,
    /// The last index and the bytes of each unacknowledged append.
    in_flight: SmallVec<[(Index, usize); 1]>,
    /// The channel that all of those are on.
    pub(super) traffic: Traffic,
    in_flight_bytes: usize,
}

impl Progress {
    pub(super) fn new(member: &Member, next: Index, mode: ReplicationMode, now: Instant) -> Self {
        Self {
            address: Address { node: member.node, replica: member.replica },
            gets_log: member.gets_log(),
            mode,
            matched: Index(0),
            next,
            committed: Index(0),
            confirmed: Round(0),
            bond: Bond::default(),
            worker: None,
            traffic: Traffic::Small,
            heard: now,
            sent: now,
            unanswered: 0,
            nudge: true,
            informed: false,
            queued: false,
            awaits_channel: false,
            fetching: None,
            in_flight: SmallVec::new(),
            in_flight_bytes: 0,
        }
    }

    /// Gives up on whatever is in flight, and asks whether the follower has the entry before `next`.
    pub(super) fn probe(&mut self, context: &mut Context, next: Index) {
        self.end_fetch(context);
        let bytes = std::mem::take(&mut self.in_flight_bytes);
        context.links.refund(self.address.node, self.traffic, bytes);
        self.in_flight = SmallVec::new();
        self.mode = ReplicationMode::Probe;
        self.next = next.max(self.matched + 1);
        self.nudge = true;
    }

    /// Forgets the bond and starts again. This gives back all that the follower holds of its link.
    /// A snapshot has a stream of its own, and goes on until the host reports its end.
    pub(super) fn reset(&mut self, context: &mut Context) {
        let is_sending_snapshot = self.mode == ReplicationMode::Snapshot;
        let first_in_flight = self.in_flight.first().map(|(last, _)| *last);
        self.probe(context, first_in_flight.unwrap_or(self.next));
        if is_sending_snapshot {
            self.mode = ReplicationMode::Snapshot;
        }
        self.bond.cut(&mut context.links, self.address.node);
        self.committed = Index(0);
        self.unanswered = 0;
        self.queued = false;
    }

    /// The link has ended. Until then, hearing the node was as good as hearing a bonded follower.
    pub(super) fn unlink(&mut self, context: &mut Context, heard: Instant) {
        if self.bond.holds() {
            self.heard = self.heard.max(heard);
        }
        self.reset(context);
    }

    pub(super) fn acknowledge(&mut self, context: &mut Context, matched: Index) {
        self.matched = self.matched.max(matched);
        if self.next <= self.matched {
            self.end_fetch(context);
            self.next = self.matched + 1;
        }
        let done = self.in_flight.partition_point(|(last, _)| *last <= matched);
        for (_, bytes) in self.in_flight.drain(..done) {
            self.in_flight_bytes -= bytes;
            context.links.refund(self.address.node, self.traffic, bytes);
        }
        if self.in_flight.is_empty() {
            self.in_flight = SmallVec::new();
        }
    }

    /// Whether a rejection of the entry at `previous` is news, and not the echo of an older append.
    pub(super) fn expects_rejection(&self, previous: Index) -> bool {
        match self.mode {
            ReplicationMode::Probe => previous > self.matched && previous == self.next - 1,
            ReplicationMode::Replicate => previous > self.matched,
            ReplicationMode::Snapshot => false,
        }
    }

    /// Counts an append that ends at `last`.
    pub(super) fn record_append(
        &mut self,
        context: &mut Context,
        last: Index,
        traffic: Traffic,
        bytes: usize,
    ) {
        self.traffic = traffic;
        self.in_flight.push((last, bytes));
        self.in_flight_bytes += bytes;
        context.links.charge(self.address.node, traffic, bytes);
        self.next = last + 1;
    }

    /// Whether an append is on the bulk channel, and not yet acknowledged.
    pub(super) fn has_bulk(&self) -> bool {
        self.traffic == Traffic::Bulk && !self.in_flight.is_empty()
    }

    /// Whether the next append may use this channel. Two channels keep no order between them, so a
    /// change of channel waits until all that was sent has been acknowledged.
    pub(super) fn may_use(&self, traffic: Traffic) -> bool {
        match traffic {
            Traffic::Small => !self.has_bulk(),
            Traffic::Bulk => self.has_bulk() || (self.informed && self.matched + 1 == self.next),
        }
    }

    /// Whether the follower has been sent the whole log, which ends at `last`, and is owed nothing.
    pub(super) fn is_up_to_date(&self, last: Index) -> bool {
        self.mode == ReplicationMode::Replicate
            && self.next == last + 1
            && !(self.nudge || self.fetching.is_some() || self.has_bulk())
    }

    /// Whether this group has room for another append to the follower.
    pub(super) fn has_room(&self, context: &Context) -> bool {
        self.fetching.is_none() && self.in_flight_bytes < context.settings.window_bytes / 4
    }

    pub(super) fn start_fetch(&mut self, context: &mut Context, traffic: Traffic) {
        self.fetching = Some(traffic);
        context.links.charge(self.address.node, traffic, context.settings.append_bytes);
    }

    /// If a fetch was under way, returns the window in which it held room.
    pub(super) fn end_fetch(&mut self, context: &mut Context) -> Option<Traffic> {
        let traffic = self.fetching.take()?;
        context.links.refund(self.address.node, traffic, context.settings.append_bytes);
        Some(traffic)
    }

    /// When to send the follower something again; never, if it is out of reach or knows it all.
    pub(super) fn retry_at(
        &self,
        context: &Context,
        last: Index,
        committed: Index,
    ) -> Option<Instant> {
        let knows_all = if self.gets_log {
            self.matched == last && self.committed >= committed
        } else {
            self.informed
        };
        let is_settled = self.bond.holds() && knows_all;
        let wait = match self.unanswered {
            0 if self.bond.holds() => context.lull,
            failures => context.backoff(failures) + context.slack,
        };
        (!is_settled && context.links.is_up(self.address.node)).then(|| self.sent + wait)
    }

    /// Whether the follower counts towards the leader's quorum.
    pub(super) fn is_active(&self, context: &Context) -> bool {
        self.bond.holds() || context.now < self.silent_at(context)
    }

    /// When a follower with no bond stops counting, unless it is heard. Over a link that is up, its
    /// answer may be queued behind those of other groups.
    pub(super) fn silent_at(&self, context: &Context) -> Instant {
        let slack = context.links.is_up(self.address.node).then_some(context.slack);
        self.heard + context.settings.election_timeout + slack.unwrap_or_default()
    }

    pub(super) fn status(&self) -> FollowerStatus {
        FollowerStatus {
            node: self.address.node,
            matched: self.matched,
            next: self.next,
            committed: self.committed,
            mode: self.mode,
            in_flight: self.in_flight.len(),
            bonded: self.bond.holds(),
        }
    }
}
