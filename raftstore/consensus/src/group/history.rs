//! Keeping the histories of different foundings apart, and noticing when a leader contradicts
//! committed entries. The thesis has no such checks.
//!
//! Raft assumes that all replicas of a group descend from one founding, and that none of them
//! forgets what it has stored (thesis §3.8). An operator error can break either assumption, and
//! Raft would then mix two logs or overwrite committed entries without noticing.
//!
//! Against the first, every message carries a [`Fingerprint`], and one from another founding
//! changes nothing. Against the second, a replica compares what its leader sends with its own
//! committed entries. If they differ, the replica is *contradicted*: it stops and keeps its data,
//! and runs again only after it has been [emptied](crate::HardState::emptied).

use super::{Address, Group, Sender};
use crate::context::Context;
use crate::{
    Body, Contradiction, Event, Fingerprint, Header, Index, NodeId, Position, ReplicaId,
    TaggedPosition,
};

impl Group {
    /// Whether a message comes from this replica's own founding. One that does not must be ignored,
    /// and both replicas report the conflict. `body` is `None` for a snapshot.
    #[inline]
    pub(super) fn shares_history(
        &mut self,
        context: &mut Context,
        from: Address,
        header: Header,
        body: Option<&Body>,
    ) -> bool {
        header.fingerprint == self.fingerprint
            || self.on_other_fingerprint(context, from, header, body)
    }

    /// Handles a message with another fingerprint, and returns whether it is accepted all the same.
    /// Only a blank replica accepts one, or a founder whose group was founded across a change of
    /// format.
    #[cold]
    fn on_other_fingerprint(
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
            // The other founders began under format version 1, which has no fingerprints. This one
            // joins them only on a message that shows that they list it as a member. A mere reply
            // could come from any group with this id.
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
        // The conflict is reported only on a `Conflict` notice: the receiver of the first notice
        // reports and answers, and then its sender reports. So a founder that is about to adopt the
        // other's fingerprint is never reported.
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

    /// Whether this replica is a founder whose log ends with the founding entry.
    fn holds_only_its_founding(&self) -> bool {
        self.replica == ReplicaId::FOUNDER && self.log.last() == Index(1)
    }

    /// Adopts the replica id that `header` is addressed to, together with the sender's fingerprint.
    pub(super) fn adopt_replica_id(&mut self, header: Header) {
        self.replica = header.to;
        self.fingerprint = header.fingerprint;
        self.durability.state_changed = true;
    }

    /// Stops the replica if `entry` differs from what it knows to be committed, and returns whether
    /// it does. `entry` must be committed, or in the log of a current leader.
    ///
    /// Such a difference can arise only if some node has forgotten entries that it acknowledged.
    /// This replica may then hold the only copy of them, so it neither follows the leader nor drops
    /// its log.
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

    /// Sends `to` the terms of this replica's committed entries, ahead of a snapshot or a notice of
    /// removal. Either would make the receiver drop its log, so this is its chance to notice a
    /// contradiction.
    pub(super) fn send_committed_terms(&self, context: &mut Context, to: Address) {
        for (first, last) in self.log.spans(self.committed) {
            self.sender().send(context, to, Body::Committed { first, last });
        }
    }

    /// Checks a span of the sender's committed entries, all of one term, against the entries that
    /// are committed here. It compares the last index that both know to be committed.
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

    /// Whether a contradiction has stopped this replica, and it has not been emptied since.
    pub(super) fn is_contradicted(&self) -> bool {
        self.contradiction.as_ref().is_some_and(|contradiction| !contradiction.is_emptied)
    }

    /// The position that a candidate's log must reach to get this replica's vote. It is normally
    /// the end of the replica's own log (thesis §3.6.1).
    ///
    /// A replica that was emptied after a contradiction has acknowledged entries that it no longer
    /// holds, and must not help to elect a candidate that lacks them. Those that the leader's
    /// history shares all lie before the contradicting position, so the floor is at least that
    /// position.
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
