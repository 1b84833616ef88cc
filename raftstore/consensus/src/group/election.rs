//! Elections: pre-vote, then the vote.
//!
//! A term grows only after a quorum has said that it would vote, so a replica that is cut off
//! disturbs nobody when it returns. A vote, the candidate's own included, counts only once it is
//! durable.

use std::time::Duration;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Address, Group, Role, Sender, other_voters};
use crate::campaigns::Priority;
use crate::context::Context;
use crate::{
    Body, Header, Instant, Member, Membership, Message, NodeId, Position, Settings, Term, VotePhase,
};

/// After this many pre-votes, a stranded replica names the survivors that it has not reached.
const PATIENT_PRE_VOTES: u8 = 5;

#[derive(Debug, Default)]
pub(super) struct ElectionTimer {
    pub(super) deadline: Instant,
    /// Pre-votes in a row that led nowhere.
    failures: u8,
    /// The deadline has passed, and the replica waits for its [turn](crate::campaigns) to campaign.
    is_queued: bool,
    /// The leader has been lost, and this replica is the first in line to succeed it.
    is_first_in_line: bool,
}

impl ElectionTimer {
    pub(super) fn after(context: &mut Context, span: Duration) -> Self {
        Self { deadline: context.after_about(span), ..Self::default() }
    }
}

#[derive(Debug)]
pub(super) struct Candidacy {
    phase: VotePhase,
    invited: bool,
    granted: SmallVec<[NodeId; 2]>,
    /// How many of the voters that were linked have yet to answer.
    awaited: usize,
    /// The nodes whose answer a stranded candidate still needs, besides the votes.
    pub(super) unanswered: Vec<NodeId>,
}

impl Candidacy {
    fn new(context: &Context, phase: VotePhase, invited: bool, electors: &[Address]) -> Box<Self> {
        let awaited = electors.iter().filter(|voter| context.links.is_up(voter.node)).count();
        Box::new(Self { phase, invited, granted: SmallVec::new(), awaited, unanswered: Vec::new() })
    }
}

/// Answers a pre-vote for a group that is not open here, or whose journal is stuck. The refusal promises nothing. It only lets the
/// candidate's shard go on to its next campaign, rather than wait for an answer.
pub(crate) fn refuse_pre_vote(context: &mut Context, candidate: NodeId, asked: Header) {
    let header = Header { from: asked.to, to: asked.from, term: Term(0), ..asked };
    let body = Body::VoteReply { phase: VotePhase::PreVote, granted: false };
    context.send(candidate, Message { header, body });
}

impl Group {
    /// Starts a replica that has just opened or recovered on its way to a leader.
    pub(super) fn rejoin(&mut self, context: &mut Context) {
        // Founders are created at different moments, and wait longer so that the first leader,
        // which was chosen to spread the load, gets its chance.
        // So does a stranded replica, so that survivors which its node does not know can reach it.
        let timeouts = if self.term == Term(1) || self.is_stranded(context) { 3 } else { 1 };
        // The replica that it voted for most likely leads, or is about to. If that one's node is there,
        // it may have a long queue of campaigns to get through first.
        let likely = self.vote.filter(|vote| *vote != context.node);
        let is_queued_there = !self.reserved && likely.is_some_and(|it| context.links.is_up(it));
        let slack = if is_queued_there { context.slack } else { Duration::ZERO };
        self.timer =
            ElectionTimer::after(context, context.settings.election_timeout * timeouts + slack);
        if self.is_favourite(context) {
            self.timer.deadline = context.now;
        } else {
            self.greet(context, likely);
        }
    }

    /// Sets the timer of a follower whose `leader` may be replaced `from` then on.
    ///
    /// The other voters have lost that leader too, and all of them rank each other alike. They campaign
    /// in the order of their ranks, so their votes do not split, and the groups of a lost node are
    /// shared out evenly. The first waits a heartbeat, since the others may have heard one more.
    pub(super) fn line_up(&mut self, context: &Context, leader: NodeId, from: Instant) {
        let is_ahead = |voter: &Address| {
            voter.node != leader
                && context.links.is_up(voter.node)
                && self.rank(voter.node) > self.rank(context.node)
        };
        let ahead = other_voters(self.log.membership(), context.node).filter(is_ahead).count();
        let Settings { heartbeat, election_timeout, .. } = context.settings;
        let deadline = from + heartbeat + election_timeout / 4 * ahead as u32;
        self.timer =
            ElectionTimer { deadline, is_first_in_line: ahead == 0, ..ElectionTimer::default() };
    }

