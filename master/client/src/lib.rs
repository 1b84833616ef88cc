//! An async client of a Raftstore cluster's HTTP API.
//!
//! A [`Client`] knows some of the cluster's nodes, any of which can answer any request. It sends the
//! admin routes of [`api`] with [`Client::call`], and uses keys, watches, locks and sequences through a
//! [`Volume`].
//!
//! A volume's calls go to their partitions' leaders, and those that are made at the same time travel together.
//! They are retried on other nodes, and a write applies only once. An admin change moves on to the next node
//! only when it is certain not to have been made.
//!
//! If the client cannot learn whether a change was made, the call fails with [`Error::OutcomeUnknown`].
//! [`Error::Unfinished`] means that it was made, and every other error means that nothing changed.
//!
//! The crate depends on no part of the server.

mod batching;
mod error;
mod lease;
mod retry;
mod router;
mod tls;
mod transport;
mod volume;
mod watch;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{Method, Request};
use parking_lot::Mutex;
use raftstore_api::{Address, AdminRoute, Code, Effect, Envelope, Input, VolumeName};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use bytes::Bytes;
pub use error::{Error, Refusal};
pub use futures_util::TryStreamExt;
pub use lease::{Lease, LockOptions};
pub use raftstore_api as api;
pub use tls::{MARKED_AS_AUTHORITY, Trust};
pub use transport::{Miss, Reply};
pub use volume::{Condition, Fetched, Versioned, Volume, WriteOptions};
pub use watch::Event;

use batching::Batcher;
use router::Router;
use transport::{Patience, Transport};

/// The items of a scan, or the events of a watch. With [`TryStreamExt`] in scope, read it by `try_next`. It sends
/// nothing until it is first read, and ends after an error.
pub type Stream<T> = futures_util::stream::BoxStream<'static, Result<T, Error>>;

/// The longest [`Options::retry_for`]. Nodes remember a write's idempotency key for twice as long.
pub const MAX_RETRY_TIME: Duration = Duration::from_secs(300);

/// How a [`Client`] connects. Start from the default, which is plain HTTP with no token.
#[derive(Clone)]
pub struct Options {
    /// An operator's token, or a user's `ACCESS_KEY:SECRET_KEY`.
    pub token: Option<String>,
    /// Whom to trust over HTTPS. With `None` the client speaks plain HTTP.
    pub https: Option<Trust>,
    /// How long one node may take to answer.
    pub timeout: Duration,
    /// How long a connection may take, with 7 s more for a name's lookup and the TLS handshake. It is
    /// cut to half of `timeout`, so that a request which never left is known as one.
    pub connect_timeout: Duration,
    /// Whether connections are kept for later requests. That is faster, but a change that meets a
    /// connection which its node has just closed has an unknown outcome.
    pub keep_connections: bool,
    /// Whether to speak HTTP/2, so that all calls to a node share one connection. That is faster for
    /// many small calls at once. A proxy in between must speak it too.
    pub http2: bool,
    /// The most bytes in a reply.
    pub max_reply_bytes: usize,
    /// How long a volume's call is retried, up to [`MAX_RETRY_TIME`].
    pub retry_for: Duration,
    /// Whether a volume's calls may go to the cluster's other nodes, at the addresses that those advertise.
    /// A client with a token does that only over HTTPS, so that the token reaches no stranger.
    pub discover: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            token: None,
            https: None,
            timeout: Duration::from_secs(60),
            connect_timeout: Duration::from_secs(3),
            keep_connections: true,
            http2: false,
            max_reply_bytes: 256 << 20,
            retry_for: Duration::from_secs(30),
            discover: true,
        }
    }
}

/// A client of one cluster. Clones share their connections. Its calls need a tokio runtime.
#[derive(Clone)]
pub struct Client {
    nodes: Vec<Address>,
    transport: Transport,
    /// What the handles of each volume share.
    volumes: Arc<Mutex<HashMap<VolumeName, Arc<Batcher>>>>,
}

