//! Reads the small text files that an operator writes: settings, secrets and tokens.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_BYTES: u64 = 64 << 10;

/// Reads a UTF-8 file and removes every byte-order mark. Some editors put one first, so files that were
/// joined with `cat` can have several. Each would hide the start of a certificate or a comment.
pub(crate) fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is over {MAX_BYTES} bytes");
    let text = str::from_utf8(&bytes).context("it is not UTF-8")?;
    Ok(text.replace('\u{feff}', ""))
}

/// Returns the secrets or tokens in a file's text, each with its line number. Blank lines are skipped,
/// and so are comments, which start with `#`.
pub(crate) fn entries(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = (1..).zip(text.lines().map(str::trim));
    lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
}
