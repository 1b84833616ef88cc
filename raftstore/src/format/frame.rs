//! A frame: all that one worker says to one peer, on one channel, in one turn.
//!
//! A frame is an archive, then the entries of its messages, each after its length, and last the length
//! of the archive. The lengths are `u32`, little-endian. The entries are outside the archive because
//! validating them there would visit every byte. A [shard's message](super::shard) gets a frame of its
//! own, in which it takes the place of the entries.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use consensus::{
    AppendOutcome, Body, Digest, Elapsed, Entry, Fingerprint, Header, Heartbeat, Index, Membership,
    Message, PartitionId, Payload, ReplicaId, Round, ShardMessage, TaggedPosition, Term, TermTag,
    VotePhase, WorkerId,
};
use rkyv::{Archive, Deserialize, Serialize, rancor};

use super::call::Call;
use super::stored::StoredPosition;
use super::{entry, shard};
use crate::format::archive::{self, Format, FormatError, formats};

/// The room that is reserved for a frame's root value, lengths and version, on top of its content.
const ENVELOPE_BYTES: usize = 64;

formats! {
    Frame = "frame", version 2;
}

/// The archive at the start of a frame.
#[derive(Debug, Archive, Serialize)]
enum Frame {
    Heartbeat { is_full: bool, digest: u64 },
    Messages(Vec<WireMessage>),
    Calls(Vec<Call>),
    Shard { packed_bytes: u32 },
}

/// An encoded frame, in parts that are joined only on the wire, so that a block's commands are not
/// copied.
#[derive(Clone)]
pub(crate) struct FrameParts(pub(crate) [Bytes; 3]);

impl FrameParts {
    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(Bytes::len).sum()
    }
}

impl From<Bytes> for FrameParts {
    fn from(whole: Bytes) -> Self {
        Self([whole, Bytes::new(), Bytes::new()])
    }
}

/// A frame, decoded.
#[derive(Debug)]
pub(crate) enum Received {
    /// A node's heartbeat. `is_full` says that the sender is short of [room](crate::Room).
    Heartbeat {
        heartbeat: Heartbeat,
        is_full: bool,
    },
    Messages(Messages),
    Shard(ShardMessage),
    Calls(Vec<Call>),
}

/// A validated frame of Raft messages that have not been decoded yet. The worker that they are for
/// decodes them as it goes, so that they are made, used and freed in one core's cache.
#[derive(Debug)]
pub(crate) struct Messages {
    frame: Bytes,
    /// The group of each message, in order.
    pub(crate) groups: Vec<PartitionId>,
}

impl Messages {
    /// Decodes the messages one by one. Their commands are slices of the frame. The caller must stop at
    /// the first error, because later messages could get the wrong entries.
    pub(crate) fn decode(
        &self,
    ) -> Result<impl Iterator<Item = Result<Message, FormatError>>, FormatError> {
        let (ArchivedFrame::Messages(messages), entries) = access(&self.frame)? else {
            unreachable!("the frame has been seen to hold messages");
        };
        let mut entries = self.frame.slice_ref(entries);
        Ok(messages.iter().map(move |message| {
            let WireMessage { header, body } =
                rkyv::api::low::deserialize::<_, rancor::Failure>(message)
                    .map_err(FormatError::malformed::<Frame>)?;
            Ok(Message { header: header.into(), body: body.decode(&mut entries)? })
        }))
    }
}

pub(crate) fn encode_heartbeat(heartbeat: Heartbeat, is_full: bool) -> Bytes {
    encode(&Frame::Heartbeat { is_full, digest: heartbeat.digest.0 }, &[], 0)
}

pub(crate) fn encode_calls(calls: Vec<Call>) -> Bytes {
    let bytes = calls.iter().map(Call::bytes).sum();
    encode(&Frame::Calls(calls), &[], bytes)
}

pub(crate) fn encode_shard(message: &ShardMessage) -> FrameParts {
    let (packed, commands) = shard::encode(message);
    let frame = Frame::Shard { packed_bytes: packed.len() as u32 };
    let mut head = encode(&frame, &[&packed], packed.len());
    let length = head.split_off(head.len() - size_of::<u32>());
    FrameParts([head, commands, length])
}