impl Client {
    /// Makes a client that tries `nodes` in their order. It connects only when it is first used.
    pub fn new(nodes: impl IntoIterator<Item = Address>, options: Options) -> Result<Self, Error> {
        if options.retry_for > MAX_RETRY_TIME {
            return Err(Error::invalid(format!(
                "retry_for is over the limit of {MAX_RETRY_TIME:?}"
            )));
        }
        Ok(Self {
            nodes: nodes.into_iter().collect(),
            transport: Transport::new(options)?,
            volumes: Arc::default(),
        })
    }

    /// The nodes that the client tries.
    pub fn nodes(&self) -> &[Address] {
        &self.nodes
    }

    /// A client with the same options and connections, which tries other nodes.
    pub fn with_nodes(&self, nodes: impl IntoIterator<Item = Address>) -> Self {
        Self {
            nodes: nodes.into_iter().collect(),
            transport: self.transport.clone(),
            volumes: Arc::default(),
        }
    }

    /// A handle to the keys of a volume. It does not check that the volume exists.
    pub fn volume(&self, name: VolumeName) -> Volume {
        let router = || Router::new(self.with_nodes(self.nodes.clone()), name.clone());
        let mut volumes = self.volumes.lock();
        Volume::new(Arc::clone(
            volumes.entry(name.clone()).or_insert_with(|| Batcher::new(router())),
        ))
    }

    /// Calls an admin route, such as [`api::volumes::CREATE`].
    pub async fn call<Q: Serialize, R: DeserializeOwned>(
        &self,
        route: AdminRoute<Q, R>,
        request: &Q,
    ) -> Result<R, Error> {
        let AdminRoute { path, effect, input, .. } = route;
        let method = if effect == Effect::Change { Method::POST } else { Method::GET };
        let head = Request::builder().method(method).header(CONTENT_TYPE, "application/json");
        let request = match input {
            Input::Json => {
                head.uri(path).body(serde_json::to_vec(request).map_err(Error::invalid)?.into())
            }
            _ => head.uri(format!("{path}?{}", query(request)?)).body(Bytes::new()),
        };
        let reply = self.send(effect, &request.map_err(Error::invalid)?).await?;
        let garbled = |cause: &dyn std::fmt::Display| {
            Error::in_doubt(effect, format!("the answer to {path} is not a master's: {cause}"))
        };
        match serde_json::from_slice(reply.body()).map_err(|cause| garbled(&cause))? {
            Envelope { code: 0, data, .. } => data.ok_or_else(|| garbled(&"it has no data")),
            Envelope { code, msg, .. } if code == Code::OutcomeUnknown as u8 => {
                Err(Error::in_doubt(effect, msg))
            }
            Envelope { applied: true, msg, .. } => Err(Error::Unfinished(msg)),
            _ => Err(Error::Refused(Refusal::of(&reply))),
        }
    }

    /// Sends any request to the first node that can take it, and returns the reply if its status is
    /// a success. The request's URI is a path and a query.
    pub async fn send(&self, effect: Effect, request: &Request<Bytes>) -> Result<Reply, Error> {
        if self.nodes.is_empty() {
            return Err(Error::invalid("the client was given no nodes"));
        }
        let mut misses = Vec::new();
        for node in &self.nodes {
            match error::judge(node, effect, self.exchange(node, request.clone()).await) {
                Err(Error::Unavailable(why)) => misses.push(why),
                outcome => return outcome,
            }
        }
        Err(Error::Unavailable(misses.join("; ")))
    }

    /// Sends any request to one node, once, and returns the reply whatever its status.
    pub async fn exchange(&self, node: &Address, request: Request<Bytes>) -> Result<Reply, Miss> {
        self.transport
            .exchange(node, request, Patience::Brief(self.transport.options.timeout))
            .await
    }
}

fn query(parameters: &impl Serialize) -> Result<String, Error> {
    serde_urlencoded::to_string(parameters).map_err(Error::invalid)
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/using-keys/client.md")]
struct Guide;
