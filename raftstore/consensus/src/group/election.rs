//! Elections: pre-vote, then the vote.
//!
//! A term grows only after a quorum has said that it would vote, so a replica that is cut off
//! disturbs nobody when it returns. A vote, the candidate's own included, counts only once it is
//! durable.

use std::time::Duration;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Address, Group, Role, Sender, other_voters};
use crate::context::Context;
use crate::{Body, Instant, Member, Membership, Message, NodeId, Poll, Position, Term};

/// After this many pre-votes, a stranded replica names the survivors that it has not reached.
const PATIENT_PRE_VOTES: u8 = 5;

#[derive(Debug, Default)]
pub(super) struct ElectionTimer {
    pub(super) deadline: Instant,
    /// Pre-votes in a row that led nowhere.
    failures: u8,
}

impl ElectionTimer {
    pub(super) fn after(context: &mut Context, span: Duration) -> Self {
        Self { deadline: context.after_about(span + context.slack), failures: 0 }
    }
}

#[derive(Debug)]
pub(super) struct Candidacy {
    poll: Poll,
    invited: bool,
    granted: Vec<NodeId>,
    /// The nodes whose answer a stranded candidate still needs, besides the votes.
    pub(super) unanswered: Vec<NodeId>,
}

impl Group {
    /// Starts a replica that has just opened or recovered on its way to a leader.
    pub(super) fn rejoin(&mut self, context: &mut Context) {
        // Founders are created at different moments, and wait longer so that the first leader,
        // which was chosen to spread the load, gets its chance.
        // So does a stranded replica, so that survivors which its node does not know can reach it.
        let timeouts = if self.term == Term(1) || self.is_stranded(context) { 3 } else { 1 };
        self.timer = ElectionTimer::after(context, context.settings.election_timeout * timeouts);
        if self.is_favourite(context) {
            self.timer.deadline = context.now;
        } else {
            self.greet(context);
        }
    }

    /// A peer can be reached again. Returns whether that hurries this replica's campaign.
    pub(super) fn on_voter_back(&mut self, context: &Context, peer: NodeId) -> bool {
        let is_voting =
            matches!(&self.role, Role::Candidate(candidacy) if candidacy.poll == Poll::Vote);
        let hurries = !is_voting
            && self.is_favourite(context)
            && self.log.membership().member(peer).is_some();
        if hurries {
            self.timer = ElectionTimer { deadline: context.now, failures: 0 };
        }
        hurries
    }

    pub(super) fn on_election_timeout(&mut self, context: &mut Context) {
        if self.is_stranded(context) && self.timer.failures >= PATIENT_PRE_VOTES {
            self.report_missing_survivors(context);
        }
        self.lose_leader(context);
        let campaigns = self.may_campaign(context);
        // A reserve member that once voted canvasses the voters of its log, who may all have left.
        if !campaigns || self.standby.is_some() {
            self.greet(context);
        }
        if campaigns {
            self.start_pre_vote(context, false);
        } else {
            self.timer = ElectionTimer::after(context, context.settings.election_timeout);
        }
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
        context.campaigns_left = context.campaigns_left.saturating_sub(1);
        let patience = if invited {
            context.settings.election_timeout / 2
        } else {
            context.backoff(self.timer.failures)
        };
        self.timer.deadline = context.after_about(patience);
        self.timer.failures = self.timer.failures.saturating_add(1);
        let electors = self.electors(context);
        let unanswered = match self.is_stranded(context) {
            true => self.ask_other_nodes(context, &electors),
            false => Vec::new(),
        };
        let (poll, granted) = (Poll::PreVote, Vec::new());
        self.role = Role::Candidate(Box::new(Candidacy { poll, invited, granted, unanswered }));
        let sender = Sender { term: self.term_to_win(context), ..self.sender() };
        let last = self.log.last_position();
        for voter in electors {
            sender.send(context, voter, Body::Canvass { poll: Poll::PreVote, last, invited });
        }
        self.count_ballot(context, context.node);
    }

    /// The leader goes on sending to the successor that it has invited, which must not take that
    /// for a reason to give up.
    pub(super) fn is_taking_over(&self) -> bool {
        matches!(&self.role, Role::Candidate(it) if it.poll == Poll::PreVote && it.invited)
    }

