//! Leader election (thesis §3.4), with pre-vote (§9.6).
//!
//! A replica whose election timer ends joins its shard's [queue of campaigns](crate::campaigns). A
//! campaign then has two rounds. In the *pre-vote*, the candidate asks whether the voters would
//! elect it in the next term, and no term or vote changes. Only if a quorum says yes does it enter
//! that term and ask for real votes. So a replica that is cut off does not raise its term, and does
//! not unseat the leader when it returns.
//!
//! In both rounds, a voter refuses if it has a live leader (§4.2.3), or if its log is more up to
//! date than the candidate's (§3.6.1). A vote, the candidate's own included, counts only once it is
//! durable (§3.8). Otherwise a voter could restart and vote again in the same term.
//!
//! The thesis avoids split votes by random timeouts, and explains in §3.4 why it gave up ranking
//! the candidates. We keep random timeouts as the fallback, but order the first attempt. After a
//! restart, the replica that led before goes first. After the link to a leader ends, the voters go
//! in order of rank. Rank decides only who tries when, and never who gets a vote.

use std::time::Duration;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Address, Group, Role, Sender, other_voters};
use crate::campaigns::Priority;
use crate::context::Context;
use crate::{
    Body, Header, Instant, Member, Membership, Message, NodeId, Position, Settings, Term, VotePhase,
};

/// After this many failed pre-votes, a stranded replica reports the survivors that it cannot reach.
const PATIENT_PRE_VOTES: u8 = 5;

/// When a replica will next seek election, and with what priority.
#[derive(Debug, Default)]
pub(super) struct ElectionTimer {
    pub(super) deadline: Instant,
    /// How many pre-votes in a row have been started without reaching a vote.
    failures: u8,
    /// The deadline has passed, and the replica waits in the shard's [queue](crate::campaigns).
    is_queued: bool,
    /// The leader has been lost, and this replica is the first in line to succeed it.
    is_first_in_line: bool,
}

impl ElectionTimer {
    /// A fresh timer that ends at a random moment, between `span` and one and a half times `span`
    /// from now.
    pub(super) fn after(context: &mut Context, span: Duration) -> Self {
        Self { deadline: context.after_about(span), ..Self::default() }
    }
}

/// A candidate's state during one round of an election.
#[derive(Debug)]
pub(super) struct Candidacy {
    phase: VotePhase,
    /// The leader asked for this election, to transfer its leadership.
    invited: bool,
    /// The nodes that have said yes in this round.
    granted: SmallVec<[NodeId; 2]>,
    /// How many of the voters that were linked when the round began have yet to answer. At zero,
    /// the campaign makes room for the shard's next one.
    awaited: usize,
    /// The nodes that have yet to answer a stranded candidate's inquiry. The candidate needs their
    /// answers as well as the votes.
    pub(super) unanswered: Vec<NodeId>,
}

impl Candidacy {
    fn new(context: &Context, phase: VotePhase, invited: bool, electors: &[Address]) -> Box<Self> {
        let awaited = electors.iter().filter(|voter| context.links.is_up(voter.node)).count();
        Box::new(Self { phase, invited, granted: SmallVec::new(), awaited, unanswered: Vec::new() })
    }
}

/// Refuses a pre-vote for a group that is not open here, or while the journal is stalled. The
/// refusal promises nothing, and its term of 0 cannot move the candidate's. It only lets the
/// candidate's shard go on to its next campaign, rather than wait for an answer.
pub(crate) fn refuse_pre_vote(context: &mut Context, candidate: NodeId, asked: Header) {
    let header = Header { from: asked.to, to: asked.from, term: Term(0), ..asked };
    let body = Body::VoteReply { phase: VotePhase::PreVote, granted: false };
    context.send(candidate, Message { header, body });
}

