//! Holds what comes from a pipe in a temporary file, since a restore or an import checks its whole input before
//! it loads any.

use std::env;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};

/// Whether the path stands for standard input or output.
pub(super) fn is_standard_stream(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Copies all of `input` into a private file. It has no name, so it goes when the process ends.
pub(super) fn filled_from(mut input: impl Read) -> Result<File> {
    let mut file = tempfile::tempfile().with_context(cannot_hold)?;
    io::copy(&mut input, &mut file).with_context(cannot_hold)?;
    Ok(file)
}

fn cannot_hold() -> String {
    format!("cannot hold the input in {}, which TMPDIR chooses", env::temp_dir().display())
}
