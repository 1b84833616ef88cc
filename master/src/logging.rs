//! The log on standard error: its level, its format, and a limit on repeats.
//!
//! What befalls one partition tends to befall thousands at once. So each statement in the code may
//! write only so many lines in an interval, and one more line then counts the rest.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};
use std::{env, fmt};

use anyhow::{Context as _, Result};
use parking_lot::Mutex;
use serde_json::json;
use tracing::callsite::Identifier;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber, error, info, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry};

use crate::client;

const LINES_PER_INTERVAL: u64 = 20;
const INTERVAL: Duration = Duration::from_secs(10);

/// Like the subscriber that they belong to, they are the process's.
static REPEATS: LazyLock<Repeats> = LazyLock::new(Repeats::default);
static IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

pub(crate) fn start(format: LogFormat) -> Result<()> {
    let filter = env::var("RUST_LOG").unwrap_or_else(|_| "info".to_owned());
    let filter: Targets = filter.parse().context("cannot read RUST_LOG")?;
    let is_debugging =
        Layer::<Registry>::max_level_hint(&filter).is_some_and(|level| level >= Level::DEBUG);
    let log = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let log = match format {
        LogFormat::Text => log.boxed(),
        LogFormat::Json => log.json().flatten_event(true).boxed(),
    };
    let limit = (!is_debugging).then_some(&*REPEATS);
    tracing_subscriber::registry().with(log).with(limit).with(filter).init();
    IS_JSON.store(format == LogFormat::Json, Relaxed);
    Ok(())
}

/// Ends an interval now and then, for as long as the runtime lives.
pub(crate) async fn summarise_repeats() {
    loop {
        tokio::time::sleep(INTERVAL).await;
        REPEATS.summarise();
    }
}

/// Ends the last interval.
pub(crate) fn finish() {
    REPEATS.summarise();
}

/// Says why the program ends, whatever the log's level.
pub(crate) fn last_words(failure: &anyhow::Error) {
    let message = format!("{failure:#}");
    let line = if IS_JSON.load(Relaxed) {
        let timestamp = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        json!({"timestamp": timestamp, "level": "ERROR", "message": message, "target": "master"})
            .to_string()
    } else {
        format!("error: {}", client::plain(&message))
    };
    // With standard error closed, the exit code is all that can be said.
    let _ = writeln!(io::stderr(), "{line}");
}

/// What each statement has had to say in this interval.
#[derive(Default)]
struct Repeats(Mutex<HashMap<Identifier, Tally>>);

struct Tally {
    level: Level,
    lines: u64,
    /// The message of the first line that was left out.
    example: String,
}

impl Repeats {
    fn summarise(&self) {
        let tallies = std::mem::take(&mut *self.0.lock());
        for Tally { level, lines, example } in tallies.into_values() {
            match (lines.saturating_sub(LINES_PER_INTERVAL), level) {
                (0, _) => {}
                (left_out, Level::ERROR) => error!(left_out, "more lines like this: {example}"),
                (left_out, Level::WARN) => warn!(left_out, "more lines like this: {example}"),
                (left_out, _) => info!(left_out, "more lines like this: {example}"),
            }
        }
    }
}

impl<S: Subscriber> Layer<S> for &'static Repeats {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let (statement, level) = (event.metadata().callsite(), *event.metadata().level());
        let mut tallies = self.0.lock();
        let tally =
            tallies.entry(statement).or_insert(Tally { level, lines: 0, example: String::new() });
        tally.lines += 1;
        if tally.lines == LINES_PER_INTERVAL + 1 {
            event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
                if field.name() == "message" {
                    tally.example = format!("{value:?}");
                }
            });
        }
        tally.lines <= LINES_PER_INTERVAL
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn a_flood_from_one_statement_is_counted_and_hides_no_other() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let log = tracing_subscriber::fmt::layer().with_writer(file.reopen().unwrap());
        let repeats: &'static Repeats = Box::leak(Box::default());
        let log = log.without_time().with_target(false);
        let _log = tracing_subscriber::registry().with(log).with(repeats).set_default();
        for count in [10_000, 1] {
            (0..count).for_each(|partition| warn!(partition, "it is stuck"));
            info!("something else");
            repeats.summarise();
        }

        let text = std::fs::read_to_string(file.path()).unwrap();
        let rest = text.lines().skip(LINES_PER_INTERVAL as usize - 1).map(str::trim).collect_vec();
        let expected = [
            "WARN it is stuck partition=19",
            "INFO something else",
            "WARN more lines like this: it is stuck left_out=9980",
            "WARN it is stuck partition=0",
            "INFO something else",
        ];
        assert_eq!(rest, expected);
    }
}
