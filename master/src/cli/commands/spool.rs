//! Holds a backup in a temporary file, when it comes from a pipe or goes to one.
//!
//! A backup cuts frames off its file when it must read a partition again, and a restore checks its
//! whole input before it loads any. So both need a file that they can seek in.

use std::env;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};

/// Whether the path stands for standard input or output.
pub(super) fn is_standard_stream(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Creates an empty private file. It has no name, so it goes when the process ends.
pub(super) fn empty() -> Result<File> {
    tempfile::tempfile().with_context(cannot_hold)
}

/// Creates a temporary file as [`empty`] does, and copies all of `input` into it.
pub(super) fn filled_from(mut input: impl Read) -> Result<File> {
    let mut file = empty()?;
    io::copy(&mut input, &mut file).with_context(cannot_hold)?;
    Ok(file)
}

fn cannot_hold() -> String {
    format!("cannot hold the backup in {}, which TMPDIR chooses", env::temp_dir().display())
}