impl Group {
    /// Starts the search for a leader, on a replica that has just opened or has recovered from a
    /// stall.
    pub(super) fn rejoin(&mut self, context: &mut Context) {
        // Founders are created at different moments. They wait longer, so that the first leader,
        // which was chosen to spread the load, gets its chance. A stranded replica waits longer
        // too, so that survivors which its node does not know of have time to reach it.
        let timeouts = if self.term == Term(1) || self.is_stranded(context) { 3 } else { 1 };
        // The candidate that this replica last voted for most likely leads, or is about to. If its
        // node is linked, allow for a long queue of campaigns there.
        let likely = self.vote.filter(|vote| *vote != context.node);
        let is_queued_there = !self.reserved && likely.is_some_and(|it| context.links.is_up(it));
        let slack = if is_queued_there { context.slack } else { Duration::ZERO };
        self.timer =
            ElectionTimer::after(context, context.settings.election_timeout * timeouts + slack);
        if self.is_favourite(context) {
            self.timer.deadline = context.now;
        } else {
            self.announce_leaderless(context, likely);
        }
    }

    /// Sets the election timer of a follower that has lost its link to `leader`, and may replace it
    /// from the moment `from`.
    ///
    /// The other voters have probably lost that leader too, and all of them compute the same ranks.
    /// They campaign in order of rank, so their votes do not split, and the groups of a lost node
    /// are shared out evenly. Even the first waits one heartbeat: the others may have heard one
    /// more from the leader, and would still refuse their votes.
    pub(super) fn schedule_by_rank(&mut self, context: &Context, leader: NodeId, from: Instant) {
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

    /// Notes that `peer` can be reached again. If the peer is a member and this replica is the
    /// [favourite](Self::is_favourite), the election timer ends at once, unless the replica is
    /// already in a vote or queued for its first try. Returns whether the timer was changed.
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
        // An ordinary candidate stays one, because answers that come while it is queued may yet
        // elect it.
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
        // The queue of retries moves slowly. A replica that is still in it keeps its place, and is
        // not added a second time.
        if priority != Priority::Retry || !std::mem::replace(&mut self.is_among_retries, true) {
            context.campaigns.enqueue(self.id, priority);
        }
    }

    /// Notes that the replica has come to the front of `queue`. Returns whether it still wants to
    /// campaign, since it may have found a leader while it waited.
    pub(crate) fn on_dequeued(&mut self, queue: Priority) -> bool {
        self.is_among_retries &= queue != Priority::Retry;
        self.awaits_campaign()
    }

    /// Whether the replica is queued for a campaign and still has no leader.
    pub(super) fn awaits_campaign(&self) -> bool {
        self.timer.is_queued && matches!(self.role, Role::Leaderless | Role::Candidate(_))
    }

    /// Whether the replica's campaign is still under way: it waits for votes, or it has won and
    /// waits for its first entry to commit.
    pub(crate) fn is_campaigning(&self) -> bool {
        match &self.role {
            Role::Candidate(candidacy) => candidacy.awaited > 0,
            Role::Leader(leadership) => !leadership.is_established(self.committed),
            Role::Leaderless | Role::Follower(_) => false,
        }
    }

    /// Starts a pre-vote, once the shard has room for it, and returns true. A replica that may not
    /// campaign asks the voters for a leader instead, and returns false.
    pub(crate) fn campaign(&mut self, context: &mut Context) -> bool {
        if self.is_stranded(context) && self.timer.failures >= PATIENT_PRE_VOTES {
            self.report_missing_survivors(context);
        }
        self.lose_leader(context);
        let campaigns = self.may_campaign(context);
        // A reserve member that was once a voter campaigns among the voters in its old log, who may
        // all have left. So it also greets the voters that it was last told of.
        if !campaigns || self.standby.is_some() {
            self.announce_leaderless(context, None);
        }
        if campaigns {
            self.start_pre_vote(context, false);
        } else {
            self.timer = ElectionTimer::after(context, context.settings.election_timeout);
        }
        campaigns
    }

