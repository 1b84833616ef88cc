//! Small text files that an operator writes: settings, secrets and tokens.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_BYTES: u64 = 64 << 10;

/// Without the byte-order mark that some editors put first.
pub(crate) fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is over {MAX_BYTES} bytes");
    let text = str::from_utf8(&bytes).context("it is not UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
