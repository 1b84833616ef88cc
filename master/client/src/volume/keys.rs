//! The calls on one key.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ETAG, IF_MATCH, IF_NONE_MATCH};
use http::{Method, StatusCode, request};
use raftstore_api::Effect;
use raftstore_api::ErrorKind::{NoKey, TooLarge};
use raftstore_api::data::{Base64, BatchOperation, BatchRequest, BatchResult, PutParameters, Verb};
use raftstore_api::limits::{MAX_KEY_BYTES, TTL_MS};

use super::{Volume, milliseconds, path, with_body};
use crate::error::{judge_result, unless};
use crate::{Error, Reply};

/// A larger value goes in a request of its own, which spares it base64.
const MAX_JOINED_BYTES: usize = 16 << 10;

/// A key's value, and the version that its last write gave it.
#[derive(Clone, Debug, PartialEq)]
pub struct Versioned {
    /// The value.
    pub value: Bytes,
    /// The version, which grows with each write of the key.
    pub version: u64,
    /// About how long it is until the key expires, if it does.
    pub ttl: Option<Duration>,
}

/// What [`Volume::get_if_changed`] has found.
#[derive(Clone, Debug, PartialEq)]
pub enum Fetched {
    /// The key has the version that was named.
    Unchanged,
    /// The key has another version.
    Changed(Versioned),
    /// The key does not exist.
    Absent,
}

/// What must be true of a key for a write to be made. Otherwise the write is refused with
/// [`PreconditionFailed`](raftstore_api::ErrorKind::PreconditionFailed).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Condition {
    /// Nothing.
    #[default]
    Always,
    /// The key does not exist.
    Absent,
    /// The key has this version.
    Version(u64),
}

/// What a put or a delete asks for besides its key.
#[derive(Clone, Debug, Default)]
pub struct WriteOptions {
    /// What must be true of the key.
    pub condition: Condition,
    /// For a put: the key is deleted after this time. Without it, the key never expires.
    pub ttl: Option<Duration>,
    /// A write that is repeated with the same text here is applied once. Give one only to repeat a write
    /// yourself, perhaps from another process. The client's own retries need none.
    pub idempotency_key: Option<String>,
}

impl Volume {
    /// Reads a key. It returns `None` if the key does not exist.
    pub async fn get(&self, key: &str) -> Result<Option<Versioned>, Error> {
        let get = operation(Verb::Get, key, Condition::Always);
        // The values of a batch may be too large together.
        if self.may_join(&get)
            && let Some(found) = unless(&[TooLarge], unless(&[NoKey], self.join(get).await))?
        {
            let versioned = |found: BatchResult| {
                let (version, ttl) = (
                    version(Effect::Read, found.version)?,
                    found.ttl_ms.map(Duration::from_millis),
                );
                Ok(Versioned {
                    value: found.value.map(|value| value.0).unwrap_or_default().into(),
                    version,
                    ttl,
                })
            };
            return found.map(versioned).transpose();
        }
        let reply = self.read(key, self.head(Method::GET, &path("keys", key), &())?).await?;
        reply.map(versioned).transpose()
    }

    /// Reads a key, unless it still has this version.
    pub async fn get_if_changed(&self, key: &str, version: u64) -> Result<Fetched, Error> {
        let head = self.head(Method::GET, &path("keys", key), &())?;
        Ok(match self.read(key, head.header(IF_NONE_MATCH, format!("\"{version}\""))).await? {
            None => Fetched::Absent,
            Some(reply) if reply.status() == StatusCode::NOT_MODIFIED => Fetched::Unchanged,
            Some(reply) => Fetched::Changed(versioned(reply)?),
        })
    }

    /// Writes a key, and returns its new version once a quorum has the value on disk.
    pub async fn put(
        &self,
        key: &str,
        value: impl Into<Bytes>,
        options: WriteOptions,
    ) -> Result<u64, Error> {
        let (value, ttl_ms): (Bytes, _) = (value.into(), options.ttl.map(milliseconds));
        if !self.is_direct && options.idempotency_key.is_none() && value.len() <= MAX_JOINED_BYTES {
            let put = BatchOperation { ttl_ms, ..operation(Verb::Put, key, options.condition) };
            if self.may_join(&put) {
                let put = BatchOperation { value: Some(Base64(value.into())), ..put };
                return version(Effect::Change, self.join(put).await?.version);
            }
        }
        let head = self.head(Method::PUT, &path("keys", key), &PutParameters { ttl_ms })?;
        version(Effect::Change, tag(&self.write(key, head, value, options).await?))
    }

