//! The receiving side of a link: a reader task for each channel, and the budgets that pause them.
//!
//! A frame's length is checked and charged to a budget before any memory is allocated for it. Each kind
//! of channel has a budget of its own, for two reasons. A request may be held until log frames have
//! arrived, so it must not use up their budget. And small frames must not wait for large ones. Urgent
//! frames are charged to no budget.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use metrics::{Counter, counter};
use quinn::RecvStream;
use rkyv::util::AlignedVec;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use super::channel::{Channel, OversizedFrame};
use super::link::FRAME_OVERHEAD_BYTES;
use super::transfer::IncomingSnapshot;
use super::{Inbound, Link};
use crate::format::archive::FormatError;
use crate::identity::HeardCount;

/// How many bytes of received frames the owner may hold, for each link and kind of channel.
pub(super) const BUDGET_BYTES: usize = 64 << 20;
const _: () = assert!(Channel::Log(0).max_frame_bytes() + FRAME_OVERHEAD_BYTES <= BUDGET_BYTES);

/// Holds a frame's bytes against its link's budget, until it is dropped.
#[derive(Debug, Default)]
pub(crate) struct Permit {
    _charge: Option<OwnedSemaphorePermit>,
}

/// Why a channel could not be read. Any of these ends the link.
#[derive(Debug, thiserror::Error)]
enum ReceiveError {
    #[error("the peer opened an unknown channel, {0}")]
    UnknownChannel(u8),
    #[error("the peer closed a channel")]
    Closed,
    #[error(transparent)]
    Oversized(#[from] OversizedFrame),
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error(transparent)]
    Read(#[from] quinn::ReadError),
}

/// Hands what arrives on `link` to `inbound`. Returns once the link has ended and nothing more of
/// it can be delivered.
pub(super) async fn deliver(link: &Link, inbound: &Arc<dyn Inbound>, heard: HeardCount) {
    let receiver = Arc::new(Receiver {
        link: link.clone(),
        inbound: Arc::clone(inbound),
        heard,
        budgets: std::array::from_fn(|_| Arc::new(Semaphore::new(BUDGET_BYTES))),
        frames: counter!("raftstore_transport_received_frames_total"),
        bytes: counter!("raftstore_transport_received_bytes_total"),
    });
    let mut readers = JoinSet::new();
    while link.end_reason().is_none() {
        tokio::select! {
            stream = link.connection().accept_uni() => match stream {
                Ok(stream) => drop(readers.spawn(Arc::clone(&receiver).read(stream))),
                Err(error) => link.fail(&error),
            },
            streams = link.connection().accept_bi() => match streams {
                Ok((answer, stream)) => {
                    inbound.snapshot(link.clone(), IncomingSnapshot::new(answer, stream));
                }
                Err(error) => link.fail(&error),
            },
            Some(stopped) = readers.join_next() => match stopped {
                Ok(Ok(())) => {}
                Ok(Err(error)) => link.fail(&error),
                Err(panic) => link.fail(&panic),
            },
        }
    }
    readers.shutdown().await;
}

/// What the reader tasks of one link share.
struct Receiver {
    link: Link,
    inbound: Arc<dyn Inbound>,
    heard: HeardCount,
    budgets: [Arc<Semaphore>; Channel::KIND_COUNT],
    frames: Counter,
    bytes: Counter,
}

impl Receiver {
    /// Reads one channel, and delivers its frames in order until the link ends.
    async fn read(self: Arc<Self>, stream: RecvStream) -> Result<(), ReceiveError> {
        let mut stream = ChunkReader::new(stream);
        let [tag] = stream.array().await?;
        let channel = Channel::from_tag(tag).ok_or(ReceiveError::UnknownChannel(tag))?;
        while self.link.end_reason().is_none() {
            let length = u32::from_le_bytes(stream.array().await?) as usize;
            channel.check_length(length)?;
            self.heard.raise(u64::from_le_bytes(stream.array().await?));
            let permit = self.charge(channel, length).await;
            // With no capacity there would be no allocation to be aligned.
            let mut frame = AlignedVec::<16>::with_capacity(length.max(1));
            stream.take(length, |part| frame.extend_from_slice(part)).await?;
            self.frames.increment(1);
            self.bytes.increment(length as u64);
            let (peer, link) = (self.link.peer(), self.link.id());
            let frame = Bytes::from_owner(frame);
            self.inbound.frame(peer, link, frame, permit)?;
        }
        Ok(())
    }

    /// Waits until the channel's budget has room for a frame of `length` bytes, and takes that room.
    async fn charge(&self, channel: Channel, length: usize) -> Permit {
        let Some((kind, _)) = channel.kind() else {
            return Permit::default();
        };
        let budget = &self.budgets[usize::from(kind)];
        let cost = (length + FRAME_OVERHEAD_BYTES) as u32;
        let charge = Arc::clone(budget).acquire_many_owned(cost).await;
        Permit { _charge: Some(charge.expect("a budget is never closed")) }
    }
}

/// A buffered reader for a QUIC stream. It takes many packets' worth at a time, and copies from them
/// outside the lock that all of a connection's streams share.
struct ChunkReader {
    stream: RecvStream,
    chunks: [Bytes; 32],
    next: usize,
    filled: usize,
}

impl ChunkReader {
    fn new(stream: RecvStream) -> Self {
        Self { stream, chunks: Default::default(), next: 0, filled: 0 }
    }

    /// Gives the next `wanted` bytes to `sink`, in parts.
    async fn take(
        &mut self,
        mut wanted: usize,
        mut sink: impl FnMut(&[u8]),
    ) -> Result<(), ReceiveError> {
        while wanted > 0 {
            if self.next == self.filled {
                let filled = self.stream.read_chunks(&mut self.chunks).await?;
                (self.next, self.filled) = (0, filled.ok_or(ReceiveError::Closed)?);
            }
            let chunk = &mut self.chunks[self.next];
            let taken = wanted.min(chunk.len());
            sink(&chunk[..taken]);
            wanted -= taken;
            chunk.advance(taken);
            if chunk.is_empty() {
                // Even an empty chunk keeps its packet's buffer alive.
                *chunk = Bytes::new();
                self.next += 1;
            }
        }
        Ok(())
    }

    async fn array<const N: usize>(&mut self) -> Result<[u8; N], ReceiveError> {
        let mut array = [0; N];
        let mut filled = 0;
        self.take(N, |part| {
            array[filled..][..part.len()].copy_from_slice(part);
            filled += part.len();
        })
        .await?;
        Ok(array)
    }
}
