//! These tests give a real node's log torn writes, truncated suffixes, and more segments than the
//! node may have open files.

use std::fs;
use std::thread;

use super::*;
use crate::data::{Volume, put};
use crate::harness::copy_folder;

const SECTOR_BYTES: usize = 512;
const BLOCK_BYTES: usize = 4096;

#[test]
fn a_last_write_torn_in_any_combination_of_sectors_is_whole_or_absent() {
    const VALUE_BYTES: usize = 2 * SECTOR_BYTES;
    let (mut cluster, earlier) = (Cluster::start(1), keys("earlier", 3));
    let (node, folder) = (cluster.node(1), cluster.data_folder(1));
    // The volume is in memory, so that nothing but the journal has the last write.
    Volume::create(&node, "vol", "dpCount=1&engine=memory");
    write_all(&node, "vol", &earlier, 20);
    let last = kill_before_a_checkpoint(&mut cluster, "last", |key| {
        node.write("vol", key, noise(key, VALUE_BYTES));
    });

    let (path, offset) = locate(&folder.join("raft/wal"), "journal-", &last);
    let (whole, frame) = (fs::read(&path).unwrap(), offset - offset % BLOCK_BYTES);
    let sectors = whole[frame..][..BLOCK_BYTES].chunks(SECTOR_BYTES);
    let sectors: Vec<_> = sectors.filter(|sector| sector.iter().any(|&byte| byte != 0)).collect();
    assert_eq!(sectors.len(), 3);
    let crashed = cluster.data_folder(2);
    fs::rename(&folder, &crashed).unwrap();
    for landed in 0..1 << sectors.len() {
        copy_folder(&crashed, &folder);
        let mut torn = whole.clone();
        torn[frame..].fill(0);
        for (at, sector) in sectors.iter().enumerate().filter(|(at, _)| landed >> at & 1 == 1) {
            torn[frame + at * SECTOR_BYTES..][..SECTOR_BYTES].copy_from_slice(sector);
        }
        fs::write(&path, torn).unwrap();

        cluster.restart([1]);
        assert_holds(&node, "vol", &earlier, 20);
        let reply = node.key("GET", "vol", &last, &[]);
        let found = (reply.status != 404).then_some(reply.body);
        assert_eq!(found, (landed == 0b111).then(|| noise(&last, VALUE_BYTES)), "{landed:03b}");
        cluster.kill([1]);
        cluster.wipe(1);
    }
}

#[test]
fn a_suffix_that_was_replaced_by_a_shorter_one_stays_gone() {
    const VALUE_BYTES: usize = 8 * KIB;
    let mut cluster = Cluster::start_with(3, &["--election-timeout", "2s"]);
    let (kept, doomed, later) = (keys("kept", 2), keys("doomed", 8), keys("later", 2));
    // The volume is in memory, so that each start reads the whole log back.
    Volume::create(&cluster.node(1), "vol", "dpCount=1&engine=memory");
    write_all(&cluster.node(1), "vol", &kept, VALUE_BYTES);
    let leader = cluster.leader_of("vol");
    let (node, others) = (cluster.node(leader), (1..=3).filter(move |&id| id != leader));

    cluster.kill(others.clone());
    thread::scope(|scope| {
        for key in &doomed {
            let (node, path) = (&node, format!("/v1/volumes/vol/keys/{key}?timeout_ms=1000"));
            let write = move || node.send("PUT", &path, &[], &noise(key, VALUE_BYTES));
            scope.spawn(move || assert_eq!(write().status, 504));
        }
    });
    let segments = cluster.data_folder(leader).join("raft/wal/segments");
    doomed.iter().for_each(|key| _ = locate(&segments, "2-", key));
    cluster.kill([leader]);
    cluster.restart(others.clone());
    write_all(&cluster.node(others.clone().next().unwrap()), "vol", &later, VALUE_BYTES);

    // The truncation is first only in the journal, and then in a checkpoint.
    for is_checkpointed in [false, true, true] {
        cluster.restart([leader]);
        assert_holds(&node, "vol", &[&kept[..], &later].concat(), VALUE_BYTES);
        for key in &doomed {
            let stale = format!("{key}?consistency=stale");
            assert_eq!(node.key("GET", "vol", &stale, &[]).status, 404);
        }
        if is_checkpointed {
            locate(&segments, "2-", &later[1]);
        }
        assert_nothing_failed(&mut cluster);
        cluster.kill([leader]);
    }
}

#[test]
fn more_segments_than_open_files_are_read_while_they_are_compacted() {
    const OPEN_FILES: u32 = 256;
    const VALUE_BYTES: usize = 5 * KIB;
    let mut cluster = Cluster::unstarted(3, &["--compact-after", "131072"]);
    cluster.limit_open_files(OPEN_FILES);
    cluster.restart(1..=3);
    let volume = Volume::create(&cluster.node(1), "vol", "dpCount=320&engine=memory");
    let write = |keys: &[String], bytes| {
        for key in keys.chunks(100) {
            volume.fill(key.iter().map(|key| put(key, noise(key, bytes))));
        }
    };
    // A replica whose snapshot is small keeps no log.
    write(&keys("ballast", 1000), BALLAST_BYTES);
    for node in [1, 2] {
        let snapshots = cluster.data_folder(node).join("raft/snapshots");
        wait_until("many snapshots", || files(&snapshots, "").len() > 290);
    }
    cluster.kill([3]);
    let spread = keys("spread", 1000);
    write(&spread, VALUE_BYTES);
    for node in [1, 2] {
        let segments = cluster.data_folder(node).join("raft/wal/segments");
        wait_until("many segments", || files(&segments, "").len() > OPEN_FILES as usize);
    }

    // Nodes 1 and 2 replay their segments, and feed node 3 from them, while writes compact a few.
    cluster.kill([1, 2]);
    cluster.restart(1..=3);
    let crowded: Vec<_> = (0..10).flat_map(|tag| keys(&format!("{{{tag}}}"), 60)).collect();
    write(&crowded, VALUE_BYTES);
    let snapshots = cluster.data_folder(1).join("raft/snapshots");
    locate(&snapshots, "", &crowded[0]);
    assert_holds(&cluster.node(3), "vol", &spread, VALUE_BYTES);
    assert_nothing_failed(&mut cluster);
}