    /// Deletes a key, and returns whether it existed.
    pub async fn delete(&self, key: &str, options: WriteOptions) -> Result<bool, Error> {
        if options.ttl.is_some() {
            return Err(Error::invalid("a delete takes no ttl"));
        }
        let delete = operation(Verb::Delete, key, options.condition);
        let deleted = if options.idempotency_key.is_none() && self.may_join(&delete) {
            self.join(delete).await.map(drop)
        } else {
            let head = self.head(Method::DELETE, &path("keys", key), &())?;
            self.write(key, head, Bytes::new(), options).await.map(drop)
        };
        Ok(unless(&[NoKey], deleted)?.is_some())
    }

    /// Adds to a key that holds a number in decimal text, and returns the sum. An absent key counts as 0.
    pub async fn increment(&self, key: &str, by: i64) -> Result<i64, Error> {
        let increment =
            BatchOperation { by: Some(by), ..operation(Verb::Increment, key, Condition::Always) };
        let text = self.operate(increment).await?.value.map(|value| value.0).unwrap_or_default();
        let sum = str::from_utf8(&text).ok().and_then(|text| text.parse().ok());
        sum.ok_or_else(|| Error::OutcomeUnknown("the answer has no number".to_owned()))
    }

    /// Has a key expire after `ttl` from now, with no new version. Returns whether the key exists.
    pub async fn touch(
        &self,
        key: &str,
        ttl: Duration,
        condition: Condition,
    ) -> Result<bool, Error> {
        let touch = BatchOperation {
            ttl_ms: Some(milliseconds(ttl)),
            ..operation(Verb::Touch, key, condition)
        };
        Ok(unless(&[NoKey], self.operate(touch).await)?.is_some())
    }

    /// Runs an operation that only a batch can carry.
    pub(super) async fn operate(&self, operation: BatchOperation) -> Result<BatchResult, Error> {
        if self.may_join(&operation) {
            return self.join(operation).await;
        }
        judge_result(
            self.batch(&BatchRequest { atomic: false, ops: vec![operation] }, None)
                .await?
                .remove(0),
        )
    }

    /// Whether an operation may travel with others. One that a node would refuse goes alone, to be told why.
    fn may_join(&self, BatchOperation { key, ttl_ms, .. }: &BatchOperation) -> bool {
        !self.is_direct
            && key
                .as_deref()
                .is_some_and(|key| key.len() <= MAX_KEY_BYTES && !matches!(key, "" | "." | ".."))
            && ttl_ms.is_none_or(|ttl_ms| TTL_MS.contains(&ttl_ms))
    }

    async fn read(&self, key: &str, head: request::Builder) -> Result<Option<Reply>, Error> {
        unless(
            &[NoKey],
            self.send(&self.target(key), Effect::Read, &with_body(head, Bytes::new())?).await,
        )
    }

    async fn write(
        &self,
        key: &str,
        head: request::Builder,
        body: Bytes,
        options: WriteOptions,
    ) -> Result<Reply, Error> {
        let head = match options.condition {
            Condition::Always => head,
            Condition::Absent => head.header(IF_NONE_MATCH, "*"),
            Condition::Version(version) => head.header(IF_MATCH, format!("\"{version}\"")),
        };
        let request = with_body(self.once(head, options.idempotency_key), body)?;
        self.send(&self.target(key), Effect::Change, &request).await
    }
}

fn operation(op: Verb, key: &str, condition: Condition) -> BatchOperation {
    let if_version = if let Condition::Version(version) = condition { Some(version) } else { None };
    let if_absent = (condition == Condition::Absent).then_some(true);
    BatchOperation {
        op,
        key: Some(key.to_owned()),
        if_version,
        if_absent,
        ..BatchOperation::default()
    }
}

fn versioned(reply: Reply) -> Result<Versioned, Error> {
    let ttl_ms = reply.headers().get("expires-in-ms").and_then(|it| it.to_str().ok()?.parse().ok());
    let (version, ttl) = (version(Effect::Read, tag(&reply))?, ttl_ms.map(Duration::from_millis));
    Ok(Versioned { value: reply.into_body(), version, ttl })
}

fn tag(reply: &Reply) -> Option<u64> {
    reply.headers().get(ETAG)?.to_str().ok()?.trim_matches('"').parse().ok()
}

fn version(effect: Effect, version: Option<u64>) -> Result<u64, Error> {
    version.ok_or_else(|| Error::in_doubt(effect, "the answer has no version".to_owned()))
}
