//! Holds a backup that comes from a pipe, or goes to one.
//!
//! A backup takes frames back when it must read a partition again, and a restore checks its whole
//! input before it loads any. So both need a file that they can seek in.

use std::env;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use uuid::Uuid;

/// Whether the path stands for standard input or output.
pub(super) fn is_standard_stream(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// An empty private file with no name, which therefore ends with the process.
pub(super) fn empty() -> Result<File> {
    let path = env::temp_dir().join(format!("raftstore-{}", Uuid::new_v4()));
    let file = OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(&path);
    file.and_then(|file| fs::remove_file(&path).map(|()| file)).with_context(cannot_hold)
}

/// Such a file with all of `input` in it.
pub(super) fn filled_from(mut input: impl Read) -> Result<File> {
    let mut file = empty()?;
    io::copy(&mut input, &mut file).with_context(cannot_hold)?;
    Ok(file)
}

fn cannot_hold() -> String {
    format!("cannot hold the backup in {}, which TMPDIR chooses", env::temp_dir().display())
}
