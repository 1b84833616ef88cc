//! Makes a write with an `Idempotency-Key` apply once, however often it is sent.
//!
//! Each command of the request gets a request id that is derived from the client's key. A partition
//! remembers only its own ids, so it would not notice a key that is reused for other partitions. The
//! request is therefore first *claimed*: its hash is submitted to the partition that owns a point which
//! the key hashes to.
//!
//! On a full volume a repeat must get its first answer, and any other write must be refused. Only the
//! partition can tell the two apart. So a *refusal*, which is a claim with another hash, is submitted
//! under the request's first id. If a different command has that id already, the request may be a
//! repeat, and goes on. If not, the refusal becomes the request's first answer.
//!
//! The hashes are a stored format: a change would let a repeat apply again across an upgrade.

use raftstore::{Bytes, RequestId};
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use super::routing::Destination;
use super::{Call, RouteError};
use crate::state::kv::{Action, KeyedRequest, Write};
use crate::state::metadata::Volume;

/// Makes the hash of a request's refusal differ from that of its claim.
const REFUSAL_SEED: u64 = 1;

/// A client's `Idempotency-Key`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IdempotencyKey {
    hash: u128,
    /// The client has promised not to use the key for another request, so it is not claimed.
    pub(crate) is_unique: bool,
}

/// Which of a request's commands to one partition this is. Each step has its own request id.
#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Claim,
    Write(u32),
}

impl IdempotencyKey {
    pub(crate) fn new(text: &[u8]) -> Self {
        Self { hash: xxh3_128(text), is_unique: false }
    }

    pub(super) fn request_id(self, step: Step) -> RequestId {
        let offset = match step {
            Step::Claim => 0,
            Step::Write(number) => 1 + u128::from(number),
        };
        RequestId(self.hash.wrapping_add(offset).to_be_bytes())
    }

    /// Names the batch that has this key, and these bytes as one command.
    pub(super) fn with(self, request: &[u8]) -> KeyedRequest {
        KeyedRequest { id: self.request_id(Step::Write(0)), hash: xxh3_128(request).to_be_bytes() }
    }

    /// The point at which requests with this key are claimed. It depends only on how the volume was created.
    fn point(self, volume: &Volume) -> String {
        volume.settings.shape.layout.point_for(self.hash, volume.initial.partitions)
    }
}

impl Call<'_> {
    fn claimed_key(&self) -> Option<IdempotencyKey> {
        self.options.idempotency.filter(|key| !key.is_unique)
    }
    /// Decides whether a write may go ahead, and claims its idempotency key if it has one. It fails if
    /// the key was used with a different request, or if the write `lacks_room` and is not a repeat.
    pub(super) async fn admit(
        &self,
        request: impl Fn() -> Bytes,
        lacks_room: bool,
    ) -> Result<(), RouteError> {
        let Some(key) = self.claimed_key() else {
            return if lacks_room { Err(RouteError::VolumeFull) } else { Ok(()) };
        };
        if lacks_room {
            match self.claim(key, xxh3_128_with_seed(&request(), REFUSAL_SEED)).await {
                Err(RouteError::KeyReused) => {}
                refused => return refused.and(Err(RouteError::VolumeFull)),
            }
        }
        self.claim(key, xxh3_128(&request())).await
    }

    /// Finds the error for a request whose key is taken. The key may belong to another request, or to
    /// the refusal that this request got when the volume was full.
    pub(super) async fn explain_reuse(&self, request: Bytes) -> RouteError {
        let Some(key) = self.claimed_key() else { return RouteError::KeyReused };
        let refused = self.claim(key, xxh3_128_with_seed(&request, REFUSAL_SEED)).await;
        refused.err().unwrap_or(RouteError::VolumeWasFull)
    }

    /// Ties the request's first id to `hash`. It fails with `KeyReused` if a different command has that
    /// id.
    async fn claim(&self, key: IdempotencyKey, hash: u128) -> Result<(), RouteError> {
        let (point, hash) = (&key.point(&self.volume), hash.to_be_bytes());
        let submit = |claim| {
            Box::pin(self.submit(Destination::Point(point), Write::encode(claim), Step::Claim))
        };
        let reply = match submit(Action::Claim { point, hash }).await {
            // The id may be that of a receipt from before the upgrade, which knows only the command of that time.
            Err(RouteError::KeyReused) => submit(Action::ClaimV1(hash)).await,
            reply => reply,
        };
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
        let layout = crate::state::kv::Layout::Hash;
        assert_eq!(layout.slot_at(layout.point_for(key.hash, 256).as_bytes(), 256), 0x1f);
    }
}
