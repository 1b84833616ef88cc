//! A frame: all that one worker says to one peer, on one channel, in one turn.

use bytes::{Buf, Bytes};
use consensus::{
    AppendOutcome, Body, Digest, Entry, GroupId, Header, Heartbeat, Index, Message, Payload, Poll,
    ReplicaId, Round, Term,
};
use rkyv::{Archive, Deserialize, Serialize, rancor};

use super::call::Call;
use super::entry;
use super::stored::{StoredPosition, formats};
use crate::archive::{self, Format, FormatError};

formats! {
    Frame = "frame", version 1;
}

#[derive(Debug, Archive, Serialize)]
enum Frame {
    Heartbeat { digest: u64 },
    Messages(MessageFrame),
    Calls(Vec<Call>),
}

/// A frame, decoded.
#[derive(Debug)]
pub(crate) enum Received {
    Heartbeat(Heartbeat),
    Messages(Vec<Message>),
    Calls(Vec<Call>),
}

pub(crate) fn encode_heartbeat(heartbeat: Heartbeat) -> Bytes {
    archive::encode(&Frame::Heartbeat {
        digest: heartbeat.digest.0,
    })
    .into()
}

pub(crate) fn encode_calls(calls: Vec<Call>) -> Bytes {
    archive::encode(&Frame::Calls(calls)).into()
}

/// Validates a frame. The commands in the result are slices of it.
pub(crate) fn decode(frame: &Bytes) -> Result<Received, FormatError> {
    let malformed = FormatError::malformed::<Frame>;
    Ok(match archive::access::<Frame>(frame)? {
        ArchivedFrame::Heartbeat { digest } => Received::Heartbeat(Heartbeat {
            digest: Digest(digest.to_native()),
        }),
        ArchivedFrame::Calls(calls) => {
            Received::Calls(rkyv::deserialize::<_, rancor::Error>(calls).map_err(malformed)?)
        }
        ArchivedFrame::Messages(archived) => {
            let mut entries = frame.slice_ref(&archived.entries);
            let mut messages = Vec::with_capacity(archived.messages.len());
            for message in archived.messages.iter() {
                let WireMessage { header, body } =
                    rkyv::api::low::deserialize::<_, rancor::Error>(message).map_err(malformed)?;
                messages.push(Message {
                    header: header.into(),
                    body: body.decode(&mut entries)?,
                });
            }
            Received::Messages(messages)
        }
    })
}

/// Raft messages, gathered for one frame.
#[derive(Debug, Default, Archive, Serialize)]
pub(crate) struct MessageFrame {
    messages: Vec<WireMessage>,
    /// The entries of all the messages in order, each after its length (`u32`, little-endian).
    entries: Vec<u8>,
}

impl MessageFrame {
    pub(crate) fn push(&mut self, Message { header, body }: Message) {
        let body = match body {
            Body::Canvass {
                poll,
                last,
                invited,
            } => WireBody::Canvass {
                pre_vote: poll == Poll::PreVote,
                last: last.into(),
                invited,
            },
            Body::Ballot { poll, granted } => WireBody::Ballot {
                pre_vote: poll == Poll::PreVote,
                granted,
            },
            Body::Append {
                previous,
                committed,
                entries,
            } => {
                entries.iter().for_each(|entry| self.push_entry(entry));
                WireBody::Append {
                    entries: entries.len() as u32,
                    previous: previous.into(),
                    committed: committed.0,
                }
            }
            Body::Standby(membership) => {
                self.push_entry(&Entry {
                    term: header.term,
                    payload: Payload::Membership(membership),
                });
                WireBody::Standby
            }
            Body::AppendReply {
                outcome: AppendOutcome::Matched(index),
                committed,
                vouches,
            } => WireBody::Matched {
                vouches,
                index: index.0,
                committed: committed.0,
            },
            Body::AppendReply {
                outcome: AppendOutcome::Rejected { previous, hint },
                vouches,
                ..
            } => WireBody::Rejected {
                vouches,
                previous: previous.0,
                hint: hint.into(),
            },
            Body::Withdraw => WireBody::Withdraw,
            Body::Confirm(round) => WireBody::Confirm { round: round.0 },
            Body::Confirmed(round) => WireBody::Confirmed { round: round.0 },
            Body::ReadIndex(round) => WireBody::ReadIndex { round: round.0 },
            Body::ReadIndexReply(round, index) => WireBody::ReadIndexReply {
                round: round.0,
                index: index.0,
            },
            Body::TakeOver => WireBody::TakeOver,
            Body::Removed => WireBody::Removed,
        };
        self.messages.push(WireMessage {
            header: header.into(),
            body,
        });
    }

