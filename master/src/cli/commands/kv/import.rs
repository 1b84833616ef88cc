//! `master kv import`: puts the keys of a file of JSON Lines. It checks every line before it sends any.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use indicatif::ProgressBar;
use raftstore_api::data::{Base64, BatchOperation, BatchRequest, Verb};
use raftstore_api::limits::{MAX_KEY_BYTES, MAX_VALUE_BYTES, TTL_MS};
use raftstore_api::{ErrorKind, VolumeName};
use raftstore_client::{Client, Error, Volume};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::count_keys;
use crate::cli::commands::{progress, spool};
use crate::cli::output::Output;

/// The largest value fits, even as text in which each byte is escaped.
const MAX_LINE_BYTES: u64 = 32 << 20;
/// A batch ends at so many keys, or with the line that takes its keys and values to this size.
const BATCH_KEYS: usize = 2000;
const BATCH_BYTES: usize = 1 << 20;

#[derive(Debug, Args)]
pub(crate) struct Options {
    volume: VolumeName,
    /// Each line has a "key", and a "value" in base64 or else a "text", and may have "ttl_ms". With -, standard input is read
    #[arg(default_value = "-")]
    file: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a key, and a value or a text")]
struct Line {
    key: String,
    value: Option<Base64>,
    text: Option<String>,
    /// A number, which may be in quotes.
    ttl_ms: Option<Value>,
    /// An export has it. The volume gives each key a new one.
    #[serde(rename = "version")]
    _version: Option<IgnoredAny>,
}

impl Options {
    pub(super) async fn run(self, client: &Client, output: Output) -> Result<()> {
        let (volume, name) = (client.volume(self.volume.clone()), self.file.display());
        // A wrong name or token is reported before a long check.
        volume.summary().await?;
        let file = self.open().with_context(|| format!("cannot read {name}"))?;
        let length = file.metadata()?.len();
        let checked = puts(&file, progress::bar(format!("checking {name}"), length, "bytes"))?
            .try_fold(0, |count, put| put.map(|_| count + 1));
        let count = checked.with_context(|| format!("nothing was imported from {name}"))?;

        let (mut batch, mut bytes) = (Vec::new(), 0);
        for put in puts(&file, progress::bar(format!("importing {name}"), length, "bytes"))? {
            let (number, put) = put?;
            bytes += put.key.as_ref().map_or(0, String::len)
                + put.value.as_ref().map_or(0, |it| it.0.len());
            batch.push((number, put));
            if batch.len() == BATCH_KEYS || bytes >= BATCH_BYTES {
                send(&volume, std::mem::take(&mut batch)).await?;
                bytes = 0;
            }
        }
        send(&volume, batch).await?;
        output.say(&format!("imported {} into {}", count_keys(count), self.volume))
    }

    /// Opens the input as a file that can be read twice.
    fn open(&self) -> Result<File> {
        if spool::is_standard_stream(&self.file) {
            return spool::filled_from(io::stdin());
        }
        let file = File::open(&self.file)?;
        ensure!(!file.metadata()?.is_dir(), "it is a folder");
        if file.metadata()?.is_file() { Ok(file) } else { spool::filled_from(file) }
    }
}

/// Reads a file from its start, and gives each put with the number of its line.
fn puts(
    mut file: &File,
    bar: ProgressBar,
) -> Result<impl Iterator<Item = Result<(u64, BatchOperation)>>> {
    file.rewind()?;
    let mut reader = BufReader::new(bar.wrap_read(file));
    let lines = std::iter::from_fn(move || {
        let mut line = Vec::new();
        let read = (&mut reader).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line);
        read.map(|length| (length > 0).then_some(line)).transpose()
    });
    Ok(lines.zip(1..).filter_map(|(line, number)| {
        let put = line.map_err(Into::into).and_then(|line| parse(&line));
        put.with_context(|| format!("line {number}")).map(|put| Some((number, put?))).transpose()
    }))
}

