//! One replica of one Raft group: a plain struct, with no task, timer or file of its own.
//!
//! Inputs only change state. What follows from them (writes, appends, acknowledgements, entries to
//! apply) is worked out once per turn in [`Group::flush`], which is what batches it.

mod apply;
mod callers;
mod catch_up;
mod changes;
mod election;
mod following;
mod history;
mod lane;
mod leading;
mod progress;
mod reads;
mod replication;
mod snapshots;
mod storage;
mod survivors;
mod transfer;

use std::sync::Arc;

use crate::clock::PartitionClock;
use crate::context::Context;
use crate::log::Log;
use crate::prefetch::prefetch;
use crate::{
    Body, Contradiction, Elapsed, Entry, Event, Fingerprint, HardState, Header, Index, Instant,
    Membership, Message, NodeId, Opening, Origin, PartitionId, Payload, ReplicaId, Retention,
    SnapshotMeta, Status, Term, View,
};
use apply::ApplyCursor;
use callers::Callers;
pub(crate) use election::refuse_pre_vote;
use election::{Candidacy, ElectionTimer};
use following::Following;
use leading::Leadership;
use reads::Reads;
use storage::Durability;
pub(crate) use survivors::answer_inquiry;
use transfer::Succession;

#[derive(Debug)]
enum Role {
    /// Knows no leader, and waits for its election timer.
    Leaderless,
    Follower(Following),
    Candidate(Box<Candidacy>),
    Leader(Box<Leadership>),
}

/// A replica of this group, as one to send to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Address {
    node: NodeId,
    replica: ReplicaId,
}

/// The part of a header that is the sender's own, so that a message can be built while other parts
/// of the group are borrowed.
#[derive(Clone, Copy, Debug)]
struct Sender {
    group: PartitionId,
    fingerprint: Fingerprint,
    replica: ReplicaId,
    term: Term,
}

impl Sender {
    fn header(self, to: Address) -> Header {
        let Self { group, fingerprint, replica: from, term } = self;
        Header { group, fingerprint, from, to: to.replica, term }
    }

    fn send(self, context: &mut Context, to: Address, body: Body) {
        context.send(to.node, Message { header: self.header(to), body });
    }
}

#[derive(Debug)]
pub(crate) struct Group {
    id: PartitionId,
    fingerprint: Fingerprint,
    replica: ReplicaId,
    tombstone: ReplicaId,
    reserved: bool,
    on_disk: bool,
    recoveries_at_creation: u8,
    contradiction: Option<Box<Contradiction>>,
    term: Term,
    vote: Option<NodeId>,
    role: Role,
    log: Log,
    clock: PartitionClock,
    committed: Index,
    durability: Durability,
    apply: ApplyCursor,
    timer: ElectionTimer,
    /// The shard's queue of campaigns to retry names this replica.
    is_among_retries: bool,
    reads: Option<Box<Reads>>,
    succession: Option<Box<Succession>>,
    /// The membership that a reserve member was told, in place of a log.
    standby: Option<Arc<Membership>>,
    /// A compaction that waits for a follower.
    compaction: Option<Box<(Index, Retention)>>,
    callers: Callers,
    /// The state machine has work and finishes none.
    stalled: bool,
    /// The host has been told to delete the replica, and may take its time.
    removed: bool,
    view_changed: bool,
    /// What this group has added to [`Context::cached_bytes`].
    counted_bytes: usize,
}

