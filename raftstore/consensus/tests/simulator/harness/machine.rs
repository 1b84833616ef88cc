//! The state machine: it counts writes, and answers each with its number.

use bytes::Bytes;
use consensus::{Admission, Command, Entry, Index, Payload, Receipt, RequestTable};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// All that tells two states apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct State {
    pub(crate) applied: Index,
    pub(crate) writes: u64,
    /// A hash of every write so far, in order.
    hash: u64,
}

/// A machine at rest, in a snapshot or a store.
#[derive(Clone, Debug, Default)]
pub(super) struct Image {
    pub(super) state: State,
    receipts: Vec<Receipt>,
}

/// A command's number among the writes of its group.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reply {
    pub(super) number: u64,
    pub(super) is_repeat: bool,
}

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

    pub(super) fn apply(&mut self, index: Index, entry: &Entry) -> Option<Reply> {
        assert_eq!(index, self.state.applied + 1, "entries are applied in order, once each");
        self.state.applied = index;
        match &entry.payload {
            Payload::Command(command) => Some(self.execute(index, command)),
            Payload::Noop | Payload::Membership(_) => None,
        }
    }

    fn execute(&mut self, index: Index, command: &Command) -> Reply {
        match self.requests.admit(command, drop) {
            Admission::Fresh => {
                self.state.writes += 1;
                self.state.hash = xxh3_64_with_seed(&command.data, self.state.hash);
                let reply = Bytes::copy_from_slice(&self.state.writes.to_le_bytes());
                if let Some(receipt) = Receipt::of(command, index, &reply) {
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
