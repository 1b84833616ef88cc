//! `master kv`.

use std::ffi::OsString;
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Read, Write};
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Args, Subcommand, value_parser};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use serde_json::json;
use ureq::http::{Method, Request, header, request};
use uuid::Uuid;

use super::connection::{Connection, Effect, Reply, reason};
use super::output::{Output, json_line, plain, print, print_json};
use crate::kv::MAX_VALUE_BYTES;
use crate::metadata::VolumeName;

const PAGE_KEYS: u64 = 1000;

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

#[derive(Deserialize)]
struct Page {
    items: Vec<Item>,
    cursor: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Item {
    key: String,
    /// In base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<String>,
    version: u64,
}

pub(super) fn run(action: Action, connection: &Connection, output: Output) -> Result<()> {
    match action {
        Action::Put { key, value, if_version, if_absent } => {
            let value = value.map_or_else(read_value, |value| Ok(value.into_vec()))?;
            let mut request = key.change(Method::PUT, if_version);
            if if_absent {
                request = request.header(header::IF_NONE_MATCH, "*");
            }
            let version = version_of(&send(connection, request.body(value)?)?)?;
            match output {
                Output::Text => print(format!("{version}\n").as_bytes()),
                Output::Json => print_json(&json!({ "key": key.key, "version": version })),
            }
        }
        Action::Get { key, stale } => {
            let uri = format!("{}?consistency={}", key.path(), consistency(stale));
            let reply = send(connection, Request::get(uri).body(Vec::new())?)?;
            let (version, value) = (version_of(&reply)?, reply.body());
            match output {
                Output::Text if io::stdout().is_terminal() => {
                    print(format!("{}\n", readable(value)).as_bytes())
                }
                Output::Text => print(value),
                Output::Json => {
                    let value = Some(BASE64_STANDARD.encode(value));
                    print_json(&json!(Item { key: key.key, value, version }))
                }
            }
        }
        Action::Delete { key, if_version } => {
            send(connection, key.change(Method::DELETE, if_version).body(Vec::new())?)?;
            output.say(&format!("deleted {}", key.key))
        }
        // A reader that has seen enough, such as `head`, ends the scan.
        Action::Scan(scan) => scan.run(connection, output).or_else(|error| {
            let kind = error.downcast_ref().map(io::Error::kind);
            if kind == Some(ErrorKind::BrokenPipe) { Ok(()) } else { Err(error) }
        }),
    }
}

impl Key {
    fn path(&self) -> String {
        let key = utf8_percent_encode(&self.key, NON_ALPHANUMERIC);
        format!("/v1/volumes/{}/keys/{key}", self.volume)
    }

    /// With an idempotency key, the node itself tries again across a change of leader.
    fn change(&self, method: Method, if_version: Option<u64>) -> request::Builder {
        let request = Request::builder().method(method).uri(self.path());
        let request = request.header("idempotency-key", Uuid::new_v4().to_string());
        match if_version {
            Some(version) => request.header(header::IF_MATCH, format!("\"{version}\"")),
            None => request,
        }
    }
}

impl Scan {
    /// Prints each page as it comes. As JSON, they make one array.
    fn run(&self, connection: &Connection, output: Output) -> Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        let (mut left, mut cursor, mut lead) = (self.limit.unwrap_or(u64::MAX), None, "[");
        loop {
            let page = self.page(connection, cursor, left.min(PAGE_KEYS))?;
            left = left.saturating_sub(page.items.len() as u64);
            for item in page.items {
                match (output, &item.value) {
                    (Output::Json, _) => write!(out, "{lead}\n{}", json_line(&json!(item)))?,
                    (Output::Text, None) => writeln!(out, "{}", plain(&item.key))?,
                    (Output::Text, Some(value)) => {
                        let value = readable(&BASE64_STANDARD.decode(value)?);
                        writeln!(out, "{}\t{value}", plain(&item.key))?;
                    }
                }
                lead = ",";
            }
            cursor = page.cursor.filter(|_| left > 0);
            if cursor.is_none() {
                break;
            }
        }
        if output == Output::Json {
            writeln!(out, "{}", if lead == "[" { "[]" } else { "\n]" })?;
        }
        Ok(out.flush()?)
    }

    fn page(&self, connection: &Connection, cursor: Option<String>, limit: u64) -> Result<Page> {
        let keys = [("prefix", &self.prefix), ("start", &self.start), ("end", &self.end)];
        let given = keys.into_iter().chain([("cursor", &cursor)]);
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(given.filter_map(|(name, value)| Some((name, value.as_ref()?))))
            .append_pair("limit", &limit.to_string())
            .append_pair("reverse", &self.reverse.to_string())
            .append_pair("values", &(!self.keys_only).to_string())
            .append_pair("consistency", consistency(self.stale))
            .finish();
        let request = Request::get(format!("/v1/volumes/{}/keys?{query}", self.volume));
        let reply = send(connection, request.body(Vec::new())?)?;
        serde_json::from_slice(reply.body()).context("the answer is not a page of keys")
    }
}

fn send(connection: &Connection, request: Request<Vec<u8>>) -> Result<Reply> {
    let effect = if request.method().is_safe() { Effect::Read } else { Effect::Change };
    let reply = connection.send(effect, &request)?;
    ensure!(reply.status().is_success(), reason(&reply));
    Ok(reply)
}

fn version_of(reply: &Reply) -> Result<u64> {
    let tag = reply.headers().get(header::ETAG).and_then(|tag| tag.to_str().ok());
    tag.and_then(|tag| tag.trim_matches('"').parse().ok()).context("the answer has no version")
}

fn consistency(is_stale: bool) -> &'static str {
    if is_stale { "stale" } else { "linearizable" }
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

/// On one line, with control characters and bytes that are no text spelt out.
fn readable(value: &[u8]) -> String {
    let chunks = value.utf8_chunks();
    chunks
        .map(|chunk| format!("{}{}", plain(chunk.valid()), chunk.invalid().escape_ascii()))
        .collect()
}