/// Joins a frame's archive, its `entries` and the archive's length. `bytes` estimates the size of the
/// result without its envelope, and serves only to size the buffer.
fn encode(frame: &Frame, entries: &[&[u8]], bytes: usize) -> Bytes {
    let mut encoded = archive::encode_in(frame, Vec::with_capacity(bytes + ENVELOPE_BYTES));
    let length = encoded.len() as u32;
    entries.iter().for_each(|part| encoded.extend_from_slice(part));
    encoded.extend_from_slice(&length.to_le_bytes());
    encoded.into()
}

/// Validates and decodes a frame. Raft messages and their entries are left for [`Messages::decode`].
pub(crate) fn decode(frame: Bytes) -> Result<Received, FormatError> {
    let (archive, rest) = access(&frame)?;
    Ok(match archive {
        ArchivedFrame::Shard { packed_bytes } => {
            let parts = rest.split_at_checked(packed_bytes.to_native() as usize);
            let (packed, commands) = parts
                .ok_or(FormatError::WrongLength { format: Frame::NAME, length: frame.len() })?;
            Received::Shard(shard::decode(packed, frame.slice_ref(commands))?)
        }
        ArchivedFrame::Heartbeat { is_full, digest } => Received::Heartbeat {
            heartbeat: Heartbeat { digest: Digest(digest.to_native()) },
            is_full: *is_full,
        },
        ArchivedFrame::Calls(calls) => Received::Calls(
            rkyv::deserialize::<_, rancor::Error>(calls)
                .map_err(FormatError::malformed::<Frame>)?,
        ),
        ArchivedFrame::Messages(messages) => {
            let groups = messages
                .iter()
                .map(|message| PartitionId(message.header.group.to_native()))
                .collect();
            Received::Messages(Messages { frame, groups })
        }
    })
}

/// Splits a frame into its archive, which it validates, and the bytes of its entries.
fn access(frame: &[u8]) -> Result<(&ArchivedFrame, &[u8]), FormatError> {
    let parts = frame
        .split_last_chunk()
        .and_then(|(rest, length)| rest.split_at_checked(u32::from_le_bytes(*length) as usize));
    let (archive, entries) =
        parts.ok_or(FormatError::WrongLength { format: Frame::NAME, length: frame.len() })?;
    Ok((archive::access::<Frame>(archive)?, entries))
}

/// Raft messages, gathered for one frame.
#[derive(Debug, Default)]
pub(crate) struct MessageFrame {
    messages: Vec<WireMessage>,
    entries: Vec<u8>,
}

impl MessageFrame {
    pub(crate) fn push(&mut self, Message { header, body }: Message) {
        let body = match body {
            Body::RequestVote { phase, last, invited } => WireBody::RequestVote {
                pre_vote: phase == VotePhase::PreVote,
                last: last.into(),
                invited,
            },
            Body::VoteReply { phase, granted } => {
                WireBody::VoteReply { pre_vote: phase == VotePhase::PreVote, granted }
            }
            Body::Append { previous, committed, entries, is_bulk } => {
                entries.iter().for_each(|entry| self.push_entry(entry));
                WireBody::Append {
                    is_bulk,
                    entries: entries.len() as u32,
                    tag: previous.tag.0,
                    previous: previous.position.into(),
                    committed: committed.0,
                }
            }
            Body::Standby(membership) => {
                self.push_membership(membership);
                WireBody::Standby
            }
            Body::AppendReply {
                outcome: AppendOutcome::Matched(index),
                committed,
                vouches,
                worker,
            } => WireBody::Matched {
                vouches,
                worker: worker.map(|it| it.0),
                index: index.0,
                committed: committed.0,
            },
            Body::AppendReply {
                outcome: AppendOutcome::Rejected { previous, hint },
                vouches,
                ..
            } => WireBody::Rejected { vouches, previous: previous.0, hint: hint.into() },
            Body::Withdraw => WireBody::Withdraw,
            Body::Confirm(round) => WireBody::Confirm { round: round.0 },
            Body::Confirmed(round) => WireBody::Confirmed { round: round.0 },
            Body::ReadIndex(round) => WireBody::ReadIndex { round: round.0 },
            Body::ReadIndexReply(round, index) => {
                WireBody::ReadIndexReply { round: round.0, index: index.0 }
            }
            Body::TimeoutNow => WireBody::TimeoutNow,
            Body::AskApplied(index) => WireBody::AskApplied { index: index.0 },
            Body::Applied(index) => WireBody::Applied { index: index.0 },
            Body::Committed { first, last } => {
                WireBody::Committed { tag: last.tag.0, first: first.0, last: last.position.into() }
            }
            Body::Removed { membership, index } => {
                self.push_membership(membership);
                WireBody::Removed { index: index.0 }
            }
            Body::Conflict { is_answer } => WireBody::Conflict { is_answer },
            Body::Inquiry(last) => WireBody::Inquiry { last: last.into() },
            Body::InquiryReply(later) => {
                let has_later = later.is_some();
                later.into_iter().for_each(|membership| self.push_membership(membership));
                WireBody::InquiryReply { has_later }
            }
        };
        self.messages.push(WireMessage { header: header.into(), body });
    }

