//! Runs clusters of real processes, and talks to them over HTTP.

mod browser;
mod client;
mod cluster;
mod command;
mod disk;
mod load;
mod ports;
mod process;
mod relay;

use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::runtime::Runtime;

pub(crate) use browser::Browser;
pub(crate) use client::{Client, OWNER_KEY, Reply};
pub(crate) use cluster::{Cluster, Dev};
pub(crate) use command::{command, offline};
pub(crate) use disk::Disk;
pub(crate) use load::Load;
pub(crate) use ports::Ports;
pub(crate) use process::Process;
pub(crate) use relay::{Conditions, Relays};

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// Runs a call of `raftstore-client` to its end.
pub(crate) fn block_on<T>(call: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    RUNTIME.block_on(call)
}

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

/// One key of each node in a cluster's status.
pub(crate) fn column(status: &Value, key: &str) -> Value {
    status["Nodes"].as_array().unwrap().iter().map(|node| node[key].clone()).collect()
}

#[track_caller]
pub(crate) fn assert_says(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in {text:?}");
}
