//! The bytes of a snapshot file, with no I/O, so that the disk and the network share one checker.
//!
//! ```text
//! file  = "RAFTSNAP" version:u8  meta-chunk  data-chunk*  end-chunk
//! chunk = kind:u8 length:u32  payload  checksum:u32              (little-endian)
//! ```
//!
//! The end chunk's payload is the number of data bytes (`u64`). A checksum is the CRC-32 of the
//! chunk's offset in the file (`u64`), head and payload, continued from the checksum before it, so
//! a chunk is valid only in its own place in its own file.

const MAGIC: &[u8] = b"RAFTSNAP";
const VERSION: u8 = 1;
const PREAMBLE_BYTES: usize = MAGIC.len() + 1;
const HEAD_BYTES: usize = 5;
const CHECKSUM_BYTES: usize = 4;
pub(super) const MAX_PAYLOAD_BYTES: usize = 1 << 20;

/// What a chunk's payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Meta = 1,
    Data = 2,
    End = 3,
}

/// What is wrong with a snapshot. Each message is worded to follow the file's name.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Damage {
    #[error("does not start as a snapshot does")]
    NotASnapshot,
    #[error("has format version {0}, and this release reads version {VERSION}")]
    UnknownVersion(u8),
    #[error("is damaged in the chunk at offset {0}")]
    BadChunk(u64),
    #[error("is cut short")]
    CutShort,
    #[error("goes on past its end mark")]
    Overlong,
}

/// The state that ties each chunk to those before it.
#[derive(Debug)]
pub(super) struct Chain {
    offset: u64,
    checksum: u32,
}

impl Chain {
    pub(super) fn new() -> Self {
        Self { offset: PREAMBLE_BYTES as u64, checksum: 0 }
    }

    pub(super) fn preamble() -> Vec<u8> {
        [MAGIC, &[VERSION]].concat()
    }

    /// Returns the head and the checksum that make `payload` the next chunk, and advances past that
    /// chunk.
    pub(super) fn seal(
        &mut self,
        kind: Kind,
        payload: &[u8],
    ) -> ([u8; HEAD_BYTES], [u8; CHECKSUM_BYTES]) {
        let mut head = [kind as u8; HEAD_BYTES];
        head[1..].copy_from_slice(&(payload.len() as u32).to_le_bytes());
        let mut hasher = crc32fast::Hasher::new_with_initial(self.checksum);
        hasher.update(&self.offset.to_le_bytes());
        hasher.update(&head);
        hasher.update(payload);
        self.checksum = hasher.finalize();
        self.offset += (HEAD_BYTES + payload.len() + CHECKSUM_BYTES) as u64;
        (head, self.checksum.to_le_bytes())
    }
}

/// The part of the file that a [`Checker`] needs next. `Nothing` means that the input must end here,
/// and `Finished` that it has.
#[derive(Clone, Copy, Debug)]
enum Expecting {
    Preamble,
    Head { first: bool },
    Payload { kind: Kind, length: usize },
    Nothing,
    Finished,
}

/// Verifies a snapshot as it is read. The caller reads `wanted` bytes, passes them to `check`, and
/// repeats.
#[derive(Debug)]
pub(crate) struct Checker {
    expecting: Expecting,
    chain: Chain,
    data_bytes: u64,
}

impl Checker {
    pub(crate) fn new() -> Self {
        Self { expecting: Expecting::Preamble, chain: Chain::new(), data_bytes: 0 }
    }

    /// How many bytes to read next, or `None` once the whole snapshot has been found good.
    pub(crate) fn wanted(&self) -> Option<usize> {
        match self.expecting {
            Expecting::Preamble => Some(PREAMBLE_BYTES),
            Expecting::Head { .. } => Some(HEAD_BYTES),
            Expecting::Payload { length, .. } => Some(length + CHECKSUM_BYTES),
            // Asking for one more byte is how the end of the input is seen.
            Expecting::Nothing => Some(1),
            Expecting::Finished => None,
        }
    }

    /// Checks the bytes that were wanted, or fewer if the input ended. If they hold a meta or data
    /// payload, this returns its length. The payload is at the start of `piece`.
    pub(crate) fn check(&mut self, piece: &[u8]) -> Result<Option<usize>, Damage> {
        let bad_chunk = Damage::BadChunk(self.chain.offset);
        let mut verified = None;
        self.expecting = match self.expecting {
            Expecting::Nothing | Expecting::Finished if piece.is_empty() => Expecting::Finished,
            Expecting::Nothing | Expecting::Finished => return Err(Damage::Overlong),
            _ if Some(piece.len()) != self.wanted() => return Err(Damage::CutShort),
            Expecting::Preamble => match piece.strip_prefix(MAGIC) {
                Some([VERSION]) => Expecting::Head { first: true },
                Some(&[version]) => return Err(Damage::UnknownVersion(version)),
                _ => return Err(Damage::NotASnapshot),
            },
            Expecting::Head { first } => parse_head(piece, first).ok_or(bad_chunk)?,
            Expecting::Payload { kind, length } => {
                let (payload, checksum) = piece.split_at(length);
                if self.chain.seal(kind, payload).1 != checksum {
                    return Err(bad_chunk);
                }
                match kind {
                    Kind::End if payload == self.data_bytes.to_le_bytes() => Expecting::Nothing,
                    Kind::End => return Err(bad_chunk),
                    Kind::Meta | Kind::Data => {
                        self.data_bytes += if kind == Kind::Data { length as u64 } else { 0 };
                        verified = Some(length);
                        Expecting::Head { first: false }
                    }
                }
            }
        };
        Ok(verified)
    }
}

fn parse_head(head: &[u8], first: bool) -> Option<Expecting> {
    let (&tag, length) = head.split_first()?;
    let allowed: &[Kind] = if first { &[Kind::Meta] } else { &[Kind::Data, Kind::End] };
    let kind = *allowed.iter().find(|kind| **kind as u8 == tag)?;
    let length = u32::from_le_bytes(length.try_into().ok()?) as usize;
    (length <= MAX_PAYLOAD_BYTES).then_some(Expecting::Payload { kind, length })
}
