//! Writes a watch out as server-sent events.
//!
//! An event's text is made once, and all who watch its key share it. So a cursor goes into a chunk of its own,
//! just before the event whose `id` it is.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use futures_util::{StreamExt, stream};
use raftstore_api::data::{Base64, KeyEvent};
use raftstore_api::limits::MAX_WATCH_CURSOR_BYTES;

use super::cursor::{self, WatchCursor};
use crate::http::ApiError;
use crate::service::watch::{Burst, Event, Watcher};
use crate::state::kv::{KeyChange, Span};
use crate::state::metadata::VolumeId;

/// A stream that has been silent for this long gets a comment, so that clients and proxies see that it lives.
const SILENCE: Duration = Duration::from_secs(4);
/// A quiet stream gets a new cursor this often, since its last one would expire as other keys change.
const CURSOR_INTERVAL: Duration = Duration::from_secs(20);
const SYNCED: Bytes = Bytes::from_static(b"event: synced\ndata: {}\n\n");

/// The stream of one watch.
pub(super) struct Events {
    watcher: Watcher,
    volume: VolumeId,
    span: Span,
    is_allowed: Box<dyn Fn() -> bool + Send + Sync>,
    last_chunk: Instant,
    last_cursor: Instant,
    /// The events that are being sent. Their memory counts for as long as they are held.
    sending: Vec<Arc<Event>>,
}

impl Events {
    pub(super) fn new(
        watcher: Watcher,
        (volume, span): (VolumeId, Span),
        is_allowed: Box<dyn Fn() -> bool + Send + Sync>,
    ) -> Result<Self, ApiError> {
        let now = Instant::now();
        let events = Self {
            watcher,
            volume,
            span,
            is_allowed,
            last_chunk: now,
            last_cursor: now,
            sending: Vec::new(),
        };
        events.id_line().map_err(ApiError::bad_request).map(|_| events)
    }

    /// A watch that ends says why in a comment.
    pub(super) fn into_body(self) -> Body {
        let bursts = stream::unfold(Some(self), |events| async {
            let mut events = events?;
            Some(match events.next().await {
                Ok(chunks) => (chunks, Some(events)),
                Err(reason) => (
                    vec![format!(": ended: {}\n\n", reason.replace(['\r', '\n'], " ")).into()],
                    None,
                ),
            })
        });
        Body::from_stream(bursts.flat_map(stream::iter).map(Ok::<Bytes, Infallible>))
    }

    /// The chunks of the next burst, of which there may be none.
    async fn next(&mut self) -> Result<Vec<Bytes>, String> {
        self.sending = Vec::new();
        let Burst { events, has_synced } =
            self.watcher.next().await.map_err(|it| it.to_string())?;
        if !(self.is_allowed)() {
            return Err(
                "the credentials have been withdrawn, or the volume has been deleted".to_owned()
            );
        }
        let texts = events.iter().map(|event| text(event));
        let (mut chunks, now) =
            (Vec::from_iter(texts.chain(has_synced.then_some(SYNCED))), Instant::now());
        if self.watcher.has_cursor()
            && (!chunks.is_empty() || now - self.last_cursor >= CURSOR_INTERVAL)
        {
            let last = chunks.pop().unwrap_or(Bytes::from_static(b"\n"));
            chunks.extend([self.id_line()?, last]);
            self.last_cursor = now;
        } else if chunks.is_empty() && now - self.last_chunk >= SILENCE {
            chunks.push(Bytes::from_static(b":\n\n"));
        }
        if !chunks.is_empty() {
            (self.last_chunk, self.sending) = (now, events);
        }
        Ok(chunks)
    }

    fn id_line(&self) -> Result<Bytes, String> {
        let (volume, span, position) =
            (self.volume, self.span.clone(), self.watcher.position().pack());
        let text = cursor::to_text(&WatchCursor { volume, span, position }, WatchCursor::SEED);
        if text.len() > MAX_WATCH_CURSOR_BYTES {
            return Err(format!(
                "the cursor is over the limit of {MAX_WATCH_CURSOR_BYTES} bytes: watch fewer partitions"
            ));
        }
        Ok(format!("id: {text}\n").into())
    }
}

fn text(Event { change: KeyChange { key, version, value }, text, .. }: &Event) -> Bytes {
    let render = || {
        let (name, value) = (if value.is_some() { "put" } else { "delete" }, value.as_ref());
        let data = KeyEvent {
            key: key.clone(),
            value: value.map(|it| Base64(it.to_vec())),
            version: version.0,
        };
        let data = serde_json::to_string(&data).expect("it is plain data");
        format!("event: {name}\ndata: {data}\n\n").into()
    };
    text.get_or_init(render).clone()
}
