//! Holds a backup that comes from a pipe, or goes to one.
//!
//! A backup takes frames back when it must read a partition again, and a restore checks its whole
//! input before it loads any. So both need a file that they can seek in.

use std::env;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};

/// Whether the path stands for standard input or output.
pub(super) fn is_standard_stream(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// An empty private file with no name, which therefore ends with the process.
pub(super) fn empty() -> Result<File> {
    tempfile::tempfile().with_context(cannot_hold)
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
