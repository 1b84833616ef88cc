//! Membership changes, by joint consensus (thesis §4.3).
//!
//! A change of voters takes up to three entries. The first adds the future voters as passive
//! members, which then catch up (§4.2.1). The second is the joint membership, and the third drops
//! its old half. A change that leaves the voters alone takes one entry. We do not use the
//! single-server changes of §4.1.
//!
//! A leader appends a membership only after the previous one has committed, and after an entry of
//! its own term has. Each step is worked out from the log. So any leader finishes a joint
//! membership, and repeating an interrupted change picks it up where it stopped.
//!
//! The thesis leaves a removed server to be shut down. Here the node lives on with its other
//! groups, so the replica is told of its removal, checks the proof, and has its host delete it.

use std::sync::Arc;

use super::catch_up::{CatchUp, Goal, Verdict};
use super::leading::Leadership;
use super::{Address, Group, Role, Sender};
use crate::context::Context;
use crate::membership::Step;
use crate::{Body, Event, Failure, Index, MemberChange, Membership, NodeId, Payload, Ticket};

/// A membership change that a caller has asked this leader for.
#[derive(Debug)]
pub(super) struct Change {
    pub(super) ticket: Ticket,
    changes: Vec<MemberChange>,
    /// An entry has been appended for the change. Its commit shows that this replica still led
    /// after the request arrived.
    has_appended: bool,
    /// How far each voter of the coming joint membership has caught up.
    pub(super) catching_up: Vec<(NodeId, CatchUp)>,
}

impl Group {
    /// Accepts a membership change, which later flushes carry out. A leader takes one at a time.
    pub(crate) fn change_members(
        &mut self,
        context: &Context,
        changes: Vec<MemberChange>,
        ticket: Ticket,
    ) -> Result<(), Failure> {
        let takes_proposals = self.takes_proposals(context);
        match &mut self.role {
            Role::Leader(leadership) if leadership.change.is_some() => Err(Failure::Busy),
            Role::Leader(leadership) if takes_proposals => {
                let (has_appended, catching_up) = (false, Vec::new());
                leadership.change =
                    Some(Box::new(Change { ticket, changes, has_appended, catching_up }));
                Ok(())
            }
            _ => Err(Failure::NotLeader),
        }
    }

    /// Takes the next step of a membership change, if the last step has committed.
    pub(super) fn drive_membership(&mut self, context: &mut Context) {
        let sender = self.sender();
        let Role::Leader(leadership) = &mut self.role else {
            return;
        };
        let (index, membership) = self.log.latest_membership();
        if *index > self.committed || !leadership.is_established(self.committed) {
            return;
        }
        if membership.is_joint() {
            return self.append_membership(context, membership.without_outgoing());
        }
        let Some(mut change) = leadership.change.take() else {
            return;
        };
        let next = match membership.next_step(&change.changes, self.term) {
            Err(error) => return context.finish(self.id, change.ticket, Err(error.into())),
            Ok(Step::Done) if change.has_appended => {
                return context.finish(self.id, change.ticket, Ok(()));
            }
            // A leader that has been replaced may know only an old membership. So the answer that
            // nothing needs to change is a read, and is confirmed like one.
            Ok(Step::Done) => return self.start_read(change.ticket),
            Ok(Step::Prepare(next)) => Some(next),
            Ok(Step::Switch(joint)) => {
                let goal = Goal { last: self.log.last(), committed: self.committed };
                match change.is_ready(context, sender, leadership, &joint, goal) {
                    Ok(is_ready) => is_ready.then_some(joint),
                    Err(failure) => return context.finish(self.id, change.ticket, Err(failure)),
                }
            }
        };
        let next = next.filter(|_| self.takes_proposals(context));
        change.has_appended |= next.is_some();
        if let Role::Leader(leadership) = &mut self.role {
            leadership.change = Some(change);
        }
        next.into_iter().for_each(|next| self.append_membership(context, next));
    }

