//! Carries one request to one node, and tells a request that never left from one that may have arrived.

use std::error::Error as StdError;
use std::time::Duration;
use std::{io, iter};

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_LENGTH};
use http::{HeaderValue, Request, Response, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::HttpsConnector;
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{HttpConnector, capture_connection};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use raftstore_api::Address;

use crate::{Error, MARKED_AS_AUTHORITY, Options, tls};

/// A node closes a connection that has been idle for 30 s, so the client lets go of it well before.
const IDLE_TIME: Duration = Duration::from_secs(15);

/// An HTTP/2 connection outlives a call that times out. So one that is silent for this long is pinged,
/// and is given up if its node does not answer.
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

#[derive(Clone)]
pub(crate) struct Transport {
    http: Client<TimeoutConnector<HttpsConnector<HttpConnector>>, Full<Bytes>>,
    scheme: &'static str,
    authorization: Option<HeaderValue>,
    timeout: Duration,
    http2: bool,
    max_reply_bytes: usize,
}

impl Transport {
    pub(crate) fn new(options: Options) -> Result<Self, Error> {
        let Options {
            token,
            https,
            timeout,
            connect_timeout,
            keep_connections,
            http2,
            max_reply_bytes,
        } = options;
        let mut tls = tls::config(https.as_ref())?;
        tls.alpn_protocols.extend(http2.then(|| b"h2".into()));
        let authorization = token.map(|token| format!("Bearer {token}").parse()).transpose();
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // Hyper shares this time among the addresses of a name, so a silent one does not hide the others.
        tcp.set_connect_timeout(Some(connect_timeout.min(timeout / 2)));
        // The outer limit covers the name's lookup and the TLS handshake too. It ends before the
        // request's own, so that a request which never left is known as one.
        let mut connector = TimeoutConnector::new(HttpsConnector::from((tcp, tls)));
        connector.set_connect_timeout(Some(
            connect_timeout.saturating_add(LOOKUP_TIME).min(timeout / 4 * 3),
        ));
        let http = Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .http2_only(http2)
            .http2_keep_alive_interval(PING_TIME)
            .http2_keep_alive_timeout(timeout)
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIME)
            .pool_max_idle_per_host(if keep_connections { usize::MAX } else { 0 })
            .build(connector);
        Ok(Self {
            http,
            scheme: if https.is_some() { "https" } else { "http" },
            authorization: authorization
                .map_err(|_| Error::invalid("the token has a control character"))?,
            timeout,
            http2,
            max_reply_bytes,
        })
    }

    pub(crate) async fn exchange(
        &self,
        node: &Address,
        mut request: Request<Bytes>,
    ) -> Result<Reply, Miss> {
        // The URI is built from parts, so that nothing in the caller's can name another host.
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let uri = Uri::builder()
            .scheme(self.scheme)
            .authority(node.to_string())
            .path_and_query(path)
            .build();
        *request.uri_mut() = uri.map_err(|cause| Miss::NoConnection(describe(&cause)))?;
        request.headers_mut().extend(self.authorization.clone().map(|it| (AUTHORIZATION, it)));
        if !request.method().is_safe() {
            // Hyper leaves the length of an empty body out, and some proxies refuse a write without one.
            let length = request.body().len().into();
            request.headers_mut().entry(CONTENT_LENGTH).or_insert(length);
        }
        // In HTTP/2, calls wait in turn for one connection, so the connector's limit does not cover them.
        let connection = self.http2.then(|| capture_connection(&mut request));
        let exchange = async {
            let response = self.http.request(request.map(Full::new)).await.map_err(|error| {
                let cause = causes(&error).find_map(|cause| cause.downcast_ref());
                match cause.map(io::Error::kind) {
                    _ if !error.is_connect() => Miss::Broken(describe(&error)),
                    Some(io::ErrorKind::TimedOut) => Miss::ConnectTimeout,
                    _ => Miss::NoConnection(describe(&error)),
                }
            });
            let (head, body) = response?.into_parts();
            let body = Limited::new(body, self.max_reply_bytes).collect().await;
            Ok(Reply::from_parts(
                head,
                body.map_err(|cause| Miss::Broken(describe(&*cause)))?.to_bytes(),
            ))
        };
        tokio::time::timeout(self.timeout, exchange).await.unwrap_or_else(|_| {
            let never_left = connection.is_some_and(|it| it.connection_metadata().is_none());
            Err(if never_left { Miss::ConnectTimeout } else { Miss::Timeout(self.timeout) })
        })
    }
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
