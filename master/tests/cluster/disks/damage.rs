//! These tests flip a bit or delete a file. The node must name the damage, and never serve it.

use std::fs;
use std::path::Path;

use raftstore_api::users::{self, NewUser};
use raftstore_api::{NoParameters, partitions};

use super::*;
use crate::data::Volume;
use crate::harness::{assert_says, new_user, offline};

const VALUE_BYTES: usize = 8 * KIB;
const REBUILT: &str = "master_replicas_rebuilt_total";

fn flip(path: &Path, offset: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[offset] ^= 0x10;
    fs::write(path, bytes).unwrap();
}

fn name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

/// Starts a cluster whose volume is partition 2, and returns it with keys that every node holds.
fn filled(size: u16, flags: &[&str], engine: &str) -> (Cluster, Vec<String>) {
    let (cluster, keys) = (Cluster::start_with(size, flags), keys("key", 20));
    Volume::create(&cluster.node(1), "vol", &format!("dpCount=1&engine={engine}"));
    // A replica whose snapshot is small keeps no log. So the first key makes the snapshot large.
    write_all(&cluster.node(1), "vol", &["ballast".to_owned()], BALLAST_BYTES);
    for node in (1..=size).filter(|_| engine == "memory") {
        locate(&cluster.data_folder(node).join("raft/snapshots"), "2-", "ballast");
    }
    write_all(&cluster.node(1), "vol", &keys, VALUE_BYTES);
    cluster.nodes().iter().for_each(|node| assert_holds(node, "vol", &keys, VALUE_BYTES));
    (cluster, keys)
}

/// Stops node 3 once a key is in a segment, and returns that file and the offset in it.
fn stop_with_a_segment(cluster: &mut Cluster, keys: &[String]) -> (PathBuf, usize) {
    let segments = cluster.data_folder(3).join("raft/wal/segments");
    locate(&segments, "2-", &keys[10]);
    cluster.stop(3);
    locate(&segments, "2-", &keys[10])
}

/// Starts node 3, which must name the file and mend its replica by itself.
fn assert_is_rebuilt(mut cluster: Cluster, keys: &[String], damaged: &Path) {
    cluster.launch(3);
    cluster.wait_for_log(3, name(damaged));
    assert_holds(&cluster.node(3), "vol", keys, VALUE_BYTES);
    cluster.node(3).wait_for_metric(REBUILT, 1.0);
    wait_until("the damaged file to go", || !damaged.exists());
    assert_is_whole_again(cluster, keys);
}

/// Checks that node 3 makes a quorum with another node, and has the keys when it is alone.
fn assert_is_whole_again(mut cluster: Cluster, keys: &[String]) {
    let node = cluster.node(3);
    node.wait_until_ready();
    let lead = || node.try_call(partitions::CHANGE_LEADER, cluster.replica(2, 3));
    wait_until("it to vote", || lead().is_ok());
    cluster.wait_for_three_voters();
    cluster.wait_for_health();
    cluster.kill([1]);
    node.write("vol", "after", "");
    node.freeze_cluster(true);
    cluster.kill([2]);
    assert_holds(&node, "vol", keys, VALUE_BYTES);
}

#[test]
fn a_replica_with_a_flipped_bit_in_a_segment_is_rebuilt() {
    let (mut cluster, keys) = filled(3, &[], "memory");
    let (segment, offset) = stop_with_a_segment(&mut cluster, &keys);
    let verify = || offline(&cluster.data_folder(3), "wal verify");
    assert_says(&verify().text(), "all 2 replicas are whole");
    flip(&segment, offset);
    let found = verify();
    assert_eq!(found.code, Some(1));
    assert_says(&found.stdout, &format!("partition 2: {} is damaged", segment.display()));
    assert_is_rebuilt(cluster, &keys, &segment);
}

#[test]
fn a_replica_with_a_missing_segment_is_rebuilt() {
    let (mut cluster, keys) = filled(3, &[], "memory");
    let (segment, _) = stop_with_a_segment(&mut cluster, &keys);
    fs::remove_file(&segment).unwrap();
    assert_is_rebuilt(cluster, &keys, &segment);
}

#[test]
fn a_replica_with_a_flipped_bit_in_its_snapshot_is_rebuilt() {
    let (mut cluster, keys) = filled(3, &["--compact-after", "100000"], "memory");
    let snapshots = cluster.data_folder(3).join("raft/snapshots");
    locate(&snapshots, "2-", &keys[0]);
    wait_until("the older snapshot to go", || files(&snapshots, "2-").len() == 1);
    cluster.stop(3);
    let (snapshot, offset) = locate(&snapshots, "2-", &keys[0]);
    flip(&snapshot, offset);
    assert_is_rebuilt(cluster, &keys, &snapshot);
}

#[test]
fn a_damaged_replica_is_kept_until_a_quorum_stands_without_it() {
    let (mut cluster, keys) = filled(3, &[], "memory");
    let (segment, offset) = stop_with_a_segment(&mut cluster, &keys);
    flip(&segment, offset);
    cluster.kill([2]);
    cluster.restart([3]);
    let node = cluster.node(3);
    let damaged = || node.call(partitions::DIAGNOSE, NoParameters {}).with_stopped_replica;
    wait_until("it to be reported", || damaged() == [2]);
    // This read takes longer than an attempt at rebuilding.
    node.get(&format!("/v1/volumes/vol/keys/{}", keys[10])).assert_error(503, "no_leader", "");
    assert!(segment.exists() && node.metric(REBUILT) == Some(0.0));

    cluster.restart([2]);
    node.wait_for_metric(REBUILT, 1.0);
    assert_is_whole_again(cluster, &keys);
}