impl Group {
    pub(crate) fn open(context: &mut Context, id: PartitionId, opening: Opening) -> Self {
        let Opening { origin, tombstone, reserved, on_disk } = opening;
        let is_new = !matches!(origin, Origin::Stored { .. });
        let mut state =
            HardState { recoveries_at_creation: context.losses.recoveries, ..HardState::default() };
        let (mut compacted, mut last, mut applied, mut clock) = Default::default();
        let (mut first_state, mut newest) = (None, Vec::new());
        match origin {
            Origin::Stored {
                state: stored,
                compacted: start,
                last: end,
                applied: at,
                clock: now,
                newest: entries,
            } => {
                (state, compacted, last, applied, clock) = (stored, start, end, at, now);
                newest = entries;
            }
            Origin::Blank => {}
            // The founder on this node has been and gone, and its promises with it.
            Origin::Founder { .. } if tombstone >= ReplicaId::FOUNDER => {}
            Origin::Founder { membership, first_leader, has_first_state } => {
                // All founders are born as if `first_leader` had led term 1 and committed one entry.
                state.fingerprint = Fingerprint::of_founding(&membership, context.salt());
                (state.replica, state.term) = (ReplicaId::FOUNDER, Term(1));
                state.vote = Some(first_leader);
                if has_first_state {
                    first_state = Some(SnapshotMeta::founding(membership));
                } else {
                    state.memberships = vec![(Index(1), membership)];
                }
            }
        }
        // The first entry comes from the summary, so that a crash which keeps only the state cannot
        // leave a founder with no membership.
        let founding = match state.memberships.first() {
            Some((Index(1), membership)) if last == Index(0) => {
                let payload = Payload::Membership(membership.clone());
                Some(Entry { term: Term(1), clock: Elapsed::UNTIMED, payload })
            }
            _ => None,
        };
        let mut group = Self {
            id,
            fingerprint: state.fingerprint,
            replica: state.replica,
            tombstone,
            reserved,
            on_disk,
            recoveries_at_creation: state.recoveries_at_creation,
            contradiction: state.contradiction.map(Box::new),
            term: state.term,
            vote: state.vote,
            role: Role::Leaderless,
            log: Log::new(state.terms, state.memberships, compacted, last),
            clock: PartitionClock::continuing(clock, context.now),
            committed: applied.max(state.committed),
            durability: Durability::new(context, is_new, state.committed),
            apply: ApplyCursor::new(applied),
            timer: ElectionTimer::default(),
            is_among_retries: false,
            reads: None,
            succession: None,
            standby: None,
            compaction: None,
            callers: Callers::default(),
            stalled: false,
            removed: false,
            view_changed: true,
            counted_bytes: 0,
        };
        group.log.cache_stored(newest);
        if let Some(entry) = founding {
            group.log.push(entry);
        }
        if let Some(snapshot) = first_state {
            group.committed = snapshot.position.index;
            group.log.install(snapshot, Index(0));
        }
        group.rejoin(context);
        group
    }

    pub(crate) fn id(&self) -> PartitionId {
        self.id
    }

    /// Withdraws, ends every request, and writes what is still unwritten. Returns the highest id that
    /// a replica of the group has had on this node.
    pub(crate) fn close(mut self, context: &mut Context) -> ReplicaId {
        self.lose_leader(context);
        self.abandon(context, |_| true);
        self.end_succession(context);
        self.save_commit();
        self.write(context);
        context.cached_bytes -= self.counted_bytes;
        self.replica.max(self.tombstone)
    }

    pub(crate) fn receive(
        &mut self,
        context: &mut Context,
        node: NodeId,
        Message { header, body }: Message,
    ) {
        let from = Address { node, replica: header.from };
        let term = header.term;
        if let Body::Inquiry(last) = body {
            return self.on_inquiry(context, from, header, last);
        }
        if self.is_contradicted() || !self.shares_history(context, from, header, Some(&body)) {
            return;
        }
        // A stranded group waits for all its survivors, even one that no leader has named yet.
        if self.replica == ReplicaId::NONE
            && matches!(body, Body::RequestVote { .. })
            && header.to > self.tombstone
            && !context.losses.nodes.is_empty()
        {
            self.take_name(header);
        }
        match body {
            // A standby notice may have overtaken it.
            Body::Append { is_bulk: true, .. } if self.standby.is_some() => {}
            Body::Append { previous, committed, entries, is_bulk } => {
                if self.follow(context, from, header) {
                    if !is_bulk {
                        self.vouch(context);
                    }
                    self.append(context, node, previous, entries, committed);
                }
            }
            Body::Standby(membership) => {
                if self.follow(context, from, header) {
                    self.vouch(context);
                    self.stand_by(context, membership);
                }
            }
            _ if header.to != self.replica || header.fingerprint != self.fingerprint => {}
            Body::Removed { membership, index } => self.on_removed(context, &membership, index),
            Body::Conflict { .. } | Body::Inquiry(_) => {}
            Body::InquiryReply(later) => self.on_inquiry_reply(context, node, later),
            Body::Committed { first, last } => self.on_committed_span(context, node, first, last),
            Body::Withdraw => self.on_withdraw(context, from, term),
            Body::RequestVote { phase, last, invited } => {
                self.on_request_vote(context, from, term, phase, last, invited)
            }
            Body::VoteReply { phase, granted } => {
                self.on_vote_reply(context, from, term, phase, granted)
            }
            _ if term > self.term => self.enter_term(context, term),
            _ if term < self.term => {}
            Body::AppendReply { outcome, committed, vouches, worker } => {
                self.on_append_reply(context, from, outcome, committed, vouches, worker);
            }
            Body::Confirm(round) => self.on_confirm(context, from, round),
            Body::Confirmed(round) => self.on_confirmed(from, round),
            Body::ReadIndex(round) => self.on_read_index(from, round),
            Body::ReadIndexReply(round, index) => self.on_read_index_reply(round, index),
            Body::AskApplied(index) => self.on_ask_applied(index),
            Body::Applied(index) => self.on_follower_applied(from, index),
            Body::TimeoutNow => self.on_timeout_now(context, from),
        }
    }

