//! Reads and writes the keys of one volume.

use bytes::Bytes;
use http::header::{ETAG, IF_MATCH, IF_NONE_MATCH};
use http::{Method, Request, request};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use raftstore_api::data::{
    BatchRequest, BatchResult, BatchResults, CommonParameters, ScanPage, ScanRequest,
};
use raftstore_api::{Effect, ErrorKind, VolumeName};

use crate::{Client, Error, Reply, query};

/// The bytes of a key that are escaped in a path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

/// The keys of one volume. [`Client::volume`] makes one.
#[derive(Clone)]
pub struct Volume {
    client: Client,
    name: VolumeName,
    common: CommonParameters,
}

/// A key's value, and the version that its last write gave it.
#[derive(Clone, Debug, PartialEq)]
pub struct Versioned {
    /// The value.
    pub value: Bytes,
    /// The version, which grows with each write of the key.
    pub version: u64,
}

/// What must be true of a key for a write to be made. Otherwise the write is refused with
/// [`ErrorKind::PreconditionFailed`].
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
    /// A write that is repeated with the same text here is applied once. With one, the node also
    /// retries the write by itself across a change of leader.
    pub idempotency_key: Option<String>,
}

impl Volume {
    pub(crate) fn new(client: Client, name: VolumeName) -> Self {
        Self { client, name, common: CommonParameters::default() }
    }

    /// The same volume, with a timeout or a consistency for all its requests.
    pub fn with(self, common: CommonParameters) -> Self {
        Self { common, ..self }
    }

    /// Reads a key. It returns `None` if the key does not exist.
    pub async fn get(&self, key: &str) -> Result<Option<Versioned>, Error> {
        let reply = self.send(Effect::Read, self.request(Method::GET, key)?, Bytes::new()).await;
        let Some(reply) = unless_absent(reply)? else { return Ok(None) };
        Ok(Some(Versioned { version: version(Effect::Read, &reply)?, value: reply.into_body() }))
    }

    /// Writes a key, and returns its new version once a quorum has the value on disk.
    pub async fn put(
        &self,
        key: &str,
        value: impl Into<Bytes>,
        options: WriteOptions,
    ) -> Result<u64, Error> {
        let request = options.add_to(self.request(Method::PUT, key)?);
        version(Effect::Change, &self.send(Effect::Change, request, value.into()).await?)
    }

    /// Deletes a key, and returns whether it existed.
    pub async fn delete(&self, key: &str, options: WriteOptions) -> Result<bool, Error> {
        let request = options.add_to(self.request(Method::DELETE, key)?);
        Ok(unless_absent(self.send(Effect::Change, request, Bytes::new()).await)?.is_some())
    }

    /// Reads one page of keys in byte order. The page's cursor asks for the next.
    pub async fn scan(&self, scan: &ScanRequest) -> Result<ScanPage, Error> {
        let uri =
            format!("/v1/volumes/{}/keys?{}&{}", self.name, query(scan)?, query(&self.common)?);
        let reply = self.send(Effect::Read, Request::get(uri), Bytes::new()).await?;
        serde_json::from_slice(reply.body()).map_err(|cause| {
            Error::Unavailable(format!("the answer is not a page of keys: {cause}"))
        })
    }

    /// Runs a batch, and returns a result for each operation. Unless the batch is atomic, each can fail by
    /// itself. A batch that is repeated with the same `idempotency_key` is applied once.
    pub async fn batch(
        &self,
        batch: &BatchRequest,
        idempotency_key: Option<String>,
    ) -> Result<Vec<BatchResult>, Error> {
        let uri = format!("/v1/volumes/{}/batch?{}", self.name, query(&self.common)?);
        let head =
            WriteOptions { idempotency_key, ..Default::default() }.add_to(Request::post(uri));
        let body = serde_json::to_vec(batch).map_err(Error::invalid)?;
        let reply = self.send(Effect::Change, head, body.into()).await?;
        let BatchResults { results } = serde_json::from_slice(reply.body()).map_err(|cause| {
            Error::in_doubt(Effect::Change, format!("the answer is not a batch's: {cause}"))
        })?;
        Ok(results)
    }

    fn request(&self, method: Method, key: &str) -> Result<request::Builder, Error> {
        let key = utf8_percent_encode(key, ESCAPED);
        let uri = format!("/v1/volumes/{}/keys/{key}?{}", self.name, query(&self.common)?);
        Ok(Request::builder().method(method).uri(uri))
    }

    async fn send(
        &self,
        effect: Effect,
        head: request::Builder,
        body: Bytes,
    ) -> Result<Reply, Error> {
        self.client.send(effect, &head.body(body).map_err(Error::invalid)?).await
    }
}

impl WriteOptions {
    fn add_to(self, request: request::Builder) -> request::Builder {
        let request = match self.condition {
            Condition::Always => request,
            Condition::Absent => request.header(IF_NONE_MATCH, "*"),
            Condition::Version(version) => request.header(IF_MATCH, format!("\"{version}\"")),
        };
        self.idempotency_key.into_iter().fold(request, |it, key| it.header("idempotency-key", key))
    }
}

fn unless_absent(reply: Result<Reply, Error>) -> Result<Option<Reply>, Error> {
    match reply {
        Err(error) if error.kind() == Some(ErrorKind::NoKey) => Ok(None),
        reply => reply.map(Some),
    }
}

fn version(effect: Effect, reply: &Reply) -> Result<u64, Error> {
    let tag = reply.headers().get(ETAG).and_then(|tag| tag.to_str().ok());
    let version = tag.and_then(|tag| tag.trim_matches('"').parse().ok());
    version.ok_or_else(|| Error::in_doubt(effect, "the answer has no version".to_owned()))
}
