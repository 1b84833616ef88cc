//! What a volume costs its node in memory and on disk.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use itertools::Itertools;
use serde_json::json;

use super::{Volume, put};
use crate::harness::{Cluster, wait_until};

const MIB: u64 = 1 << 20;

fn disk_bytes(path: &Path) -> u64 {
    // A file may go between being listed and being asked about.
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| disk_bytes(&entry.path())).sum(),
        Err(_) => fs::metadata(path).map_or(0, |file| file.blocks() * 512),
    }
}

/// Leaves out the log's segments, which are mapped files that the kernel drops at will.
fn heap_bytes(process: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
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
    // Long values lie in chunks, and short ones in the leaves.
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
#[ignore = "it writes 320 MiB"]
fn a_volume_ten_times_the_cache_works_in_level_memory() {
    const CACHE_BYTES: u64 = 32 * MIB;
    const VALUE_BYTES: u64 = 4 << 10;
    const KEYS: u64 = 10 * CACHE_BYTES / VALUE_BYTES;
    let mut cluster = Cluster::start_with(1, &["--cache-bytes", &CACHE_BYTES.to_string()]);
    let (volume, process) =
        (Volume::create(&cluster.node(1), "vol", "dpCount=1"), cluster.process(1).id());
    let mut random = fastrand::Rng::with_seed(1);
    let mut peaks = Vec::new();
    let mut watch = |what: &str, steps: &mut dyn Iterator<Item = ()>| {
        let peak = steps.map(|()| heap_bytes(process)).max().unwrap();
        println!("{what}: at most {} MiB", peak / MIB);
        peaks.push(peak);
    };
    let write = |keys: Vec<u64>| {
        volume.batch(keys.iter().map(|key| put(&format!("{key:06}"), noise(VALUE_BYTES))));
    };
    for part in [0..KEYS / 5, KEYS / 5..KEYS] {
        watch("loading", &mut part.step_by(64).map(|first| write((first..first + 64).collect())));
    }
    let mut scatter = |_| write((0..64).map(|_| random.u64(..KEYS)).collect());
    watch("scattered writes", &mut (0..60).map(&mut scatter));
    let mut seen = 0;
    let mut read = |first| {
        seen +=
            volume.page(&format!("start={first:06}&limit=256"))["items"].as_array().unwrap().len();
    };
    watch("scanning", &mut (0..KEYS).step_by(256).map(&mut read));
    assert_eq!(seen as u64, KEYS);
    assert!(peaks.iter().all(|peak| *peak < 5 * CACHE_BYTES), "{peaks:?}");
}