    /// A peer can be reached again. Returns whether that hurries this replica's campaign.
    pub(super) fn on_voter_back(&mut self, context: &Context, peer: NodeId) -> bool {
        let is_voting =
            matches!(&self.role, Role::Candidate(candidacy) if candidacy.phase == VotePhase::Vote);
        let is_next = self.timer.is_queued && self.timer.failures == 0;
        let hurries = !is_voting
            && !is_next
            && self.is_favourite(context)
            && self.log.membership().member(peer).is_some();
        if hurries {
            self.timer = ElectionTimer { deadline: context.now, ..ElectionTimer::default() };
        }
        hurries
    }

    /// Gives up on the leader, and joins the shard's queue for a campaign.
    pub(super) fn on_election_timeout(&mut self, context: &mut Context) {
        let is_first_in_line = self.timer.is_first_in_line;
        // A candidate may yet win by the answers that come while it waits.
        if !matches!(&self.role, Role::Candidate(candidacy) if !candidacy.invited) {
            self.lose_leader(context);
        }
        let priority = match self.timer.failures {
            _ if self.reserved => Priority::Reserved,
            0 if is_first_in_line || self.is_favourite(context) => Priority::Favourite,
            0 => Priority::FirstTry,
            _ => Priority::Retry,
        };
        self.timer.is_queued = true;
        // The queue of retries moves slowly, so a replica that is still in it keeps its one place.
        if priority != Priority::Retry || !std::mem::replace(&mut self.is_among_retries, true) {
            context.campaigns.enqueue(self.id, priority);
        }
    }

    /// The replica has come to the front of a queue. Returns whether it still wants to campaign.
    pub(crate) fn take_turn(&mut self, queue: Priority) -> bool {
        self.is_among_retries &= queue != Priority::Retry;
        self.awaits_campaign()
    }

    pub(super) fn awaits_campaign(&self) -> bool {
        self.timer.is_queued && matches!(self.role, Role::Leaderless | Role::Candidate(_))
    }

    /// Whether this replica waits for answers that would make it an established leader.
    pub(crate) fn is_campaigning(&self) -> bool {
        match &self.role {
            Role::Candidate(candidacy) => candidacy.awaited > 0,
            Role::Leader(leadership) => !leadership.is_established(self.committed),
            Role::Leaderless | Role::Follower(_) => false,
        }
    }

    /// The replica's turn has come. Returns whether it campaigns. One that may not looks for a leader instead.
    pub(crate) fn campaign(&mut self, context: &mut Context) -> bool {
        if self.is_stranded(context) && self.timer.failures >= PATIENT_PRE_VOTES {
            self.report_missing_survivors(context);
        }
        self.lose_leader(context);
        let campaigns = self.may_campaign(context);
        // A reserve member that once voted asks the voters of its log, who may all have left.
        if !campaigns || self.standby.is_some() {
            self.greet(context, None);
        }
        if campaigns {
            self.start_pre_vote(context, false);
        } else {
            self.timer = ElectionTimer::after(context, context.settings.election_timeout);
        }
        campaigns
    }

    /// Only a voter campaigns. So does one whose vote the last, uncommitted, membership takes away:
    /// it may hold the only copy of that entry, and then nobody else can win.
    pub(super) fn may_campaign(&self, context: &Context) -> bool {
        let votes_in = |membership: &Membership| {
            membership.replica(context.node, self.replica).is_some_and(|member| member.votes())
        };
        let (index, latest) = self.log.latest_membership();
        let is_voter = votes_in(latest)
            || (*index > self.committed && votes_in(self.log.membership_at(*index - 1)));
        // Likewise, a survivor may hold the only copy of the entry that ended the stranding.
        let was_stranded =
            || *index > self.committed && context.losses.strand(self.log.membership_at(*index - 1));
        let is_survivor = (self.is_stranded(context) || was_stranded())
            && latest.replica(context.node, self.replica).is_some_and(Member::gets_log);
        // A leader can serve nothing while it restores a snapshot. And a replica that was emptied
        // must not vote for itself until it has made up for that.
        let is_fit = !self.apply.is_restoring() && self.vote_floor() == self.log.last_position();
        (is_voter || is_survivor) && is_fit && self.can_act(context) && !context.retiring
    }

