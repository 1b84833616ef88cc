//! Carries one request to one node, and tells a request that never left from one that may have arrived.

use std::error::Error as StdError;
use std::sync::Arc;
use std::time::Duration;
use std::{io, iter};

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_LENGTH};
use http::{HeaderValue, Request, Response, Uri};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::HttpsConnector;
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{HttpConnector, capture_connection};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use raftstore_api::Address;
use rustls::ClientConfig;
use tokio::time::{Instant, timeout};

use crate::{Error, MARKED_AS_AUTHORITY, Options, tls};

/// A node closes a connection that has been idle for 30 s, so the client lets go of it well before.
const IDLE_TIME: Duration = Duration::from_secs(15);

/// A connection that is silent for this long is probed, and is given up if its node does not answer. One in
/// HTTP/2 outlives a call that times out, and a wait for a lock can be silent for hours.
const PING_TIME: Duration = Duration::from_secs(5);

/// The time that a name's lookup may take. A resolver waits 5 s before it asks its second server.
const LOOKUP_TIME: Duration = Duration::from_secs(7);

/// A node's whole reply.
pub type Reply = Response<Bytes>;

/// Why one node gave no reply.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Miss {
    /// There was no connection, so nothing was sent.
    #[error("cannot connect: {0}")]
    NoConnection(String),
    /// The connection took too long, so nothing was sent.
    #[error("cannot connect: timed out")]
    ConnectTimeout,
    /// The reply took too long.
    #[error("no answer within {0:?}")]
    Timeout(Duration),
    /// The connection broke, or the reply was malformed or too large.
    #[error("no whole answer: {0}")]
    Broken(String),
}

impl Miss {
    /// Whether the node may have got the request.
    pub fn may_have_arrived(&self) -> bool {
        matches!(self, Self::Timeout(_) | Self::Broken(_))
    }
}

type Http = Client<TimeoutConnector<HttpsConnector<HttpConnector>>, Full<Bytes>>;

/// A reply's body, as it arrives.
pub(crate) type Body = UnsyncBoxBody<Bytes, Miss>;

#[derive(Clone)]
pub(crate) struct Transport {
    http: Http,
    /// For requests that last. Each has an HTTP/1.1 connection, so that they never use up the streams of one
    /// in HTTP/2.
    lasting: Http,
    authorization: Option<HeaderValue>,
    pub(crate) options: Arc<Options>,
}

/// How long the head of a reply may take.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    Brief(Duration),
    /// The request is meant to take long.
    Lasting(Duration),
}

impl Transport {
    pub(crate) fn new(options: Options) -> Result<Self, Error> {
        let tls = tls::config(options.https.as_ref())?;
        let authorization = options.token.as_ref().map(|token| format!("Bearer {token}").parse());
        Ok(Self {
            http: connect(&options, tls.clone(), options.http2),
            lasting: connect(&options, tls, false),
            authorization: authorization
                .transpose()
                .map_err(|_| Error::invalid("the token has a control character"))?,
            options: options.into(),
        })
    }

    /// Sends a request, and reads the whole reply.
    pub(crate) async fn exchange(
        &self,
        node: &Address,
        request: Request<Bytes>,
        patience: Patience,
    ) -> Result<Reply, Miss> {
        let (mut started, limit) = (Instant::now(), self.options.timeout);
        let response = self.open(node, request, patience).await?;
        if let Patience::Lasting(_) = patience {
            started = Instant::now();
        }
        let reply = timeout(limit.saturating_sub(started.elapsed()), self.read(response)).await;
        reply.unwrap_or(Err(Miss::Timeout(limit)))
    }

    /// Sends a request, and waits only for the head of its reply.
    pub(crate) async fn open(
        &self,
        node: &Address,
        mut request: Request<Bytes>,
        patience: Patience,
    ) -> Result<Response<Body>, Miss> {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let scheme = if self.options.https.is_some() { "https" } else { "http" };
        let uri =
            Uri::builder().scheme(scheme).authority(node.as_str()).path_and_query(path).build();
        *request.uri_mut() = uri.map_err(|cause| Miss::NoConnection(describe(&cause)))?;
        request.headers_mut().extend(self.authorization.clone().map(|it| (AUTHORIZATION, it)));
        if !request.method().is_safe() {
            // Hyper leaves the length of an empty body out, and some proxies refuse a write without one.
            let length = request.body().len().into();
            request.headers_mut().entry(CONTENT_LENGTH).or_insert(length);
        }
        let (http, limit) = match patience {
            Patience::Brief(limit) => (&self.http, limit),
            Patience::Lasting(limit) => (&self.lasting, limit),
        };
        // The connector's own limit may be longer, and in HTTP/2 it does not cover calls that wait their turn.
        let connection = capture_connection(&mut request);
        match timeout(limit, http.request(request.map(Full::new))).await {
            Ok(Ok(response)) => Ok(response
                .map(|body| body.map_err(|cause| Miss::Broken(describe(&cause))).boxed_unsync())),
            Ok(Err(error)) => {
                Err(match causes(&error).find_map(|it| it.downcast_ref()).map(io::Error::kind) {
                    _ if !error.is_connect() => Miss::Broken(describe(&error)),
                    Some(io::ErrorKind::TimedOut) => Miss::ConnectTimeout,
                    _ => Miss::NoConnection(describe(&error)),
                })
            }
            Err(_) if connection.connection_metadata().is_none() => Err(Miss::ConnectTimeout),
            Err(_) => Err(Miss::Timeout(limit)),
        }
    }

    /// Reads the rest of a reply.
    pub(crate) async fn read(&self, response: Response<Body>) -> Result<Reply, Miss> {
        let (head, body) = response.into_parts();
        let body = Limited::new(body, self.options.max_reply_bytes).collect().await;
        let body = body.map_err(|cause| {
            cause.downcast().map_or_else(|it| Miss::Broken(it.to_string()), |miss| *miss)
        })?;
        Ok(Reply::from_parts(head, body.to_bytes()))
    }
}

/// Makes a pool of connections.
fn connect(options: &Options, mut tls: ClientConfig, is_http2: bool) -> Http {
    let &Options { timeout, connect_timeout, keep_connections, .. } = options;
    tls.alpn_protocols.extend(is_http2.then(|| b"h2".into()));
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(PING_TIME));
    tcp.set_keepalive_interval(Some(PING_TIME));
    // Hyper shares this time among the addresses of a name, so a silent one does not hide the others.
    tcp.set_connect_timeout(Some(connect_timeout.min(timeout / 2)));
    // The outer limit covers the name's lookup and the TLS handshake too.
    let mut connector = TimeoutConnector::new(HttpsConnector::from((tcp, tls)));
    connector.set_connect_timeout(Some(
        connect_timeout.saturating_add(LOOKUP_TIME).min(timeout / 4 * 3),
    ));
    Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .http2_only(is_http2)
        .http2_keep_alive_interval(PING_TIME)
        .http2_keep_alive_timeout(timeout)
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIME)
        .pool_max_idle_per_host(if keep_connections { usize::MAX } else { 0 })
        .build(connector)
}

/// An error, followed by its causes.
fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    iter::successors(Some(error), |&error| error.source())
}

/// Puts the root cause of an error into words.
fn describe(error: &(dyn StdError + 'static)) -> String {
    let root = causes(error).last().unwrap_or(error).to_string();
    // Rustls passes this error of webpki's on untyped.
    if root.contains("CaUsedAsEndEntity") { MARKED_AS_AUTHORITY.into() } else { root }
}
