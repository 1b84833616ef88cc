//! Runs clusters of real processes, and talks to them over HTTP.

mod client;
mod cluster;
mod command;
mod ports;
mod process;

use std::thread;
use std::time::{Duration, Instant};

pub(crate) use client::{Client, OWNER_KEY, Reply};
pub(crate) use cluster::{Cluster, Dev};
pub(crate) use command::command;
pub(crate) use ports::Ports;
pub(crate) use process::Process;

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `probe` finds what it is looking for.
#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub(crate) fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

#[track_caller]
pub(crate) fn assert_says(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in {text:?}");
}
