//! `master kv`: puts, gets, deletes and scans the keys of a volume. Its other commands have files of their own.

mod export;
mod import;
mod watch;

use std::ffi::OsString;
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand, value_parser};
use raftstore_api::VolumeName;
use raftstore_api::data::{Base64, CommonParameters, Consistency, ScanItem, ScanRequest};
use raftstore_api::limits::MAX_VALUE_BYTES;
use raftstore_client::{Condition, Versioned, Volume, WriteOptions};
use uuid::Uuid;

use super::connection::Connection;
use super::progress;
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
        /// Delete the key after this time, such as 30s
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        ttl: Option<Duration>,
    },
    /// Print a key's value: its very bytes, unless to a terminal
    Get {
        #[command(flatten)]
        key: Key,
        /// Read the node's own replica, which may be behind
        #[arg(long)]
        stale: bool,
    },
    /// Delete a key, or all keys with a prefix
    Delete {
        volume: VolumeName,
        #[arg(required_unless_present = "prefix")]
        key: Option<String>,
        /// Only if the key has this version
        #[arg(long, value_name = "VERSION")]
        if_version: Option<u64>,
        /// Delete every key that starts so. It cannot be empty
        #[arg(long, value_name = "TEXT", conflicts_with_all = ["key", "if_version"], value_parser = NonEmptyStringValueParser::new())]
        prefix: Option<String>,
    },
    /// List keys in byte order, each with a tab and its value
    Scan(Scan),
    /// Print the changes to keys as they happen
    Watch(watch::Options),
    /// Write keys as JSON Lines
    Export(export::Options),
    /// Check a file of JSON Lines, and then put its keys
    Import(import::Options),
}

#[derive(Debug, Args)]
pub(crate) struct Key {
    volume: VolumeName,
    key: String,
}

#[derive(Debug, Args)]
struct KeyRange {
    /// Only keys that start so
    #[arg(long, value_name = "TEXT")]
    prefix: Option<String>,
    /// Only this key and later ones
    #[arg(long, value_name = "KEY")]
    start: Option<String>,
    /// Only keys before this one
    #[arg(long, value_name = "KEY")]
    end: Option<String>,
}

#[derive(Debug, Args)]
pub(crate) struct Scan {
    volume: VolumeName,
    #[command(flatten)]
    range: KeyRange,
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
        Action::Put { key: Key { volume, key }, value, if_version, if_absent, ttl } => {
            let value = value.map_or_else(read_value, |value| Ok(value.into_vec()))?;
            let (volume, options) = (
                open(connection, volume, false),
                WriteOptions { ttl, ..write_options(if_version, if_absent) },
            );
            let version = connection.wait(volume.put(&key, value, options))?;
            output.show(&ScanItem { key, value: None, version, ttl_ms: None }, |_| {
                version.to_string()
            })
        }
        Action::Get { key: Key { volume, key }, stale } => {
            let found = connection.wait(open(connection, volume, stale).get(&key))?;
            let Versioned { value, version, ttl } = found.context(NO_KEY)?;
            if output == Output::Text && !io::stdout().is_terminal() {
                return print(&value);
            }
            let ttl_ms = ttl.map(|ttl| ttl.as_millis() as u64);
            let item = ScanItem { key, value: Some(Base64(value.to_vec())), version, ttl_ms };
            output.show(&item, |_| readable(&value))
        }
        Action::Delete { volume, prefix: Some(prefix), .. } => {
            let spinner = progress::spinner(format!("deleting the keys under {prefix}"));
            // A long range is deleted in steps, and the client repeats the request until the last.
            let deleted =
                connection.wait(connection.client.volume(volume).delete_prefix(&prefix))?;
            drop(spinner);
            output.say(&format!("deleted {}", count_keys(deleted)))
        }
        Action::Delete { volume, key, if_version, .. } => {
            let key = key.unwrap_or_default();
            let (volume, options) =
                (open(connection, volume, false), write_options(if_version, false));
            ensure!(connection.wait(volume.delete(&key, options))?, NO_KEY);
            output.say(&format!("deleted {key}"))
        }
        Action::Scan(scan) => until_unread(scan.run(connection, output)),
        Action::Watch(options) => {
            until_unread(connection.wait(options.run(&connection.client, output)))
        }
        Action::Export(options) => {
            until_unread(connection.wait(options.run(&connection.client, output)))
        }
        Action::Import(options) => connection.wait(options.run(&connection.client, output)),
    }
}

/// Takes it as a success if a reader that has seen enough, such as `head`, has ended the output.
fn until_unread(result: Result<()>) -> Result<()> {
    result.or_else(|error| {
        let kind = error.downcast_ref().map(io::Error::kind);
        if kind == Some(ErrorKind::BrokenPipe) { Ok(()) } else { Err(error) }
    })
}

fn count_keys(count: u64) -> String {
    format!("{count} key{}", if count == 1 { "" } else { "s" })
}

fn open(connection: &Connection, name: VolumeName, is_stale: bool) -> Volume {
    let consistency = is_stale.then_some(Consistency::Stale);
    connection.client.volume(name).direct().with(CommonParameters { consistency, timeout_ms: None })
}

/// Builds a write's options. Each write gets an idempotency key, which lets the node itself retry
/// across a change of leader.
fn write_options(if_version: Option<u64>, if_absent: bool) -> WriteOptions {
    let otherwise = if if_absent { Condition::Absent } else { Condition::Always };
    let condition = if_version.map_or(otherwise, Condition::Version);
    WriteOptions { condition, ttl: None, idempotency_key: Some(Uuid::new_v4().to_string()) }
}

impl Scan {
    /// Runs the scan, and prints each page as it comes. With `--json`, all pages make one array.
    fn run(self, connection: &Connection, output: Output) -> Result<()> {
        let Self { volume, range, limit, reverse, keys_only, stale } = self;
        let KeyRange { prefix, start, end } = range;
        let (volume, mut out) =
            (open(connection, volume, stale), BufWriter::new(io::stdout().lock()));
        let (reverse, values) = (Some(reverse), Some(!keys_only));
        let mut request =
            ScanRequest { prefix, start, end, reverse, values, limit: None, cursor: None };
        let (mut left, mut lead) = (limit.unwrap_or(u64::MAX), "[");
        loop {
            request.limit = Some(left.min(PAGE_KEYS) as u32);
            let page = connection.wait(volume.scan_page(&request))?;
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