    /// Appends a membership, which takes effect on this leader at once (thesis §4.1).
    pub(super) fn append_membership(&mut self, context: &mut Context, membership: Membership) {
        self.append_own(context, Payload::Membership(Arc::new(membership)));
        self.view_changed = true;
        self.track_members(context);
    }

    /// If the latest membership has just committed, tells the members that it removed. `before` is
    /// the previous commit index.
    pub(super) fn dismiss_removed(&self, context: &mut Context, before: Index) {
        let index = self.log.latest_membership().0;
        if before < index && index <= self.committed {
            for member in self.log.membership_at(index - 1).members() {
                self.tell_if_removed(
                    context,
                    Address { node: member.node, replica: member.replica },
                );
            }
        }
    }

    /// Asks the host to delete this replica, whose removal has committed. From here on it follows
    /// no leader. If a leader gave it a new id before the deletion, the tombstone would record that
    /// id and bar a current member.
    pub(super) fn leave(&mut self, context: &mut Context) {
        if !std::mem::replace(&mut self.removed, true) {
            self.lose_leader(context);
            context.emit(self.id, Event::Removed);
        }
    }

    /// Tells `replica` that it has been removed, if the committed membership proves that. Returns
    /// whether it does.
    pub(super) fn tell_if_removed(&self, context: &mut Context, replica: Address) -> bool {
        let (index, membership) = self.log.membership_entry_at(self.committed);
        let is_removed = membership.has_dropped(replica.node, replica.replica);
        if is_removed {
            self.send_committed_terms(context, replica);
            let notice = Body::Removed { membership: Arc::clone(membership), index: *index };
            self.sender().send(context, replica, notice);
        }
        is_removed
    }

    /// Handles a notice of this replica's removal.
    ///
    /// Leaving deletes data, so the replica checks the proof itself. The membership must have
    /// dropped this replica, and must come after all that this replica knows to be committed. A
    /// founding membership, at index 1, has dropped nobody: one that omits this replica belongs to
    /// another founding.
    pub(super) fn on_removed(
        &mut self,
        context: &mut Context,
        membership: &Membership,
        index: Index,
    ) {
        if membership.has_dropped(context.node, self.replica)
            && index > self.committed.max(Index(1))
        {
            self.leave(context);
        }
    }
}

impl Change {
    /// Whether the joint membership could commit at once: every new voter has caught up, and so has
    /// a quorum. Entering it any sooner could stop the group from committing. Fails once a new
    /// voter has failed to catch up, or so many voters have that no quorum is left.
    fn is_ready(
        &mut self,
        context: &mut Context,
        sender: Sender,
        leadership: &Leadership,
        joint: &Membership,
        goal: Goal,
    ) -> Result<bool, Failure> {
        let mut verdicts = Vec::new();
        for member in joint.members().iter().filter(|member| member.votes()) {
            let Some(follower) = leadership.progress(member.node) else {
                continue;
            };
            let at =
                self.catching_up.iter().position(|(node, _)| *node == member.node).unwrap_or_else(
                    || {
                        let catch_up = CatchUp::new(goal, !member.outgoing_voter, context.now);
                        self.catching_up.push((member.node, catch_up));
                        self.catching_up.len() - 1
                    },
                );
            verdicts.push((member, self.catching_up[at].1.judge(context, sender, follower, goal)));
        }
        let is_enough = |is_good: fn(Verdict) -> bool| {
            let is_bad = |node| {
                verdicts.iter().any(|(member, verdict)| member.node == node && !is_good(*verdict))
            };
            let newcomers_are_good =
                verdicts.iter().all(|(member, verdict)| member.outgoing_voter || is_good(*verdict));
            newcomers_are_good && joint.agreed(|node| !is_bad(node))
        };
        let failed = verdicts.iter().filter(|(_, verdict)| *verdict == Verdict::Failed);
        match failed.min_by_key(|(member, _)| member.outgoing_voter) {
            Some((member, _)) if !is_enough(|verdict| verdict != Verdict::Failed) => {
                Err(Failure::NotCaughtUp(member.node))
            }
            _ => Ok(is_enough(|verdict| verdict == Verdict::CaughtUp)),
        }
    }
}
