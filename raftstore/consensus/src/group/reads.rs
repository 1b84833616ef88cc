//! Linearizable reads, by ReadIndex (thesis §6.4).
//!
//! A read must see every write that had committed when it arrived. The leader's commit index covers
//! those on two conditions: the leader has committed an entry of its own term, and a quorum
//! confirms *after* the read arrived that it still leads this group in this term. The read then
//! runs once the state machine has applied that index. A follower asks its leader for the index,
//! and serves the read itself. Reads that arrive together share one numbered *round* of
//! confirmation.
//!
//! The thesis confirms with a round of heartbeats. Our heartbeats are between nodes and show
//! nothing about one group, so the leader asks explicitly. No clock is trusted, so there are no
//! leases (§6.4.1).
//!
//! Bonded voters are asked about many groups at once. At the end of a turn, each of their shards
//! gets one question that lists the groups, and its answer lists those whose bond holds in that
//! term. A replica cuts its bond before it enters a later term, so such a voter had voted for no
//! successor when the read arrived. A successor needs a quorum too, and would have needed one of
//! these voters.

use std::collections::VecDeque;

use super::{Address, Group, Role};
use crate::context::{Context, PeerShard};
use crate::{Body, BondedFollower, Event, Failure, Index, NodeId, Round, Ticket};

/// Who waits for a read index.
#[derive(Clone, Copy, Debug)]
enum Reader {
    /// A caller on this node.
    Local(Ticket),
    /// A follower, which has asked on behalf of this round of its own reads.
    Remote(Address, Round),
}

/// The reads that are under way on a replica. A local read moves from `fresh` to `asked` to
/// `indexed`.
#[derive(Debug, Default)]
pub(super) struct Reads {
    /// The reads that have arrived since the last round began.
    fresh: Vec<Reader>,
    /// The reads that wait for their round to be answered, oldest first.
    asked: VecDeque<(Round, Reader)>,
    /// The reads that have their index, and wait until the log up to it is handed to the state
    /// machine.
    indexed: Vec<(Index, Ticket)>,
    /// The leader waits to hear that this index has been applied here.
    asked_by_leader: Option<Index>,
    /// The next flush is to ask about the latest round again.
    retry: bool,
}

impl Group {
    /// Starts a linearizable read on a leader or a follower. Its ticket finishes when the read may
    /// run.
    pub(crate) fn read(&mut self, ticket: Ticket) -> Result<(), Failure> {
        if self.stalled
            || self.standby.is_some()
            || !matches!(self.role, Role::Leader(_) | Role::Follower(_))
        {
            return Err(Failure::NotLeader);
        }
        self.start_read(ticket);
        Ok(())
    }

    pub(super) fn start_read(&mut self, ticket: Ticket) {
        self.reads.get_or_insert_default().fresh.push(Reader::Local(ticket));
    }

    /// Handles the leader's request to be told once `index`, which is committed, has been applied
    /// here. The request waits for its index just as a read does.
    pub(super) fn on_ask_applied(&mut self, index: Index) {
        if matches!(self.role, Role::Follower(_)) && self.standby.is_none() {
            self.reads.get_or_insert_default().asked_by_leader = Some(index);
            self.learn_commit(index);
        }
    }

    /// Handles a follower's request for a read index. The leader confirms it like a read of its
    /// own.
    pub(super) fn on_read_index(&mut self, from: Address, round: Round) {
        if matches!(self.role, Role::Leader(_)) {
            self.reads.get_or_insert_default().fresh.push(Reader::Remote(from, round));
        }
    }

    /// Confirms a round of the leader's reads. [`Group::receive`] has checked that the terms are
    /// equal, so this replica has voted in no later one.
    pub(super) fn on_confirm(&mut self, context: &mut Context, from: Address, round: Round) {
        self.sender().send(context, from, Body::Confirmed(round));
    }

    pub(super) fn on_confirmed(&mut self, from: Address, round: Round) {
        if let Role::Leader(leadership) = &mut self.role
            && let Some(follower) = leadership.replica(from)
        {
            follower.confirmed = follower.confirmed.max(round);
        }
    }

    /// Whether this replica is bonded to the leader on `node`, under the id and in the term asked about.
    pub(crate) fn is_bonded_as(&self, node: NodeId, asked: BondedFollower) -> bool {
        (self.replica, self.term) == (asked.replica, asked.term)
            && matches!(&self.role, Role::Follower(it) if it.leader.node == node && it.bond.holds())
    }

    /// Counts one entry of a shard's answer: the follower on `node` was still bonded after the
    /// reads up to `round` had arrived.
    pub(crate) fn on_bond_confirmed(&mut self, node: NodeId, bonded: BondedFollower, round: Round) {
        let from = Address { node, replica: bonded.replica };
        let is_bonded = matches!(&self.role, Role::Leader(leadership)
            if leadership.progress(node).is_some_and(|follower| follower.bond.holds()));
        if is_bonded && bonded.term == self.term {
            self.on_confirmed(from, round);
        }
    }