    /// About how large the frame will be.
    pub(crate) fn bytes(&self) -> usize {
        self.messages.len() * size_of::<ArchivedWireMessage>() + self.entries.len()
    }

    /// Encodes the messages gathered, if there are any, and starts again.
    pub(crate) fn take(&mut self) -> Option<Bytes> {
        if self.messages.is_empty() {
            return None;
        }
        let bytes = self.bytes();
        // The next frame will be much like this one, unless this one was for a large command.
        let messages = Vec::with_capacity(self.messages.len());
        let entries = Vec::with_capacity(self.entries.len().min(1 << 20));
        let Self { messages, entries } = std::mem::replace(self, Self { messages, entries });
        Some(encode(&Frame::Messages(messages), &[&entries], bytes))
    }

    /// A membership in a message travels as an entry, whose term and clock mean nothing.
    fn push_membership(&mut self, membership: Arc<Membership>) {
        let payload = Payload::Membership(membership);
        self.push_entry(&Entry { term: Term(0), clock: Elapsed::UNTIMED, payload });
    }

    fn push_entry(&mut self, entry: &Entry) {
        entry::encode(entry, |parts| {
            let length: usize = parts.iter().map(|part| part.len()).sum();
            self.entries.extend_from_slice(&(length as u32).to_le_bytes());
            parts.iter().for_each(|part| self.entries.extend_from_slice(part));
        });
    }
}

/// The wire form of a [`Message`], without its entries.
#[derive(Debug, Archive, Serialize, Deserialize)]
struct WireMessage {
    header: WireHeader,
    body: WireBody,
}

/// The wire form of a [`Header`].
#[derive(Clone, Copy, Debug, Archive, Serialize, Deserialize)]
pub(crate) struct WireHeader {
    group: u64,
    fingerprint: u64,
    from: u64,
    to: u64,
    term: u64,
}

impl From<Header> for WireHeader {
    fn from(Header { group, fingerprint, from, to, term }: Header) -> Self {
        Self { group: group.0, fingerprint: fingerprint.0, from: from.0, to: to.0, term: term.0 }
    }
}

impl From<WireHeader> for Header {
    fn from(WireHeader { group, fingerprint, from, to, term }: WireHeader) -> Self {
        Self {
            group: PartitionId(group),
            fingerprint: Fingerprint(fingerprint),
            from: ReplicaId(from),
            to: ReplicaId(to),
            term: Term(term),
        }
    }
}

/// The wire form of a [`Body`]. Every message takes the room of the largest variant, so small fields
/// come first, where they fill the padding after the enum's tag.
#[derive(Debug, Archive, Serialize, Deserialize)]
enum WireBody {
    RequestVote {
        pre_vote: bool,
        invited: bool,
        last: StoredPosition,
    },
    VoteReply {
        pre_vote: bool,
        granted: bool,
    },
    Append {
        is_bulk: bool,
        tag: [u8; 3],
        entries: u32,
        previous: StoredPosition,
        committed: u64,
    },
    /// The membership travels as one entry, after the archive.
    Standby,
    Matched {
        vouches: bool,
        worker: Option<u8>,
        index: u64,
        committed: u64,
    },
    Rejected {
        vouches: bool,
        previous: u64,
        hint: StoredPosition,
    },
    Withdraw,
    Confirm {
        round: u64,
    },
    Confirmed {
        round: u64,
    },
    ReadIndex {
        round: u64,
    },
    ReadIndexReply {
        round: u64,
        index: u64,
    },
    TimeoutNow,
    AskApplied {
        index: u64,
    },
    Applied {
        index: u64,
    },
    Committed {
        tag: [u8; 3],
        first: u64,
        last: StoredPosition,
    },
    /// The membership travels as one entry, after the archive.
    Removed {
        index: u64,
    },
    Conflict {
        is_answer: bool,
    },
    Inquiry {
        last: StoredPosition,
    },
    /// If `has_later` is set, the later membership travels as one entry, after the archive.
    InquiryReply {
        has_later: bool,
    },
}

