//! Reads a log that is not open, and changes nothing in it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use crate::catalog::Catalog;
use crate::checkpoint::table;
use crate::control::Control;
use crate::fs::{NamedFolder, OsFileSystem};
use crate::journal::replay::Replay;
use crate::recovery::{ABORT_MARKER, SEGMENTS_FOLDER};
use crate::segment::Segments;
use crate::{Error, GroupId, GroupInfo, Index, Options, ReadError, reading};

/// A read-only view of what [`Wal::open`](crate::Wal::open) would find in a folder.
pub struct Inspection {
    catalog: Catalog,
    segments: Segments,
}

impl Inspection {
    /// Reads and checks the control file, the checkpoint and the journal. Segments are checked as
    /// they are [read](Self::read). The caller must keep every writer out of the folder.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        let options = Options::default().file_system(Arc::new(OsFileSystem::READ_ONLY));
        let folder = NamedFolder::open_existing(&options.file_system, dir)?;
        let segments =
            NamedFolder::open_existing(&options.file_system, &dir.join(SEGMENTS_FOLDER))?;
        let manifest = Control::open(&folder)?.manifest();
        let table = table::read(&folder, manifest.table)?;
        let was_aborted = folder.list()?.iter().any(|name| name == ABORT_MARKER);
        let replay = Replay::read(&folder, &manifest, was_aborted)?;
        Ok(Self {
            catalog: Catalog::new(table, manifest.replay_from, replay.frames),
            segments: Segments::new(segments, options.max_mappings),
        })
    }

    /// Lists the groups, like [`Wal::groups`](crate::Wal::groups).
    pub fn groups(&self) -> Vec<GroupId> {
        self.catalog.groups()
    }

    /// Describes a group, like [`Wal::group`](crate::Wal::group).
    pub fn group(&self, id: GroupId) -> Option<GroupInfo> {
        self.catalog.group(id)
    }

    /// Copies out consecutive entries, like [`Wal::read`](crate::Wal::read).
    pub fn read(
        &self,
        id: GroupId,
        from: Index,
        through: Index,
        max_bytes: usize,
    ) -> Result<Vec<Bytes>, ReadError> {
        reading::read(&self.catalog, &self.segments, id, from..=through, max_bytes)
    }
}

impl fmt::Debug for Inspection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Inspection").finish_non_exhaustive()
    }
}
