//! The simulated state machine: it counts writes, and answers each with its number.

use std::time::Duration;

use bytes::Bytes;
use consensus::{Admission, Command, Elapsed, Entry, Index, Payload, Receipt, RequestTable};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A state machine's state. Replicas that have applied the same index must have equal states.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct State {
    pub(crate) applied: Index,
    pub(crate) writes: u64,
    /// When the lease that is held ends.
    pub(crate) wake: Option<Elapsed>,
    /// A hash of every write so far, in order.
    hash: u64,
}

/// One write in this many takes a lease, in the runs that have leases.
const WRITES_PER_LEASE: u64 = 4;

/// A stored copy of a state machine, in a snapshot or an on-disk store.
#[derive(Clone, Debug, Default)]
pub(super) struct Image {
    pub(super) state: State,
    receipts: Vec<Receipt>,
}

impl Image {
    /// The first state that founders come with, in the runs that have one.
    pub(super) fn first() -> Self {
        Self { state: State { applied: Index(1), ..State::default() }, receipts: Vec::new() }
    }
}

/// A command's number among the writes of its group.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reply {
    pub(super) number: u64,
    pub(super) is_repeat: bool,
}

/// A running state machine, with the request table that makes repeated commands harmless.
#[derive(Debug, Default)]
pub(super) struct Machine {
    pub(super) state: State,
    requests: RequestTable,
}

impl Machine {
    pub(super) fn from_image(image: &Image) -> Self {
        Self { state: image.state, requests: image.receipts.iter().cloned().collect() }
    }

    pub(super) fn image(&self) -> Image {
        Image { state: self.state, receipts: self.requests.receipts().cloned().collect() }
    }

    pub(super) fn apply(
        &mut self,
        index: Index,
        entry: &Entry,
        lease: Option<Duration>,
    ) -> Option<Reply> {
        assert_eq!(index, self.state.applied + 1, "entries are applied in order, once each");
        self.state.applied = index;
        match &entry.payload {
            Payload::Command(command) => {
                self.requests.expire(entry.clock, command.time, drop);
                let reply = self.execute(index, entry.clock, command);
                if let Some(lease) = lease.filter(|_| reply.number.is_multiple_of(WRITES_PER_LEASE))
                {
                    self.state.wake = Some(Elapsed(entry.clock.0 + lease.as_millis() as u64));
                }
                Some(reply)
            }
            Payload::Tick(time) => {
                self.requests.expire(entry.clock, *time, drop);
                self.state.wake.take_if(|wake| *wake <= entry.clock);
                None
            }
            Payload::Membership(_) => None,
        }
    }

    fn execute(&mut self, index: Index, clock: Elapsed, command: &Command) -> Reply {
        match self.requests.admit(clock, command) {
            Admission::Fresh => {
                self.state.writes += 1;
                self.state.hash = xxh3_64_with_seed(&command.data, self.state.hash);
                let reply = Bytes::copy_from_slice(&self.state.writes.to_le_bytes());
                if let Some(receipt) = Receipt::of(command, index, clock, &reply) {
                    self.requests.record(receipt);
                }
                Reply { number: self.state.writes, is_repeat: false }
            }
            Admission::Repeat(reply) => Reply { number: leading_number(&reply), is_repeat: true },
            refusal => panic!("no client reuses an id or fills the table, but: {refusal:?}"),
        }
    }
}

pub(super) fn leading_number(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*bytes.first_chunk().expect("the bytes start with a number"))
}
