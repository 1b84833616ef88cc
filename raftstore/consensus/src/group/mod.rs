//! One replica of one Raft group. A [`Group`] is a plain struct with no task, timer or file of its
//! own. It does no I/O, reads no clock and never blocks: the time, the links and the outbox all
//! come from its shard's [`Context`]. Besides that it uses the [`Log`], the partition clock and the
//! data types of links and lanes. It knows nothing of the host.
//!
//! A replica works in two steps. First the shard gives it the turn's inputs, such as
//! [`Group::receive`], [`Group::propose`] and [`Group::on_timer`]. These change its state, and
//! queue only what needs no batching, such as a vote or a rejection. Then [`Group::flush`] works
//! out the writes, appends, acknowledgements and entries to apply, once for all those inputs. That
//! is what batches the work.
//!
//! A command enters the leader's log in `leading.rs`. `storage.rs` hands it to the disk while
//! `replication.rs` sends it out, within the limits in `progress.rs`. A follower checks and
//! acknowledges it in `following.rs`. Back in `leading.rs` it commits, and `apply.rs` hands it to
//! the state machine together with its caller from `callers.rs`. A busy group takes the shortcut in
//! `lane.rs` instead. Each of the other files holds one more part of the protocol.
//!
//! This file holds the state, the roles and the rule for terms (§3.3 of the thesis that the
//! [crate's introduction](crate) cites), and dispatches the inputs. We depart from the thesis in
//! two ways here. Its follower is two of our roles, one with a leader and one without. And a group
//! starts on all its founders at once, where §4.4 starts with one server and adds the rest.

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

/// What a replica is doing in its term. Each role holds the state that only it needs, so that state
/// ends with the role.
#[derive(Debug)]
enum Role {
    /// The replica knows no leader, and waits for its election timer.
    Leaderless,
    Follower(Following),
    Candidate(Box<Candidacy>),
    Leader(Box<Leadership>),
}

/// Identifies a replica of this group: its node, and its incarnation on that node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Address {
    node: NodeId,
    replica: ReplicaId,
}

/// The sender's fields of a [`Header`]. They are copied out of the group, so that a message can be
/// built while other parts of the group are borrowed.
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

/// The whole Raft state of one replica.
#[derive(Debug)]
pub(crate) struct Group {
    id: PartitionId,
    fingerprint: Fingerprint,
    /// This replica's id. It is [`ReplicaId::NONE`] while the replica is blank.
    replica: ReplicaId,
    /// The highest id of a deleted replica of this group on this node. The votes and entries of
    /// that replica are gone, so this one never takes an id at or below it.
    tombstone: ReplicaId,
    /// The group does not wait behind others for a send window or a campaign, and joins no lane.
    /// This has nothing to do with reserve members.
    reserved: bool,
    /// The state machine stores itself, so a compaction comes with no stored snapshot.
    on_disk: bool,
    /// See [`HardState::recoveries_at_creation`].
    recoveries_at_creation: u8,
    /// Set once a leader has contradicted this replica's committed entries.
    contradiction: Option<Box<Contradiction>>,
    term: Term,
    /// The candidate that got this replica's vote in `term`.
    vote: Option<NodeId>,
    role: Role,
    log: Log,
    clock: PartitionClock,
    /// The commit index: the highest index that this replica knows to be committed.
    committed: Index,
    durability: Durability,
    apply: ApplyCursor,
    timer: ElectionTimer,
    /// The replica is in the shard's queue of failed campaigns that are to be retried.
    is_among_retries: bool,
    /// The reads that are under way, if any.
    reads: Option<Box<Reads>>,
    /// A leadership transfer whose outcome this replica, the former leader, has yet to learn.
    succession: Option<Box<Succession>>,
    /// On a reserve member, the membership that the leader last sent. Such a member gets no
    /// entries, so it cannot learn the membership from its log.
    standby: Option<Arc<Membership>>,
    /// The index up to which the log is to be compacted, once no follower needs those entries.
    compaction: Option<Box<(Index, Retention)>>,
    callers: Callers,
    /// The state machine has had work and finished none for a long time.
    stalled: bool,
    /// The replica's removal has committed. The host has been told to delete it, which may take a
    /// while.
    removed: bool,
    /// The term, the leader or the membership may have changed since the host was last sent a
    /// [`View`].
    view_changed: bool,
    /// The bytes that this group has added to [`Context::cached_bytes`].
    counted_bytes: usize,
}

