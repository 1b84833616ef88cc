//! Frames: a length, and then the messages of many groups for one node.
//!
//! Fields have fixed places, which costs less than the protocol buffers that TiKV sends. Only the
//! fields that elections, heartbeats and appends use are carried. Both ends are the same binary.

use bench_harness::REPLICAS;
use bytes::{Buf, BufMut, Bytes};
use protobuf::ProtobufEnum;
use raft::prelude::{Entry, Message, MessageType};

pub(crate) const LENGTH_BYTES: usize = size_of::<u64>();

/// The frame that is being built for each node.
#[derive(Default)]
pub(crate) struct Frames([Vec<u8>; REPLICAS]);

impl Frames {
    pub(crate) fn push(&mut self, partition: usize, message: &Message) {
        let frame = &mut self.0[message.to as usize - 1];
        if frame.is_empty() {
            frame.put_u64_le(0);
        }
        frame.put_u32_le(partition as u32);
        frame.put_u32_le(message.entries.len() as u32);
        frame.put_slice(&[
            message.msg_type as u8,
            message.from as u8,
            message.to as u8,
            message.reject.into(),
        ]);
        let numbers = [
            message.term,
            message.log_term,
            message.index,
            message.commit,
            message.commit_term,
            message.reject_hint,
        ];
        frame.put_slice(numbers.map(u64::to_le_bytes).as_flattened());
        for entry in &message.entries {
            frame.put_u64_le(entry.term);
            frame.put_u32_le(entry.data.len() as u32);
            frame.put_slice(&entry.data);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(Vec::is_empty)
    }

    /// Hands each frame that has messages to `send`, with its node, and empties it.
    pub(crate) fn drain(&mut self, mut send: impl FnMut(usize, &[u8])) {
        for (node, frame) in self.0.iter_mut().enumerate() {
            if let Some((length, messages)) = frame.split_first_chunk_mut::<LENGTH_BYTES>() {
                *length = (messages.len() as u64).to_le_bytes();
                send(node, frame);
                frame.clear();
            }
        }
    }
}

/// Takes a message and its partition from the front of `rest`, which is the end of `frame`.
pub(crate) fn take_message(frame: &Bytes, rest: &mut &[u8]) -> (usize, Message) {
    let (partition, entries) = (rest.get_u32_le(), rest.get_u32_le());
    let mut message = Message {
        msg_type: MessageType::from_i32(rest.get_u8().into()).expect("the same binary wrote it"),
        from: rest.get_u8().into(),
        to: rest.get_u8().into(),
        reject: rest.get_u8() != 0,
        term: rest.get_u64_le(),
        log_term: rest.get_u64_le(),
        index: rest.get_u64_le(),
        commit: rest.get_u64_le(),
        commit_term: rest.get_u64_le(),
        reject_hint: rest.get_u64_le(),
        ..Message::default()
    };
    let take_entry = |position| {
        let (term, length) = (rest.get_u64_le(), rest.get_u32_le() as usize);
        let data = frame.slice_ref(&rest[..length]);
        rest.advance(length);
        Entry { term, index: message.index + 1 + u64::from(position), data, ..Entry::default() }
    };
    message.entries = (0..entries).map(take_entry).collect();
    (partition as usize, message)
}
