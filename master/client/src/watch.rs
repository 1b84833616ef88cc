//! Follows a watch's server-sent events, and resumes it on another node when its stream ends.
//!
//! A cursor comes only with the last event of a burst. So events are held back until it has come, or those
//! before a break would be repeated after it.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http::Method;
use http_body_util::BodyExt;
use raftstore_api::data::{KeyEvent, WatchRequest};
use raftstore_api::limits::MAX_JSON_BYTES;
use raftstore_api::{Address, Effect};
use tokio::time::timeout;

use crate::retry::Retry;
use crate::transport::{Body, Patience};
use crate::volume::with_body;
use crate::{Error, Miss, Stream, Volume};

/// A node sends something every few seconds, so one that is silent for this long has hung.
const SILENCE: Duration = Duration::from_secs(20);

/// What a watch reports.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "a field's name says what it holds")]
pub enum Event {
    /// A key has been written, or with `initial` exists.
    Put { key: String, value: Bytes, version: u64 },
    /// A key has been deleted, or has expired.
    Delete { key: String, version: u64 },
    /// The watch has caught up. This comes once.
    Synced,
    /// A later watch that is given this cursor gets just the changes that follow here.
    Cursor(String),
}

struct Watch {
    volume: Volume,
    /// It gets each new cursor.
    request: WatchRequest,
    connection: Option<Connection>,
    ready: VecDeque<Event>,
    /// Events have been reported that no cursor covers, so the watch cannot be resumed.
    is_listing: bool,
    has_synced: bool,
    /// The tries since a stream last brought a cursor.
    retry: Option<Retry>,
}

struct Connection {
    node: Address,
    body: Body,
    buffer: BytesMut,
    /// So much of the buffer has no end of a line.
    scanned: usize,
    /// The events since the last cursor.
    held: Vec<Event>,
}

/// The fields of one server-sent event.
#[derive(Default)]
struct Message {
    name: Bytes,
    data: Bytes,
    id: Option<String>,
}

impl Volume {
    /// Watches keys. No change is lost, repeated or out of its key's order, whichever nodes fail.
    ///
    /// The stream ends with an error if no node serves it for [`retry_for`](crate::Options::retry_for), if it
    /// breaks among the `initial` keys, or with the kind `CursorExpired` if it is not read for minutes.
    pub fn watch(&self, request: WatchRequest) -> Stream<Event> {
        let (connection, ready, is_listing, has_synced, retry) = Default::default();
        let watch = Watch {
            volume: self.clone(),
            request,
            connection,
            ready,
            is_listing,
            has_synced,
            retry,
        };
        stream::try_unfold(watch, async |mut watch| Ok(Some((watch.next().await?, watch)))).boxed()
    }
}

impl Watch {
    async fn next(&mut self) -> Result<Event, Error> {
        loop {
            if let Some(event) = self.ready.pop_front() {
                return Ok(event);
            }
            match self.read().await {
                Err(error) if self.is_listing => return Err(error),
                Err(error) => {
                    self.retry.get_or_insert_with(|| self.volume.retry()).after(error).await?
                }
                Ok(()) => {}
            }
        }
    }

    /// Reads one message. After an error, the watch has no connection.
    async fn read(&mut self) -> Result<(), Error> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let (event, id) = connection.next().await.and_then(Message::parse).map_err(|why| {
            self.volume.batcher.router.blame(&connection.node);
            Error::Unavailable(format!("{}: the watch has ended: {why}", connection.node))
        })?;
        let is_news = |event: &Event| {
            *event != Event::Synced || !std::mem::replace(&mut self.has_synced, true)
        };
        connection.held.extend(event.filter(is_news));
        if self.request.cursor.is_none() && id.is_none() {
            self.is_listing |= !connection.held.is_empty();
            self.ready.extend(connection.held.drain(..));
        } else if let Some(cursor) = id {
            self.ready.extend(connection.held.drain(..).chain([Event::Cursor(cursor.clone())]));
            // The cursor holds the rest of the request, and a URL's length is limited.
            self.request = WatchRequest { cursor: Some(cursor), ..WatchRequest::default() };
            (self.is_listing, self.retry) = (false, None);
        }
        self.connection = Some(connection);
        Ok(())
    }

    async fn connect(&mut self) -> Result<Connection, Error> {
        let (Self { volume, request, .. }, router) = (&*self, &self.volume.batcher.router);
        let node = router.pick(&volume.target(request.prefix.as_deref().unwrap_or_default()))?;
        let request = with_body(volume.head(Method::GET, "/watch", request)?, Bytes::new())?;
        let (transport, limit) = (&router.client.transport, volume.limit());
        let refusal = match transport.open(&node, request, Patience::Lasting(limit)).await {
            Ok(response) if response.status().is_success() => {
                let (buffer, scanned, held) = Default::default();
                return Ok(Connection { node, body: response.into_body(), buffer, scanned, held });
            }
            Ok(response) => {
                timeout(limit, transport.read(response)).await.unwrap_or(Err(Miss::Timeout(limit)))
            }
            Err(miss) => Err(miss),
        };
        let unexpected = || Error::Unavailable(format!("{node}: the answer is not a watch"));
        Err(router.judge(&node, Effect::Read, refusal).err().unwrap_or_else(unexpected))
    }
}

impl Connection {
    /// Reads the next message, or says why there is none.
    async fn next(&mut self) -> Result<Message, String> {
        let mut message = Message::default();
        loop {
            let line = self.line().await?;
            let field =
                |name: &str| line.strip_prefix(name.as_bytes()).map(|rest| line.slice_ref(rest));
            let text = |bytes: Bytes| String::from_utf8_lossy(&bytes).into_owned();
            if line.is_empty() {
                return Ok(message);
            } else if let Some(reason) = field(": ended: ") {
                return Err(text(reason));
            }
            message.name = field("event: ").unwrap_or(message.name);
            message.data = field("data: ").unwrap_or(message.data);
            message.id = field("id: ").map(text).or(message.id);
        }
    }

    async fn line(&mut self) -> Result<Bytes, String> {
        loop {
            if let Some(at) = self.buffer[self.scanned..].iter().position(|&byte| byte == b'\n') {
                let length = std::mem::take(&mut self.scanned) + at;
                return Ok(self.buffer.split_to(length + 1).freeze().slice(..length));
            } else if self.buffer.len() > MAX_JSON_BYTES {
                return Err("a line is too long".to_owned());
            }
            self.scanned = self.buffer.len();
            let frame =
                timeout(SILENCE, self.body.frame()).await.map_err(|_| "the node is silent")?;
            let frame = frame.ok_or("the node has closed it")?.map_err(|miss| miss.to_string())?;
            self.buffer.extend_from_slice(&frame.into_data().unwrap_or_default());
        }
    }
}

impl Message {
    /// The event, if the message is one that this release knows, and the cursor.
    fn parse(self) -> Result<(Option<Event>, Option<String>), String> {
        let change = || {
            serde_json::from_slice(&self.data)
                .map_err(|cause| format!("an event is garbled: {cause}"))
        };
        let event = match &self.name[..] {
            b"put" => change().map(|KeyEvent { key, value, version }| {
                Some(Event::Put {
                    key,
                    value: value.map(|value| value.0).unwrap_or_default().into(),
                    version,
                })
            })?,
            b"delete" => change()
                .map(|KeyEvent { key, version, .. }| Some(Event::Delete { key, version }))?,
            b"synced" => Some(Event::Synced),
            _ => None,
        };
        Ok((event, self.id))
    }
}
