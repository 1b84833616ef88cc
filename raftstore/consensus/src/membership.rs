//! Who is in a group, what a quorum is, and the steps from one membership to another.
//!
//! The thesis calls a membership a configuration. Replicas learn of a change at different times, so
//! the quorums of two successive memberships must overlap, or each could elect a leader. Therefore
//! the voters change only through a *joint* membership, whose quorum is a majority of the old
//! voters and a majority of the new (thesis §4.3). The one exception is a
//! [recovery](crate::losses).
//!
//! This file only computes. The leader carries the steps out in `group/changes.rs`.

use crate::{NodeId, ReplicaId, Term};

/// The part that a node has in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemberType {
    /// Gets the log, votes, and may lead.
    Active,
    /// Gets the log and has no vote.
    Passive,
    /// A standby: it is told the leader and the membership, and gets no entries.
    Reserve,
    /// Outside the partition.
    Inactive,
}

/// One change to a partition's membership. Each names the result, so repeating it does no harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemberChange {
    /// Gives the node this type, whether or not it is a member already.
    Add(NodeId, MemberType),
    /// Makes a member [`Active`](MemberType::Active).
    Promote(NodeId),
    /// Takes a member's vote away, leaving it [`Passive`](MemberType::Passive).
    Demote(NodeId),
    /// Takes the node out of the partition. Its replica then deletes itself.
    Remove(NodeId),
    /// Replaces one voter by a new one. It is refused if it would change the number of voters.
    Move {
        /// The voter that is removed.
        from: NodeId,
        /// The node that takes over its vote.
        to: NodeId,
    },
}

impl MemberChange {
    /// The node that the change is about. For a move, that is the new voter.
    pub fn node(self) -> NodeId {
        match self {
            Self::Add(node, _) | Self::Promote(node) | Self::Demote(node) | Self::Remove(node) => {
                node
            }
            Self::Move { to, .. } => to,
        }
    }
}

/// Why a membership, or a change to one, is invalid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MembershipError {
    /// Nobody could vote.
    #[error("the partition would have no voter")]
    NoVoter,
    /// There would be more than 15 voters.
    #[error("a partition has at most {} voters", Membership::MAX_VOTERS)]
    TooManyVoters,
    /// There would be more than 1,024 members.
    #[error("a partition has at most {} members", Membership::MAX_MEMBERS)]
    TooManyMembers,
    /// A list names this node more than once.
    #[error("node {0} is named twice")]
    NamedTwice(NodeId),
    /// This node has to be a member, and is not.
    #[error("node {0} is not a member")]
    NotAMember(NodeId),
    /// A replica is to move to this node, which is a voter already.
    #[error("node {0} is a voter already: move the replica to another node")]
    VotesAlready(NodeId),
    /// A replica is to move from this node, which is no voter.
    #[error("node {0} has no vote to move: name one of the partition's voters")]
    NoVoteToMove(NodeId),
}

/// A replica, as a membership lists it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Member {
    /// The node that holds the replica.
    pub node: NodeId,
    /// Which incarnation of the replica on that node is meant.
    pub replica: ReplicaId,
    /// The member's type. In a joint membership, this is the type that it will have afterwards.
    pub kind: MemberType,
    /// Whether it votes in the old half of a joint membership.
    pub outgoing_voter: bool,
}

impl Member {
    /// Whether the member is a voter; in a joint membership, a voter of the new half.
    pub(crate) fn is_active(&self) -> bool {
        self.kind == MemberType::Active
    }

    /// Whether the member is a voter in either half.
    pub fn votes(&self) -> bool {
        self.is_active() || self.outgoing_voter
    }

    /// Whether the leader sends its log to the member.
    pub fn gets_log(&self) -> bool {
        self.votes() || self.kind == MemberType::Passive
    }
}

/// The members of a group, in order of node id. The default has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Membership {
    members: Box<[Member]>,
    /// The highest replica id that the group has given out.
    last_replica: ReplicaId,
}

/// The leader's next step towards a list of changes.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// The changes are in force.
    Done,
    /// Append this membership, which leaves the voters as they are.
    Prepare(Membership),
    /// Append this joint membership, once its new voters have caught up.
    Switch(Membership),
}

impl Membership {
    /// The most voters in one half of a membership.
    pub const MAX_VOTERS: usize = 15;
    /// The most members of all types.
    pub const MAX_MEMBERS: usize = 1024;

    /// The first membership of a group, in which these nodes are the founders and all of them vote.
    pub fn founding(voters: &[NodeId]) -> Result<Self, MembershipError> {
        let founder = |&node| Member {
            node,
            replica: ReplicaId::FOUNDER,
            kind: MemberType::Active,
            outgoing_voter: false,
        };
        Self::new(voters.iter().map(founder).collect(), ReplicaId::FOUNDER)
    }