    /// See [`Losses`](crate::Losses).
    pub(super) fn is_stranded(&self, context: &Context) -> bool {
        context.losses.strand(self.log.membership()) && self.is_covered_by_recovery(context)
    }

    /// The other replicas that have a say in an election.
    pub(super) fn electors(&self, context: &Context) -> SmallVec<[Address; 4]> {
        let membership = self.log.membership();
        if !self.is_stranded(context) {
            return other_voters(membership, context.node).collect();
        }
        let survivors = membership.members().iter().filter(|member| {
            member.node != context.node && member.gets_log() && context.losses.spares(member)
        });
        survivors.map(|member| Address { node: member.node, replica: member.replica }).collect()
    }

    fn term_to_win(&self, context: &Context) -> Term {
        let least = if self.is_stranded(context) { context.losses.first_term() } else { Term(0) };
        self.term.next().max(least)
    }

    pub(super) fn start_pre_vote(&mut self, context: &mut Context, invited: bool) {
        let patience = if invited {
            context.settings.election_timeout / 2
        } else {
            context.backoff(self.timer.failures)
        };
        let failures = self.timer.failures.saturating_add(1);
        self.timer = ElectionTimer { failures, ..ElectionTimer::after(context, patience) };
        let electors = self.electors(context);
        let mut candidacy = Candidacy::new(context, VotePhase::PreVote, invited, &electors);
        if self.is_stranded(context) {
            candidacy.unanswered = self.ask_other_nodes(context, &electors);
        }
        self.role = Role::Candidate(candidacy);
        let sender = Sender { term: self.term_to_win(context), ..self.sender() };
        let last = self.log.last_position();
        for voter in electors {
            sender.send(
                context,
                voter,
                Body::RequestVote { phase: VotePhase::PreVote, last, invited },
            );
        }
        self.count_vote(context, context.node);
    }

    /// The leader goes on sending to the successor that it has invited, which must not take that
    /// for a reason to give up.
    pub(super) fn is_taking_over(&self) -> bool {
        matches!(&self.role, Role::Candidate(it) if it.phase == VotePhase::PreVote && it.invited)
    }

    fn start_vote(&mut self, context: &mut Context, invited: bool) {
        self.enter_term(context, self.term_to_win(context));
        self.vote = Some(context.node);
        self.timer = ElectionTimer::after(context, context.settings.election_timeout);
        let electors = self.electors(context);
        self.role = Role::Candidate(Candidacy::new(context, VotePhase::Vote, invited, &electors));
        let request_vote =
            Body::RequestVote { phase: VotePhase::Vote, last: self.log.last_position(), invited };
        for voter in electors {
            self.send_when_durable(context, voter, request_vote.clone());
        }
        let myself = Address { node: context.node, replica: self.replica };
        self.send_when_durable(
            context,
            myself,
            Body::VoteReply { phase: VotePhase::Vote, granted: true },
        );
    }

    /// Any replica answers, whatever it believes its type to be: the candidate may know better.
    pub(super) fn on_request_vote(
        &mut self,
        context: &mut Context,
        from: Address,
        term: Term,
        phase: VotePhase,
        last: Position,
        invited: bool,
    ) {
        if self.tell_if_removed(context, from) {
            return;
        }
        if !invited && term > self.term {
            // Whoever campaigns has given up leading and following.
            match &mut self.role {
                Role::Follower(following) if following.leader.node == from.node => {
                    self.lose_leader(context)
                }
                Role::Leader(leadership) => leadership
                    .replica(from)
                    .into_iter()
                    .for_each(|follower| follower.reset(context)),
                _ => {}
            }
        }
        let is_free = invited || !self.has_live_leader(context);
        if phase == VotePhase::Vote && is_free && term > self.term {
            self.enter_term(context, term);
        }
        let is_available = match phase {
            VotePhase::PreVote => term > self.term,
            VotePhase::Vote => term == self.term && self.vote.is_none_or(|vote| vote == from.node),
        };
        if !(is_free && is_available && last >= self.vote_floor()) {
            self.sender().send(context, from, Body::VoteReply { phase, granted: false });
        } else if phase == VotePhase::PreVote {
            Sender { term, ..self.sender() }.send(
                context,
                from,
                Body::VoteReply { phase, granted: true },
            );
            self.yield_to_rival(context, from.node, last);
        } else {
            self.vote = Some(from.node);
            self.durability.state_changed = true;
            self.wait_for_candidate(context);
            self.send_when_durable(context, from, Body::VoteReply { phase, granted: true });
        }
    }

