//! Keeping histories apart, and noticing when this replica's own has been overruled.
//!
//! Raft assumes that all replicas of a group descend from one founding, and that none of them ever
//! forgets. An operator error can break either assumption, and Raft would then mix two logs or
//! overwrite committed entries without noticing. The checks here make it notice.

use super::{Address, Group, Sender};
use crate::context::Context;
use crate::{
    Body, Contradiction, Event, Fingerprint, Header, Index, NodeId, Position, ReplicaId,
    TaggedPosition,
};

impl Group {
    /// Whether a message belongs to this replica's history. One that does not changes nothing, and
    /// both replicas report it.
    #[inline]
    pub(super) fn shares_history(
        &mut self,
        context: &mut Context,
        from: Address,
        header: Header,
        body: Option<&Body>,
    ) -> bool {
        header.fingerprint == self.fingerprint || self.meet_stranger(context, from, header, body)
    }

    #[cold]
    fn meet_stranger(
        &mut self,
        context: &mut Context,
        from: Address,
        header: Header,
        body: Option<&Body>,
    ) -> bool {
        // A blank replica has no history yet. It takes the sender's together with its replica id.
        if self.replica == ReplicaId::NONE {
            return true;
        }
        if header.fingerprint == Fingerprint::UNRECORDED && self.holds_only_its_founding() {
            // The other founders began under format version 1. Their word counts only if it shows
            // that they list this replica: a mere reply could come from any group of this id.
            let is_listed = header.to >= self.replica
                && matches!(body, None | Some(Body::Append { .. } | Body::RequestVote { .. }));
            if is_listed {
                self.fingerprint = Fingerprint::UNRECORDED;
                self.durability.state_changed = true;
            }
            return is_listed;
        }
        // The other way round: only this founder had opened the group under format version 1.
        if self.fingerprint == Fingerprint::UNRECORDED
            && self.holds_only_its_founding()
            && header.fingerprint == Fingerprint::of_founding(self.log.membership(), context.salt())
        {
            self.fingerprint = header.fingerprint;
            self.durability.state_changed = true;
            return true;
        }
        // The receiver of a first notice reports it and answers, and then the sender reports. So a
        // founder that is about to adopt the other's fingerprint is never reported.
        let notice = match body {
            Some(&Body::Conflict { is_answer }) => Some(is_answer),
            _ => None,
        };
        if notice.is_some() && context.conflicts.insert((self.id, from.node)) {
            context.emit(self.id, Event::Conflict(from.node));
        }
        if notice != Some(true) {
            self.sender().send(context, from, Body::Conflict { is_answer: notice.is_some() });
        }
        false
    }

    fn holds_only_its_founding(&self) -> bool {
        self.replica == ReplicaId::FOUNDER && self.log.last() == Index(1)
    }

    /// Takes the id that the sender of `header` knows this replica by, and the sender's history.
    pub(super) fn take_name(&mut self, header: Header) {
        self.replica = header.to;
        self.fingerprint = header.fingerprint;
        self.durability.state_changed = true;
    }

    /// Stops the replica for good if `entry`, which is committed or in the log of a current leader, differs
    /// from what this replica knows to be committed. Returns whether it does.
    ///
    /// That can happen only if some node has forgotten entries that it acknowledged. This replica
    /// may then hold the only copy of them, so it neither follows the leader nor drops its log.
    #[inline]
    pub(super) fn is_contradicted_by(
        &mut self,
        context: &mut Context,
        leader: NodeId,
        entry: TaggedPosition,
    ) -> bool {
        let difference = self.log.sure_difference(entry).filter(|index| *index <= self.committed);
        if let Some(index) = difference {
            let position = entry.position;
            self.lose_leader(context);
            self.contradiction =
                Some(Box::new(Contradiction { leader, position, is_emptied: false }));
            self.durability.state_changed = true;
            context.emit(self.id, Event::Contradicted { leader, index });
        }
        difference.is_some()
    }

    /// Tells a replica whose log is about to be dropped which terms this one's committed entries have.
    pub(super) fn show_committed(&self, context: &mut Context, to: Address) {
        for (first, last) in self.log.spans(self.committed) {
            self.sender().send(context, to, Body::Committed { first, last });
        }
    }

    pub(super) fn on_committed_span(
        &mut self,
        context: &mut Context,
        node: NodeId,
        first: Index,
        mut last: TaggedPosition,
    ) {
        last.position.index = last.position.index.min(self.committed);
        if last.position.index >= first {
            self.is_contradicted_by(context, node, last);
        }
    }

    pub(super) fn is_contradicted(&self) -> bool {
        self.contradiction.as_ref().is_some_and(|contradiction| !contradiction.is_emptied)
    }

    /// The least that a candidate's log must reach to get this replica's vote. A replica that was
    /// emptied after a contradiction has acknowledged entries that it no longer holds. Those that
    /// the leader's history shares all lie before the contradicting position.
    pub(super) fn vote_floor(&self) -> Position {
        let forgotten = self.contradiction.as_ref().map(|contradiction| contradiction.position);
        self.log.last_position().max(forgotten.unwrap_or_default())
    }

    pub(super) fn sender(&self) -> Sender {
        Sender {
            group: self.id,
            fingerprint: self.fingerprint,
            replica: self.replica,
            term: self.term,
        }
    }
}
