//! Makes a write apply once, however often it is sent.
//!
//! Each command of the request gets a request id that is derived from the client's key. A partition
//! remembers only its own ids, so the request is first *claimed* on the one partition that the key
//! hashes to. That catches a key which is used again for other partitions.
//!
//! The hashes are a stored format: a change would let a repeat apply again across an upgrade.

use raftstore::{Bytes, RequestId};
use xxhash_rust::xxh3::xxh3_128;

use super::{Call, RouteError};
use crate::kv::Action;

#[derive(Clone, Copy, Debug)]
pub(crate) struct IdempotencyKey(u128);

/// Which of a request's commands to one partition this is.
#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Claim,
    Write(u32),
}

impl IdempotencyKey {
    pub(crate) fn new(text: &[u8]) -> Self {
        Self(xxh3_128(text))
    }

    pub(super) fn request_id(self, step: Step) -> RequestId {
        let offset = match step {
            Step::Claim => 0,
            Step::Write(number) => 1 + u128::from(number),
        };
        RequestId(self.0.wrapping_add(offset).to_be_bytes())
    }

    fn slot(self, slots: u32) -> u32 {
        (self.0 % u128::from(slots)) as u32
    }
}

impl Call<'_> {
    /// Fails if the key, if there is one, has been used with a request of other bytes.
    pub(super) async fn claim(&self, request: impl FnOnce() -> Bytes) -> Result<(), RouteError> {
        let partitions = self.volume.partitions();
        // A lone partition sees the whole of every request.
        let Some(key) = self.terms.idempotency.filter(|_| partitions > 1) else {
            return Ok(());
        };
        let claim = self.command(Action::Claim(xxh3_128(&request()).to_be_bytes()));
        let reply = Box::pin(self.submit(key.slot(partitions), claim, Step::Claim)).await;
        reply.map(drop).map_err(RouteError::of_read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hash is that of the reference implementation of XXH3-128, with seed 0.
    #[test]
    fn request_ids_and_the_claims_partition_are_pinned() {
        const HASH: u128 = 0xa96faf705af16834e6c632b61e964e1f;
        let key = IdempotencyKey::new(b"a");
        let ids = [Step::Claim, Step::Write(0), Step::Write(5)].map(|step| key.request_id(step).0);
        assert_eq!(ids, [HASH, HASH + 1, HASH + 6].map(u128::to_be_bytes));
        assert_eq!(key.slot(256), 0x1f);
    }
}
