//! A handle to one volume, and how its requests are made and sent. The calls are in `keys.rs`, `many.rs` and
//! `coordination.rs`, and in the crate's `lease.rs` and `watch.rs`.

mod coordination;
mod keys;
mod many;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, request};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use raftstore_api::Effect;
use raftstore_api::data::{CommonParameters, VolumeSummary};
use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use crate::batching::Batcher;
use crate::retry::Retry;
use crate::router::Target;
use crate::transport::Patience;
use crate::{Error, Options, Reply, query};
pub use keys::{Condition, Fetched, Versioned, WriteOptions};
pub(crate) use many::results;

/// The bytes of a key that are escaped in a path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
/// A node's default `timeout_ms`.
const NODE_TIMEOUT: Duration = Duration::from_secs(5);
/// A node that has not answered this long after its `timeout_ms`, or half that time again, is given up.
const LATENESS: Duration = Duration::from_secs(1);
/// A request's body gets a second more for every so many bytes.
const SLOWEST_BYTES: usize = 256 << 10;

/// The keys, locks and sequences of one volume. [`Client::volume`](crate::Client::volume) makes one.
#[derive(Clone)]
pub struct Volume {
    pub(crate) batcher: Arc<Batcher>,
    pub(crate) common: CommonParameters,
    pub(crate) is_direct: bool,
}

impl Volume {
    pub(crate) fn new(batcher: Arc<Batcher>) -> Self {
        Self { batcher, common: CommonParameters::default(), is_direct: false }
    }

    /// The same volume, with a timeout or a consistency for all its requests.
    pub fn with(self, common: CommonParameters) -> Self {
        Self { common, ..self }
    }

    /// The same volume, where each call is one request to the first of the client's nodes that can take it.
    /// Nothing is routed, joined, retried or resumed, and a write has an idempotency key only if it is given one.
    pub fn direct(self) -> Self {
        Self { is_direct: true, ..self }
    }

    /// The volume's capacity, usage and routes.
    pub async fn summary(&self) -> Result<VolumeSummary, Error> {
        self.fetch(&Target::Any, self.head(Method::GET, "", &())?).await
    }

    pub(crate) fn options(&self) -> &Options {
        &self.batcher.router.client.transport.options
    }

    pub(crate) fn retry(&self) -> Retry {
        Retry::new(if self.is_direct { Duration::ZERO } else { self.options().retry_for })
    }

    /// The time that a node is given. Unless the user has set it, it ends before the client's own patience.
    fn timeout_ms(&self) -> Option<u64> {
        let shorter =
            Some(self.options().timeout * 2 / 3).filter(|it| *it < NODE_TIMEOUT && !self.is_direct);
        self.common.timeout_ms.or(shorter.map(milliseconds))
    }

    /// How long one node may take before the next is tried.
    pub(crate) fn limit(&self) -> Duration {
        let time = self.timeout_ms().map_or(NODE_TIMEOUT, Duration::from_millis);
        time + LATENESS.min(time / 2)
    }

    /// Begins a request to a path under the volume's.
    pub(crate) fn head(
        &self,
        method: Method,
        path: &str,
        parameters: &impl Serialize,
    ) -> Result<request::Builder, Error> {
        let common = CommonParameters { timeout_ms: self.timeout_ms(), ..self.common };
        let (volume, [own, common]) =
            (&self.batcher.router.volume, [query(parameters)?, query(&common)?]);
        Ok(Request::builder()
            .method(method)
            .uri(format!("/v1/volumes/{volume}{path}?{own}&{common}")))
    }

    /// Gives a write its idempotency key: the caller's, or else a random one unless the volume is direct.
    pub(crate) fn once(&self, head: request::Builder, key: Option<String>) -> request::Builder {
        let key = key.or_else(|| (!self.is_direct).then(|| Uuid::new_v4().to_string()));
        key.into_iter().fold(head, |head, key| head.header("idempotency-key", key))
    }

    /// Sends a request until it is answered. Unless the volume is direct, it must be safe to repeat.
    pub(crate) async fn send(
        &self,
        target: &Target,
        effect: Effect,
        request: &Request<Bytes>,
    ) -> Result<Reply, Error> {
        let mut retry = self.retry();
        loop {
            match self.attempt(target, effect, request).await {
                Err(error) => retry.after(error).await?,
                reply => return reply,
            }
        }
    }

    /// Makes one try at a request.
    pub(crate) async fn attempt(
        &self,
        target: &Target,
        effect: Effect,
        request: &Request<Bytes>,
    ) -> Result<Reply, Error> {
        let router = &self.batcher.router;
        if self.is_direct {
            return router.client.send(effect, request).await;
        }
        let upload = Duration::from_secs((request.body().len() / SLOWEST_BYTES) as u64);
        let patience = Patience::Brief((self.limit() + upload).min(self.options().timeout));
        router.attempt(&router.pick(target)?, (effect, request), patience).await
    }

    /// Reads some JSON.
    pub(crate) async fn fetch<T: DeserializeOwned>(
        &self,
        target: &Target,
        head: request::Builder,
    ) -> Result<T, Error> {
        parse(
            Effect::Read,
            &self.send(target, Effect::Read, &with_body(head, Bytes::new())?).await?,
        )
    }

    pub(crate) fn target(&self, key: &str) -> Target {
        if self.is_direct { Target::Any } else { self.batcher.router.target(key) }
    }
}

/// The path of a key, a lock or a sequence under its volume's.
pub(crate) fn path(kind: &str, name: &str) -> String {
    format!("/{kind}/{}", utf8_percent_encode(name, ESCAPED))
}

pub(crate) fn with_body(
    head: request::Builder,
    body: impl Into<Bytes>,
) -> Result<Request<Bytes>, Error> {
    head.body(body.into()).map_err(Error::invalid)
}

pub(crate) fn with_json(
    head: request::Builder,
    body: &impl Serialize,
) -> Result<Request<Bytes>, Error> {
    with_body(head, serde_json::to_vec(body).map_err(Error::invalid)?)
}

pub(crate) fn parse<T: DeserializeOwned>(effect: Effect, reply: &Reply) -> Result<T, Error> {
    serde_json::from_slice(reply.body())
        .map_err(|cause| Error::in_doubt(effect, format!("the answer is not a master's: {cause}")))
}

/// A time in milliseconds, rounded up so that nothing ends early.
pub(crate) fn milliseconds(time: Duration) -> u64 {
    time.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}
