//! `master kv`: puts, gets, deletes and scans the keys of a volume.

use std::ffi::OsString;
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Read, Write};
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand, value_parser};
use raftstore_api::VolumeName;
use raftstore_api::data::{Base64, CommonParameters, Consistency, ScanItem, ScanRequest};
use raftstore_api::limits::MAX_VALUE_BYTES;
use raftstore_client::{Condition, Versioned, Volume, WriteOptions};
use uuid::Uuid;

use super::connection::Connection;
use crate::cli::output::{Output, json_line, plain, print};

const PAGE_KEYS: u64 = 1000;
const NO_KEY: &str = "there is no such key";

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// Write a key, and print its new version
    Put {
        #[command(flatten)]
        key: Key,
        /// Without it, standard input is the value
        value: Option<OsString>,
        /// Only if the key has this version
        #[arg(long, value_name = "VERSION")]
        if_version: Option<u64>,
        /// Only if the key does not exist
        #[arg(long, conflicts_with = "if_version")]
        if_absent: bool,
    },
    /// Print a key's value: its very bytes, unless to a terminal
    Get {
        #[command(flatten)]
        key: Key,
        /// Read the node's own replica, which may be behind
        #[arg(long)]
        stale: bool,
    },
    /// Delete a key
    Delete {
        #[command(flatten)]
        key: Key,
        /// Only if the key has this version
        #[arg(long, value_name = "VERSION")]
        if_version: Option<u64>,
    },
    /// List keys in byte order, each with a tab and its value
    Scan(Scan),
}

#[derive(Debug, Args)]
pub(crate) struct Key {
    volume: VolumeName,
    key: String,
}

#[derive(Debug, Args)]
pub(crate) struct Scan {
    volume: VolumeName,
    /// Only keys that start so
    #[arg(long, value_name = "TEXT")]
    prefix: Option<String>,
    /// Only this key and later ones
    #[arg(long, value_name = "KEY")]
    start: Option<String>,
    /// Only keys before this one
    #[arg(long, value_name = "KEY")]
    end: Option<String>,
    /// Stop after this many
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..))]
    limit: Option<u64>,
    /// From the last key to the first
    #[arg(long)]
    reverse: bool,
    /// Leave the values out
    #[arg(long)]
    keys_only: bool,
    /// Read the node's own replicas, which may be behind
    #[arg(long)]
    stale: bool,
}

pub(super) fn run(action: Action, connection: &Connection, output: Output) -> Result<()> {
    match action {
        Action::Put { key: Key { volume, key }, value, if_version, if_absent } => {
            let value = value.map_or_else(read_value, |value| Ok(value.into_vec()))?;
            let (volume, options) =
                (open(connection, volume, false), write_options(if_version, if_absent));
            let version = connection.wait(volume.put(&key, value, options))?;
            output.show(&ScanItem { key, value: None, version }, |_| version.to_string())
        }
        Action::Get { key: Key { volume, key }, stale } => {
            let found = connection.wait(open(connection, volume, stale).get(&key))?;
            let Versioned { value, version } = found.context(NO_KEY)?;
            if output == Output::Text && !io::stdout().is_terminal() {
                return print(&value);
            }
            let item = ScanItem { key, value: Some(Base64(value.to_vec())), version };
            output.show(&item, |_| readable(&value))
        }
        Action::Delete { key: Key { volume, key }, if_version } => {
            let (volume, options) =
                (open(connection, volume, false), write_options(if_version, false));
            ensure!(connection.wait(volume.delete(&key, options))?, NO_KEY);
            output.say(&format!("deleted {key}"))
        }
        // A reader that has seen enough, such as `head`, ends the scan.
        Action::Scan(scan) => scan.run(connection, output).or_else(|error| {
            let kind = error.downcast_ref().map(io::Error::kind);
            if kind == Some(ErrorKind::BrokenPipe) { Ok(()) } else { Err(error) }
        }),
    }
}

fn open(connection: &Connection, name: VolumeName, is_stale: bool) -> Volume {
    let consistency = is_stale.then_some(Consistency::Stale);
    connection.client.volume(name).with(CommonParameters { consistency, timeout_ms: None })
}

/// Builds a write's options. Each write gets an idempotency key, which lets the node itself retry
/// across a change of leader.
fn write_options(if_version: Option<u64>, if_absent: bool) -> WriteOptions {
    let otherwise = if if_absent { Condition::Absent } else { Condition::Always };
    let condition = if_version.map_or(otherwise, Condition::Version);
    WriteOptions { condition, idempotency_key: Some(Uuid::new_v4().to_string()) }
}

impl Scan {
    /// Runs the scan, and prints each page as it comes. With `--json`, all pages make one array.
    fn run(self, connection: &Connection, output: Output) -> Result<()> {
        let Self { volume, prefix, start, end, limit, reverse, keys_only, stale } = self;
        let (volume, mut out) =
            (open(connection, volume, stale), BufWriter::new(io::stdout().lock()));
        let (reverse, values) = (Some(reverse), Some(!keys_only));
        let mut request =
            ScanRequest { prefix, start, end, reverse, values, limit: None, cursor: None };
        let (mut left, mut lead) = (limit.unwrap_or(u64::MAX), "[");
        loop {
            request.limit = Some(left.min(PAGE_KEYS) as u32);
            let page = connection.wait(volume.scan(&request))?;
            left = left.saturating_sub(page.items.len() as u64);
            for item in page.items {
                match (output, &item.value) {
                    (Output::Json, _) => write!(out, "{lead}\n{}", json_line(&item))?,
                    (Output::Text, None) => writeln!(out, "{}", plain(&item.key))?,
                    (Output::Text, Some(Base64(value))) => {
                        writeln!(out, "{}\t{}", plain(&item.key), readable(value))?
                    }
                }
                lead = ",";
            }
            request.cursor = page.cursor.filter(|_| left > 0);
            if request.cursor.is_none() {
                break;
            }
        }
        if output == Output::Json {
            writeln!(out, "{}", if lead == "[" { "[]" } else { "\n]" })?;
        }
        Ok(out.flush()?)
    }
}

fn read_value() -> Result<Vec<u8>> {
    let mut value = Vec::new();
    let mut input = io::stdin().take(MAX_VALUE_BYTES as u64 + 1);
    input.read_to_end(&mut value).context("cannot read the value")?;
    ensure!(
        value.len() <= MAX_VALUE_BYTES,
        "the value is over the limit of {MAX_VALUE_BYTES} bytes"
    );
    Ok(value)
}

/// Renders a value on one line, with escapes for control characters and for bytes that are not UTF-8.
fn readable(value: &[u8]) -> String {
    let chunks = value.utf8_chunks();
    chunks
        .map(|chunk| format!("{}{}", plain(chunk.valid()), chunk.invalid().escape_ascii()))
        .collect()
}
