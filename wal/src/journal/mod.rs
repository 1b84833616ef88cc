//! The shared journal, through which every change becomes durable.
//!
//! It is a run of numbered frames, spread over a few files that are written out once and then
//! reused, so that a sync changes no metadata. At most one frame is ever unsynced.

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

/// An open journal file, and how far its present use has got.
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
