//! These tests give nodes disks that tear writes, rot, fill up, hang, fail and lose power. The
//! ignored ones need root.

mod damage;
mod failing;
mod full;
mod log;
mod power;
mod witness;

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::{Client, Cluster, wait_for, wait_until};

const KIB: usize = 1 << 10;
/// A value that makes a snapshot too large to be inline.
const BALLAST_BYTES: usize = 17 * KIB;
const MIB: usize = 1 << 20;

/// Bytes that do not compress, and are the same for the same `name`.
fn noise(name: &str, bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(xxhash_rust::xxh3::xxh3_64(name.as_bytes())).fill(&mut noise);
    noise
}

/// Gives each key its [`noise`].
fn write_all(node: &Client, volume: &str, keys: &[String], bytes: usize) {
    keys.iter().for_each(|key| _ = node.write(volume, key, noise(key, bytes)));
}

/// Waits until a stale read through the node finds each key. No read may give another value.
#[track_caller]
fn assert_holds(node: &Client, volume: &str, keys: &[String], bytes: usize) {
    for key in keys {
        let stale = format!("{key}?consistency=stale");
        let read = || Some(node.key("GET", volume, &stale, &[])).filter(|it| it.status == 200);
        assert!(wait_for(key, read).body == noise(key, bytes), "{key} has another value");
    }
}

fn keys(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{prefix}-{number}")).collect()
}

/// The files of a folder whose names start so, in order.
fn files(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The first of those [`files`] that holds `bytes`, and their offset in it.
fn find(folder: &Path, prefix: &str, bytes: &[u8]) -> Option<(PathBuf, usize)> {
    files(folder, prefix).into_iter().find_map(|path| {
        let offset = fs::read(&path).ok()?.windows(bytes.len()).position(|it| it == bytes)?;
        Some((path, offset))
    })
}

/// Waits until the value of `key` is in such a file.
fn locate(folder: &Path, prefix: &str, key: &str) -> (PathBuf, usize) {
    wait_for(&format!("{key} in {}", folder.display()), || find(folder, prefix, &noise(key, 16)))
}

/// Runs `write` on a new key and kills node 1, until no checkpoint has come between the two. Returns
/// that key, which is then only in the journal, and leaves the node down.
fn kill_before_a_checkpoint(cluster: &mut Cluster, prefix: &str, write: impl Fn(&str)) -> String {
    let control = cluster.data_folder(1).join("raft/wal/control");
    let mut attempts = keys(prefix, 100).into_iter();
    wait_for("a write that no checkpoint has followed", || {
        let (key, before) = (attempts.next().unwrap(), fs::read(&control).unwrap());
        write(&key);
        cluster.kill([1]);
        if fs::read(&control).unwrap() != before {
            cluster.restart([1]);
            return None;
        }
        Some(key)
    })
}

#[track_caller]
fn assert_nothing_failed(cluster: &mut Cluster) {
    for node in cluster.running() {
        cluster.process(node).assert_nothing_failed(node);
    }
}
