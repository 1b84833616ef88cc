//! The backup file, written and read one frame at a time.
//!
//! After the magic and the version come the frames. Each is a length (`u32`), a body and a checksum
//! (`u64`), with both numbers little-endian. The checksum is the body's XXH3-64, seeded with the
//! previous frame's checksum, so a frame that is moved or left out shows as surely as one that is
//! damaged.
//!
//! A backup sometimes has to read a partition again. In a file it then cuts the first reading off. In a pipe it
//! cannot, and writes a frame that retracts the reading instead.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use raftstore_api::limits::{MAX_SPLIT_BYTES, MIN_SPLIT_BYTES};
use raftstore_api::{AccessKey, UserId, VolumeName};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::contents::check_user;
use super::{PartitionChunk, SavedGrant, VolumeSpec};
use crate::base::format::{self, versioned};
use crate::base::timestamp::Timestamp;
use crate::state::kv::{ChunkNumber, NumberBound};
use crate::state::metadata::{BackupId, Profile, SplitBytes};

pub(super) const MAGIC: &[u8; 16] = b"raftstore backup";
/// The version of the file that is written. Every earlier one is read too.
const VERSION: u8 = 2;
/// The largest frame that is read. It has room for a backup chunk that ends with the largest value.
const MAX_FRAME_BYTES: u32 = 8 << 20;

/// No longer frame is a retraction.
const MAX_RETRACTION_BYTES: u32 = 12;

/// One record of a backup file.
///
/// The header comes first, then the users, then the volumes, and last `End`. Each volume is followed by
/// its ceiling, its size of splits, its grants, and its chunks, partition by partition. A file of version 1
/// has only the chunks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Frame {
    Header(Header),
    User(Profile),
    Volume(VolumeSpec),
    PartitionChunk(PartitionChunk),
    End,
    /// No number that clients had seen of the volume when the backup began is above this.
    Ceiling(NumberBound),
    Grant(SavedGrant),
    SplitBytes(SplitBytes),
    /// The frames from this offset up to this one do not count.
    Retraction(u64),
}

versioned!(Frame, "backup", 1);

/// The first frame of a file, which says which backup it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) id: BackupId,
    pub(crate) cluster_name: String,
    /// When the backup began, by the clock of a node.
    pub(crate) begun: Timestamp,
}

/// A position between two frames, with the checksum that seeds the next frame's.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mark {
    pub(crate) offset: u64,
    checksum: u64,
}

impl Mark {
    const FIRST: Self = Self { offset: MAGIC.len() as u64 + 1, checksum: 0 };

    fn after(self, body: &[u8]) -> Self {
        let offset = self.offset + (size_of::<u32>() + body.len() + size_of::<u64>()) as u64;
        Self { offset, checksum: xxh3_64_with_seed(body, self.checksum) }
    }
}

/// Writes a backup file. The caller must give it the frames in the order that [`Frame`] describes.
pub(crate) struct Writer<W> {
    out: W,
    mark: Mark,
}

impl<W: Write> Writer<W> {
    pub(crate) fn new(mut out: W) -> io::Result<Self> {
        out.write_all(&[&MAGIC[..], &[VERSION]].concat())?;
        Ok(Self { out, mark: Mark::FIRST })
    }

    pub(crate) fn write(&mut self, frame: &Frame) -> io::Result<()> {
        self.write_body(&format::encode(frame))
    }

    pub(super) fn write_body(&mut self, body: &[u8]) -> io::Result<()> {
        self.mark = self.mark.after(body);
        let (length, checksum) = (body.len() as u32, self.mark.checksum);
        self.out.write_all(&[&length.to_le_bytes(), body, &checksum.to_le_bytes()].concat())
    }

    pub(crate) fn mark(&self) -> Mark {
        self.mark
    }

    /// Takes back the frames that were written since `mark`, and leaves their bytes where they are.
    pub(crate) fn retract(&mut self, mark: Mark) -> io::Result<()> {
        self.write(&Frame::Retraction(mark.offset))
    }
}

impl Writer<&File> {
    /// Truncates the file to `mark`, which takes back the frames that were written since.
    pub(crate) fn cut(&mut self, mark: Mark) -> io::Result<()> {
        self.mark = mark;
        self.out.set_len(mark.offset)?;
        self.out.seek(SeekFrom::Start(mark.offset)).map(drop)
    }
}

/// Reads a backup file. It returns only frames that are intact, in their proper place, and within the
/// limits of a cluster.
pub(crate) struct Reader<R> {
    input: R,
    /// Whether the file has ceilings and grants, which one of version 1 does not.
    has_ceilings: bool,
    /// Whether the last frame was a volume whose ceiling must come next.
    lacks_ceiling: bool,
    mark: Mark,
    /// The offsets that have been retracted and not yet passed, the nearest last.
    retracted: Vec<Range<u64>>,
    users: HashSet<UserId>,
    access_keys: HashSet<AccessKey>,
    volumes: HashSet<VolumeName>,
    /// The last volume, with the slot and the number of the chunk that must come next.
    due: Option<(VolumeSpec, u32, ChunkNumber)>,
}

