//! A small file that holds one value, and is whole or absent after any crash.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use atomicwrites::{AtomicFile, OverwriteBehavior};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::format::{self, Format};

/// The value in `file`, if there is such a file.
pub(crate) fn load<T: Format + DeserializeOwned>(file: &Path) -> io::Result<Option<T>> {
    match fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => Ok(Some(format::decode(&bytes?)?)),
    }
}

/// Replaces `file`, durably.
pub(crate) fn store(file: &Path, value: &(impl Format + Serialize)) -> io::Result<()> {
    let file = AtomicFile::new(file, OverwriteBehavior::AllowOverwrite);
    Ok(file.write(|file| file.write_all(&format::encode(value)))?)
}