    /// About how large the frame will be.
    pub(crate) fn bytes(&self) -> usize {
        self.messages.len() * size_of::<ArchivedWireMessage>() + self.entries.len()
    }

    /// Encodes the messages gathered, if there are any, and starts again.
    pub(crate) fn take(&mut self) -> Option<Bytes> {
        (!self.messages.is_empty())
            .then(|| archive::encode(&Frame::Messages(std::mem::take(self))).into())
    }

    fn push_entry(&mut self, entry: &Entry) {
        entry::encode(entry, |parts| {
            let length: usize = parts.iter().map(|part| part.len()).sum();
            self.entries
                .extend_from_slice(&(length as u32).to_le_bytes());
            parts
                .iter()
                .for_each(|part| self.entries.extend_from_slice(part));
        });
    }
}

#[derive(Debug, Archive, Serialize, Deserialize)]
struct WireMessage {
    header: WireHeader,
    body: WireBody,
}

#[derive(Clone, Copy, Debug, Archive, Serialize, Deserialize)]
pub(crate) struct WireHeader {
    group: u64,
    from: u64,
    to: u64,
    term: u64,
}

impl From<Header> for WireHeader {
    fn from(
        Header {
            group,
            from,
            to,
            term,
        }: Header,
    ) -> Self {
        Self {
            group: group.0,
            from: from.0,
            to: to.0,
            term: term.0,
        }
    }
}

impl From<WireHeader> for Header {
    fn from(
        WireHeader {
            group,
            from,
            to,
            term,
        }: WireHeader,
    ) -> Self {
        Self {
            group: GroupId(group),
            from: ReplicaId(from),
            to: ReplicaId(to),
            term: Term(term),
        }
    }
}

/// Every message takes the room of the largest variant, so small fields come first, beside the tag.
#[derive(Debug, Archive, Serialize, Deserialize)]
enum WireBody {
    Canvass {
        pre_vote: bool,
        invited: bool,
        last: StoredPosition,
    },
    Ballot {
        pre_vote: bool,
        granted: bool,
    },
    Append {
        entries: u32,
        previous: StoredPosition,
        committed: u64,
    },
    /// Its membership is one entry.
    Standby,
    Matched {
        vouches: bool,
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
    TakeOver,
    Removed,
}

impl WireBody {
    fn decode(self, rest: &mut Bytes) -> Result<Body, FormatError> {
        let poll = |pre_vote| if pre_vote { Poll::PreVote } else { Poll::Vote };
        Ok(match self {
            Self::Canvass {
                pre_vote,
                invited,
                last,
            } => Body::Canvass {
                poll: poll(pre_vote),
                last: last.into(),
                invited,
            },
            Self::Ballot { pre_vote, granted } => Body::Ballot {
                poll: poll(pre_vote),
                granted,
            },
            Self::Append {
                entries: count,
                previous,
                committed,
            } => {
                // The count is unchecked until the entries have been found.
                let mut entries = Vec::with_capacity(count.min(1024) as usize);
                for _ in 0..count {
                    entries.push(next_entry(rest)?);
                }
                Body::Append {
                    previous: previous.into(),
                    committed: Index(committed),
                    entries,
                }
            }
            Self::Standby => match next_entry(rest)?.payload {
                Payload::Membership(membership) => Body::Standby(membership),
                _ => {
                    return Err(FormatError::malformed::<Frame>(
                        "a standby notice has no membership",
                    ));
                }
            },
            Self::Matched {
                vouches,
                index,
                committed,
            } => Body::AppendReply {
                outcome: AppendOutcome::Matched(Index(index)),
                committed: Index(committed),
                vouches,
            },
            Self::Rejected {
                vouches,
                previous,
                hint,
            } => {
                let outcome = AppendOutcome::Rejected {
                    previous: Index(previous),
                    hint: hint.into(),
                };
                // The match that ends the probing brings the commit index.
                Body::AppendReply {
                    outcome,
                    committed: Index(0),
                    vouches,
                }
            }
            Self::Withdraw => Body::Withdraw,
            Self::Confirm { round } => Body::Confirm(Round(round)),
            Self::Confirmed { round } => Body::Confirmed(Round(round)),
            Self::ReadIndex { round } => Body::ReadIndex(Round(round)),
            Self::ReadIndexReply { round, index } => {
                Body::ReadIndexReply(Round(round), Index(index))
            }
            Self::TakeOver => Body::TakeOver,
            Self::Removed => Body::Removed,
        })
    }
}

fn next_entry(rest: &mut Bytes) -> Result<Entry, FormatError> {
    match rest.try_get_u32_le() {
        Ok(length) if length as usize <= rest.len() => {
            entry::decode(rest.split_to(length as usize))
        }
        _ => Err(FormatError::malformed::<Frame>(
            "it has fewer entries than its messages name",
        )),
    }
}
