//! A link, and its sending side: a queue and a writer task for each channel in use.
//!
//! No frame is dropped while the link lives. A frame that cannot be queued ends the link, so the
//! receiver sees a prefix of each channel and then the end.
//!
//! Each frame follows a prefix: its length (`u32`) and the count of journal writes that its sender had
//! synced (`u64`), both little-endian. The receiver remembers the count, so it can later tell if the
//! sender has forgotten something that it acknowledged.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, io};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use consensus::{LinkId, NodeId};
use metrics::{Counter, counter};
use quinn::rustls::pki_types::UnixTime;
use quinn::{Connection, RecvStream, SendStream, VarInt};
use tokio::runtime::Handle;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio_util::sync::CancellationToken;

use super::channel::{Channel, SNAPSHOT_PRIORITY};
use crate::format::frame::FrameParts;
use crate::identity::Stamps;

/// A link ends if more than this is waiting to be sent. The limit is a last resort: it is above what
/// the send windows admit together, even with the largest number of workers.
pub(crate) const MAX_QUEUED_BYTES: usize = 1 << 30;
const CONGESTED_BYTES: usize = 64 << 20;
/// What a budget is charged for a frame on top of its length, so that tiny frames are bounded too.
pub(super) const FRAME_OVERHEAD_BYTES: usize = 128;
const MAX_FRAMES_PER_WRITE: usize = 256;
const PREFIX_BYTES: usize = size_of::<u32>() + size_of::<u64>();

/// One unbroken connection to a peer. Clones share it.
#[derive(Clone)]
pub(crate) struct Link(Arc<Inner>);

/// The state that the clones of a [`Link`] share.
struct Inner {
    peer: NodeId,
    id: LinkId,
    connection: Connection,
    /// When the link was made. The peer's certificate is rechecked as of this time.
    made: UnixTime,
    stamps: Arc<Stamps>,
    runtime: Handle,
    /// The queue of each channel, by tag. A channel's first frame makes its queue and starts its
    /// writer.
    queues: [OnceLock<UnboundedSender<FrameParts>>; Channel::COUNT],
    queued_bytes: AtomicUsize,
    end_reason: OnceLock<String>,
    ended: CancellationToken,
    sent_frames: Counter,
    sent_bytes: Counter,
}

impl Link {
    pub(super) fn new(peer: NodeId, connection: Connection, stamps: Arc<Stamps>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self(Arc::new(Inner {
            peer,
            id: LinkId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            connection,
            made: UnixTime::now(),
            stamps,
            runtime: Handle::current(),
            queues: [const { OnceLock::new() }; Channel::COUNT],
            queued_bytes: AtomicUsize::new(0),
            end_reason: OnceLock::new(),
            ended: CancellationToken::new(),
            sent_frames: counter!("raftstore_transport_sent_frames_total"),
            sent_bytes: counter!("raftstore_transport_sent_bytes_total"),
        }))
    }

    pub(crate) fn peer(&self) -> NodeId {
        self.0.peer
    }

    /// The link's id. It is unique in this process, and higher than that of any earlier link with the
    /// same peer.
    pub(crate) fn id(&self) -> LinkId {
        self.0.id
    }

    pub(crate) fn rtt(&self) -> Duration {
        self.0.connection.rtt()
    }

    pub(crate) fn queued_bytes(&self) -> usize {
        self.0.queued_bytes.load(Ordering::Relaxed)
    }

    /// Whether so much is waiting to be sent that only what Raft's windows admit should be added.
    pub(crate) fn is_congested(&self) -> bool {
        self.queued_bytes() > CONGESTED_BYTES
    }

    /// Ends the link, discarding what is queued. The first reason given is logged on both nodes.
    pub(crate) fn end(&self, reason: &str) {
        if self.0.end_reason.set(reason.to_owned()).is_ok() {
            // The connection is closed before the writers are cancelled. A cancelled writer finishes
            // its stream, even in the middle of a frame, and the peer could report that in place of the
            // reason.
            let connection = &self.0.connection;
            connection.close(VarInt::from_u32(0), reason.as_bytes());
            self.0.ended.cancel();
        }
    }

