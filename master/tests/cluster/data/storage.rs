//! These tests measure what a volume costs its node in memory and on disk.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, iter};

use itertools::Itertools;
use serde_json::json;

use super::{Volume, base64, put};
use crate::harness::{Cluster, wait_until};

const MIB: u64 = 1 << 20;

fn disk_bytes(path: &Path) -> u64 {
    // A file may go between being listed and being asked about.
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| disk_bytes(&entry.path())).sum(),
        Err(_) => fs::metadata(path).map_or(0, |file| file.blocks() * 512),
    }
}

fn noise(bytes: u64) -> Vec<u8> {
    let mut noise = vec![0; bytes as usize];
    fastrand::fill(&mut noise);
    noise
}

#[test]
fn overwritten_and_deleted_data_gives_its_disk_back() {
    let cluster = Cluster::start_with(1, &["--cache-bytes", &(32 * MIB).to_string()]);
    let volume = Volume::create(&cluster.node(1), "vol", "");
    let store = || disk_bytes(&cluster.data_folder(1).join("store"));
    // Long values lie apart from their keys, and short ones beside them.
    for (count, value_bytes) in [(24, MIB), (3000, 8 << 10)] {
        let fill = |value_bytes| {
            for keys in &(0..count).chunks(count / 24) {
                volume.batch(keys.map(|key| put(&key.to_string(), noise(value_bytes))));
            }
        };
        fill(value_bytes);
        wait_until("the data to reach the store", || store() > 20 * MIB);
        if count == 24 {
            fill(10);
        } else {
            volume.batch([json!({ "op": "delete_range", "start": "" })]);
        }
        wait_until("the disk to come back", || store() < 8 * MIB);
    }
}

#[test]
#[ignore = "it writes 400 MiB"]
fn a_volume_ten_times_the_cache_works_in_level_memory() {
    const CACHE_BYTES: u64 = 40 * MIB;
    const VALUE_BYTES: u64 = 4 << 10;
    const KEYS: u64 = 10 * CACHE_BYTES / VALUE_BYTES;
    let mut cluster = Cluster::start_with(1, &["--cache-bytes", &CACHE_BYTES.to_string()]);
    // A split would fill the log's journal further, halfway through.
    let volume = Volume::create(&cluster.node(1), "vol", "dpCount=1&splitBytes=0");
    let values = (0..64).map(|_| base64(noise(VALUE_BYTES))).collect_vec();
    let write = |keys: &mut dyn Iterator<Item = u64>| {
        let put = |(key, value)| json!({ "op": "put", "key": format!("{key:06}"), "value": value });
        volume.batch(keys.zip(&values).map(put));
    };
    let peak = |cluster: &mut Cluster, what: &str, steps: &mut dyn Iterator<Item = ()>| {
        let peak = steps.map(|()| cluster.process(1).heap_bytes()).max().unwrap();
        println!("{what}: at most {} MiB", peak / MIB);
        peak
    };

    // The log's journal has a bound of its own, and has filled by the end of the first phase.
    let [early, late] = [0..KEYS * 6 / 10, KEYS * 6 / 10..KEYS].map(|keys| {
        peak(&mut cluster, "loading", &mut keys.step_by(64).map(|first| write(&mut (first..))))
    });
    assert!(late < early + 2 * CACHE_BYTES, "four times the cache was added meanwhile");

    cluster.stop(1);
    cluster.restart([1]);
    let (idle, mut seen) = (peak(&mut cluster, "restarted", &mut iter::once(())), 0);
    let mut read = |first| {
        let page = volume.page(&format!("start={first:06}&limit=256&values=false"));
        seen += page["items"].as_array().unwrap().len() as u64;
    };
    let scanning = peak(&mut cluster, "scanning", &mut (0..KEYS).step_by(256).map(&mut read));
    assert_eq!(seen, KEYS);
    let mut random = fastrand::Rng::with_seed(1);
    let mut scatter = |_| write(&mut iter::repeat_with(|| random.u64(..KEYS)).take(16));
    let scattering = peak(&mut cluster, "scattered writes", &mut (0..200).map(&mut scatter));
    volume.batch((0..KEYS).step_by(32).map(|key| put(&format!("{key:06}"), "small")));
    // The volume's used size falls when the node has reported the changes.
    let (node, full_bytes) = (cluster.node(1), KEYS * (6 + VALUE_BYTES));
    let is_stored = || node.used_bytes("vol").is_some_and(|used| used < full_bytes);
    let (process, mut one_batch) = (cluster.process(1), 0);
    wait_until("the batch to reach the store", || {
        one_batch = one_batch.max(process.heap_bytes());
        is_stored()
    });
    println!("one batch over the whole volume: at most {} MiB", one_batch / MIB);
    assert!(scanning.max(scattering).max(one_batch) < idle + 4 * CACHE_BYTES);
}
