//! Accepts HTTP connections and serves them, within limits.
//!
//! Connections and storage draw on the same file descriptors, and a store that cannot open a file
//! stops the node. So connections get at most half, and one that asks for nothing is closed.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};

const MAX_CONNECTIONS: u64 = 10_000;
const WANTED_FILES: u64 = 65_536;
const HEAD_TIME: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(crate) struct ConnectionLimits {
    /// Further clients wait in the kernel's backlog.
    pub(crate) connections: usize,
    /// How long a new or idle connection has to send the whole head of a request.
    head_time: Duration,
}

impl ConnectionLimits {
    /// Raises the process's soft limit on open files, and takes the connections' share of it.
    pub(crate) fn claim_files() -> io::Result<Self> {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let files = current.unwrap_or(u64::MAX).max(WANTED_FILES).min(maximum.unwrap_or(u64::MAX));
        setrlimit(Resource::Nofile, Rlimit { current: Some(files), maximum })?;
        Ok(Self { connections: MAX_CONNECTIONS.min(files / 2) as usize, head_time: HEAD_TIME })
    }
}

/// Serves until `stop`, and then until the requests in flight are answered. Each request goes to the
/// routes of that moment.
pub(crate) async fn serve(
    mut listener: TcpListener,
    routes: watch::Receiver<Router>,
    limits: ConnectionLimits,
    stop: impl Future<Output = ()>,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(limits.head_time);
    let (places, open) = (Arc::new(Semaphore::new(limits.connections)), GracefulShutdown::new());
    let mut stop = pin!(stop);
    loop {
        let admit = async {
            let place = Arc::clone(&places).acquire_owned().await.expect("it is never closed");
            // Axum's `accept` waits out errors.
            (place, Listener::accept(&mut listener).await)
        };
        let (place, (stream, client)) = tokio::select! {
            admitted = admit => admitted,
            () = &mut stop => break,
        };
        // A connection that refuses the option is only slower.
        _ = stream.set_nodelay(true);
        let routes = routes.clone();
        let service = service_fn(move |mut request| {
            request.extensions_mut().insert(ConnectInfo(client));
            TowerToHyperService::new(routes.borrow().clone()).call(request)
        });
        let connection = open.watch(http.serve_connection(TokioIo::new(stream), service));
        tokio::spawn(async move {
            // A connection's failure concerns only its client.
            _ = connection.await;
            drop(place);
        });
    }
    drop(listener);
    open.shutdown().await;
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::io::Read;

    use axum::routing::get;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;
    use tokio::sync::Notify;
    use tokio::time::timeout;

    use super::*;

    const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
    const PATIENCE: Duration = Duration::from_secs(20);

    async fn send(listener: &TcpListener, bytes: &[u8]) -> TcpStream {
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        client.write_all(bytes).await.unwrap();
        client
    }

    async fn read_until_closed(mut client: TcpStream) -> String {
        let mut reply = String::new();
        timeout(PATIENCE, client.read_to_string(&mut reply)).await.unwrap().unwrap();
        reply
    }

    #[tokio::test]
    async fn a_client_over_the_cap_is_served_only_once_a_silent_one_has_been_closed() {
        for sent in [&REQUEST[..0], &REQUEST[..20]] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let silent = Arc::new(send(&listener, sent).await.into_std().unwrap());
            let waiting = send(&listener, REQUEST).await;
            let report = async move || format!("the other read {:?}", (&*silent).read(&mut [0]));
            let limits = ConnectionLimits { connections: 1, head_time: Duration::from_millis(200) };
            let routes = watch::channel(Router::new().route("/", get(report))).1;
            tokio::spawn(serve(listener, routes, limits, pending()));
            // This one is kept alive after its answer, so it too ends by the timeout.
            let reply = read_until_closed(waiting).await;
            assert!(reply.ends_with("the other read Ok(0)"), "{reply}");
        }
    }

    #[tokio::test]
    async fn a_stop_lets_a_request_in_flight_finish() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, client) = (listener.local_addr().unwrap(), send(&listener, REQUEST).await);
        let stop = Arc::new(Notify::new());
        let stopper = Arc::clone(&stop);
        let answer_after_the_stop = async move || {
            stopper.notify_one();
            while TcpStream::connect(address).await.is_ok() {}
            "finished"
        };
        let routes = watch::channel(Router::new().route("/", get(answer_after_the_stop))).1;
        let limits = ConnectionLimits { connections: 1, head_time: 2 * PATIENCE };
        timeout(PATIENCE, serve(listener, routes, limits, stop.notified())).await.unwrap();
        let mut reply = String::new();
        // It does not block, so the answer must have been sent already.
        client.into_std().unwrap().read_to_string(&mut reply).unwrap();
        assert!(reply.ends_with("finished"), "{reply}");
    }
}
