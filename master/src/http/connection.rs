//! Serves one connection, in HTTP/1.1 or HTTP/2, whichever its client speaks.
//!
//! In HTTP/1.1, hyper times a request's head, and the kernel times an answer that is not being read.
//! Neither applies in HTTP/2, where a client refuses an answer by flow control and still reads its
//! socket. There, [`Activity`] ends a connection that is idle or holds on to an answer.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::ConnectInfo;
use axum::http::{HeaderValue, Request, Version, header};
use axum::response::Response;
use futures_util::TryFutureExt;
use hyper::body::{Frame, Incoming, SizeHint};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::Watcher;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::time::sleep;

/// The most bytes of a request's head: room for the longest URL that hyper takes, and some headers.
const MAX_HEAD_BYTES: u32 = 80 << 10;
/// The most requests at once on an HTTP/2 connection. Its client holds further ones back.
const MAX_STREAMS: u32 = 256;
/// How much of a request's body an HTTP/2 client may send before the handler reads it.
const STREAM_WINDOW_BYTES: u32 = 64 << 10;

/// An HTTP/2 client must read at least this much of an answer in each period of its patience.
const SLICE_BYTES: usize = 64 << 10;

pub(super) struct Connection {
    pub(super) client: SocketAddr,
    pub(super) routes: watch::Receiver<Router>,
    pub(super) watcher: Watcher,
    /// How long the client may take over a request's head, or leave an answer unread.
    pub(super) patience: Duration,
}

impl Connection {
    pub(super) async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let Self { client, routes, watcher, patience } = self;
        let activity = Arc::new(Activity::default());
        let shared = Arc::clone(&activity);
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(ConnectInfo(client));
            let stream = (request.version() == Version::HTTP_2).then(|| Arc::clone(&shared));
            match stream {
                Some(_) => name_host(&mut request),
                None => shared.is_http1.store(true, Relaxed),
            }
            let response = TowerToHyperService::new(routes.borrow().clone()).call(request);
            response.map_ok(|response| match stream {
                Some(activity) => activity.track(response),
                None => response,
            })
        });
        let mut http = auto::Builder::new(TokioExecutor::new());
        http.http1()
            .timer(TokioTimer::new())
            .header_read_timeout(patience)
            .max_buf_size(MAX_HEAD_BYTES as usize);
        // The connection's window holds those of all its streams. Otherwise the bodies that wait for
        // their turn could fill it, and stop the body whose turn it is.
        http.http2()
            .max_header_list_size(MAX_HEAD_BYTES)
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(MAX_STREAMS * STREAM_WINDOW_BYTES);
        tokio::select! {
            // A connection's failure concerns only its client.
            _ = watcher.watch(http.serve_connection(TokioIo::new(stream), service)) => {}
            () = activity.lapse(patience) => {}
        }
    }
}

/// Gives an HTTP/2 request the `Host` header that the guard checks. HTTP/2 names the host in the URI.
fn name_host(request: &mut Request<Incoming>) {
    if let Some(Ok(host)) = request.uri().authority().map(|it| HeaderValue::from_str(it.as_str())) {
        request.headers_mut().insert(header::HOST, host);
    }
}

/// What a connection has been doing. Each HTTP/2 request holds a reference until it is answered.
#[derive(Default)]
struct Activity {
    is_http1: AtomicBool,
    /// The present period, if an answer has made progress in it. That answer holds a reference until it
    /// makes progress again, or has been sent.
    period: Mutex<Option<Arc<Period>>>,
}

#[derive(Default)]
struct Period;

/// An answer that is handed to hyper a slice at a time, so that its progress shows.
struct Tracked {
    body: Body,
    /// What is left of the body's last frame.
    rest: Bytes,
    activity: Arc<Activity>,
    period: Arc<Period>,
}

impl HttpBody for Tracked {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        if self.rest.is_empty() {
            match ready!(Pin::new(&mut self.body).poll_frame(context)?).map(Frame::into_data) {
                Some(Ok(bytes)) => self.rest = bytes,
                Some(Err(trailers)) => return Poll::Ready(Some(Ok(trailers))),
                None => return Poll::Ready(None),
            }
        }
        self.period = self.activity.present_period();
        let length = self.rest.len().min(SLICE_BYTES);
        let slice = Unsent { bytes: self.rest.split_to(length), _period: Arc::clone(&self.period) };
        Poll::Ready(Some(Ok(Frame::data(Bytes::from_owner(slice)))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let unread = self.body.size_hint().exact();
        unread.map(|bytes| SizeHint::with_exact(bytes + self.rest.len() as u64)).unwrap_or_default()
    }
}

/// Part of an answer, which counts as unsent until it is dropped.
struct Unsent {
    bytes: Bytes,
    _period: Arc<Period>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Activity {
    /// The references that the connection itself and its service hold.
    const OWN_REFERENCES: usize = 2;

    fn present_period(&self) -> Arc<Period> {
        Arc::clone(self.period.lock().get_or_insert_default())
    }

    fn track(self: Arc<Self>, response: Response) -> Response {
        let period = self.present_period();
        if response.body().is_end_stream() {
            return response;
        }
        response.map(|body| Body::new(Tracked { body, rest: Bytes::new(), activity: self, period }))
    }

    /// Resolves once a whole `period` has had no request, or has passed since an unsent answer last made
    /// progress. It never resolves for a connection that has made a request in HTTP/1.1.
    async fn lapse(self: &Arc<Self>, period: Duration) {
        let mut previous = None;
        loop {
            sleep(period).await;
            if self.is_http1.load(Relaxed) {
                return std::future::pending().await;
            }
            let has_requests = Arc::strong_count(self) > Self::OWN_REFERENCES;
            let overdue = std::mem::replace(&mut previous, self.period.lock().take());
            let is_idle = !has_requests && previous.is_none();
            if is_idle || overdue.is_some_and(|period| Arc::strong_count(&period) > 1) {
                return;
            }
        }
    }
}
