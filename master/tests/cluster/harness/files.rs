//! Makes, copies and compares the files and folders that tests give to nodes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::NamedTempFile;

pub(crate) fn file_with(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    file
}

/// Copies what `from` holds into `to`, which is created if it does not exist.
pub(crate) fn copy_folder(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-aT").args([from, to]).status().unwrap().success());
}

/// A hash of every file under `folder`.
pub(crate) fn file_hashes(folder: &Path) -> BTreeMap<PathBuf, u128> {
    let mut files = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.extend(file_hashes(&path));
        } else {
            files.insert(path.clone(), xxhash_rust::xxh3::xxh3_128(&fs::read(path).unwrap()));
        }
    }
    files
}