    /// Builds a membership from its parts, and checks it. `last_replica` is the highest id that the
    /// group has given out.
    pub fn new(mut members: Vec<Member>, last_replica: ReplicaId) -> Result<Self, MembershipError> {
        members.sort_by_key(|member| member.node);
        if let Some(pair) = members.windows(2).find(|pair| pair[0].node == pair[1].node) {
            return Err(MembershipError::NamedTwice(pair[0].node));
        }
        let incoming = members.iter().filter(|member| member.is_active()).count();
        let outgoing = members.iter().filter(|member| member.outgoing_voter).count();
        if incoming == 0 {
            Err(MembershipError::NoVoter)
        } else if incoming.max(outgoing) > Self::MAX_VOTERS {
            Err(MembershipError::TooManyVoters)
        } else if members.len() > Self::MAX_MEMBERS {
            Err(MembershipError::TooManyMembers)
        } else {
            Ok(Self { members: members.into(), last_replica })
        }
    }

    /// Every member, in order of node id.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// The highest replica id that the group has given out.
    pub fn last_replica(&self) -> ReplicaId {
        self.last_replica
    }

    /// The member on `node`.
    pub fn member(&self, node: NodeId) -> Option<&Member> {
        let found = self.members.binary_search_by_key(&node, |member| member.node);
        found.ok().map(|at| &self.members[at])
    }

    /// Whether this is a joint membership, with an old and a new half of voters.
    pub fn is_joint(&self) -> bool {
        self.members.iter().any(|member| member.outgoing_voter)
    }

    /// Whether the nodes that pass `test` make a quorum.
    pub fn is_quorum(&self, test: impl Fn(NodeId) -> bool) -> bool {
        self.agreed(test)
    }

    /// The member on `node`, if it has this replica id.
    pub(crate) fn replica(&self, node: NodeId, replica: ReplicaId) -> Option<&Member> {
        self.member(node).filter(|member| member.replica == replica)
    }

    /// Whether the replica's id has been given out, and the replica is not listed. Ids only grow,
    /// so in a committed membership this proves that the replica has been removed for good.
    pub(crate) fn has_dropped(&self, node: NodeId, replica: ReplicaId) -> bool {
        replica != ReplicaId::NONE
            && replica <= self.last_replica
            && self.replica(node, replica).is_none()
    }

    /// The highest value that a quorum has reached, given each voter's `value`. A joint membership
    /// needs a majority of each half.
    ///
    /// Every quorum decision of a group uses this. With match indexes it gives the index that may
    /// commit, with rounds the last confirmed round of reads, and with booleans whether a quorum
    /// says yes.
    pub(crate) fn agreed<T: Copy + Default + Ord>(&self, value: impl Fn(NodeId) -> T) -> T {
        let majority = |in_half: fn(&Member) -> bool| {
            let mut values = [T::default(); Self::MAX_VOTERS];
            let mut count = 0;
            for member in self.members.iter().filter(|member| in_half(member)) {
                values[count] = value(member.node);
                count += 1;
            }
            values[..count].sort_unstable();
            (count > 0).then(|| values[(count - 1) / 2])
        };
        let incoming = majority(Member::is_active).unwrap_or_default();
        majority(|member| member.outgoing_voter).map_or(incoming, |outgoing| outgoing.min(incoming))
    }

    /// The membership that ends this joint one: the old half loses its votes, and inactive members
    /// are dropped.
    pub(crate) fn without_outgoing(&self) -> Self {
        let staying = self.members.iter().filter(|member| member.kind != MemberType::Inactive);
        Self {
            members: staying.map(|&member| Member { outgoing_voter: false, ..member }).collect(),
            last_replica: self.last_replica,
        }
    }

    /// The next step that the leader of `term` takes to bring `changes` into force. This membership
    /// must not be joint. A future voter that does not get the log yet is first made passive, so
    /// that it can catch up.
    pub(crate) fn next_step(
        &self,
        changes: &[MemberChange],
        term: Term,
    ) -> Result<Step, MembershipError> {
        let goals = self.goals(changes)?;
        let target = self.with(&goals, term)?;
        let new_voters = goals.iter().filter(|(_, kind)| *kind == MemberType::Active);
        let without_log: Vec<_> = new_voters
            .filter(|(node, _)| !self.member(*node).is_some_and(Member::gets_log))
            .map(|&(node, _)| (node, MemberType::Passive))
            .collect();
        if !without_log.is_empty() {
            return Ok(Step::Prepare(self.with(&without_log, term)?));
        }
        let was_active = |node| self.member(node).is_some_and(Member::is_active);
        if target.members.iter().any(|member| member.is_active() != was_active(member.node)) {
            let mut joint = target;
            for member in &mut joint.members {
                member.outgoing_voter = was_active(member.node);
            }
            return Ok(Step::Switch(joint));
        }
        let target = target.without_outgoing();
        Ok(if target == *self { Step::Done } else { Step::Prepare(target) })
    }

