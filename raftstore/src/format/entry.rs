//! A log entry: the same bytes in the log and on the wire.
//!
//! | kind (1 byte) | then the term (8 bytes), the partition clock (6 bytes), and |
//! |---|---|
//! | 5, tick | the wall clock (6 bytes) |
//! | 6, membership | the membership |
//! | 7, command | the wall clock and the data |
//! | 8, command with a request id | the wall clock, the id (16 bytes) and the data |
//! | 9, command with a [directive](super::directive) | the wall clock, the directive (16 bytes) and the data |
//!
//! The *partition clock* is the replicated clock by which things expire, which each leader continues
//! from its last entry. Kinds 1 to 4 are kinds 5 to 8 without it, as format version 1 made them.
//! These *untimed* entries have a wall clock of 8 bytes, and their tick has none. An untimed entry
//! keeps its kind when it is sent on, so that every replica applies it under the rules that it was made
//! under.
//!
//! Numbers are little-endian, and clocks count milliseconds. The kind is also the version: a new
//! layout is a new kind. This is not rkyv, so that the data is never copied or aligned.

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes, TryGetError};
use consensus::{Command, Elapsed, Entry, Label, LabelKind, Payload, Run, Term, Timestamp};

use super::stored::StoredMembership;
use crate::format::archive::{self, Format, FormatError};

const TICK: u8 = 1;
const MEMBERSHIP: u8 = 2;
const COMMAND: u8 = 3;
const REQUEST: u8 = 4;
/// This kind is always timed.
const DIRECTIVE: u8 = 5;
/// Added to one of the kinds above if the entry has a partition clock.
const TIMED: u8 = 4;

/// The size of a clock in a timed entry. Six bytes of milliseconds last for 8,900 years.
const CLOCK_BYTES: usize = 6;
const LAST_MILLISECOND: u64 = (1 << (8 * CLOCK_BYTES)) - 1;
const TIMED_HEAD_BYTES: usize = 1 + 8 + 2 * CLOCK_BYTES;
const MAX_HEAD_BYTES: usize = TIMED_HEAD_BYTES + Label::BYTES;

impl Format for Entry {
    const NAME: &'static str = "log entry";
    const VERSION: u8 = DIRECTIVE + TIMED;
}

/// Converts a wall-clock time to milliseconds, capped at the most that an entry can hold.
pub(crate) fn timestamp(since_epoch: std::time::Duration) -> Timestamp {
    Timestamp(since_epoch.as_millis().min(LAST_MILLISECOND.into()) as u64)
}

/// Gives `sink` the entry's bytes, in parts to be joined.
pub(crate) fn encode(entry: &Entry, sink: impl FnOnce(&[&[u8]])) {
    let is_timed = entry.clock != Elapsed::UNTIMED;
    let membership;
    let (kind, time, label, rest): (_, _, _, &[u8]) = match &entry.payload {
        Payload::Tick(time) => (TICK, is_timed.then_some(time), None, &[]),
        Payload::Membership(members) => {
            membership = archive::encode(&StoredMembership::from(&**members));
            (MEMBERSHIP, None, None, &membership)
        }
        Payload::Command(Command { time, label, data }) => {
            (kind_of_command(label.map(|label| label.kind)), Some(time), label.as_ref(), data)
        }
    };
    let mut head = [0; MAX_HEAD_BYTES];
    let mut unused = &mut head[..];
    unused.put_u8(if is_timed { kind + TIMED } else { kind });
    unused.put_u64_le(entry.term.0);
    if is_timed {
        unused.put_slice(&entry.clock.0.to_le_bytes()[..CLOCK_BYTES]);
    }
    match time {
        Some(time) if is_timed => unused.put_slice(&time.0.to_le_bytes()[..CLOCK_BYTES]),
        Some(time) => unused.put_u64_le(time.0),
        None => {}
    }
    label.into_iter().for_each(|label| unused.put_slice(&label.bytes));
    let length = MAX_HEAD_BYTES - unused.len();
    sink(&[&head[..length], rest]);
}

/// The bytes that every entry of `run` starts with, which the journal stores once for the whole run. In
/// each entry they are followed by its label, if it has one, and its data.
#[inline]
pub(crate) fn run_prefix(run: &Run, time: Timestamp) -> [u8; TIMED_HEAD_BYTES] {
    let mut head = [0; TIMED_HEAD_BYTES];
    let mut unused = &mut head[..];
    unused.put_u8(TIMED + kind_of_command(run.labels));
    unused.put_u64_le(run.term.0);
    unused.put_slice(&run.clock.0.to_le_bytes()[..CLOCK_BYTES]);
    unused.put_slice(&time.0.to_le_bytes()[..CLOCK_BYTES]);
    head
}

/// Decodes an entry. A command's data is a slice of `bytes`, not a copy.
pub(crate) fn decode(mut bytes: Bytes) -> Result<Entry, FormatError> {
    let short = |error: TryGetError| FormatError::malformed::<Entry>(error);
    let mut rest = &bytes[..];
    let found = rest.try_get_u8().map_err(short)?;
    if !(TICK..=Entry::VERSION).contains(&found) {
        let (format, known) = (Entry::NAME, Entry::VERSION);
        return Err(FormatError::UnknownVersion { format, found, known });
    }
    let is_timed = found > TIMED;
    let kind = if is_timed { found - TIMED } else { found };
    let term = Term(rest.try_get_u64_le().map_err(short)?);
    let clock = Elapsed(if is_timed { short_clock(&mut rest).map_err(short)? } else { 0 });
    let time = Timestamp(match kind {
        MEMBERSHIP => 0,
        _ if is_timed => short_clock(&mut rest).map_err(short)?,
        TICK => 0,
        _ => rest.try_get_u64_le().map_err(short)?,
    });
    let payload = match kind {
        TICK => Payload::Tick(time),
        MEMBERSHIP => {
            Payload::Membership(Arc::new(archive::decode::<StoredMembership>(rest)?.try_into()?))
        }
        _ => {
            let kind = match kind {
                REQUEST => Some(LabelKind::Request),
                DIRECTIVE => Some(LabelKind::Directive),
                _ => None,
            };
            let read = |kind| rest.try_get_u128().map(|it| Label { kind, bytes: it.to_be_bytes() });
            let label = kind.map(read).transpose().map_err(short)?;
            bytes.advance(bytes.len() - rest.len());
            Payload::Command(Command { time, label, data: bytes })
        }
    };
    Ok(Entry { term, clock, payload })
}

fn kind_of_command(label: Option<LabelKind>) -> u8 {
    match label {
        None => COMMAND,
        Some(LabelKind::Request) => REQUEST,
        Some(LabelKind::Directive) => DIRECTIVE,
    }
}

/// Reads a clock of six bytes.
fn short_clock(rest: &mut &[u8]) -> Result<u64, TryGetError> {
    Ok(u64::from(rest.try_get_u32_le()?) | u64::from(rest.try_get_u16_le()?) << 32)
}