    /// Asks for the parts of the group that are behind pointers and that most inputs touch.
    pub(crate) fn prefetch(&self) {
        match &self.role {
            Role::Leader(leadership) => prefetch::<Leadership>(leadership),
            Role::Candidate(candidacy) => prefetch::<Candidacy>(candidacy),
            Role::Leaderless | Role::Follower(_) => {}
        }
        self.log.prefetch();
    }

    /// Puts all that follows from this turn's inputs in the outbox.
    pub(crate) fn flush(&mut self, context: &mut Context) {
        self.lead(context);
        self.drive_reads(context);
        self.resume_compaction();
        self.write(context);
        self.acknowledge(context);
        self.announce_view(context);
        self.hand_to_apply(context);
        self.release_reads(context);
        self.trim_cache(context);
    }

    /// When the group next needs [`on_timer`](Self::on_timer). A settled group never does.
    pub(crate) fn next_timer(&self, context: &Context) -> Option<Instant> {
        let role = match &self.role {
            Role::Leader(leadership) => self.leader_timer(context, leadership),
            Role::Follower(following) if following.bond.holds() => None,
            Role::Leaderless
                if !self.can_act(context) || self.known_membership().members().is_empty() =>
            {
                None
            }
            _ if self.awaits_campaign() => None,
            _ => Some(self.timer.deadline),
        };
        role.into_iter().chain(self.next_retry(context)).min()
    }

    /// When to look at the requests that wait. A group in a lane needs no other timer.
    pub(crate) fn next_retry(&self, context: &Context) -> Option<Instant> {
        let waits = self.reads.is_some() || self.succession.is_some();
        waits.then(|| context.now + context.settings.heartbeat)
    }

    /// Does whatever is due. It may be called early.
    pub(crate) fn on_timer(&mut self, context: &mut Context) {
        match &self.role {
            Role::Leader(_) => self.on_leader_timer(context),
            Role::Follower(following) if following.bond.holds() => {}
            _ if context.now < self.timer.deadline || self.awaits_campaign() => {}
            _ => self.on_election_timeout(context),
        }
        self.retry_reads();
        self.expire_succession(context);
    }

    /// Returns whether the group has anything to do about the new link.
    pub(crate) fn link_up(&mut self, context: &mut Context, peer: NodeId) -> bool {
        match &mut self.role {
            Role::Leader(leadership) => {
                leadership.follower(peer).map(|follower| follower.reset(context)).is_some()
            }
            Role::Follower(_) => false,
            Role::Leaderless | Role::Candidate(_) => self.on_voter_back(context, peer),
        }
    }

    /// Returns whether the group was relying on the link.
    pub(crate) fn link_down(
        &mut self,
        context: &mut Context,
        peer: NodeId,
        heard: Instant,
    ) -> bool {
        match &mut self.role {
            Role::Leader(leadership) => {
                leadership.follower(peer).map(|follower| follower.unlink(context, heard)).is_some()
            }
            Role::Follower(following)
                if following.leader.node == peer && following.bond.holds() =>
            {
                self.unbond(context, heard);
                true
            }
            _ => false,
        }
    }

