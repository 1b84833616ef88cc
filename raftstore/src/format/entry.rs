//! A log entry: the same bytes in the log and on the wire.
//!
//! | kind (1 byte) | then the term (8 bytes), and |
//! |---|---|
//! | 1, no-op | nothing |
//! | 2, membership | the membership |
//! | 3, command | the time (8 bytes) and the data |
//! | 4, command with a request id | the time, the id (16 bytes) and the data |
//!
//! Numbers are little-endian. The kind is also the version: a new layout is a new kind. This is not
//! rkyv, so that the data is never copied or aligned.

use std::sync::Arc;

use bytes::{Buf, Bytes, TryGetError};
use consensus::{Command, Entry, Payload, RequestId, Term, Timestamp};

use super::stored::StoredMembership;
use crate::archive::{self, Format, FormatError};

const NOOP: u8 = 1;
const MEMBERSHIP: u8 = 2;
const COMMAND: u8 = 3;
const REQUEST: u8 = 4;

impl Format for Entry {
    const NAME: &'static str = "log entry";
    const VERSION: u8 = REQUEST;
}

/// Gives `sink` the entry's bytes, in parts to be joined.
pub(crate) fn encode(entry: &Entry, sink: impl FnOnce(&[&[u8]])) {
    let term = &entry.term.0.to_le_bytes();
    match &entry.payload {
        Payload::Noop => sink(&[&[NOOP], term]),
        Payload::Membership(membership) => {
            sink(&[&[MEMBERSHIP], term, &archive::encode(&StoredMembership::from(&**membership))]);
        }
        Payload::Command(Command { time, request, data }) => match request {
            None => sink(&[&[COMMAND], term, &time.0.to_le_bytes(), data]),
            Some(id) => sink(&[&[REQUEST], term, &time.0.to_le_bytes(), &id.0, data]),
        },
    }
}

pub(crate) fn decode(mut bytes: Bytes) -> Result<Entry, FormatError> {
    let short = |error: TryGetError| FormatError::malformed::<Entry>(error);
    let kind = bytes.try_get_u8().map_err(short)?;
    let term = Term(bytes.try_get_u64_le().map_err(short)?);
    let payload = match kind {
        NOOP => Payload::Noop,
        MEMBERSHIP => {
            Payload::Membership(Arc::new(archive::decode::<StoredMembership>(&bytes)?.try_into()?))
        }
        COMMAND | REQUEST => {
            let time = Timestamp(bytes.try_get_u64_le().map_err(short)?);
            let id = (kind == REQUEST).then(|| bytes.try_get_u128()).transpose().map_err(short)?;
            Payload::Command(Command { time, request: id.map(RequestId::from), data: bytes })
        }
        found => {
            return Err(FormatError::UnknownVersion {
                format: Entry::NAME,
                found,
                known: Entry::VERSION,
            });
        }
    };
    Ok(Entry { term, payload })
}