    fn start_vote(&mut self, context: &mut Context, invited: bool) {
        self.enter_term(context, self.term_to_win(context));
        self.vote = Some(context.node);
        self.timer = ElectionTimer::after(context, context.settings.election_timeout);
        let (granted, unanswered) = Default::default();
        self.role =
            Role::Candidate(Box::new(Candidacy { poll: Poll::Vote, invited, granted, unanswered }));
        let canvass = Body::Canvass { poll: Poll::Vote, last: self.log.last_position(), invited };
        for voter in self.electors(context) {
            self.send_when_durable(context, voter, canvass.clone());
        }
        let myself = Address { node: context.node, replica: self.replica };
        self.send_when_durable(context, myself, Body::Ballot { poll: Poll::Vote, granted: true });
    }

    /// Any replica answers, whatever it believes its type to be: the candidate may know better.
    pub(super) fn on_canvass(
        &mut self,
        context: &mut Context,
        from: Address,
        term: Term,
        poll: Poll,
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
        if poll == Poll::Vote && is_free && term > self.term {
            self.enter_term(context, term);
        }
        let is_available = match poll {
            Poll::PreVote => term > self.term,
            Poll::Vote => term == self.term && self.vote.is_none_or(|vote| vote == from.node),
        };
        if !(is_free && is_available && last >= self.vote_floor()) {
            self.sender().send(context, from, Body::Ballot { poll, granted: false });
        } else if poll == Poll::PreVote {
            Sender { term, ..self.sender() }.send(
                context,
                from,
                Body::Ballot { poll, granted: true },
            );
            self.yield_to_rival(context, from.node, last);
        } else {
            self.vote = Some(from.node);
            self.durability.state_changed = true;
            self.wait_for_candidate(context);
            self.send_when_durable(context, from, Body::Ballot { poll, granted: true });
        }
    }

    pub(super) fn on_ballot(
        &mut self,
        context: &mut Context,
        from: Address,
        term: Term,
        poll: Poll,
        granted: bool,
    ) {
        if !granted {
            if term > self.term {
                self.enter_term(context, term);
            }
            return;
        }
        let asked_for = if poll == Poll::PreVote { self.term_to_win(context) } else { self.term };
        let is_asking = matches!(&self.role, Role::Candidate(candidacy) if candidacy.poll == poll);
        if is_asking
            && term == asked_for
            && self.log.membership().replica(from.node, from.replica).is_some()
        {
            self.count_ballot(context, from.node);
        }
    }

    pub(super) fn count_ballot(&mut self, context: &mut Context, voter: NodeId) {
        let survivors = self.is_stranded(context).then(|| self.electors(context));
        let Role::Candidate(candidacy) = &mut self.role else {
            return;
        };
        let Candidacy { poll, invited, granted, unanswered } = &mut **candidacy;
        if !granted.contains(&voter) {
            granted.push(voter);
        }
        let has_granted = |node| granted.contains(&node);
        let has_won = match survivors {
            Some(others) => others.iter().map(|it| it.node).chain([context.node]).all(has_granted),
            None => self.log.membership().agreed(has_granted),
        };
        if has_won && unanswered.is_empty() {
            match (*poll, *invited) {
                (Poll::PreVote, invited) => self.start_vote(context, invited),
                (Poll::Vote, _) => self.become_leader(context),
            }
        }
    }

    /// Two pre-votes that cross would both pass, and split the vote. Each candidate sees the other's
    /// request before its answer, so one of them stands down in time.
    fn yield_to_rival(&mut self, context: &Context, rival: NodeId, last: Position) {
        let rank = |node: NodeId| xxh3_64_with_seed(&node.0.to_le_bytes(), self.id.0 ^ self.term.0);
        let is_outranked = (last, rank(rival)) > (self.log.last_position(), rank(context.node));
        if is_outranked
            && matches!(&self.role, Role::Candidate(candidacy) if candidacy.poll == Poll::PreVote)
        {
            self.role = Role::Leaderless;
        }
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

    /// Tells the voters that this replica has no leader. A leader answers with a probe, and anyone
    /// who knows that the replica was removed says so.
    fn greet(&self, context: &mut Context) {
        if self.can_act(context) {
            for voter in other_voters(self.known_membership(), context.node) {
                self.sender().send(context, voter, Body::Withdraw);
            }
        }
    }

    fn send_when_durable(&self, context: &mut Context, to: Address, body: Body) {
        context.send_when_durable(to.node, Message { header: self.sender().header(to), body });
    }
}
