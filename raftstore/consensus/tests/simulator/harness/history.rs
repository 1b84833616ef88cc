//! What clients asked and were told, and the checks that they were told the truth.
//!
//! Each write gets a unique number in its group, and a read returns the latest number, so the order of
//! all operations is known and needs no search. That order is a linearization exactly if it agrees with
//! real time. So each operation notes its *floor*, the highest number that any client had been given
//! when it began. A write must get a number above its floor, and a read must return at least its floor.
//!
//! A write may be in the log once for each attempt that was not refused as "not applied", and no more.

use std::collections::BTreeMap;

use consensus::host::Refusal;
use consensus::{
    Command, Failure, Index, MemberChange, MemberType, Membership, NodeId, PartitionId, Proposal,
    Ticket,
};
use rustc_hash::FxHashMap;

use super::Path;
use super::calls::Outcome;
use super::machine::{Reply, leading_number};
use super::world::{Incarnation, World};

/// One write by a client, however many times it is tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Operation(usize);

impl Operation {
    pub(super) fn of(command: &Command) -> Self {
        Self(leading_number(&command.data) as usize)
    }
}

/// What is known of one write, over all its attempts.
#[derive(Debug)]
pub(super) struct Attempted {
    pub(super) group: PartitionId,
    pub(super) proposal: Proposal,
    /// The highest number that any client knew when the write began.
    floor: u64,
    /// The write's number, once some replica has applied it.
    number: Option<u64>,
    /// How many attempts may have reached a log, and the indexes at which it has been applied.
    pub(super) attempts: usize,
    indexes: Vec<Index>,
    pub(super) is_acknowledged: bool,
}

/// A client's request, with what is needed to check its answer.
#[derive(Debug)]
pub(super) enum Request {
    /// A write, with the process that it went through if that process promises to keep it in order.
    Write(Operation, Option<Incarnation>),
    Read {
        floor: u64,
    },
    /// A membership change, with the position in the oracle's list of the last membership that had
    /// committed when it began.
    Change(Vec<MemberChange>, usize),
    Transfer(NodeId),
}

/// The record of all clients' requests in one run.
#[derive(Debug, Default)]
pub(super) struct History {
    writes: Vec<Attempted>,
    /// The highest number that any client has been given, in each group.
    floors: FxHashMap<PartitionId, u64>,
    /// The numbers of the writes that each process has acknowledged, in the order of their calls.
    sequences: FxHashMap<(Incarnation, PartitionId), BTreeMap<Ticket, u64>>,
    /// The tickets that have not finished, with the node that holds each.
    pub(super) open: BTreeMap<Ticket, (NodeId, PartitionId, Request)>,
    pub(super) finished: FxHashMap<Ticket, Result<(), Refusal>>,
}

impl History {
    pub(super) fn floor(&self, group: PartitionId) -> u64 {
        self.floors.get(&group).copied().unwrap_or(0)
    }

    pub(super) fn write(&self, operation: Operation) -> &Attempted {
        &self.writes[operation.0]
    }

    pub(super) fn begin_write(
        &mut self,
        group: PartitionId,
        has_id: bool,
        padding: usize,
    ) -> Operation {
        let serial = self.writes.len();
        let mut data = (serial as u64).to_le_bytes().to_vec();
        data.resize(data.len() + padding, 0);
        let request = has_id.then(|| consensus::RequestId::from(serial as u128));
        self.writes.push(Attempted {
            group,
            proposal: Proposal { label: request.map(Into::into), data: data.into() },
            floor: self.floor(group),
            number: None,
            attempts: 0,
            indexes: Vec::new(),
            is_acknowledged: false,
        });
        Operation(serial)
    }

    pub(super) fn begin(
        &mut self,
        ticket: Ticket,
        node: NodeId,
        group: PartitionId,
        request: Request,
    ) {
        if let Request::Write(operation, _) = request {
            self.writes[operation.0].attempts += 1;
        }
        self.open.insert(ticket, (node, group, request));
    }

    /// Checks an attempt at `operation` that some replica has applied at `index`.
    pub(super) fn applied(&mut self, operation: Operation, index: Index, reply: Reply) {
        let write = &mut self.writes[operation.0];
        let first = *write.number.get_or_insert(reply.number);
        assert_eq!(reply.number, first, "{operation:?} was applied twice");
        assert!(first > write.floor, "{operation:?} took effect before it began");
        if !write.indexes.contains(&index) {
            write.indexes.push(index);
        }
        self.check_attempts(operation);
    }

