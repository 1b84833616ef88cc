//! Small text files that an operator writes: settings, secrets and tokens.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_BYTES: u64 = 64 << 10;

/// Without the byte-order mark that some editors put first. Files that were joined with `cat` have
/// more of them, and each would hide the start of a certificate or a comment.
pub(crate) fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is over {MAX_BYTES} bytes");
    let text = str::from_utf8(&bytes).context("it is not UTF-8")?;
    Ok(text.replace('\u{feff}', ""))
}

/// The secrets or tokens of a file, each with its line's number. Blank lines are skipped, and so are
/// comments, which start with `#`.
pub(crate) fn entries(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = (1..).zip(text.lines().map(str::trim));
    lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
}
