//! The tests' state machine: a list of numbers, which shows any loss, repeat or change of order.
//!
//! A command is a number and any padding, and its reply is the length of the list. Each machine has a
//! [`Probe`] that outlives it. The probe serves as the machine's disk, records its calls, and can make
//! any of its steps go wrong.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::testkit::wait_until;
use crate::{
    BoxError, Bytes, Command, Error, Index, Member, NodeId, ReceiptChange, RequestId, Snapshot,
    StateMachine, Term,
};

/// How a ledger keeps its state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// In memory, with snapshots that fit in the log's record while the list is short.
    Inline,
    /// In memory, with snapshots that always need a file.
    File,
    OnDisk,
}

/// A point in the state machine's work at which a test can inject a [`Fault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Apply,
    Query,
    Snapshot,
    /// Half of the snapshot has been written.
    WriteOut,
    /// The old state is gone, and the new one has not been read.
    Restore,
    Stage,
    Flush,
}

/// What a trapped step does. `Block` lasts until the probe is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Panic,
    Fail,
    Block,
}

/// A ledger's data.
#[derive(Clone, Debug, Default)]
pub(super) struct State {
    pub(super) numbers: Vec<u64>,
    pub(super) index: Index,
    receipts: BTreeMap<RequestId, Bytes>,
}

/// What a [`Probe`] has stored and seen, and the fault that it is set to inject.
#[derive(Debug, Default)]
pub(super) struct Record {
    /// What an on-disk machine has made durable.
    pub(super) stored: State,
    /// Whether an on-disk machine makes every `stage` durable, without waiting for a flush.
    pub(super) is_eager: bool,
    /// The indexes of the commands that the latest machine was given.
    pub(super) applied: Vec<Index>,
    pub(super) restores: usize,
    pub(super) members: Vec<Vec<Member>>,
    pub(super) leaders: Vec<(Option<NodeId>, Term)>,
    pub(super) fatal: Vec<Error>,
    trap: Option<(Step, Fault)>,
    is_sprung: bool,
    /// Counts kills. Every step of a machine from an earlier incarnation fails.
    incarnation: u64,
}

/// A test's handle on the successive state machines of one replica.
#[derive(Debug, Default)]
pub(super) struct Probe {
    record: Mutex<Record>,
    changed: Condvar,
}

impl Probe {
    pub(super) fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock()
    }

    /// Makes `step` suffer `fault` each time it runs, until the probe is released.
    pub(super) fn trap(&self, step: Step, fault: Fault) {
        let mut record = self.record();
        (record.trap, record.is_sprung) = (Some((step, fault)), false);
    }

    /// Waits until a machine has reached the trapped step.
    pub(super) async fn wait_for_trap(&self) {
        wait_until("the trap is sprung", async || self.record().is_sprung).await;
    }

    pub(super) fn release(&self) {
        self.record().trap = None;
        self.changed.notify_all();
    }

    /// Simulates a crash of the current machine: its later steps fail, and so does one that is blocked.
    pub(super) fn kill(&self) {
        self.record().incarnation += 1;
        self.release();
    }

    /// Lets a machine take `step`, unless that step is trapped or the machine has been killed.
    fn pass(&self, step: Step, incarnation: u64) -> io::Result<MutexGuard<'_, Record>> {
        let mut record = self.record();
        while record.incarnation == incarnation {
            let Some((_, fault)) = record.trap.filter(|(at, _)| *at == step) else {
                return Ok(record);
            };
            record.is_sprung = true;
            match fault {
                Fault::Panic => panic!("trapped in {step:?}"),
                Fault::Fail => return Err(io::Error::other(format!("trapped in {step:?}"))),
                Fault::Block => self.changed.wait(&mut record),
            }
        }
        Err(io::Error::other("the machine was killed"))
    }
}

/// The state machine, which appends each command's number to a list.
pub(super) struct Ledger {
    kind: Kind,
    /// How many bytes pad a snapshot.
    padding: usize,
    state: State,
    probe: Arc<Probe>,
    incarnation: u64,
}

