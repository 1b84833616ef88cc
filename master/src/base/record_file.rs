//! Reads and writes a small file that holds one versioned value and its checksum. After any crash the
//! file is either whole or absent.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use atomicwrites::{AtomicFile, OverwriteBehavior};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::format::{self, Format, FormatError};

/// Returns the value in `file`, or `None` if the file does not exist.
pub(crate) fn load<T: Format + DeserializeOwned>(file: &Path) -> io::Result<Option<T>> {
    let bytes = match fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes?,
    };
    match bytes.split_last_chunk() {
        Some((value, sum)) if checksum(value) == *sum => Ok(Some(format::decode(value)?)),
        _ => Err(FormatError::malformed::<T>("its checksum is wrong").into()),
    }
}

/// Creates or replaces `file`, atomically and durably.
pub(crate) fn store(file: &Path, value: &(impl Format + Serialize)) -> io::Result<()> {
    let file = AtomicFile::new(file, OverwriteBehavior::AllowOverwrite);
    Ok(file.write(|file| file.write_all(&encode(value)))?)
}

/// Overwrites an existing `file` in place, which is cheaper than [`store`]. That is safe from a crash
/// only if the new value has the length of the old one, and fits in one disk sector.
pub(crate) fn overwrite(file: &Path, value: &(impl Format + Serialize)) -> io::Result<()> {
    let mut file = File::options().write(true).open(file)?;
    file.write_all(&encode(value))?;
    file.sync_data()
}

fn encode(value: &(impl Format + Serialize)) -> Vec<u8> {
    let mut bytes = format::encode(value);
    bytes.extend(checksum(&bytes));
    bytes
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32fast::hash(bytes).to_le_bytes()
}