/// Finds the offsets that have been retracted, last first. It reads little but the lengths, and stops at any
/// damage, which the reader then meets and names.
fn retracted(input: &mut (impl Read + Seek)) -> io::Result<Vec<Range<u64>>> {
    let (mut all, mut offset, mut length) = (Vec::<Range<u64>>::new(), Mark::FIRST.offset, [0; 4]);
    while input.read_exact(&mut length).is_ok() {
        let length = u32::from_le_bytes(length);
        let mut body = vec![0; if length <= MAX_RETRACTION_BYTES { length as usize } else { 0 }];
        let rest = u64::from(length) + size_of::<u64>() as u64;
        offset += size_of::<u32>() as u64 + rest;
        if input.read_exact(&mut body).is_ok()
            && let Ok(Frame::Retraction(start)) = format::decode(&body)
        {
            all.retain(|earlier| earlier.start < start);
            all.push(start..offset);
        }
        input.seek_relative((rest - body.len() as u64) as i64)?;
    }
    input.seek(SeekFrom::Start(Mark::FIRST.offset))?;
    all.reverse();
    Ok(all)
}

impl<R: Read + Seek> Reader<R> {
    pub(crate) fn new(mut input: R) -> Result<(Self, Header)> {
        let mut start = Vec::new();
        input.by_ref().take(Mark::FIRST.offset).read_to_end(&mut start)?;
        let Some(&[version]) = start.strip_prefix(MAGIC) else { bail!("it is not a backup") };
        ensure!(
            (1..=VERSION).contains(&version),
            "the backup has format version {version}, and this release reads versions 1 to {VERSION}"
        );
        let (users, access_keys, volumes) = Default::default();
        let mut reader = Self {
            retracted: retracted(&mut input)?,
            input,
            has_ceilings: version > 1,
            lacks_ceiling: false,
            mark: Mark::FIRST,
            users,
            access_keys,
            volumes,
            due: None,
        };
        match reader.read_frame().context("its first frame")? {
            Frame::Header(header) => Ok((reader, header)),
            _ => bail!("its first frame is not a header"),
        }
    }

    /// How many bytes have been read.
    pub(crate) fn offset(&self) -> u64 {
        self.mark.offset
    }

    /// Returns the next frame, or `None` at the end of a complete backup.
    pub(crate) fn next_frame(&mut self) -> Result<Option<Frame>> {
        while let Some(retracted) = self.retracted.pop_if(|next| next.start <= self.mark.offset) {
            while self.offset() < retracted.end {
                let offset = self.offset();
                self.read_frame().with_context(|| format!("the frame at byte {offset}"))?;
            }
        }
        let offset = self.offset();
        let frame = self.read_frame().and_then(|frame| self.admit(&frame).map(|()| frame));
        let frame = frame.with_context(|| format!("the frame at byte {offset}"))?;
        Ok(Some(frame).filter(|frame| *frame != Frame::End))
    }

    fn read_frame(&mut self) -> Result<Frame> {
        let length = u32::from_le_bytes(self.read_array()?);
        ensure!(length <= MAX_FRAME_BYTES, "it is damaged: it claims {length} bytes");
        let mut body = Vec::new();
        self.input.by_ref().take(length.into()).read_to_end(&mut body)?;
        let (checksum, mark) = (u64::from_le_bytes(self.read_array()?), self.mark.after(&body));
        ensure!(checksum == mark.checksum, "it is damaged: its checksum is wrong");
        self.mark = mark;
        Ok(format::decode(&body)?)
    }

    fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        match self.input.read_exact(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                bail!("the file is cut short")
            }
            read => Ok(read.map(|()| bytes)?),
        }
    }

    /// Checks that a frame is valid and may come next, and notes what must follow it.
    fn admit(&mut self, frame: &Frame) -> Result<()> {
        let unfinished = self.due.as_mut().filter(|(volume, slot, _)| *slot < volume.partitions);
        match (frame, unfinished) {
            (Frame::Ceiling(_), Some(_)) if self.lacks_ceiling => self.lacks_ceiling = false,
            _ if self.lacks_ceiling => bail!("the volume before it has no ceiling"),
            (Frame::Grant(grant), Some((volume, 0, ChunkNumber::FIRST))) if self.has_ceilings => {
                ensure!(grant.user != volume.settings.owner, "it is a grant to the volume's owner");
            }
            (Frame::SplitBytes(SplitBytes(bytes)), Some((_, 0, ChunkNumber::FIRST)))
                if self.has_ceilings =>
            {
                ensure!(
                    *bytes == 0 || (MIN_SPLIT_BYTES..=MAX_SPLIT_BYTES).contains(bytes),
                    "no volume splits at {bytes} bytes"
                );
            }
            (Frame::PartitionChunk(part), Some((volume, slot, number)))
                if (part.slot, part.chunk.number) == (*slot, *number) =>
            {
                part.check(&volume.settings.shape.layout, volume.partitions)?;
                *slot += u32::from(part.chunk.is_last);
                *number = if part.chunk.is_last { ChunkNumber::FIRST } else { number.next() };
            }
            (Frame::User(user), None) if self.volumes.is_empty() => {
                check_user(user)?;
                let is_new = self.users.insert(user.id.clone())
                    && self.access_keys.insert(user.access_key.clone());
                ensure!(is_new, "user {} has the id or the access key of another", user.id);
            }
            (Frame::Volume(volume), None) => {
                volume.check()?;
                let name = &volume.settings.name;
                ensure!(self.users.contains(&volume.settings.owner), "volume {name} has no owner");
                ensure!(self.volumes.insert(name.clone()), "volume {name} is there twice");
                self.due = Some((volume.clone(), 0, ChunkNumber::FIRST));
                self.lacks_ceiling = self.has_ceilings;
            }
            (Frame::End, None) => ensure!(self.input.read(&mut [0])? == 0, "bytes follow the end"),
            _ => bail!("it is out of place"),
        }
        Ok(())
    }
}
