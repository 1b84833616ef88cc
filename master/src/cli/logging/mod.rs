//! Sets up the log on standard error, and writes the program's last error.
//!
//! A `tracing` event passes the filter in `RUST_LOG`, then the limit on repeated lines
//! (`repeats.rs`), and is formatted as text or JSON. The limit is off at the debug level and
//! beyond. A command writes the line straight to standard error. A node queues it for a thread of
//! its own (`sink.rs`), so that a blocked standard error cannot stall the node.

mod repeats;
mod sink;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, Write};
use std::panic::{self, PanicHookInfo};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, SystemTime};
use std::{env, thread};

use anyhow::{Context, Result};
use serde_json::json;
use tracing::{Level, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry};

use super::output;
use repeats::Repeats;
use sink::Sink;

/// How often the log says how many lines were left out as repeats, or dropped.
const INTERVAL: Duration = Duration::from_secs(10);

/// These statics are global to the process, as the subscriber is. Only a node has a sink.
static REPEATS: LazyLock<Repeats> = LazyLock::new(Repeats::default);
static SINK: OnceLock<Sink> = OnceLock::new();
static IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

/// Starts the log of any command but `serve`. Its writes block, since a command's warnings are part
/// of its result.
pub(crate) fn start_for_command() -> Result<()> {
    subscribe(LogFormat::Text, io::stderr)
}

/// Starts the log of a node. When standard error is blocked, the node drops lines and goes on serving.
pub(crate) fn start_for_node(format: LogFormat) -> Result<()> {
    let (sink, writer) = Sink::start();
    SINK.get_or_init(|| sink);
    IS_JSON.store(format == LogFormat::Json, Relaxed);
    // The default hook would hold a panicking thread for as long as standard error is blocked.
    panic::set_hook(Box::new(report_panic));
    subscribe(format, writer)
}

fn subscribe<W>(format: LogFormat, writer: W) -> Result<()>
where
    W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    let filter = env::var("RUST_LOG").unwrap_or_else(|_| "info".to_owned());
    let filter: Targets = filter.parse().context("cannot read RUST_LOG")?;
    let is_debugging =
        Layer::<Registry>::max_level_hint(&filter).is_some_and(|level| level >= Level::DEBUG);
    let log = tracing_subscriber::fmt::layer().with_writer(writer).log_internal_errors(false);
    let log = match format {
        LogFormat::Text => log.boxed(),
        LogFormat::Json => log.json().flatten_event(true).boxed(),
    };
    let limit = (!is_debugging).then_some(&*REPEATS);
    tracing_subscriber::registry().with(log).with(limit).with(filter).init();
    Ok(())
}

/// How many lines have been dropped because standard error was blocked.
pub(crate) fn dropped_lines() -> u64 {
    SINK.get().map_or(0, Sink::dropped_lines)
}

/// Logs, once in each interval, how many lines were left out or dropped. It never returns.
pub(crate) async fn summarise_repeats() {
    let mut announced = 0;
    loop {
        tokio::time::sleep(INTERVAL).await;
        REPEATS.summarise();
        let total = dropped_lines();
        if total > std::mem::replace(&mut announced, total) {
            // If this line is dropped too, the total grows, and the next interval tries again.
            warn!(total, "log lines have been dropped, because standard error was blocked");
        }
    }
}

/// Ends the log. After this, only [`log_exit_error`] are written.
pub(crate) fn finish() {
    REPEATS.summarise();
    if let Some(sink) = SINK.get() {
        sink.close();
    }
}

/// Writes the error that the program ends with, whatever the log's level.
pub(crate) fn log_exit_error(failure: &anyhow::Error) {
    let message = format!("{failure:#}");
    write_error(&message, &format!("error: {}", output::plain(&message)));
}

fn report_panic(panic: &PanicHookInfo) {
    let mut message = format!("thread '{}' {panic}", thread::current().name().unwrap_or("unnamed"));
    let backtrace = Backtrace::capture();
    if backtrace.status() == BacktraceStatus::Captured {
        message += &format!("\n{backtrace}");
    }
    write_error(&message, &message);
}

/// Writes `message` to a JSON log, or `text` to any other, without going through the subscriber.
fn write_error(message: &str, text: &str) {
    let line = if IS_JSON.load(Relaxed) {
        let now = SystemTime::now().max(SystemTime::UNIX_EPOCH);
        let timestamp = humantime::format_rfc3339_micros(now).to_string();
        let line = json!({"timestamp": timestamp, "level": "ERROR", "message": message, "target": "master"});
        format!("{line}\n")
    } else {
        format!("{text}\n")
    };
    match SINK.get() {
        Some(sink) => sink.write_urgently(line),
        // With standard error closed, the exit code is all that can be said.
        None => _ = io::stderr().write_all(line.as_bytes()),
    }
}