/// Parses a line, unless it is blank or a comment.
fn parse(line: &[u8]) -> Result<Option<BatchOperation>> {
    ensure!(line.len() as u64 <= MAX_LINE_BYTES, "it is over the limit of {MAX_LINE_BYTES} bytes");
    let line = str::from_utf8(line).ok().context("it is not UTF-8")?;
    let line = line.trim_start_matches('\u{feff}').trim();
    if line.is_empty() || line.starts_with('#') || line.starts_with("//") {
        return Ok(None);
    }
    ensure!(line.starts_with('{'), "it is not a JSON object, and each line must be one");
    let Line { key, value, text, ttl_ms, .. } = serde_json::from_str(line).map_err(|error| {
        anyhow!("{:.300}", error.to_string().replace(" at line 1 column", ", at column"))
    })?;
    ensure!(
        (1..=MAX_KEY_BYTES).contains(&key.len()),
        "the key must have 1 to {MAX_KEY_BYTES} bytes"
    );
    ensure!(key != "." && key != "..", "the key cannot be `.` or `..`");
    let value = match (value, text) {
        (Some(Base64(value)), None) => value,
        (None, Some(text)) => text.into_bytes(),
        _ => bail!("it must have either a value, in base64, or a text"),
    };
    ensure!(
        value.len() <= MAX_VALUE_BYTES,
        "the value is over the limit of {MAX_VALUE_BYTES} bytes"
    );
    let (key, value, ttl_ms) = (Some(key), Some(Base64(value)), ttl_ms.map(time_left).transpose()?);
    Ok(Some(BatchOperation { op: Verb::Put, key, value, ttl_ms, ..BatchOperation::default() }))
}

/// An exported key may have had less time left than a put can ask for, and then gets the least.
fn time_left(ttl_ms: Value) -> Result<u64> {
    let number = ttl_ms.as_str().map_or(ttl_ms.as_f64(), |text| text.trim().parse().ok());
    let number = number.filter(|number| (0.0..=*TTL_MS.end() as f64).contains(number));
    let number =
        number.with_context(|| format!("ttl_ms must be a number from 0 to {}", TTL_MS.end()))?;
    Ok((number.ceil() as u64).max(*TTL_MS.start()))
}

async fn send(volume: &Volume, batch: Vec<(u64, BatchOperation)>) -> Result<()> {
    let (numbers, ops): (Vec<_>, _) = batch.into_iter().unzip();
    let Some(&first) = numbers.first() else { return Ok(()) };
    let stopped = |number| {
        format!(
            "the import has stopped at line {number}, and the lines before it are in the volume"
        )
    };
    let results = volume
        .batch(&BatchRequest { atomic: false, ops }, None)
        .await
        .with_context(|| stopped(first))?;
    let Some((number, failure)) =
        numbers.into_iter().zip(results).find(|(_, it)| it.error.is_some())
    else {
        return Ok(());
    };
    let why = failure.message.unwrap_or_default();
    let is_unknown = failure.error == Some(ErrorKind::OutcomeUnknown);
    Err(if is_unknown { Error::OutcomeUnknown(why).into() } else { anyhow!(why) }
        .context(stopped(number)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number of a line, with its key, value and time to live.
    type Put = (u64, String, Vec<u8>, Option<u64>);

    fn read(text: &[u8]) -> Result<Vec<Put>> {
        let file = spool::filled_from(text)?;
        let show = |(number, put): (u64, BatchOperation)| {
            (number, put.key.unwrap(), put.value.unwrap().0, put.ttl_ms)
        };
        puts(&file, ProgressBar::hidden())?.map(|put| put.map(show)).collect()
    }

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let text = "\u{feff}# keys\r\n\r\n  {\"key\": \"a\", \"value\": \"MQ==\", \"version\": \"7\", \"ttl_ms\": \"5000\"} \r\n\
                    // more\n\u{feff}{\"text\": \"é\", \"key\": \"b\", \"ttl_ms\": 3}\n{\"key\": \"c\", \"text\": \"\", \"ttl_ms\": null}";
        let expected = [
            (3, "a".into(), "1".into(), Some(5000)),
            (5, "b".into(), "é".into(), Some(100)),
            (6, "c".into(), vec![], None),
        ];
        assert_eq!(read(text.as_bytes()).unwrap(), expected);
    }

    #[test]
    fn an_error_names_its_line_and_its_cause() {
        for (line, cause) in [
            (&b"{\"key\": \"a\", \"value\": \"two words\"}"[..], "base64"),
            (b"{\"key\": \"a\"}", "either a value"),
            (b"{\"key\": \"\", \"text\": \"\"}", "1 to 4096 bytes"),
            (b"{\"key\": \"a\", \"text\": \"\", \"ttl\": 5}", "unknown field `ttl`"),
            (b"{\"key\": \"a\", \"text\": \"\", \"ttl_ms\": -1}", "ttl_ms must be"),
            (b"{\"key\": \"a\", \"text\": \"\"},", "at column"),
            (b"[\"a\", \"MQ==\"]", "not a JSON object"),
            (b"\xff\xfe{\0", "not UTF-8"),
        ] {
            let error = format!("{:#}", read(&[b"\n", line].concat()).unwrap_err());
            assert!(error.starts_with("line 2: ") && error.contains(cause), "{error}");
        }
    }
}