    /// Runs `work`, or returns `None` once the link has ended.
    pub(crate) async fn unless_ended<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.0.ended.run_until_cancelled(work).await
    }

    /// Queues `frame`, from any thread and without blocking. Does nothing once the link has ended.
    pub(crate) fn send(&self, channel: Channel, frame: Bytes) {
        self.send_parts(channel, frame.into());
    }

    /// Like [`send`](Self::send), for the frame that these parts make when they are joined.
    pub(crate) fn send_parts(&self, channel: Channel, frame: FrameParts) {
        if self.end_reason().is_some() {
            return;
        }
        if let Err(oversized) = channel.check_length(frame.len()) {
            return self.end(&oversized.to_string());
        }
        let cost = frame.len() + FRAME_OVERHEAD_BYTES;
        if self.0.queued_bytes.fetch_add(cost, Ordering::Relaxed) + cost > MAX_QUEUED_BYTES {
            return self.end(&format!("over {MAX_QUEUED_BYTES} bytes are waiting to be sent"));
        }
        let queue = &self.0.queues[usize::from(channel.tag())];
        // A writer stops only when the link has ended, so a failed send needs no handling.
        let _ = queue.get_or_init(|| self.start_writer(channel)).send(frame);
    }

    /// Opens a stream for a snapshot, at a lower priority than every channel. This waits while the peer
    /// allows no more streams.
    pub(crate) async fn open_snapshot_stream(&self) -> io::Result<(SendStream, RecvStream)> {
        let (stream, answer) = self.0.connection.open_bi().await?;
        stream.set_priority(SNAPSHOT_PRIORITY)?;
        Ok((stream, answer))
    }

    pub(super) fn connection(&self) -> &Connection {
        &self.0.connection
    }

    pub(super) fn made(&self) -> UnixTime {
        self.0.made
    }

    pub(super) fn end_reason(&self) -> Option<&str> {
        self.0.end_reason.get().map(String::as_str)
    }

    fn start_writer(&self, channel: Channel) -> UnboundedSender<FrameParts> {
        let (sender, queue) = mpsc::unbounded_channel();
        let link = self.clone();
        self.0.runtime.spawn(async move {
            let write = link.write(channel, queue);
            if let Some(Err(error)) = link.0.ended.run_until_cancelled(write).await {
                link.fail(&error);
            }
        });
        sender
    }

    /// Ends the link because of a stream's error. If the connection has closed, its own reason says
    /// more, and is used instead.
    pub(super) fn fail(&self, error: &dyn fmt::Display) {
        match self.0.connection.close_reason() {
            Some(cause) => self.end(&cause.to_string()),
            None => self.end(&error.to_string()),
        }
    }

    /// Opens the channel's stream, and writes its queued frames to it in batches.
    async fn write(
        &self,
        channel: Channel,
        mut queue: UnboundedReceiver<FrameParts>,
    ) -> io::Result<()> {
        let mut stream = self.0.connection.open_uni().await?;
        stream.set_priority(channel.priority())?;
        stream.write_all(&[channel.tag()]).await?;
        let mut frames = Vec::new();
        let mut prefixes = BytesMut::new();
        let mut chunks = Vec::new();
        while queue.recv_many(&mut frames, MAX_FRAMES_PER_WRITE).await > 0 {
            let count = frames.len();
            let bytes: usize = frames.iter().map(FrameParts::len).sum();
            let synced = self.0.stamps.current().synced;
            prefixes.reserve(count * PREFIX_BYTES);
            for frame in frames.drain(..) {
                prefixes.put_u32_le(frame.len() as u32);
                prefixes.put_u64_le(synced);
                chunks.push(prefixes.copy_to_bytes(PREFIX_BYTES));
                chunks.extend(frame.0.into_iter().filter(|part| !part.is_empty()));
            }
            stream.write_all_chunks(&mut chunks).await?;
            chunks.clear();
            let cost = bytes + count * FRAME_OVERHEAD_BYTES;
            self.0.queued_bytes.fetch_sub(cost, Ordering::Relaxed);
            self.0.sent_frames.increment(count as u64);
            self.0.sent_bytes.increment(bytes as u64);
        }
        Ok(())
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "link {} to node {}", self.id(), self.peer())
    }
}
