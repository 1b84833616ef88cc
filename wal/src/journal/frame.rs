//! The format of a frame: a header, the records of one or more batches, and zeros up to a block.
//!
//! Frames start on block boundaries, so writing one never touches a page of another. The header has a
//! checksum of its own. A frame is written only after the one before it was synced, so a good header
//! proves that all earlier frames were synced, even if its own records are torn.

use bytes::{Buf, Bytes, BytesMut};

use crate::codec::Decoder;
use crate::ids::Sequence;

/// Version 2 added the record for a run of entries, so a frame of version 1 reads the same way.
const VERSION: u32 = 2;
pub(crate) const KNOWN_VERSIONS: std::ops::RangeInclusive<u32> = 1..=VERSION;
pub(crate) const BLOCK_BYTES: usize = 4096;
pub(crate) const HEADER_BYTES: usize = 32;
const CHECKED_BYTES: usize = HEADER_BYTES - 4;

/// The size on disk of a frame that holds `record_bytes` of records.
pub(crate) fn size(record_bytes: usize) -> usize {
    (HEADER_BYTES + record_bytes).next_multiple_of(BLOCK_BYTES)
}

/// How many bytes lie between the start of `memory` and the first block boundary at or after it.
pub(super) fn gap_to_block(memory: &[u8]) -> usize {
    memory.as_ptr().addr().wrapping_neg() % BLOCK_BYTES
}

/// The header of a frame with these records.
fn header(salt: u64, sequence: Sequence, records: &[u8]) -> [u8; HEADER_BYTES] {
    let mut header = [0; HEADER_BYTES];
    header[0..8].copy_from_slice(&salt.to_le_bytes());
    header[8..16].copy_from_slice(&sequence.0.to_le_bytes());
    header[16..20].copy_from_slice(&VERSION.to_le_bytes());
    header[20..24].copy_from_slice(&(records.len() as u32).to_le_bytes());
    header[24..28].copy_from_slice(&crc32fast::hash(records).to_le_bytes());
    let checksum = crc32fast::hash(&header[..CHECKED_BYTES]);
    header[CHECKED_BYTES..].copy_from_slice(&checksum.to_le_bytes());
    header
}

/// Joins `parts` into a frame that starts on a block boundary in memory, as a direct write requires.
/// `memory` must be empty, with room for the frame and one block more. The frame is split off its
/// front.
pub(crate) fn encode<'a>(
    memory: &mut BytesMut,
    salt: u64,
    sequence: Sequence,
    parts: impl Iterator<Item = &'a [u8]>,
) -> Bytes {
    let gap = gap_to_block(memory);
    memory.resize(gap + HEADER_BYTES, 0);
    memory.advance(gap);
    parts.for_each(|part| memory.extend_from_slice(part));
    let (head, records) = memory.split_at_mut(HEADER_BYTES);
    head.copy_from_slice(&header(salt, sequence, records));
    memory.resize(memory.len().next_multiple_of(BLOCK_BYTES), 0);
    memory.split().freeze()
}

/// The start of a block, read as if it were a header.
pub(crate) struct Header {
    pub(crate) salt: u64,
    pub(crate) sequence: Sequence,
    pub(crate) version: u32,
    pub(crate) record_bytes: usize,
    /// The checksum of the records.
    pub(crate) checksum: u32,
    /// Whether the header matches its own checksum.
    pub(crate) is_intact: bool,
}

impl Header {
    pub(crate) fn decode(block: &[u8]) -> Option<Self> {
        let mut fields = Decoder(block);
        Some(Self {
            salt: fields.fixed_u64()?,
            sequence: Sequence(fields.fixed_u64()?),
            version: fields.fixed_u32()?,
            record_bytes: fields.fixed_u32()? as usize,
            checksum: fields.fixed_u32()?,
            is_intact: fields.fixed_u32()? == crc32fast::hash(&block[..CHECKED_BYTES]),
        })
    }
}