    fn check_attempts(&self, operation: Operation) {
        let write = self.write(operation);
        assert!(
            write.indexes.len() <= write.attempts,
            "{operation:?} was applied though it was refused, or was sent twice"
        );
    }

    /// Checks that the writes through one process were applied in the order of their calls.
    fn check_order(
        &mut self,
        incarnation: Incarnation,
        group: PartitionId,
        ticket: Ticket,
        number: u64,
    ) {
        let sequence = self.sequences.entry((incarnation, group)).or_default();
        let is_in_order = sequence.range(..ticket).next_back().is_none_or(|(_, it)| *it < number)
            && sequence.range(ticket..).next().is_none_or(|(_, it)| *it > number);
        assert!(is_in_order, "writes through one node were applied out of order");
        sequence.insert(ticket, number);
    }

    /// Notes that a client has been given `number`, which raises the floor for all later operations.
    fn reveal(&mut self, group: PartitionId, number: u64) {
        let floor = self.floors.entry(group).or_default();
        *floor = number.max(*floor);
    }
}

impl World {
    /// Ends a client's request, and checks that its answer is true.
    pub(super) fn conclude(&mut self, ticket: Ticket, outcome: Outcome) {
        let (node, group, request) = self.history.open.remove(&ticket).expect("the ticket is open");
        trace!(self, "node {node} group {group} ends {ticket:?} as {outcome:?}");
        let result = match &outcome {
            Outcome::Refused(refusal) => Err(refusal.clone()),
            Outcome::Redirected(_) => Err(Refusal::Failed(Failure::NotLeader)),
            _ => Ok(()),
        };
        self.history.finished.insert(ticket, result.clone());
        self.coverage.note_many(Path::Overloaded, (result == Err(Refusal::Overloaded)).into());
        self.coverage.note_many(Path::FullDisk, (result == Err(Refusal::DiskFull)).into());
        if !self.judges(node, group) {
            return;
        }
        match (request, outcome) {
            (Request::Write(asked, incarnation), Outcome::Applied(operation, number)) => {
                assert_eq!(asked, operation, "a client got another's reply");
                self.coverage.note(Path::Acknowledgement);
                self.history.writes[operation.0].is_acknowledged = true;
                self.history.reveal(group, number);
                incarnation.into_iter().for_each(|incarnation| {
                    self.history.check_order(incarnation, group, ticket, number)
                });
            }
            (Request::Write(..), Outcome::Refused(Refusal::OutcomeUnknown)) => {
                self.coverage.note(Path::UnknownOutcome)
            }
            (Request::Write(operation, _), Outcome::Refused(_) | Outcome::Redirected(_)) => {
                self.coverage.note(Path::NotApplied);
                self.history.writes[operation.0].attempts -= 1;
                self.history.check_attempts(operation);
            }
            (_, Outcome::Refused(_) | Outcome::Redirected(_)) => {
                self.coverage.note(Path::FailedTicket)
            }
            (Request::Read { floor }, Outcome::Read(number)) => {
                assert!(
                    number >= floor,
                    "stale read of group {group}: write {number}, after {floor} was seen"
                );
                self.history.reveal(group, number);
            }
            (Request::Change(changes, since), Outcome::Done) => {
                self.coverage.note(Path::Change);
                let mut meanwhile = self.oracle(group).memberships[since..].iter();
                let was_true =
                    meanwhile.any(|it| changes.iter().all(|change| is_in_force(it, *change)));
                assert!(was_true, "{changes:?} was never in force while it was asked for");
            }
            (Request::Transfer(to), Outcome::Done) => {
                self.coverage.note(Path::Transfer);
                assert!(self.oracle(group).has_led(to), "a transfer reported another's win");
            }
            (request, outcome) => panic!("{request:?} cannot end as {outcome:?}"),
        }
    }
}

fn is_in_force(membership: &Membership, change: MemberChange) -> bool {
    let kind = membership.member(change.node()).map_or(MemberType::Inactive, |member| member.kind);
    match change {
        MemberChange::Add(_, wanted) => kind == wanted,
        MemberChange::Promote(_) => kind == MemberType::Active,
        MemberChange::Demote(_) => kind != MemberType::Active,
        _ => kind == MemberType::Inactive,
    }
}
