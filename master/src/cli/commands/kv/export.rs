//! `master kv export`: writes keys as JSON Lines, which `import` reads.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use indicatif::ProgressBar;
use raftstore_api::VolumeName;
use raftstore_api::data::ScanRequest;
use raftstore_client::{Client, TryStreamExt, Volume};
use tempfile::NamedTempFile;

use super::count_keys;
use crate::cli::commands::{progress, spool};
use crate::cli::output::{Output, json_line};

#[derive(Debug, Args)]
pub(crate) struct Options {
    volume: VolumeName,
    /// Only keys that start so
    #[arg(long, value_name = "TEXT")]
    prefix: Option<String>,
    /// The file to write, which appears only once it is whole, or - for standard output
    #[arg(long, value_name = "FILE", default_value = "-")]
    out: PathBuf,
}

impl Options {
    pub(super) async fn run(self, client: &Client, output: Output) -> Result<()> {
        let (volume, message) =
            (client.volume(self.volume.clone()), format!("exporting {}", self.volume));
        let to_stdout = spool::is_standard_stream(&self.out);
        let bar = match volume.summary().await?.used_bytes {
            _ if to_stdout && io::stdout().is_terminal() => ProgressBar::hidden(),
            Some(bytes) if self.prefix.is_none() => progress::bar(message, bytes, "bytes"),
            _ => progress::counter(message),
        };
        if to_stdout {
            return self.write(&volume, io::stdout(), &bar).await.map(drop);
        }
        let cannot_write = || format!("cannot write {}", self.out.display());
        // A device or a pipe must not be replaced by a file.
        let count = if self.out.metadata().is_ok_and(|it| !it.is_file()) {
            self.write(&volume, std::fs::File::create(&self.out).with_context(cannot_write)?, &bar)
                .await?
        } else {
            let folder =
                self.out.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
            let file = NamedTempFile::new_in(folder).with_context(cannot_write)?;
            let count = self.write(&volume, file.as_file(), &bar).await?;
            file.as_file().sync_all().with_context(cannot_write)?;
            file.persist(&self.out).with_context(cannot_write).map(|_| count)?
        };
        drop(bar);
        output.say(&format!("exported {} to {}", count_keys(count), self.out.display()))
    }

    /// Writes the keys, and returns their number.
    async fn write(&self, volume: &Volume, out: impl Write, bar: &ProgressBar) -> Result<u64> {
        let mut items =
            volume.scan(ScanRequest { prefix: self.prefix.clone(), ..ScanRequest::default() });
        let (mut out, mut count) = (BufWriter::new(out), 0);
        while let Some(item) = items.try_next().await? {
            writeln!(out, "{}", json_line(&item)).context("cannot write the keys")?;
            bar.inc((item.key.len() + item.value.map_or(0, |value| value.0.len())) as u64);
            count += 1;
        }
        out.flush().context("cannot write the keys").map(|()| count)
    }
}