impl Ledger {
    pub(super) fn open(kind: Kind, padding: usize, probe: Arc<Probe>) -> Self {
        let mut record = probe.record();
        record.applied.clear();
        let (state, incarnation) = (record.stored.clone(), record.incarnation);
        drop(record);
        Self { kind, padding, state, probe, incarnation }
    }
}

pub(super) fn command(number: u64) -> Bytes {
    padded(number, 8)
}

pub(super) fn padded(number: u64, bytes: usize) -> Bytes {
    let mut command = vec![0; bytes];
    command[..8].copy_from_slice(&number.to_le_bytes());
    command.into()
}

pub(super) fn numbers(bytes: &[u8]) -> Vec<u64> {
    let chunks = bytes.as_chunks().0.iter();
    chunks.map(|chunk| u64::from_le_bytes(*chunk)).collect()
}

fn encode(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().flat_map(|n| n.to_le_bytes()).collect()
}

impl StateMachine for Ledger {
    fn apply(&mut self, command: &Command) -> Result<Bytes, BoxError> {
        (self.probe.pass(Step::Apply, self.incarnation)?.applied).push(command.index());
        let number = command.data().first_chunk().ok_or("a short command")?;
        self.state.numbers.push(u64::from_le_bytes(*number));
        Ok(encode(&[self.state.numbers.len() as u64]).into())
    }

    /// An empty query returns the list. A query that is a number returns that many bytes.
    fn query(&self, query: &[u8]) -> Result<Bytes, BoxError> {
        drop(self.probe.pass(Step::Query, self.incarnation)?);
        Ok(match query {
            [] => encode(&self.state.numbers).into(),
            length => vec![7; u64::from_le_bytes(length.try_into()?) as usize].into(),
        })
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        drop(self.probe.pass(Step::Snapshot, self.incarnation)?);
        let list = encode(&self.state.numbers);
        if self.kind == Kind::Inline {
            return Ok(list.into());
        }
        let (probe, incarnation, padding) =
            (Arc::clone(&self.probe), self.incarnation, self.padding);
        Ok(Snapshot::stream(move |out| {
            out.write_all(&vec![0; padding])?;
            drop(probe.pass(Step::WriteOut, incarnation)?);
            out.write_all(&list)
        }))
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
        // This restore is as far from atomic as the contract allows: the stored data goes at once, and
        // the old index stays.
        self.probe.record().stored.numbers.clear();
        self.probe.pass(Step::Restore, self.incarnation)?.restores += 1;
        let mut bytes = Vec::new();
        snapshot.read_to_end(&mut bytes)?;
        let padding = if self.kind == Kind::Inline { 0 } else { self.padding };
        self.state = State { numbers: numbers(&bytes[padding..]), ..State::default() };
        Ok(())
    }

    fn on_member_change(&mut self, members: &[Member]) {
        self.probe.record().members.push(members.to_vec());
    }

    fn on_leader_change(&mut self, leader: Option<NodeId>, term: Term) {
        self.probe.record().leaders.push((leader, term));
    }

    fn on_fatal(&mut self, error: &Error) {
        self.probe.record().fatal.push(error.clone());
    }

    fn durable_index(&self) -> Option<Index> {
        (self.kind == Kind::OnDisk).then(|| self.probe.record().stored.index)
    }

    fn stage(&mut self, index: Index, receipts: &[ReceiptChange]) -> Result<(), BoxError> {
        let mut record = self.probe.pass(Step::Stage, self.incarnation)?;
        self.state.index = index;
        for change in receipts {
            match change {
                ReceiptChange::Put(id, bytes) => self.state.receipts.insert(*id, bytes.clone()),
                ReceiptChange::Delete(id) => self.state.receipts.remove(id),
            };
        }
        if record.is_eager {
            record.stored = self.state.clone();
        }
        Ok(())
    }

    fn receipts(&mut self) -> Result<Vec<Bytes>, BoxError> {
        Ok(self.state.receipts.values().cloned().collect())
    }

    fn flush(&mut self) -> Result<(), BoxError> {
        self.probe.pass(Step::Flush, self.incarnation)?.stored = self.state.clone();
        Ok(())
    }

    fn destroy(&mut self) -> Result<(), BoxError> {
        self.state = State::default();
        self.flush()
    }
}
