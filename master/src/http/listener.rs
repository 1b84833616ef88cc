//! Accepts HTTP connections and serves them, within limits.
//!
//! Connections and storage draw on the same file descriptors, and a store that cannot open a file
//! stops the node. So connections get at most half of the descriptors, and further ones are turned
//! away at once. A connection whose client sends no request, or reads no answer, is closed.

use std::io::{self, Write};
use std::net::{Shutdown, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper_util::server::graceful::GracefulShutdown;
use rustix::net::sockopt::{
    set_socket_keepalive, set_tcp_keepidle, set_tcp_keepintvl, set_tcp_user_timeout,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::connection::Connection;

/// The soft limit on open files is raised to at least this, if the hard limit allows.
const WANTED_FILES: u64 = 65_536;
const PATIENCE: Duration = Duration::from_secs(30);
/// The whole response to a connection that is over the cap.
const TOO_MANY: &str = "HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\n\
    Content-Type: application/json\r\nContent-Length: 79\r\n\r\n\
    {\"error\":\"overloaded\",\"message\":\"the node has all the connections that it may\"}";

/// How many connections may be open, and how slow their clients may be.
#[derive(Clone, Copy)]
pub(crate) struct ConnectionLimits {
    pub(crate) connections: usize,
    /// How long a client may take over a TLS handshake or a request's head, or leave an answer unread.
    patience: Duration,
}

impl ConnectionLimits {
    /// Raises the process's soft limit on open files. The cap on connections is then
    /// `max_connections`, or half of that limit if this is less.
    pub(crate) fn claim_files(max_connections: u32) -> io::Result<Self> {
        let (Rlimit { current, maximum }, wanted) =
            (getrlimit(Resource::Nofile), u64::from(max_connections));
        let files = current
            .unwrap_or(u64::MAX)
            .max(WANTED_FILES)
            .max(2 * wanted)
            .min(maximum.unwrap_or(u64::MAX));
        setrlimit(Resource::Nofile, Rlimit { current: Some(files), maximum })?;
        Ok(Self { connections: wanted.min(files / 2) as usize, patience: PATIENCE })
    }
}

/// Serves until `stop` resolves, and then until the requests in flight are answered.
///
/// `routes` is read for each request and `tls` for each connection, so both can be replaced while
/// the node runs.
pub(crate) async fn serve(
    mut listener: TcpListener,
    tls: Option<watch::Receiver<TlsAcceptor>>,
    routes: watch::Receiver<Router>,
    limits: ConnectionLimits,
    stop: impl Future<Output = ()>,
) {
    let (places, open) = (Arc::new(Semaphore::new(limits.connections)), GracefulShutdown::new());
    let mut stop = pin!(stop);
    loop {
        let (stream, client) = tokio::select! {
            // Axum's `accept` waits out errors.
            accepted = Listener::accept(&mut listener) => accepted,
            () = &mut stop => break,
        };
        let Ok(place) = Arc::clone(&places).try_acquire_owned() else {
            metrics::counter!("master_http_refused_connections_total").increment(1);
            _ = turn_away(stream, tls.is_none());
            continue;
        };
        // These calls fail only on a connection that has ended already.
        _ = stream.set_nodelay(true);
        _ = set_tcp_user_timeout(&stream, limits.patience.as_millis() as u32);
        // Nothing else is sent to a client that waits for a lock, so only this shows that its host has gone.
        _ = set_socket_keepalive(&stream, true);
        _ = set_tcp_keepidle(&stream, limits.patience / 3);
        _ = set_tcp_keepintvl(&stream, limits.patience / 6);
        let (tls, patience) = (tls.as_ref().map(|tls| tls.borrow().clone()), limits.patience);
        // On `[::]`, an IPv4 client appears as `::ffff:a.b.c.d`.
        let client = SocketAddr::new(client.ip().to_canonical(), client.port());
        let connection =
            Connection { client, routes: routes.clone(), watcher: open.watcher(), patience };
        tokio::spawn(async move {
            match tls {
                None => connection.serve(stream).await,
                Some(tls) if let Ok(Ok(stream)) = timeout(patience, tls.accept(stream)).await => {
                    connection.serve(stream).await
                }
                Some(_) => {}
            }
            drop(place);
        });
    }
    drop(listener);
    open.shutdown().await;
}

/// Closes a connection that is over the cap, without ever waiting. A plain HTTP client gets a 503
/// first. An HTTPS client gets no answer, since that would cost a TLS handshake.
fn turn_away(stream: TcpStream, is_plain: bool) -> io::Result<()> {
    let mut stream = stream.into_std()?;
    if is_plain {
        stream.write_all(TOO_MANY.as_bytes())?;
    }
    stream.shutdown(Shutdown::Write)
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::io::Read;

    use axum::routing::get;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::sync::Notify;

    use super::*;

    const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
    /// The preface of HTTP/2, and an empty frame of settings.
    const HTTP2_START: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    /// A frame of headers that is the whole of stream 1: `GET`, `http`, the host `a` and the path `/big`.
    const HTTP2_GET_BIG: &[u8] = b"\0\0\x0b\x01\x05\0\0\0\x01\x82\x86\x01\x01a\x04\x04/big";
    const LONG: Duration = Duration::from_secs(20);

    async fn send(address: SocketAddr, bytes: &[u8]) -> TcpStream {
        let mut client = TcpStream::connect(address).await.unwrap();
        // A connection that is turned away may be reset.
        _ = client.write_all(bytes).await;
        client
    }

    async fn read_until_closed(mut client: TcpStream) -> String {
        let mut reply = String::new();
        _ = timeout(LONG, client.read_to_string(&mut reply)).await.unwrap();
        reply
    }

    /// Serves one connection at a time, with an answer that no socket's buffer can take.
    async fn serve_one(patience: Duration) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let routes =
            Router::new().route("/", get("served")).route("/big", get(async || vec![0; 32 << 20]));
        let (address, limits) =
            (listener.local_addr().unwrap(), ConnectionLimits { connections: 1, patience });
        tokio::spawn(serve(listener, None, watch::channel(routes).1, limits, pending()));
        address
    }

    #[tokio::test]
    async fn a_client_over_the_cap_is_told_so_at_once() {
        let address = serve_one(2 * LONG).await;
        let _holder = send(address, b"").await;
        let reply = read_until_closed(send(address, b"").await).await;
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        assert!(
            head.starts_with("HTTP/1.1 503") && head.ends_with(&format!("Length: {}", body.len())),
            "{reply}"
        );
        assert_eq!(serde_json::from_str::<serde_json::Value>(body).unwrap()["error"], "overloaded");
    }

    #[tokio::test]
    async fn a_client_that_sends_or_reads_nothing_loses_its_place() {
        let (idle_http2, unread_http2) = (HTTP2_START, [HTTP2_START, HTTP2_GET_BIG].concat());
        let unread = b"GET /big HTTP/1.1\r\n\r\n";
        for sent in [&REQUEST[..0], &REQUEST[..20], unread, idle_http2, &unread_http2] {
            let address = serve_one(Duration::from_millis(200)).await;
            let _slow = send(address, sent).await;
            let served = async {
                while !read_until_closed(send(address, REQUEST).await).await.ends_with("served") {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            };
            timeout(LONG, served).await.unwrap();
        }
    }

    #[tokio::test]
    async fn an_http2_client_that_leaves_an_answer_unread_is_closed_though_it_goes_on_asking() {
        let address = serve_one(Duration::from_millis(200)).await;
        let mut client = send(address, &[HTTP2_START, HTTP2_GET_BIG].concat()).await;
        let ask_until_closed = async {
            for stream in (3u32..).step_by(2) {
                // This is `GET /` on a new stream.
                let head =
                    [&b"\0\0\x06\x01\x05"[..], &stream.to_be_bytes(), b"\x82\x86\x01\x01a\x84"];
                if client.write_all(&head.concat()).await.is_err() {
                    return stream;
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            unreachable!("the streams do not run out")
        };
        assert!(timeout(LONG, ask_until_closed).await.unwrap() > 3);
    }

    #[tokio::test]
    async fn an_http2_client_that_reads_slowly_but_steadily_is_kept() {
        let patience = Duration::from_millis(500);
        let address = serve_one(patience).await;
        let mut client = send(address, &[HTTP2_START, HTTP2_GET_BIG].concat()).await;
        // These frames widen the windows of the connection and of stream 1 by 64 KiB.
        let more = b"\0\0\x04\x08\0\0\0\0\0\0\x01\0\0\0\0\x04\x08\0\0\0\0\x01\0\x01\0\0";
        for _ in 0..80 {
            client.write_all(more).await.unwrap();
            client.read_exact(&mut vec![0; 64 << 10]).await.unwrap();
            tokio::time::sleep(patience / 20).await;
        }
    }

    #[tokio::test]
    async fn a_stop_lets_a_request_in_flight_finish() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let client = send(address, REQUEST).await;
        let stop = Arc::new(Notify::new());
        let stopper = Arc::clone(&stop);
        let answer_after_the_stop = async move || {
            stopper.notify_one();
            while TcpStream::connect(address).await.is_ok() {}
            "finished"
        };
        let routes = watch::channel(Router::new().route("/", get(answer_after_the_stop))).1;
        let limits = ConnectionLimits { connections: 1, patience: 2 * LONG };
        timeout(LONG, serve(listener, None, routes, limits, stop.notified())).await.unwrap();
        let mut reply = String::new();
        // This read does not block, so it succeeds only if the answer was sent before `serve` returned.
        client.into_std().unwrap().read_to_string(&mut reply).unwrap();
        assert!(reply.ends_with("finished"), "{reply}");
    }
}