impl Group {
    /// Builds a replica from stored state, as a founder or as a blank replica, and starts its
    /// search for a leader.
    pub(crate) fn open(context: &mut Context, id: PartitionId, opening: Opening) -> Self {
        let Opening { origin, tombstone, reserved, on_disk } = opening;
        let is_new = !matches!(origin, Origin::Stored { .. });
        let mut state =
            HardState { recoveries_at_creation: context.losses.recoveries, ..HardState::default() };
        let (mut compacted, mut last, mut applied, mut clock) = Default::default();
        let (mut first_state, mut newest, mut inviter) = (None, Vec::new(), None);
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
            // The node has never run a replica under this id, so it has no promise to forget.
            Origin::Invited(node, header) if header.to > tombstone => {
                (state.fingerprint, state.replica) = (header.fingerprint, header.to);
                inviter = Some(Address { node, replica: header.from });
            }
            Origin::Blank | Origin::Invited(..) => {}
            // This node has already had a replica of the group, and has deleted its votes and
            // entries. A second founder could vote twice in one term, so the replica opens blank.
            Origin::Founder { .. } if tombstone >= ReplicaId::FOUNDER => {}
            Origin::Founder { membership, first_leader, has_first_state, fingerprint } => {
                // Every founder starts as if `first_leader` had led term 1 and committed one entry,
                // the founding membership. The vote makes `first_leader` the first to campaign.
                state.fingerprint = fingerprint
                    .unwrap_or_else(|| Fingerprint::of_founding(&membership, context.salt()));
                (state.replica, state.term) = (ReplicaId::FOUNDER, Term(1));
                state.vote = Some(first_leader);
                if has_first_state {
                    first_state = Some(SnapshotMeta::founding(membership));
                } else {
                    state.memberships = vec![(Index(1), membership)];
                }
            }
        }
        // The founding entry is rebuilt from the hard state whenever the log is empty. Otherwise a
        // crash that kept the state but not the entry would leave a founder with no membership.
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
        // A leader answers this with a probe, and a founder with a campaign, so neither waits to retry.
        inviter.into_iter().for_each(|to| group.sender().send(context, to, Body::Withdraw));
        group
    }

    pub(crate) fn committed(&self) -> Index {
        self.committed
    }

    pub(crate) fn id(&self) -> PartitionId {
        self.id
    }

    /// Closes the replica: withdraws from its bonds, ends every request, and writes what is still
    /// unwritten. Returns the highest id that a replica of the group has had on this node.
    pub(crate) fn close(mut self, context: &mut Context) -> ReplicaId {
        self.lose_leader(context);
        self.abandon(context, |_| true);
        self.end_succession(context);
        self.save_commit();
        self.write(context);
        context.cached_bytes -= self.counted_bytes;
        self.replica.max(self.tombstone)
    }

    /// Handles a message from the replica on `node`.
    ///
    /// The order of the match arms matters. Appends and standby notices come before the check of
    /// the receiver's id, because they may give the replica its id. Votes, withdrawals and the
    /// notices about removal, history and recovery come before the general rule for terms, which
    /// does not apply to them.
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
        // A stranded group needs the vote of every survivor, even a blank one that no leader has
        // given an id yet. So after a recovery, a blank replica takes its id from a candidate.
        if self.replica == ReplicaId::NONE
            && matches!(body, Body::RequestVote { .. })
            && header.to > self.tombstone
            && !context.losses.nodes.is_empty()
        {
            self.adopt_replica_id(header);
        }
        match body {
            // The standby notice may have overtaken this append on a faster channel. Taking the
            // append would then wrongly end the standby.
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
            // A message for another incarnation of the replica, or from another founding, is
            // dropped.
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
            // The general rule: a later term ends the current role, and an earlier term is stale.
            // So the handlers below see only messages of the replica's own term.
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

    /// Starts loading into the processor's cache the parts of the group that are behind pointers
    /// and that most inputs touch.
    pub(crate) fn prefetch(&self) {
        match &self.role {
            Role::Leader(leadership) => prefetch::<Leadership>(leadership),
            Role::Candidate(candidacy) => prefetch::<Candidacy>(candidacy),
            Role::Leaderless | Role::Follower(_) => {}
        }
        self.log.prefetch();
    }

    /// Works out all that follows from the inputs since the last flush, and puts it in the outbox.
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

    /// When the group next needs [`on_timer`](Self::on_timer). A settled group never does, and
    /// neither does one that is queued for a campaign and has no request waiting.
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

    /// When to look again at waiting reads, or at a transfer whose outcome is unknown. A group in a
    /// lane needs no other timer.
    pub(crate) fn next_retry(&self, context: &Context) -> Option<Instant> {
        let waits = self.reads.is_some() || self.succession.is_some();
        waits.then(|| context.now + context.settings.heartbeat)
    }

    /// Does whatever has come due: a leader's retries and quorum check, an election timeout, or a
    /// retry of reads. An early call does no harm.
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

    /// Handles a new link to `peer`. A leader probes its follower there, and a replica with no
    /// leader may campaign sooner. Returns whether the group has anything to do about the link.
    pub(crate) fn link_up(&mut self, context: &mut Context, peer: NodeId) -> bool {
        match &mut self.role {
            Role::Leader(leadership) => {
                leadership.follower(peer).map(|follower| follower.reset(context)).is_some()
            }
            Role::Follower(_) => false,
            Role::Leaderless | Role::Candidate(_) => self.on_voter_back(context, peer),
        }
    }

    /// Handles the end of the link to `peer`, which was last heard at `heard`. Any bond with that
    /// peer ends too. Returns whether the group was relying on the link.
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

    /// Records that the state machine has stalled or recovered. A stalled replica still takes
    /// entries and votes, which helps the others to a quorum. It ties no bond and does not lead.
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

    /// Handles the notice that `from` neither leads nor follows this replica. A leader cuts the
    /// bond and probes the sender. A follower whose leader has withdrawn need not wait out an
    /// election timeout, so it waits only a short random time.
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

    /// Makes the replica leaderless, whatever its role. A leader or follower cuts its bonds and
    /// tells the other ends, which have no timer that would notice its silence.
    fn lose_leader(&mut self, context: &mut Context) {
        match std::mem::replace(&mut self.role, Role::Leaderless) {
            // The election timer keeps running here. Otherwise a candidate that can never win could
            // reset it again and again, and keep this replica from campaigning.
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

    /// Tells the host the term, the leader and the membership, if any of them may have changed.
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

    /// The latest membership that the replica knows: from its log, or on a reserve member from the
    /// leader's notice.
    pub(crate) fn known_membership(&self) -> &Arc<Membership> {
        self.standby.as_ref().unwrap_or(self.log.membership())
    }

    /// Whether the replica is in a condition to look for a leader or to become one.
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