#[test]
fn a_damaged_replica_of_the_metadata_is_rebuilt() {
    let (mut cluster, keys) = filled(3, &[], "disk");
    let description = "enough-to-need-a-segment".repeat(10);
    for user in super::keys("user", 20) {
        let user =
            NewUser { description: Some(description.clone()), ..new_user(&user.replace('-', "_")) };
        cluster.node(1).call(users::CREATE, user);
    }
    let segments = cluster.data_folder(3).join("raft/wal/segments");
    let entry = || find(&segments, "1-", description.as_bytes());
    wait_for("a segment", entry);
    cluster.stop(3);
    let (segment, offset) = entry().unwrap();
    flip(&segment, offset);
    // With an empty store, the node reads the whole log again.
    cluster.empty_store(3);

    cluster.launch(3);
    cluster.wait_for_log(3, name(&segment));
    cluster.wait_for_log(3, "the node is restarting");
    assert_is_whole_again(cluster, &keys);
}

#[test]
fn a_node_with_a_flipped_bit_in_a_table_sets_its_data_aside_and_is_rebuilt() {
    let (mut cluster, keys) = filled(3, &["--compact-after", "1024"], "disk");
    let tables = cluster.data_folder(3).join("store/volumes/tables");
    cluster.stop(3);
    let start = noise(&keys[10], 16);
    assert!(find(&tables, "", &start).is_some());
    while let Some((table, offset)) = find(&tables, "", &start) {
        flip(&table, offset);
    }

    cluster.spawn(3);
    let (node, path) = (cluster.node(3), format!("/v1/volumes/vol/keys/{}", keys[10]));
    wait_until("the node to find the damage", || {
        let reply = node.try_send("GET", &format!("{path}?consistency=stale"), &[], &[]);
        let value = reply.filter(|reply| reply.status == 200).map(|reply| reply.body);
        assert!(value.is_none_or(|value| value == noise(&keys[10], VALUE_BYTES)));
        cluster.log(3).contains("a table is damaged")
    });
    assert_is_replaced(cluster, &keys);
}

#[test]
fn a_damaged_node_is_not_replaced_while_a_quorum_needs_it_and_says_why() {
    let (mut cluster, keys) = filled(3, &[], "disk");
    cluster.stop(3);
    cluster.kill([2]);
    let log = files(&cluster.data_folder(3).join("store/cluster/metadata"), "log_").pop().unwrap();
    flip(&log, 20);

    cluster.launch(3);
    cluster.node(3).wait_for_reason(&format!("{} is damaged at offset 0", name(&log)));
    cluster.node(3).wait_for_reason("has no quorum without");
    assert!(log.exists());
    cluster.launch(2);
    assert_is_replaced(cluster, &keys);
}

#[test]
fn a_node_with_a_flipped_bit_in_its_checkpoint_is_rebuilt() {
    let (mut cluster, keys) = filled(3, &[], "disk");
    stop_with_a_segment(&mut cluster, &keys);
    flip(&files(&cluster.data_folder(3).join("raft/wal"), "checkpoint-")[0], 30);
    cluster.launch(3);
    assert_is_replaced(cluster, &keys);
}

/// Checks that node 3 sets its data aside by itself, and is filled again.
fn assert_is_replaced(cluster: Cluster, keys: &[String]) {
    cluster.wait_for_log(3, "its old data is set aside");
    let aside = files(&cluster.data_folder(3).join("set-aside"), "replaced-");
    assert!(aside.len() == 1 && aside[0].join("store/volumes").exists());
    assert_is_whole_again(cluster, keys);
}

#[test]
fn an_emptied_store_is_refilled() {
    let (mut cluster, keys) = filled(3, &["--compact-after", "1024"], "disk");
    cluster.stop(3);
    cluster.empty_store(3);
    cluster.launch(3);
    cluster.wait_for_log(3, "dropped a failed replica");
    assert_is_whole_again(cluster, &keys);
}

#[test]
fn a_lone_node_with_a_damaged_journal_or_checkpoint_names_it_and_keeps_its_data() {
    let (mut cluster, keys) = filled(1, &[], "memory");
    let (node, wal) = (cluster.node(1), cluster.data_folder(1).join("raft/wal"));
    locate(&wal.join("segments"), "2-", &keys[19]);
    let middle = kill_before_a_checkpoint(&mut cluster, "middle", |key| {
        node.write("vol", key, noise(key, 16));
        node.write("vol", "last", "");
    });

    let checkpoint = files(&wal, "checkpoint-").remove(0);
    for (file, offset) in [locate(&wal, "journal-", &middle), (checkpoint, 30)] {
        flip(&file, offset);
        cluster.launch(1);
        node.wait_for_reason(&format!("{} is damaged at offset", name(&file)));
        node.wait_for_reason("it knows no other node");
        cluster.kill([1]);
        flip(&file, offset);
        fs::remove_file(cluster.data_folder(1).join("damaged")).unwrap();
    }
    cluster.restart([1]);
    assert_holds(&node, "vol", &keys, VALUE_BYTES);
    assert_holds(&node, "vol", &[middle], 16);
}
