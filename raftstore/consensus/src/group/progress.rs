//! What a leader knows about one follower, and the flow control towards it.
//!
//! `matched` and `next` are the match index and the next index of the thesis (§3.5, §10.2.2).
//! `matched` is a fact that the follower has reported, and commitment counts it. `next` is a guess,
//! which moves ahead as soon as an append is sent and back when one is rejected.
//!
//! The rest is there because groups share links. Every byte in flight is charged to the link's send
//! window, and must be refunded when it is acknowledged or given up, or the window would shrink for
//! all groups.

use smallvec::SmallVec;

use super::Address;
use crate::context::Context;
use crate::links::{Bond, Traffic};
use crate::{FollowerStatus, Index, Instant, Member, ReplicationMode, Round, WorkerId};

/// A leader's record of one follower.
#[derive(Debug)]
pub(super) struct Progress {
    pub(super) address: Address,
    /// The follower is sent entries. A reserve member is not.
    pub(super) gets_log: bool,
    pub(super) mode: ReplicationMode,
    /// The follower's log is durable and equal to the leader's up to here. This index never goes
    /// back.
    pub(super) matched: Index,
    /// The index of the next entry to send.
    pub(super) next: Index,
    /// The commit index that the follower has acknowledged on this link.
    pub(super) committed: Index,
    /// The latest round of reads for which the follower has confirmed this leadership.
    pub(super) confirmed: Round,
    pub(super) bond: Bond,
    /// The follower's worker, if its last answer said that it would take entries from a lane.
    pub(super) worker: Option<WorkerId>,
    /// When the follower last answered. While the bond holds, the link's heartbeats count instead.
    pub(super) heard: Instant,
    /// The moment from which the wait for a retry is counted: usually, when the last message was
    /// sent.
    pub(super) sent: Instant,
    /// How many retries have been sent since the follower last answered.
    pub(super) unanswered: u8,
    /// The follower is to be sent a message in the next flush, even if there are no entries for it.
    pub(super) must_send: bool,
    /// The follower has answered since it was added, or since `gets_log` changed. A reserve member
    /// must answer again after each change of membership.
    pub(super) has_answered: bool,
    /// The group is in the link's queue, waiting for room.
    pub(super) queued: bool,
    /// Large entries were read from disk while the bulk channel could not be used. The next fetch
    /// waits until it can.
    pub(super) awaits_channel: bool,
    /// Set while the entries from `next` are being read from disk. The fetch holds room for one
    /// append in this channel's window.
    fetching: Option<Traffic>,
    /// The last index and the bytes of each unacknowledged append.
    in_flight: SmallVec<[(Index, usize); 1]>,
    /// The channel that all the appends in `in_flight` are on.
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
            must_send: true,
            has_answered: false,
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
        self.must_send = true;
    }

    /// Cuts the bond and starts again with a probe, which gives back all of the follower's room in
    /// the link's windows. A snapshot has a stream of its own, so it goes on until the host reports
    /// its end.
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

    /// Resets the follower because its link has ended. While the bond held, hearing the node was as
    /// good as hearing the follower, so it counts as last heard at `heard`.
    pub(super) fn unlink(&mut self, context: &mut Context, heard: Instant) {
        if self.bond.holds() {
            self.heard = self.heard.max(heard);
        }
        self.reset(context);
    }

    /// Records that the follower durably holds the log up to `matched`, and refunds the appends
    /// that this covers.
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

    /// Whether a rejection of the entry at `previous` tells the leader something. Appends are
    /// pipelined, so more rejections of older appends can follow the one that started a probe.
    pub(super) fn expects_rejection(&self, previous: Index) -> bool {
        match self.mode {
            ReplicationMode::Probe => previous > self.matched && previous == self.next - 1,
            ReplicationMode::Replicate => previous > self.matched,
            ReplicationMode::Snapshot => false,
        }
    }

    /// Counts an append that ends at `last` as in flight, and moves `next` past it.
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
            Traffic::Bulk => {
                self.has_bulk() || (self.has_answered && self.matched + 1 == self.next)
            }
        }
    }

    /// Whether the follower has been sent the whole log, which ends at `last`, and no message,
    /// fetch or bulk append is pending for it.
    pub(super) fn is_up_to_date(&self, last: Index) -> bool {
        self.mode == ReplicationMode::Replicate
            && self.next == last + 1
            && !(self.must_send || self.fetching.is_some() || self.has_bulk())
    }

    /// Whether this group may send the follower another append. One group gets a quarter of the
    /// link's window, and has one fetch under way at a time.
    pub(super) fn has_room(&self, context: &Context) -> bool {
        self.fetching.is_none() && self.in_flight_bytes < context.settings.window_bytes / 4
    }

    /// Notes that entries are being read from disk, and holds room in the window for their append.
    pub(super) fn start_fetch(&mut self, context: &mut Context, traffic: Traffic) {
        self.fetching = Some(traffic);
        context.links.charge(self.address.node, traffic, context.settings.append_bytes);
    }

    /// Gives back the room that a fetch held. If one was under way, returns its channel.
    pub(super) fn end_fetch(&mut self, context: &mut Context) -> Option<Traffic> {
        let traffic = self.fetching.take()?;
        context.links.refund(self.address.node, traffic, context.settings.append_bytes);
        Some(traffic)
    }

    /// When to send the follower another message, if nothing else is sent first. Returns `None` if
    /// it has no link, or if it is bonded and knows both the whole log and the commit index.
    pub(super) fn retry_at(
        &self,
        context: &Context,
        last: Index,
        committed: Index,
    ) -> Option<Instant> {
        let knows_all = if self.gets_log {
            self.matched == last && self.committed >= committed
        } else {
            self.has_answered
        };
        let is_settled = self.bond.holds() && knows_all;
        let wait = match self.unanswered {
            0 if self.bond.holds() => context.commit_notice_delay,
            failures => context.backoff(failures) + context.slack,
        };
        (!is_settled && context.links.is_up(self.address.node)).then(|| self.sent + wait)
    }

    /// Whether the follower is in touch, for check-quorum: it is bonded, or has answered recently.
    pub(super) fn is_active(&self, context: &Context) -> bool {
        self.bond.holds() || context.now < self.silent_at(context)
    }

    /// When a follower with no bond stops counting as in touch, unless it answers first. The
    /// follower is allowed more time if its link is up, because its answer may be queued behind
    /// those of other groups.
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
