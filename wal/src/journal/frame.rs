//! The format of a frame: a header, the records of one or more batches, and zeros up to a block.
//!
//! Frames start on block boundaries, so writing one never touches a page of another. The header
//! has a checksum of its own: it alone proves that all earlier frames were synced.

use crate::codec::Decoder;
use crate::ids::Sequence;

/// Version 2 added the record for a run of entries, so a frame of version 1 reads the same way.
const VERSION: u32 = 2;
pub(crate) const KNOWN_VERSIONS: std::ops::RangeInclusive<u32> = 1..=VERSION;
pub(crate) const BLOCK_BYTES: usize = 4096;
pub(crate) const HEADER_BYTES: usize = 32;
const CHECKED_BYTES: usize = HEADER_BYTES - 4;

/// The size on disk of a frame with so many bytes of records.
pub(crate) fn size(record_bytes: usize) -> usize {
    (HEADER_BYTES + record_bytes).next_multiple_of(BLOCK_BYTES)
}

/// Reusable memory that starts on a block boundary, as writes that bypass the page cache need.
#[derive(Default)]
pub(crate) struct BlockBuffer(Vec<u8>);

impl BlockBuffer {
    /// Zeros at first, and afterwards whatever was left there.
    pub(crate) fn get(&mut self, bytes: usize) -> &mut [u8] {
        if self.0.len() < bytes + BLOCK_BYTES {
            self.0 = vec![0; bytes + BLOCK_BYTES];
        }
        let start = self.0.as_ptr().addr().wrapping_neg() % BLOCK_BYTES;
        &mut self.0[start..][..bytes]
    }
}

pub(crate) fn encode<'a>(
    buffer: &'a mut BlockBuffer,
    salt: u64,
    sequence: Sequence,
    records: &[u8],
) -> &'a [u8] {
    let frame = buffer.get(size(records.len()));
    let (body, padding) = frame[HEADER_BYTES..].split_at_mut(records.len());
    body.copy_from_slice(records);
    padding.fill(0);

    frame[0..8].copy_from_slice(&salt.to_le_bytes());
    frame[8..16].copy_from_slice(&sequence.0.to_le_bytes());
    frame[16..20].copy_from_slice(&VERSION.to_le_bytes());
    frame[20..24].copy_from_slice(&(records.len() as u32).to_le_bytes());
    frame[24..28].copy_from_slice(&crc32fast::hash(records).to_le_bytes());
    let header_checksum = crc32fast::hash(&frame[..CHECKED_BYTES]);
    frame[CHECKED_BYTES..HEADER_BYTES].copy_from_slice(&header_checksum.to_le_bytes());
    frame
}

/// The start of a block, read as if it were a header.
pub(crate) struct Header {
    pub(crate) salt: u64,
    pub(crate) sequence: Sequence,
    pub(crate) version: u32,
    pub(crate) record_bytes: usize,
    pub(crate) checksum: u32,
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
