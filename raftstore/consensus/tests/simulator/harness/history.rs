//! What clients asked and were told, and the check that it is linearizable.
//!
//! Each write gets a unique number in its group, and a read returns the latest number, so the order
//! of all operations is known. It is a linearization exactly if it agrees with real time: whatever
//! begins after a number was given to any client comes after that number.

use std::collections::BTreeMap;

use consensus::{Command, Failure, MemberChange, NodeId, PartitionId, Ticket, Timestamp};
use rustc_hash::FxHashMap;

use super::machine::{Reply, leading_number};

/// One write by a client, however many times it is tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Operation(usize);

impl Operation {
    pub(super) fn of(command: &Command) -> Self {
        Self(leading_number(&command.data) as usize)
    }
}

#[derive(Debug)]
pub(super) struct Attempted {
    pub(super) group: PartitionId,
    pub(super) command: Command,
    /// The highest number that any client knew when this began.
    floor: u64,
    /// Its number, once some replica has applied it.
    number: Option<u64>,
    pub(super) is_acknowledged: bool,
}

#[derive(Debug)]
pub(super) enum Request {
    Read {
        floor: u64,
    },
    /// With the place, among the committed memberships, of the one that was in force when it began.
    Change(Vec<MemberChange>, usize),
    Transfer(Option<NodeId>),
}

#[derive(Debug, Default)]
pub(super) struct History {
    writes: Vec<Attempted>,
    floors: FxHashMap<PartitionId, u64>,
    /// The tickets that have not finished, with the node that holds each.
    pub(super) open: BTreeMap<Ticket, (NodeId, Request)>,
    pub(super) finished: FxHashMap<Ticket, Result<(), Failure>>,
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
        time: Timestamp,
        has_id: bool,
        padding: usize,
    ) -> Operation {
        let serial = self.writes.len();
        let mut data = (serial as u64).to_le_bytes().to_vec();
        data.resize(data.len() + padding, 0);
        let request = has_id.then(|| (serial as u128).into());
        self.writes.push(Attempted {
            group,
            command: Command { time, request, data: data.into() },
            floor: self.floor(group),
            number: None,
            is_acknowledged: false,
        });
        Operation(serial)
    }

    /// Some replica has applied an attempt at `operation`.
    pub(super) fn applied(&mut self, operation: Operation, reply: Reply) {
        let write = &mut self.writes[operation.0];
        let first = *write.number.get_or_insert(reply.number);
        assert_eq!(reply.number, first, "{operation:?} was applied twice");
        assert!(first > write.floor, "{operation:?} took effect before it began");
    }

    pub(super) fn acknowledge(&mut self, operation: Operation, reply: Reply) {
        let write = &mut self.writes[operation.0];
        write.is_acknowledged = true;
        let group = write.group;
        self.reveal(group, reply.number);
    }

    /// A read that began at `floor` has returned `number`.
    pub(super) fn read(&mut self, group: PartitionId, floor: u64, number: u64) {
        assert!(
            number >= floor,
            "stale read of group {group}: write {number}, after {floor} was seen"
        );
        self.reveal(group, number);
    }

    pub(super) fn finish(&mut self, ticket: Ticket, result: Result<(), Failure>) -> Request {
        self.finished.insert(ticket, result);
        let open = self.open.remove(&ticket);
        open.unwrap_or_else(|| panic!("ticket {ticket} finished twice, or after a refusal")).1
    }

    fn reveal(&mut self, group: PartitionId, number: u64) {
        let floor = self.floors.entry(group).or_default();
        *floor = number.max(*floor);
    }
}
