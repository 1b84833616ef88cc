//! The parts of the store's folder, and the file that says whether they are complete.
//!
//! | entry | content |
//! |---|---|
//! | `cluster/` | The metadata, in sled |
//! | `volumes/` | The tree of the volumes' partitions |
//! | `flushed` | The format's version. It is written once both parts are durable |
//! | `owner` | The data folder that the store belongs to |
//!
//! In format version 1 the folder itself was a sled database, and `flushed` was its mark. So replacing
//! that one file commits an upgrade, and also makes release 0.1 refuse the store.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::health::{damaged, unreadable};
use super::{sled_folder, volumes};
use crate::base::format::versioned;
use crate::base::record_file;

const VERSION_FILE: &str = sled_folder::MARK_FILE;
const METADATA_FOLDER: &str = "cluster";
const VOLUMES_FOLDER: &str = "volumes";

/// The content of the version file, which is nothing but its version.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Finished;

versioned!(Finished, "store", 2);

/// What a store's folder holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layout {
    /// Nothing, or parts whose creation a crash has cut short.
    Unfinished,
    Version1,
    Finished,
}

impl Layout {
    pub(super) fn of(folder: &Path) -> io::Result<Self> {
        let file = folder.join(VERSION_FILE);
        if sled_folder::has_mark(folder) {
            return Ok(Self::Version1);
        }
        match record_file::load(&file).map_err(|error| unreadable(&file, error))? {
            Some(Finished) => Ok(Self::Finished),
            None if sled_folder::has_data(folder) => Err(damaged(&file, "it is missing")),
            None => Ok(Self::Unfinished),
        }
    }

    /// The folders of the metadata and of the volumes. Either engine would take a missing file for an
    /// empty database, so a finished store must have them.
    pub(super) fn parts(self, folder: &Path) -> io::Result<[PathBuf; 2]> {
        let [metadata, volumes] = [METADATA_FOLDER, VOLUMES_FOLDER].map(|name| folder.join(name));
        let needed = [metadata.join(sled_folder::MARK_FILE), volumes.join(volumes::ROOT_FILE)];
        for file in needed.iter().filter(|_| self == Self::Finished) {
            file.metadata().map_err(|error| unreadable(file, error))?;
        }
        Ok([metadata, volumes])
    }
}

/// Durably records that the store's parts are complete.
pub(super) fn finish(folder: &Path) -> io::Result<()> {
    for holder in [folder, &folder.join("..")] {
        std::fs::File::open(holder)?.sync_all()?;
    }
    record_file::store(&folder.join(VERSION_FILE), &Finished)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        assert_eq!(crate::base::format::encode(&Finished), b"\x02");
    }
}