    pub(super) fn on_vote_reply(
        &mut self,
        context: &mut Context,
        from: Address,
        term: Term,
        phase: VotePhase,
        granted: bool,
    ) {
        if let Role::Candidate(candidacy) = &mut self.role
            && candidacy.phase == phase
            && from.node != context.node
        {
            candidacy.awaited = candidacy.awaited.saturating_sub(1);
        }
        if !granted {
            if term > self.term {
                self.enter_term(context, term);
            }
            return;
        }
        let asked_for =
            if phase == VotePhase::PreVote { self.term_to_win(context) } else { self.term };
        let is_asking =
            matches!(&self.role, Role::Candidate(candidacy) if candidacy.phase == phase);
        if is_asking
            && term == asked_for
            && self.log.membership().replica(from.node, from.replica).is_some()
        {
            self.count_vote(context, from.node);
        }
    }

    pub(super) fn count_vote(&mut self, context: &mut Context, voter: NodeId) {
        let survivors = self.is_stranded(context).then(|| self.electors(context));
        let Role::Candidate(candidacy) = &mut self.role else {
            return;
        };
        let Candidacy { phase, invited, granted, unanswered, .. } = &mut **candidacy;
        if !granted.contains(&voter) {
            granted.push(voter);
        }
        let has_granted = |node| granted.contains(&node);
        let has_won = match survivors {
            Some(others) => others.iter().map(|it| it.node).chain([context.node]).all(has_granted),
            None => self.log.membership().agreed(has_granted),
        };
        if has_won && unanswered.is_empty() {
            match (*phase, *invited) {
                (VotePhase::PreVote, invited) => self.start_vote(context, invited),
                (VotePhase::Vote, _) => self.become_leader(context),
            }
        }
    }

    /// Two pre-votes that cross would both pass, and split the vote. Each candidate sees the other's
    /// request before its answer, so one of them stands down in time.
    fn yield_to_rival(&mut self, context: &Context, rival: NodeId, last: Position) {
        let is_outranked =
            (last, self.rank(rival)) > (self.log.last_position(), self.rank(context.node));
        if is_outranked
            && matches!(&self.role, Role::Candidate(candidacy) if candidacy.phase == VotePhase::PreVote)
        {
            self.role = Role::Leaderless;
        }
    }

    /// Orders the voters in a way that differs from group to group and from term to term.
    fn rank(&self, node: NodeId) -> u64 {
        xxh3_64_with_seed(&node.0.to_le_bytes(), self.id.0 ^ self.term.0)
    }

    /// Gives the candidate that got this replica's vote the time to win.
    fn wait_for_candidate(&mut self, context: &mut Context) {
        self.lose_leader(context);
        self.timer = ElectionTimer::after(context, context.settings.election_timeout);
    }

    fn has_live_leader(&self, context: &Context) -> bool {
        match &self.role {
            Role::Leader(_) => true,
            Role::Follower(following) => {
                following.bond.holds()
                    || context.now - following.heard < context.settings.election_timeout
            }
            Role::Leaderless | Role::Candidate(_) => false,
        }
    }

    /// The replica that last voted for itself most likely led. Letting it campaign first keeps
    /// leaders where they were across a restart.
    fn is_favourite(&self, context: &Context) -> bool {
        self.vote == Some(context.node) && self.may_campaign(context) && !self.is_stranded(context)
    }

    /// Tells the voters, or `only` one of them, that this replica has no leader. A leader answers with
    /// a probe, and anyone who knows that the replica was removed says so.
    fn greet(&self, context: &mut Context, only: Option<NodeId>) {
        if self.can_act(context) {
            for voter in other_voters(self.known_membership(), context.node) {
                if only.is_none_or(|node| node == voter.node) {
                    self.sender().send(context, voter, Body::Withdraw);
                }
            }
        }
    }

    fn send_when_durable(&self, context: &mut Context, to: Address, body: Body) {
        context.send_when_durable(to.node, Message { header: self.sender().header(to), body });
    }
}
