//! An observer of one group that sees every disk and message, and panics when Raft's safety breaks.
//!
//! Its checks include Election Safety, Log Matching, Leader Completeness and State Machine Safety, from
//! figure 3.2 of the Raft thesis. It works quorums out for itself, so that a fault in the crate's own
//! arithmetic cannot hide.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use consensus::{
    AppendOutcome, Body, Elapsed, Entry, Index, Instant, Member, MemberType, Membership, Message,
    NodeId, PartitionId, Payload, Position, ReplicaId, Term, VotePhase,
};
use rustc_hash::FxHashMap;

use super::disk::{Disk, Stored};
use super::machine::{Image, State};
use super::world::{Config, slot};
use super::{Coverage, Path};

/// All that has ever happened in one group, on any node.
#[derive(Debug)]
pub(super) struct Oracle {
    group: PartitionId,
    leaders: FxHashMap<Term, NodeId>,
    votes: FxHashMap<(NodeId, ReplicaId, Term), NodeId>,
    /// Every entry that was ever written, with the term of the one before it.
    entries: FxHashMap<Position, (Term, Entry)>,
    /// For each timed entry, the latest moment at which the partition clock may have read zero, going
    /// by that entry and all before it.
    origins: FxHashMap<Position, i128>,
    /// The term of each committed entry, from index 0.
    committed: Vec<Term>,
    /// Each advance of the commit index: the term of the leader that made it, and how far.
    commits: Vec<(Term, Index)>,
    /// The last committed membership.
    pub(super) membership: Arc<Membership>,
    /// Every committed membership, in order.
    pub(super) memberships: Vec<Arc<Membership>>,
    /// The state after each entry, from index 0.
    states: Vec<State>,
}

impl Oracle {
    pub(super) fn new(group: PartitionId, config: &Config) -> Self {
        let mut oracle = Self {
            group,
            leaders: FxHashMap::default(),
            votes: FxHashMap::default(),
            entries: FxHashMap::default(),
            origins: FxHashMap::default(),
            committed: vec![Term(0)],
            commits: Vec::new(),
            membership: Arc::default(),
            memberships: Vec::new(),
            states: vec![State::default()],
        };
        if config.has_first_state {
            let founders = Membership::founding(&config.founders_of(group));
            oracle.change_membership(&Arc::new(founders.unwrap()), &mut Coverage::new());
            oracle.committed.push(Term(1));
            oracle.states.push(Image::first().state);
        }
        oracle
    }

    pub(super) fn committed(&self) -> Index {
        Index(self.committed.len() as u64 - 1)
    }

    /// Checks Election Safety: a term has at most one leader. Returns whether this is the first sign of
    /// the term's leader.
    pub(super) fn led(&mut self, term: Term, leader: NodeId) -> bool {
        let earlier = self.leaders.insert(term, leader);
        let group = self.group;
        assert_eq!(
            earlier.unwrap_or(leader),
            leader,
            "group {group} has two leaders in term {term}"
        );
        earlier.is_none()
    }

    pub(super) fn has_led(&self, node: NodeId) -> bool {
        self.leaders.values().any(|leader| *leader == node)
    }

    /// Checks Leader Completeness: a leader has all that was committed in earlier terms.
    pub(super) fn elected(&self, term: Term, log: &Stored) {
        if let Some(&(_, index)) = self.commits.iter().rfind(|(by, _)| *by < term) {
            assert!(
                log.holds(self.position(index)),
                "the leader of term {term} lacks committed entry {index}"
            );
        }
    }

    /// Checks Log Matching: a position names one entry, which always follows the same entry. If no log
    /// has held the entry before, it was made within `turn`.
    pub(super) fn appended(
        &mut self,
        log: &Stored,
        index: Index,
        entry: &Entry,
        turn: RangeInclusive<Instant>,
    ) {
        let previous = log.term_at(index - 1).expect("an append follows an entry");
        let position = Position { term: entry.term, index };
        if matches!(entry.payload, Payload::Membership(_))
            && index > Index(1)
            && !self.entries.contains_key(&position)
        {
            let is_ready = self.committed.contains(&entry.term)
                && log.membership_in(self.committed(), index - 1).is_none();
            assert!(is_ready, "a membership follows one, or a term, that has not committed");
        }
        if index > Index(1) && !self.entries.contains_key(&position) {
            self.timed(Position { term: previous, index: index - 1 }, position, entry.clock, turn);
        }
        let first = self.entries.entry(position).or_insert_with(|| (previous, entry.clone()));
        assert_eq!((first.0, &first.1), (previous, entry), "logs differ at {position:?}");
    }

    /// Checks that the partition clock never runs backward, and never gains on real time since any
    /// earlier entry.
    fn timed(
        &mut self,
        before: Position,
        at: Position,
        clock: Elapsed,
        turn: RangeInclusive<Instant>,
    ) {
        let previous = self.entries.get(&before).map_or(Elapsed::UNTIMED, |(_, entry)| entry.clock);
        assert!(clock >= previous && clock > Elapsed::UNTIMED, "the clock ran backward at {at:?}");
        let origin = |moment: Instant, rounding: u64| {
            let reading = Duration::from_millis(clock.0 - rounding);
            (moment - Instant::START).as_nanos() as i128 - reading.as_nanos() as i128
        };
        let latest = self.origins.get(&before).copied().unwrap_or(i128::MIN);
        assert!(origin(*turn.end(), 1) >= latest, "the clock gained on real time at {at:?}");
        self.origins.insert(at, latest.max(origin(*turn.start(), 0)));
    }

