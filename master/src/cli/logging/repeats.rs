//! A limit on how often one statement may write to the log.
//!
//! What happens to one partition tends to happen to thousands at once. So each logging statement in
//! the code may write only so many lines in an interval, and one more line then counts the rest.

use std::collections::HashMap;
use std::fmt;

use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber, error, info, warn};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

const LINES_PER_INTERVAL: u64 = 20;

/// A `tracing` layer that counts each statement's lines in this interval, and drops those over the
/// limit.
#[derive(Default)]
pub(super) struct Repeats(Mutex<HashMap<Identifier, Repeat>>);

struct Repeat {
    level: Level,
    lines: u64,
    /// The message of the first line that was left out.
    example: String,
}

impl Repeats {
    /// Ends an interval: logs how many lines each statement had left out, and resets the counts.
    pub(super) fn summarise(&self) {
        let repeats = std::mem::take(&mut *self.0.lock());
        for Repeat { level, lines, example } in repeats.into_values() {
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
        let mut repeats = self.0.lock();
        let repeat =
            repeats.entry(statement).or_insert(Repeat { level, lines: 0, example: String::new() });
        repeat.lines += 1;
        if repeat.lines == LINES_PER_INTERVAL + 1 {
            event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
                if field.name() == "message" {
                    repeat.example = format!("{value:?}");
                }
            });
        }
        repeat.lines <= LINES_PER_INTERVAL
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use tracing_subscriber::prelude::*;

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
