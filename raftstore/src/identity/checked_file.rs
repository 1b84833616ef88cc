//! A small file that holds one archive and its CRC-32, and is whole or unchanged after any crash.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::IdentityError;
use crate::format::archive::FormatError;

/// Checks the `bytes` that were read from `file`, and gives their archive to `decode`.
pub(super) fn decode<T>(
    file: PathBuf,
    bytes: &[u8],
    decode: fn(&[u8]) -> Result<T, FormatError>,
) -> Result<T, IdentityError> {
    match bytes.split_last_chunk() {
        Some((body, checksum)) if crc32fast::hash(body).to_le_bytes() == *checksum => {
            decode(body).map_err(|source| IdentityError::Format { file, source })
        }
        _ => Err(IdentityError::Damaged { file }),
    }
}

/// Replaces the file `name` atomically, by syncing a temporary file and renaming it. This blocks.
pub(super) fn store(folder: &Path, name: &str, mut archive: Vec<u8>) -> io::Result<()> {
    archive.extend(crc32fast::hash(&archive).to_le_bytes());
    let temporary = folder.join(name).with_extension("new");
    let mut file = File::create(&temporary)?;
    file.write_all(&archive)?;
    file.sync_all()?;
    fs::rename(temporary, folder.join(name))?;
    File::open(folder)?.sync_all()
}
