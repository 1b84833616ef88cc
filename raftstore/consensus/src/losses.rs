//! Nodes that an operator has given up for good, and how a group goes on without them.
//!
//! A group is *stranded* if its other voters are no quorum. Any survivor that holds the log may then
//! lead, with the votes of all the others, so the best log that is left wins. It must also hear from
//! every other node that none holds a later membership. Its first act is to drop the lost members.
//! All the survivors overlap every quorum of what follows, so from there on the
//! usual rules hold. Entries that only the lost nodes held are gone, committed or not.

use crate::{Member, MemberType, Membership, NodeId, Term};

/// Elections count in a term's low bits, and recoveries above them.
const ELECTION_BITS: u32 = 32;

/// The nodes that this node has been told are lost.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Losses {
    /// The host never links with these again.
    pub nodes: Vec<NodeId>,
    /// Above the [recoveries](Self::recoveries_by) of every term that the node knew when it was told.
    pub recoveries: u8,
}

impl Losses {
    /// Whether no quorum of `membership` is left.
    pub fn strand(&self, membership: &Membership) -> bool {
        !self.nodes.is_empty() && !membership.agreed(|node| !self.nodes.contains(&node))
    }

    /// It grows each time that a group goes on without a quorum that was lost.
    pub fn recoveries_by(term: Term) -> u8 {
        (term.0 >> ELECTION_BITS).try_into().unwrap_or(u8::MAX)
    }

    pub(crate) fn spares(&self, member: &Member) -> bool {
        !self.nodes.contains(&member.node)
    }

    /// No lost node can have led in this term or a later one.
    pub(crate) fn first_term(&self) -> Term {
        Term(u64::from(self.recoveries) << ELECTION_BITS)
    }

    /// What is left of a stranded membership, with `leader` among its voters.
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
