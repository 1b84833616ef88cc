//! Recovery: how a group goes on after an operator has declared nodes lost for good.
//!
//! A group is *stranded* if its remaining voters are not a quorum. Raft alone could then never
//! elect a leader or change the membership (thesis §3.8). Here any survivor that gets the log may
//! lead instead, if all the other survivors vote for it, so the most up-to-date log that is left
//! wins. It must also hear from every other node that none holds a later membership (see
//! `group/survivors.rs`).
//!
//! That leader's first act is to drop the lost members. The set of all survivors overlaps every
//! quorum of the resulting membership, so from there on the usual rules hold. Entries that only the
//! lost nodes held are gone, committed or not.

use crate::{Member, MemberType, Membership, NodeId, Term};

/// A term counts elections in this many low bits, and recoveries in the bits above them.
const ELECTION_BITS: u32 = 32;

/// The nodes that an operator has told this node are lost for good. A group that has no quorum
/// without them is *stranded*, and elects a leader by the votes of all its survivors.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Losses {
    /// The lost nodes. This node never links with them again.
    pub nodes: Vec<NodeId>,
    /// The number of this node's latest recovery, or 0 if it has had none. It is above the
    /// [count](Self::recoveries_by) in every term that the node knew at that recovery.
    pub recoveries: u8,
}

impl Losses {
    /// Whether these losses leave `membership` with no quorum.
    pub fn strand(&self, membership: &Membership) -> bool {
        !self.nodes.is_empty() && !membership.agreed(|node| !self.nodes.contains(&node))
    }

    /// The count of recoveries in the high bits of `term`. It grows each time that a group goes on
    /// without a lost quorum.
    pub fn recoveries_by(term: Term) -> u8 {
        (term.0 >> ELECTION_BITS).try_into().unwrap_or(u8::MAX)
    }

    /// Whether `member` is a survivor: its node is not lost.
    pub(crate) fn spares(&self, member: &Member) -> bool {
        !self.nodes.contains(&member.node)
    }

    /// The lowest term in which a stranded group may elect a leader. No lost node can have led in
    /// this term or a later one.
    pub(crate) fn first_term(&self) -> Term {
        Term(u64::from(self.recoveries) << ELECTION_BITS)
    }

    /// The membership that replaces a stranded one. It has only the survivors, is not joint, and
    /// has `leader` among its voters even if that was a passive member.
    pub(crate) fn salvage(&self, membership: &Membership, leader: NodeId) -> Membership {
        let mut other_voters = 1..Membership::MAX_VOTERS;
        let survivors = membership.members().iter().filter(|member| self.spares(member));
        let salvaged = survivors.map(|member| {
            let votes =
                member.node == leader || (member.is_active() && other_voters.next().is_some());
            let kind = match member.kind {
                _ if votes => MemberType::Active,
                MemberType::Reserve if !member.gets_log() => MemberType::Reserve,
                _ => MemberType::Passive,
            };
            Member { kind, outgoing_voter: false, ..*member }
        });
        Membership::new(salvaged.collect(), membership.last_replica())
            .expect("the leader is a member, and nobody has been added")
    }
}
