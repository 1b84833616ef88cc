//! This node's stream: proposals on their way out, and the answers that they wait for.

use std::collections::VecDeque;

use anyhow::Result;
use bytes::{Bytes, BytesMut};
use futures_channel::oneshot;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::WINDOW_BYTES;
use crate::journal::JournalInput;
use crate::links::Follower;
use crate::record::{HEADER_BYTES, put_header};

/// A command of this size or more is sent without a copy. Shorter ones are copied into one buffer,
/// since quinn searches its list of buffers for every packet.
const SHARED_FROM_BYTES: usize = 32 << 10;
const BUFFER_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct Outbox {
    stream: Mutex<Stream>,
    grown: Notify,
}

#[derive(Default)]
struct Stream {
    /// What has not been sent: `pieces`, and then `tail`.
    pieces: VecDeque<Bytes>,
    tail: BytesMut,
    proposed_bytes: u64,
    sent_bytes: u64,
    /// Each unanswered call, with where its last record ends.
    waiting: VecDeque<(u64, oneshot::Sender<()>)>,
}

impl Outbox {
    /// Appends commands to the stream. The receiver resolves when all of them are durable.
    pub(crate) fn push(
        &self,
        commands: impl IntoIterator<Item = (u64, Bytes)>,
    ) -> oneshot::Receiver<()> {
        let mut stream = self.stream.lock();
        if stream.sent_bytes == stream.proposed_bytes {
            self.grown.notify_one();
        }
        commands.into_iter().for_each(|(partition, command)| stream.push(partition, command));
        let (end, (answer, answered)) = (stream.proposed_bytes, oneshot::channel());
        stream.waiting.push_back((end, answer));
        answered
    }

    pub(crate) async fn run(&self, mut own: JournalInput, followers: [Follower; 2]) -> Result<()> {
        let [mut first, mut second] = followers;
        loop {
            tokio::select! {
                () = self.grown.notified() => {}
                changed = own.synced.changed() => changed?,
                changed = first.synced.changed() => changed?,
                changed = second.synced.changed() => changed?,
            }
            let [here, one, other] = [&mut own.synced, &mut first.synced, &mut second.synced]
                .map(|synced| *synced.borrow_and_update());
            let mut stream = self.stream.lock();
            let pieces = stream.take_until(here.min(one).min(other) + WINDOW_BYTES as u64);
            if !pieces.is_empty() {
                first.pieces.send(pieces.clone())?;
                second.pieces.send(pieces.clone())?;
                own.append(pieces)?;
            }
            let durable = here.min(one.max(other));
            while let Some((_, answer)) = stream.waiting.pop_front_if(|(end, _)| *end <= durable) {
                // The proposer may have stopped waiting.
                let _ = answer.send(());
            }
        }
    }
}

impl Stream {
    fn push(&mut self, partition: u64, command: Bytes) {
        self.proposed_bytes += (HEADER_BYTES + command.len()) as u64;
        if self.tail.capacity() - self.tail.len() < HEADER_BYTES + SHARED_FROM_BYTES {
            self.cut();
            self.tail.reserve(BUFFER_BYTES);
        }
        put_header(&mut self.tail, partition, &command);
        if command.len() < SHARED_FROM_BYTES {
            self.tail.extend_from_slice(&command);
        } else {
            self.cut();
            self.pieces.push_back(command);
        }
    }

    fn cut(&mut self) {
        if !self.tail.is_empty() {
            self.pieces.push_back(self.tail.split().freeze());
        }
    }

    /// Takes what is unsent, up to this offset in the stream.
    fn take_until(&mut self, limit: u64) -> Vec<Bytes> {
        let mut taken = Vec::new();
        while self.sent_bytes < limit.min(self.proposed_bytes) {
            self.cut();
            let next = &mut self.pieces[0];
            let piece = next.split_to(next.len().min((limit - self.sent_bytes) as usize));
            self.pieces.pop_front_if(|next| next.is_empty());
            self.sent_bytes += piece.len() as u64;
            taken.push(piece);
        }
        taken
    }
}