    /// Whether a read waits for more entries to reach the state machine.
    pub(super) fn awaits_entries(&self) -> bool {
        self.reads.as_ref().is_some_and(|reads| !reads.indexed.is_empty())
    }

    /// Whether a follower's read waits for this leader's commit index.
    pub(crate) fn has_remote_reads(&self) -> bool {
        let is_remote = |(_, reader): &(Round, Reader)| matches!(reader, Reader::Remote(..));
        self.reads.as_ref().is_some_and(|reads| reads.asked.iter().any(is_remote))
    }

    /// Gives the leader's `index` to this follower's reads up to `round`.
    pub(super) fn on_read_index_reply(&mut self, round: Round, index: Index) {
        let (Role::Follower(_), Some(reads)) = (&self.role, &mut self.reads) else {
            return;
        };
        // The answer covers earlier rounds too. But it counts only if this replica is waiting for
        // that very round, since nothing else proves that the answer is younger than the reads.
        if reads.asked.iter().any(|(asked, _)| *asked == round) {
            while let Some((_, reader)) = reads.asked.pop_front_if(|(asked, _)| *asked <= round) {
                if let Reader::Local(ticket) = reader {
                    reads.indexed.push((index, ticket));
                }
            }
            self.learn_commit(index);
        }
    }

    /// Starts one round for all the reads that have arrived since the last flush. On a leader, it
    /// also gives the commit index to the reads whose round a quorum has confirmed.
    pub(super) fn drive_reads(&mut self, context: &mut Context) {
        let sender = self.sender();
        let Some(reads) = &mut self.reads else {
            return;
        };
        let must_ask = std::mem::take(&mut reads.retry) || !reads.fresh.is_empty();
        if !reads.fresh.is_empty() {
            let round = context.next_round();
            reads.asked.extend(reads.fresh.drain(..).map(|reader| (round, reader)));
        }
        let Some(&(latest, _)) = reads.asked.back() else {
            return;
        };
        match &self.role {
            Role::Follower(following) if must_ask => {
                sender.send(context, following.leader, Body::ReadIndex(latest))
            }
            Role::Leader(leadership) => {
                let membership = self.log.membership();
                let voters = leadership.followers.iter().filter(|follower| {
                    must_ask
                        && membership.member(follower.address.node).is_some_and(|it| it.votes())
                });
                for voter in voters {
                    let Address { node, replica } = voter.address;
                    match voter.worker.filter(|_| voter.bond.holds()) {
                        Some(worker) => {
                            let asked = context.questions.entry(PeerShard { node, worker });
                            asked.or_default().push(BondedFollower {
                                group: self.id,
                                replica,
                                term: self.term,
                            });
                        }
                        None => sender.send(context, voter.address, Body::Confirm(latest)),
                    }
                }
                // Until an entry of this term commits, the commit index may lack writes that an
                // earlier leader has acknowledged.
                if !leadership.is_established(self.committed) {
                    return;
                }
                let confirmed = membership.agreed(|node| {
                    leadership.progress(node).map_or(latest, |voter| voter.confirmed)
                });
                while let Some((_, reader)) =
                    reads.asked.pop_front_if(|(round, _)| *round <= confirmed)
                {
                    match reader {
                        Reader::Local(ticket) => reads.indexed.push((self.committed, ticket)),
                        Reader::Remote(to, round) => {
                            sender.send(context, to, Body::ReadIndexReply(round, self.committed))
                        }
                    }
                }
            }
            _ => {}
        }
    }

    /// Finishes the reads whose index has been handed to the state machine. The host queues each
    /// read behind those entries, so it runs after they are applied.
    pub(super) fn release_reads(&mut self, context: &mut Context) {
        let Some(reads) = &mut self.reads else {
            return;
        };
        for (_, ticket) in reads.indexed.extract_if(.., |(index, _)| *index <= self.apply.handed) {
            context.finish(self.id, ticket, Ok(()));
        }
        if let Some(index) = reads.asked_by_leader.take_if(|index| *index <= self.apply.handed) {
            context.emit(self.id, Event::AwaitApply(index));
        }
        if reads.asked.is_empty() && reads.indexed.is_empty() && reads.asked_by_leader.is_none() {
            self.reads = None;
        }
    }

    pub(crate) fn retry_reads(&mut self) {
        if let Some(reads) = &mut self.reads {
            reads.retry = true;
        }
    }

    /// Ends every local read with [`Failure::NotLeader`], after which the host may try it again.
    /// Followers' requests are dropped with no answer.
    pub(super) fn fail_reads(&mut self, context: &mut Context) {
        let Some(reads) = self.reads.take() else {
            return;
        };
        let unanswered = reads.asked.into_iter().map(|(_, reader)| reader).chain(reads.fresh);
        let indexed = reads.indexed.into_iter().map(|(_, ticket)| Reader::Local(ticket));
        for reader in indexed.chain(unanswered) {
            if let Reader::Local(ticket) = reader {
                context.finish(self.id, ticket, Err(Failure::NotLeader));
            }
        }
    }
}
