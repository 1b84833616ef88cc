//! The shared journal, through which every change becomes durable.
//!
//! The journal is a sequence of numbered frames, spread over a few files. Each file is filled with
//! zeros once and then reused, so that a sync changes no metadata. At most one frame is ever unsynced.
//!
//! The [`writer`] thread takes batches from its queue, borrows a file from the [`pool`], encodes one
//! [`frame`], and writes and syncs it. The frame's records stay in the `arena` until a checkpoint
//! covers them, and [`index`] finds entries among them. The [`grower`] thread adds files to the pool
//! ahead of need. When the log opens, [`replay`] reads the frames back.
//!
//! Both threads block on the disk. The writer passes each durable frame to the catalog, and the grower
//! lists its files in the control file.

mod arena;
pub(crate) mod frame;
pub(crate) mod grower;
pub(crate) mod index;
pub(crate) mod pool;
pub(crate) mod replay;
pub(crate) mod writer;

use crate::control::JournalExtent;
use crate::fs::NamedFile;
use crate::ids::Sequence;

pub(crate) const PREFIX: &str = "journal-";

pub(crate) fn file_name(extent: JournalExtent) -> String {
    format!("{PREFIX}{}", extent.number)
}

/// An open journal file, and how far it has been filled since it was last recycled.
pub(crate) struct JournalFile {
    extent: JournalExtent,
    file: NamedFile,
    /// Where the next frame goes.
    offset: u64,
    /// The sequence number after its last frame.
    end: Sequence,
}

impl JournalFile {
    fn new(extent: JournalExtent, file: NamedFile) -> Self {
        Self { extent, file, offset: 0, end: Sequence::default() }
    }

    fn room(&self) -> u64 {
        self.extent.size - self.offset
    }
}