    /// Checks `changes`, and turns them into the type that each named node is to have.
    fn goals(
        &self,
        changes: &[MemberChange],
    ) -> Result<Vec<(NodeId, MemberType)>, MembershipError> {
        if changes.len() > Self::MAX_MEMBERS {
            return Err(MembershipError::TooManyMembers);
        }
        let mut goals: Vec<(NodeId, MemberType)> = Vec::new();
        let mut set = |node, kind| match goals.iter().any(|(named, _)| *named == node) {
            true => Err(MembershipError::NamedTwice(node)),
            false => {
                goals.push((node, kind));
                Ok(())
            }
        };
        for &change in changes {
            let node = change.node();
            let member = self.member(node).ok_or(MembershipError::NotAMember(node));
            let kind = match change {
                MemberChange::Add(_, kind) => kind,
                MemberChange::Promote(_) => member.map(|_| MemberType::Active)?,
                MemberChange::Demote(_) => match member?.kind {
                    MemberType::Active => MemberType::Passive,
                    voteless => voteless,
                },
                MemberChange::Remove(_) => MemberType::Inactive,
                MemberChange::Move { from, to } => {
                    self.check_move(from, to)?;
                    set(from, MemberType::Inactive)?;
                    MemberType::Active
                }
            };
            set(node, kind)?;
        }
        Ok(goals)
    }

    /// Accepts a move that is still to be made, or has been made.
    fn check_move(&self, from: NodeId, to: NodeId) -> Result<(), MembershipError> {
        let has_vote = self.member(to).is_some_and(Member::is_active);
        match (self.member(from).map(Member::is_active), has_vote) {
            (Some(true), false) | (None, true) => Ok(()),
            (Some(true), true) => Err(MembershipError::VotesAlready(to)),
            _ => Err(MembershipError::NoVoteToMove(from)),
        }
    }

    /// This membership with the types in `goals`. Added members get fresh replica ids, and members
    /// that leave stay listed as inactive.
    fn with(&self, goals: &[(NodeId, MemberType)], term: Term) -> Result<Self, MembershipError> {
        let mut members = self.members.to_vec();
        let mut last_replica = self.last_replica;
        for &(node, kind) in goals {
            if let Some(member) = members.iter_mut().find(|member| member.node == node) {
                member.kind = kind;
            } else if kind != MemberType::Inactive {
                // An earlier leader may have given out an id in an entry that never committed, and
                // a blank replica may have taken it. Starting from the term puts this id above any
                // such id.
                last_replica = ReplicaId((last_replica.0 + 1).max(term.0 << 20));
                members.push(Member { node, replica: last_replica, kind, outgoing_voter: false });
            }
        }
        Self::new(members, last_replica)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three() -> Membership {
        Membership::founding(&[NodeId(3), NodeId(1), NodeId(2)]).unwrap()
    }

    #[test]
    fn a_swap_goes_through_passive_and_joint() {
        let swap =
            [MemberChange::Add(NodeId(4), MemberType::Active), MemberChange::Remove(NodeId(1))];
        let Ok(Step::Prepare(prepared)) = three().next_step(&swap, Term(2)) else { panic!() };
        assert_eq!(prepared.member(NodeId(4)).unwrap().kind, MemberType::Passive);
        assert!(prepared.member(NodeId(1)).unwrap().is_active());

        let Ok(Step::Switch(joint)) = prepared.next_step(&swap, Term(2)) else { panic!() };
        assert!(!joint.agreed(|node| [1, 2].contains(&node.0)), "only the old half");
        assert!(!joint.agreed(|node| [3, 4].contains(&node.0)), "only the new half");
        assert!(joint.agreed(|node| [2, 3].contains(&node.0)));

        let last = joint.without_outgoing();
        assert!(last.has_dropped(NodeId(1), ReplicaId::FOUNDER));
        assert_eq!(last.next_step(&swap, Term(2)), Ok(Step::Done));
    }

    #[test]
    fn a_quorum_of_an_even_group_is_more_than_half() {
        let four = Membership::founding(&[1, 2, 3, 4].map(NodeId)).unwrap();
        assert_eq!(four.agreed(|node| node.0 * 10), 20);
    }

    #[test]
    fn a_replica_added_later_is_not_taken_for_a_dropped_one() {
        assert!(!three().has_dropped(NodeId(4), ReplicaId(2)));
    }

    #[test]
    fn impossible_changes_are_refused_by_cause() {
        let refusal = |changes: &[MemberChange]| three().next_step(changes, Term(2)).unwrap_err();
        let crowd: Vec<_> =
            (4..17).map(|node| MemberChange::Add(NodeId(node), MemberType::Active)).collect();
        assert_eq!(refusal(&crowd), MembershipError::TooManyVoters);
        assert_eq!(
            refusal(&[1, 2, 3].map(|node| MemberChange::Demote(NodeId(node)))),
            MembershipError::NoVoter
        );
        assert_eq!(
            refusal(&[MemberChange::Promote(NodeId(9))]),
            MembershipError::NotAMember(NodeId(9))
        );
        assert_eq!(
            refusal(&[MemberChange::Remove(NodeId(1)); 2]),
            MembershipError::NamedTwice(NodeId(1))
        );
    }
}
