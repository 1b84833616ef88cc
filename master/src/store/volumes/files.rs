//! Looks at the tree's files directly, for what `lsm-tree` leaves undone.
//!
//! `tables/` holds the tables, each named by its number. A file `vN` lists the tables of version N, and
//! `current` holds the present version's number (8 bytes, little-endian) and the checksum of its list.

use std::path::Path;
use std::{fs, io};

use xxhash_rust::xxh3::xxh3_128;

use crate::store::health::{damaged, unreadable};

pub(in crate::store) const ROOT_FILE: &str = "current";
const TABLES_FOLDER: &str = "tables";

/// Checks a tree before it is opened. It would report a stray file among its tables like damage.
pub(super) fn check(folder: &Path) -> io::Result<()> {
    if stored_version(folder)?.is_none() {
        return Ok(());
    }
    let tables = folder.join(TABLES_FOLDER);
    for file in fs::read_dir(&tables).map_err(|error| unreadable(&tables, error))? {
        let file = file?;
        if file.file_name().to_string_lossy().parse::<u64>().is_err() {
            let path = file.path();
            return Err(io::Error::other(format!("{} is no table: move it away", path.display())));
        }
    }
    Ok(())
}

/// The number of the version that the tree would open with, or `None` if there is no tree yet.
///
/// This verifies the version's list. The tree never does, though it deletes every table that is not in it.
pub(super) fn stored_version(folder: &Path) -> io::Result<Option<u64>> {
    let path = folder.join(ROOT_FILE);
    let root = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        root => root.map_err(|error| unreadable(&path, error))?,
    };
    let (version, checksum) =
        root.split_first_chunk().ok_or_else(|| damaged(&path, "it is short"))?;
    let version = u64::from_le_bytes(*version);
    let path = folder.join(format!("v{version}"));
    let list = fs::read(&path).map_err(|error| unreadable(&path, error))?;
    match checksum.starts_with(&xxh3_128(&list).to_le_bytes()) {
        true => Ok(Some(version)),
        false => Err(damaged(&path, "its checksum is wrong")),
    }
}

/// Deletes a table's file, if it exists.
pub(super) fn remove_table(folder: &Path, table: u64) -> io::Result<()> {
    match fs::remove_file(folder.join(TABLES_FOLDER).join(table.to_string())) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
