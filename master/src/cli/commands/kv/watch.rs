//! `master kv watch`: prints a watch's events, one to a line.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Args, value_parser};
use raftstore_api::VolumeName;
use raftstore_api::data::{Base64, WatchRequest};
use raftstore_client::{Client, Event, TryStreamExt};
use serde::Serialize;

use super::{KeyRange, readable};
use crate::cli::output::{Output, json_line, plain};

#[derive(Debug, Args)]
pub(crate) struct Options {
    volume: VolumeName,
    #[command(flatten)]
    range: KeyRange,
    /// First print the keys that exist
    #[arg(long)]
    initial: bool,
    /// Go on from a cursor that --json has printed
    #[arg(long, value_name = "TEXT", conflicts_with = "initial")]
    cursor: Option<String>,
    /// Stop after this many puts and deletes
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..))]
    limit: Option<u64>,
}

/// An event as `--json` prints it.
#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Line {
    Put { key: String, value: Base64, version: u64 },
    Delete { key: String, version: u64 },
    Synced,
    Cursor { cursor: String },
}

impl Options {
    pub(super) async fn run(self, client: &Client, output: Output) -> Result<()> {
        let Self { volume, range: KeyRange { prefix, start, end }, initial, cursor, limit } = self;
        let request = WatchRequest { prefix, start, end, initial: Some(initial), cursor };
        let (mut events, mut left) =
            (client.volume(volume).watch(request), limit.unwrap_or(u64::MAX));
        while left > 0
            && let Some(event) = events.try_next().await?
        {
            let line = match event {
                Event::Put { key, value, version } => {
                    Line::Put { key, value: Base64(value.into()), version }
                }
                Event::Delete { key, version } => Line::Delete { key, version },
                Event::Synced => Line::Synced,
                Event::Cursor(cursor) => Line::Cursor { cursor },
            };
            left -= u64::from(matches!(line, Line::Put { .. } | Line::Delete { .. }));
            let text = match (output, line) {
                (Output::Json, line) => json_line(&line),
                (_, Line::Put { key, value, .. }) => {
                    format!("put\t{}\t{}", plain(&key), readable(&value.0))
                }
                (_, Line::Delete { key, .. }) => format!("delete\t{}", plain(&key)),
                (_, Line::Synced) => "synced".to_owned(),
                (_, Line::Cursor { .. }) => continue,
            };
            writeln!(io::stdout(), "{text}")?;
        }
        Ok(())
    }
}
