//! Runs clusters of real processes, and talks to them over HTTP.

mod admin;
mod browser;
mod client;
mod cluster;
mod command;
mod disk;
mod files;
mod load;
mod ports;
mod process;
mod raw;
mod relay;
mod status;
mod strace;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Runtime;

pub(crate) use admin::{
    OWNER_KEY, credential, new_user, new_volume, node_number, volume_update, which_volume,
};
pub(crate) use browser::Browser;
pub(crate) use client::{Client, Reply};
pub(crate) use cluster::{Cluster, Dev};
pub(crate) use command::{command, offline, shell};
pub(crate) use disk::Disk;
pub(crate) use files::{copy_folder, file_hashes, file_with};
pub(crate) use load::Load;
pub(crate) use ports::Ports;
pub(crate) use process::Process;
pub(crate) use raw::OpenRequest;
pub(crate) use relay::{Conditions, Relays};
pub(crate) use status::{column, ids, running_replicas, runs_its_replicas, states, votes};
pub(crate) use strace::Strace;

/// The token of the clusters that have one.
pub(crate) const TOKEN: &str = "the-operators-token";

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// Runs a call of `raftstore-client` to its end.
pub(crate) fn block_on<T>(call: impl Future<Output = T>) -> T {
    // The client's own tasks connect from the runtime's threads, so each network namespace needs its own.
    static RUNTIMES: Mutex<BTreeMap<PathBuf, Arc<Runtime>>> = Mutex::new(BTreeMap::new());
    let network = std::fs::read_link("/proc/thread-self/ns/net").unwrap();
    let start = || Runtime::new().unwrap().into();
    let runtime = Arc::clone(RUNTIMES.lock().entry(network).or_insert_with(start));
    runtime.block_on(call)
}

/// Like [`block_on`], for a call that would wait for ever if the test failed.
#[track_caller]
pub(crate) fn finish<T>(call: impl Future<Output = T>) -> T {
    block_on(async { tokio::time::timeout(PATIENCE, call).await }).expect("the call ends")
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

/// Sets a flag when it is dropped, so that a test's threads stop even if the test fails.
pub(crate) struct StopOnDrop<'a>(pub(crate) &'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

#[track_caller]
pub(crate) fn assert_says(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in {text:?}");
}