    /// Whether this replica may stand for election.
    ///
    /// A voter may. So may a replica whose vote is taken away by a membership that has not
    /// committed yet. It may hold the only copy of that entry, and then nobody else can win
    /// (thesis §4.2.2). In a stranded group, any survivor that gets the log may.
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
        // A leader could serve nothing while it restores a snapshot. And a replica that was emptied
        // after a contradiction must not vote for itself until its own log has reached its vote
        // floor.
        let is_fit = !self.apply.is_restoring() && self.vote_floor() == self.log.last_position();
        (is_voter || is_survivor) && is_fit && self.can_act(context) && !context.retiring
    }

    /// Whether the group has lost its quorum for good, and an operator has let this replica go on
    /// without one. See [`Losses`](crate::Losses).
    pub(super) fn is_stranded(&self, context: &Context) -> bool {
        context.losses.strand(self.log.membership()) && self.is_covered_by_recovery(context)
    }

    /// The other replicas that a candidate asks for votes: the voters, or in a stranded group all
    /// survivors that get the log.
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

    /// The term that a campaign is for. That is the next term, except that a stranded group jumps
    /// past every term in which a lost node can have led.
    fn term_to_win(&self, context: &Context) -> Term {
        let least = if self.is_stranded(context) { context.losses.first_term() } else { Term(0) };
        self.term.next().max(least)
    }

    /// Begins the first round of an election. The requests carry the term that the candidate would
    /// enter, while its own term stays as it is.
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

    /// Whether this replica is in a pre-vote that its leader invited. That leader goes on sending
    /// appends meanwhile, and they must not turn the candidate back into a follower.
    pub(super) fn is_taking_over(&self) -> bool {
        matches!(&self.role, Role::Candidate(it) if it.phase == VotePhase::PreVote && it.invited)
    }

    /// Begins the second round: enters the new term, and asks for votes. The candidate's own vote
    /// is a message to itself, which like the requests is held until the term and the vote are
    /// durable.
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

    /// Answers a request for a pre-vote or a vote. A replica answers even if it believes that it is
    /// no voter, because the candidate may hold a later membership (thesis §4.1).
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
            // The sender is campaigning, so it has stopped leading and following. Any bond with it
            // is over, even if its withdrawal has not arrived yet.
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
        // A replica with a live leader neither votes nor takes the candidate's term. Otherwise a
        // member that has been removed, and hears no leader, could unseat one again and again.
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

    /// Handles a voter's answer. A yes counts only for the round and the term that the candidate is
    /// asking about, and only from a replica that its membership lists.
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

    /// Counts the yes of `voter`, and goes on to the vote or to leadership if the round is won.
    /// That takes a quorum. A stranded candidate needs every survivor instead, and an answer to
    /// every inquiry.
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

    /// Ends this replica's own pre-vote if `rival` has a better log, or an equal log and a higher
    /// rank.
    ///
    /// Two pre-votes that cross would both pass, and then split the vote. Each candidate gets the
    /// other's request before the other's answer, so one of them stands down in time.
    fn yield_to_rival(&mut self, context: &Context, rival: NodeId, last: Position) {
        let is_outranked =
            (last, self.rank(rival)) > (self.log.last_position(), self.rank(context.node));
        if is_outranked
            && matches!(&self.role, Role::Candidate(candidacy) if candidacy.phase == VotePhase::PreVote)
        {
            self.role = Role::Leaderless;
        }
    }

    /// The rank of `node` among the voters; the highest campaigns first. Replicas in the same term
    /// compute the same order, and it differs from group to group and from term to term.
    fn rank(&self, node: NodeId) -> u64 {
        xxh3_64_with_seed(&node.0.to_le_bytes(), self.id.0 ^ self.term.0)
    }

    /// Gives the candidate that got this replica's vote the time to win.
    fn wait_for_candidate(&mut self, context: &mut Context) {
        self.lose_leader(context);
        self.timer = ElectionTimer::after(context, context.settings.election_timeout);
    }

    /// Whether this replica leads, is bonded to a leader, or has heard one within an election
    /// timeout.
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

    /// Whether this replica should campaign without waiting for a timeout. One whose last vote was
    /// for itself most likely led, and letting it go first keeps leaders where they were across a
    /// restart.
    fn is_favourite(&self, context: &Context) -> bool {
        self.vote == Some(context.node) && self.may_campaign(context) && !self.is_stranded(context)
    }

    /// Tells the voters, or `only` one of them, that this replica has no leader. A leader answers
    /// with a probe, and any voter that knows this replica to be removed says so.
    fn announce_leaderless(&self, context: &mut Context, only: Option<NodeId>) {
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