    /// The state machine has stalled or recovered. A stalled replica still takes the log and votes,
    /// which helps the others, but it vouches for nothing and does not lead.
    pub(crate) fn set_stalled(&mut self, context: &mut Context, stalled: bool) {
        if std::mem::replace(&mut self.stalled, stalled) != stalled {
            self.restart_role(context);
            self.abandon(context, |_| stalled);
        }
    }

    /// Withdraws from the current role, and looks for a new one if the replica can act.
    pub(crate) fn restart_role(&mut self, context: &mut Context) {
        self.lose_leader(context);
        if self.can_act(context) {
            self.rejoin(context);
        } else if context.journal_stalled {
            // Entries that followers have committed are applied here only once this disk has them.
            self.abandon(context, |_| true);
        }
    }

    pub(crate) fn status(&self, context: &Context) -> Status {
        let followers = match &self.role {
            Role::Leader(leadership) => {
                leadership.followers.iter().map(|follower| follower.status()).collect()
            }
            _ => Vec::new(),
        };
        Status {
            view: self.view(context),
            replica: self.replica,
            vote: self.vote,
            compacted: self.log.compacted(),
            committed: self.committed,
            last: self.log.last(),
            settled: self.next_timer(context).is_none() && !self.awaits_campaign(),
            followers,
        }
    }

    fn on_withdraw(&mut self, context: &mut Context, from: Address, term: Term) {
        self.tell_if_removed(context, from);
        match &mut self.role {
            Role::Leader(leadership) => {
                if let Some(follower) = leadership.replica(from) {
                    follower.reset(context);
                }
            }
            Role::Follower(following)
                if following.leader.node == from.node && term >= self.term =>
            {
                self.lose_leader(context);
                self.timer.deadline =
                    context.now + context.jitter(context.settings.election_timeout / 4);
            }
            Role::Follower(_) => {}
            Role::Leaderless | Role::Candidate(_) => {
                self.on_voter_back(context, from.node);
            }
        }
    }

    /// Moves to a later term, in which this replica has not voted and knows no leader.
    fn enter_term(&mut self, context: &mut Context, term: Term) {
        self.lose_leader(context);
        self.term = term;
        self.vote = None;
        self.durability.state_changed = true;
        self.view_changed = true;
    }

    /// Gives up the current role, withdrawing all that was vouched for in it.
    fn lose_leader(&mut self, context: &mut Context) {
        match std::mem::replace(&mut self.role, Role::Leaderless) {
            // A candidate's timer keeps running, or one that can never win could reset it forever.
            Role::Leaderless | Role::Candidate(_) => return,
            Role::Follower(mut following) => {
                following.bond.cut(&mut context.links, following.leader.node);
                self.sender().send(context, following.leader, Body::Withdraw);
            }
            Role::Leader(leadership) => self.step_down(context, *leadership),
        }
        self.fail_reads(context);
        self.view_changed = true;
        self.timer = ElectionTimer::after(context, context.settings.election_timeout);
    }

    fn announce_view(&mut self, context: &mut Context) {
        if std::mem::take(&mut self.view_changed) {
            let view = self.view(context);
            if let Some(leader) = view.leader {
                self.resolve_succession(context, leader);
            }
            context.emit(self.id, Event::View(view));
        }
    }

    fn view(&self, context: &Context) -> View {
        let leader = match &self.role {
            Role::Leader(_) => Some(context.node),
            Role::Follower(following) => Some(following.leader.node),
            Role::Leaderless | Role::Candidate(_) => None,
        };
        View { term: self.term, leader, membership: self.known_membership().clone() }
    }

    pub(crate) fn known_membership(&self) -> &Arc<Membership> {
        self.standby.as_ref().unwrap_or(self.log.membership())
    }

    fn can_act(&self, context: &Context) -> bool {
        !self.stalled && !self.removed && !context.journal_stalled && !self.is_contradicted()
    }
}

/// The voters of `membership` that are not on `node`.
fn other_voters(membership: &Membership, node: NodeId) -> impl Iterator<Item = Address> {
    let others =
        membership.members().iter().filter(move |member| member.votes() && member.node != node);
    others.map(|member| Address { node: member.node, replica: member.replica })
}