impl WireBody {
    /// Rebuilds the message's body, and takes the entries that belong to it from the front of `rest`.
    fn decode(self, rest: &mut Bytes) -> Result<Body, FormatError> {
        let phase = |pre_vote| if pre_vote { VotePhase::PreVote } else { VotePhase::Vote };
        Ok(match self {
            Self::RequestVote { pre_vote, invited, last } => {
                Body::RequestVote { phase: phase(pre_vote), last: last.into(), invited }
            }
            Self::VoteReply { pre_vote, granted } => {
                Body::VoteReply { phase: phase(pre_vote), granted }
            }
            Self::Append { is_bulk, tag, entries: count, previous, committed } => {
                // The count comes from the wire and may be wrong, so the first allocation is capped.
                let mut entries = Vec::with_capacity(count.min(1024) as usize);
                for _ in 0..count {
                    entries.push(next_entry(rest)?);
                }
                let previous = TaggedPosition { position: previous.into(), tag: TermTag(tag) };
                Body::Append { previous, committed: Index(committed), entries, is_bulk }
            }
            Self::Standby => Body::Standby(next_membership(rest)?),
            Self::Matched { vouches, worker, index, committed } => Body::AppendReply {
                worker: worker.map(WorkerId),
                outcome: AppendOutcome::Matched(Index(index)),
                committed: Index(committed),
                vouches,
            },
            Self::Rejected { vouches, previous, hint } => {
                let outcome =
                    AppendOutcome::Rejected { previous: Index(previous), hint: hint.into() };
                // A rejection carries no commit index or worker. The leader learns both from the match
                // that ends its probing.
                Body::AppendReply { outcome, committed: Index(0), vouches, worker: None }
            }
            Self::Withdraw => Body::Withdraw,
            Self::Confirm { round } => Body::Confirm(Round(round)),
            Self::Confirmed { round } => Body::Confirmed(Round(round)),
            Self::ReadIndex { round } => Body::ReadIndex(Round(round)),
            Self::ReadIndexReply { round, index } => {
                Body::ReadIndexReply(Round(round), Index(index))
            }
            Self::TimeoutNow => Body::TimeoutNow,
            Self::AskApplied { index } => Body::AskApplied(Index(index)),
            Self::Applied { index } => Body::Applied(Index(index)),
            Self::Committed { tag, first, last } => Body::Committed {
                first: Index(first),
                last: TaggedPosition { position: last.into(), tag: TermTag(tag) },
            },
            Self::Removed { index } => {
                Body::Removed { membership: next_membership(rest)?, index: Index(index) }
            }
            Self::Conflict { is_answer } => Body::Conflict { is_answer },
            Self::Inquiry { last } => Body::Inquiry(last.into()),
            Self::InquiryReply { has_later } => {
                Body::InquiryReply(has_later.then(|| next_membership(rest)).transpose()?)
            }
        })
    }
}

fn next_entry(rest: &mut Bytes) -> Result<Entry, FormatError> {
    match rest.try_get_u32_le() {
        Ok(length) if length as usize <= rest.len() => {
            entry::decode(rest.split_to(length as usize))
        }
        _ => Err(FormatError::malformed::<Frame>("it has fewer entries than its messages name")),
    }
}

fn next_membership(rest: &mut Bytes) -> Result<Arc<Membership>, FormatError> {
    match next_entry(rest)?.payload {
        Payload::Membership(membership) => Ok(membership),
        _ => Err(FormatError::malformed::<Frame>("a message lacks its membership")),
    }
}