    /// Checks a message as it is sent: a replica votes once in a term, and promises only what its disk
    /// holds durably.
    pub(super) fn sent(&mut self, from: NodeId, to: NodeId, message: &Message, disk: &Disk) {
        let header = message.header;
        let durable = disk.durable(self.group);
        let candidate = match message.body {
            Body::RequestVote { phase: VotePhase::Vote, .. } => from,
            Body::VoteReply { phase: VotePhase::Vote, granted: true } => to,
            Body::AppendReply { outcome: AppendOutcome::Matched(index), .. }
                if index > Index(0) =>
            {
                let term = durable.state.as_ref().map(|state| state.term);
                let written = disk.written(self.group).term_at(index);
                let is_durable = term >= Some(header.term)
                    && written.is_none_or(|term| durable.holds(Position { term, index }));
                return assert!(is_durable, "node {from} acknowledged {index} before its sync");
            }
            Body::Removed { .. } => return self.removed(to, header.to),
            _ => return,
        };
        let first = *self.votes.entry((from, header.from, header.term)).or_insert(candidate);
        assert_eq!(first, candidate, "node {from} voted twice in term {}", header.term);
        let is_durable = durable.state.as_ref().is_some_and(|state| {
            state.term > header.term || (state.term, state.vote) == (header.term, Some(candidate))
        });
        assert!(
            is_durable || header.from <= durable.tombstone,
            "node {from} sent a vote that is not durable"
        );
    }

    /// Checks a commit index that is the highest yet. It must come from a leader, for an entry of that
    /// leader's term which a quorum holds durably. The leader's log is as it was before this turn's
    /// writes.
    pub(super) fn leader_committed(
        &mut self,
        node: NodeId,
        (term, index): (Term, Index),
        disks: &[Disk],
        coverage: &mut Coverage,
    ) {
        let log = disks[slot(node)].written(self.group);
        assert_eq!(
            self.leaders.get(&term),
            Some(&node),
            "node {node} committed {index} before any leader"
        );
        assert_eq!(log.term_at(index), Some(term), "an entry of an old term committed by count");
        let has_it = |member: &Member| {
            let durable = disks[slot(member.node)].durable(self.group);
            durable.holds(Position { term, index }) || member.replica <= durable.tombstone
        };
        let membership =
            log.membership_in(self.committed(), log.last()).unwrap_or(&self.membership);
        assert!(
            is_quorum(membership, has_it),
            "entry {index} committed before a quorum had it durably"
        );
        assert!(log.holds(self.position(self.committed())), "a committed entry was replaced");
        while self.committed() < index {
            let entry =
                log.entry(self.committed() + 1).expect("only committed entries are compacted");
            self.committed.push(entry.term);
            if let Payload::Membership(next) = &entry.payload {
                self.change_membership(next, coverage);
            }
        }
        self.commits.push((term, index));
    }

    /// Checks that what a replica takes for committed is what was committed.
    pub(super) fn knows_committed(&self, node: NodeId, index: Index, log: &Stored) {
        assert!(log.holds(self.position(index)), "node {node} committed another entry at {index}");
    }

    /// Checks State Machine Safety: only the committed entry is applied at an index. It must also be
    /// durable on the replica that applies it.
    pub(super) fn handed_to_apply(&self, index: Index, entry: &Entry, durable: &Stored) {
        let position = self.position(index);
        assert_eq!(&self.entries[&position].1, entry, "another entry is applied at {index}");
        assert!(durable.holds(position), "entry {index} is applied before it is durable");
    }

    /// Checks that all replicas pass through the same states.
    pub(super) fn reached(&mut self, state: State) {
        match self.states.get(state.applied.0 as usize) {
            Some(first) => assert_eq!(*first, state, "replicas of group {} differ", self.group),
            None => self.states.push(state),
        }
    }

    /// Whether the last committed membership has removed this replica.
    pub(super) fn has_dropped(&self, node: NodeId, replica: ReplicaId) -> bool {
        let listed = self.membership.member(node).map(|member| member.replica);
        (ReplicaId::FOUNDER..=self.membership.last_replica()).contains(&replica)
            && listed != Some(replica)
    }

    pub(super) fn removed(&self, node: NodeId, replica: ReplicaId) {
        assert!(
            self.has_dropped(node, replica),
            "node {node} is removed before that has committed"
        );
    }

    /// Takes the next committed membership, and checks that the voters change only by way of a joint
    /// membership that names both sets.
    fn change_membership(&mut self, next: &Arc<Membership>, coverage: &mut Coverage) {
        let nodes = |membership: &Membership, half: fn(&Member) -> bool| -> Vec<NodeId> {
            let members = membership.members().iter().filter(|member| half(member));
            members.map(|member| member.node).collect()
        };
        let kept = if next.is_joint() {
            coverage.note(Path::JointChange);
            nodes(next, is_outgoing)
        } else {
            nodes(next, is_incoming)
        };
        let before = nodes(&self.membership, is_incoming);
        assert!(before.is_empty() || before == kept, "the voters changed with no joint membership");
        self.membership = next.clone();
        self.memberships.push(next.clone());
    }

    fn position(&self, index: Index) -> Position {
        let term = self.committed.get(index.0 as usize);
        let term = *term.unwrap_or_else(|| panic!("entry {index} has not committed"));
        Position { term, index }
    }
}

fn is_incoming(member: &Member) -> bool {
    member.kind == MemberType::Active
}

fn is_outgoing(member: &Member) -> bool {
    member.outgoing_voter
}

fn is_quorum(membership: &Membership, counts: impl Fn(&Member) -> bool) -> bool {
    [is_incoming, is_outgoing].into_iter().all(|half| {
        let voters = membership.members().iter().filter(|member| half(member));
        let size = voters.clone().count();
        size == 0 || voters.filter(|member| counts(member)).count() * 2 > size
    })
}
