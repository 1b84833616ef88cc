//! These tests make a disk hang, and make single system calls fail.

use super::*;
use crate::harness::{Disk, Load, Strace, assert_says, command};

const FLUSHING_OFTEN: [&str; 2] = ["--compact-after", "4096"];

#[test]
#[ignore = "it needs root and strace"]
fn a_failed_sync_of_the_log_or_the_store_ends_the_node_though_the_next_would_succeed() {
    let mut cluster = Cluster::start_with(1, &FLUSHING_OFTEN);
    cluster.node(1).create_volume("vol", 3);
    let (load, folder) = (Load::start(cluster.nodes()), cluster.data_folder(1));
    let journals = || files(&folder.join("raft/wal"), "journal-");
    let slabs = || files(&folder.join("store/cluster/slabs"), "");
    let tables = || vec![folder.join("store/volumes/tables")];
    let cases: [(&dyn Fn() -> _, _, _); 3] = [
        (&journals, "fdatasync", "cannot make"),
        (&slabs, "fsync", "the store in"),
        (&tables, "fsync", "the store in"),
    ];
    for (paths, call, last_words) in cases {
        load.wait_for_more();
        let _sabotage = Strace::fail_once(cluster.process(1).id(), call, "EIO", &paths());
        // This makes the metadata flush. The node may end before it answers.
        cluster.node(1).try_send("POST", "/cluster/freeze?enable=false", &[], &[]);
        let log = cluster.failure(1);
        assert_says(&log, last_words);
        assert_says(&log, "Input/output error");
        cluster.restart([1]);
    }
    load.finish().check(&cluster.nodes());
}

#[test]
#[ignore = "it needs root and strace"]
fn a_disk_that_fills_in_the_middle_of_a_flush_is_no_crash() {
    let mut cluster = Cluster::start_with(1, &FLUSHING_OFTEN);
    cluster.node(1).create_volume("vol", 3);
    let (load, tables) =
        (Load::start(cluster.nodes()), cluster.data_folder(1).join("store/volumes/tables"));
    let sabotage = Strace::fail_once(cluster.process(1).id(), "fsync", "ENOSPC", &[tables]);
    cluster.wait_for_log(1, "the disk filled up while the store was writing");
    drop(sabotage);
    load.wait_for_more();
    load.finish().check(&cluster.nodes());
    assert!(cluster.process(1).is_running());
}

#[test]
#[ignore = "it needs root"]
fn a_node_whose_disk_hangs_loses_its_leaderships_and_catches_up_later() {
    let disk = Disk::new(1024);
    let mut cluster = Cluster::start_on(3, [(3, &disk)], &[]);
    let (node, keys) = (cluster.node(1), keys("key", 30));
    node.create_volume("vol", 3);
    let hung = cluster.address(3);
    let leads = || node.partitions("vol").iter().any(|partition| partition.leader_addr == hung);
    wait_until("it to lead", leads);

    let hang = disk.hang();
    write_all(&node, "vol", &keys, KIB);
    assert!(!leads());
    assert_holds(&cluster.node(2), "vol", &keys, KIB);
    // Node 3 answers and is ready, so only its log shows that it cannot make a quorum with node 1.
    let safe_to_stop = |words| command(&node.address, &format!("node safe-to-stop {words}"));
    let refusal = safe_to_stop("2");
    refusal.assert_fails(1, "3 partitions");
    assert!(!refusal.stderr.contains("node 3 is not ready"), "{refusal:?}");
    drop(hang);
    safe_to_stop("2 --wait").text();

    assert_holds(&cluster.node(3), "vol", &keys, KIB);
    wait_until("it to lead again", leads);
    assert_nothing_failed(&mut cluster);
}
