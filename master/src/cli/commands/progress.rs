//! Shows progress, and polls work that the cluster does by itself. Bars are drawn only on a terminal.

use std::ops::ControlFlow;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use raftstore_client::Error;

use crate::cli::output::plain;

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long polls may fail before [`follow`] gives up. It is long enough for an election, or a
/// node's restart.
const MAX_SILENCE: Duration = Duration::from_secs(15);

/// Starts a spinner, for work whose size is not known. It clears itself when dropped.
pub(super) fn spinner(message: String) -> ProgressBar {
    start(message, "{spinner} {msg} {elapsed}")
}

/// Starts a count of bytes, for work whose size is not known.
pub(super) fn counter(message: String) -> ProgressBar {
    start(message, "{spinner} {msg} {bytes} {elapsed}")
}

/// Starts a bar for work on `length` things, which `unit` names.
pub(super) fn bar(message: String, length: u64, unit: &str) -> ProgressBar {
    let count = match unit {
        "bytes" => "{bytes}/{total_bytes}".to_owned(),
        _ => format!("{{pos}}/{{len}} {unit}"),
    };
    let bar = start(message, &format!("{{spinner}} {{msg}} {{bar:30}} {count} {{elapsed}}"));
    bar.set_length(length);
    bar
}

fn start(message: String, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are ours");
    let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
    bar.set_message(plain(&message));
    bar.enable_steady_tick(POLL_INTERVAL);
    bar
}

/// Polls with `fetch` until `judge` says that the work has ended. If the polls keep failing, the
/// error is an unknown outcome and not a refusal, since the work has begun.
pub(super) fn follow<T>(
    fetch: impl Fn() -> Result<T>,
    judge: impl Fn(T) -> ControlFlow<Result<String>>,
) -> Result<String> {
    let mut last_seen = Instant::now();
    loop {
        match fetch().map(&judge) {
            Ok(ControlFlow::Break(end)) => return end,
            Ok(ControlFlow::Continue(())) => last_seen = Instant::now(),
            Err(error) if last_seen.elapsed() > MAX_SILENCE => {
                bail!(Error::OutcomeUnknown(format!(
                    "the work has begun, but cannot be followed: {error:#}"
                )));
            }
            Err(_) => {}
        }
        thread::sleep(POLL_INTERVAL);
    }
}
