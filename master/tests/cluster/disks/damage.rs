//! Fault 23: a bit flips, or a file goes. It is named, and never served.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::*;
use crate::data::Volume;
use crate::harness::{assert_says, column, offline};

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

fn empty_the_store(cluster: &Cluster, node: u16) {
    let store = cluster.data_folder(node).join("store");
    fs::remove_dir_all(&store).and_then(|()| fs::create_dir(&store)).unwrap();
}

/// A cluster whose volume is partition 2, with the keys that every node holds.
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

/// Stops node 3 with a key in a segment, and says where.
fn stop_with_a_segment(cluster: &mut Cluster, keys: &[String]) -> (PathBuf, usize) {
    let segments = cluster.data_folder(3).join("raft/wal/segments");
    locate(&segments, "2-", &keys[10]);
    cluster.stop(3);
    locate(&segments, "2-", &keys[10])
}

/// Starts node 3, which must name the file and mend its replica by itself.
fn assert_is_rebuilt(mut cluster: Cluster, keys: &[String], damaged: &Path) {
    cluster.launch(3);
    wait_for_log(&mut cluster, 3, name(damaged));
    assert_holds(&cluster.node(3), "vol", keys, VALUE_BYTES);
    wait_until("a rebuild", || cluster.node(3).metric(REBUILT) == Some(1.0));
    wait_until("the damaged file to go", || !damaged.exists());
    assert_is_whole_again(cluster, keys);
}

/// Node 3 makes a quorum with either other node, and has the keys when it is alone.
fn assert_is_whole_again(mut cluster: Cluster, keys: &[String]) {
    let node = cluster.node(3);
    wait_until("it to be ready", || node.is_ready());
    let to_lead = format!("/dataPartition/changeleader?id=2&addr={}", node.address);
    wait_until("it to vote", || node.envelope(&to_lead)["code"] == 0);
    cluster.wait_for_status("three voters", |status| {
        column(status, "Voter") == json!([true, true, true])
    });
    wait_for_health(&cluster);
    cluster.kill([1]);
    node.write("vol", "after", "");
    node.admin("/cluster/freeze?enable=true");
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
    let damaged = || node.admin("/dataPartition/diagnose")["BadReplicaDataPartitionIDs"].take();
    wait_until("it to be reported", || damaged() == json!([2]));
    // This takes longer than an attempt at rebuilding.
    node.get(&format!("/v1/volumes/vol/keys/{}", keys[10])).assert_error(503, "no_leader", "");
    assert!(segment.exists() && node.metric(REBUILT) == Some(0.0));

    cluster.restart([2]);
    wait_until("a rebuild", || node.metric(REBUILT) == Some(1.0));
    assert_is_whole_again(cluster, &keys);
}

#[test]
fn a_damaged_replica_of_the_metadata_is_rebuilt() {
    let (mut cluster, keys) = filled(3, &[], "sled");
    let description = "enough-to-need-a-segment".repeat(10);
    for user in super::keys("user", 20) {
        let body = json!({ "id": user.replace('-', "_"), "type": 3, "description": description });
        let reply = cluster.node(1).send("POST", "/user/create", &[], body.to_string().as_bytes());
        assert_eq!(reply.json()["code"], 0, "{}", reply.text());
    }
    let segments = cluster.data_folder(3).join("raft/wal/segments");
    let entry = || find(&segments, "1-", description.as_bytes());
    wait_for("a segment", entry);
    cluster.stop(3);
    let (segment, offset) = entry().unwrap();
    flip(&segment, offset);
    // So the whole log is read again.
    empty_the_store(&cluster, 3);

    cluster.launch(3);
    wait_for_log(&mut cluster, 3, name(&segment));
    wait_for_log(&mut cluster, 3, "the node is restarting");
    assert_is_whole_again(cluster, &keys);
}

#[test]
fn a_flipped_bit_in_sled_stops_the_node_and_an_emptied_store_is_refilled() {
    let (mut cluster, keys) = filled(3, &["--compact-after", "1024"], "sled");
    let store = cluster.data_folder(3).join("store");
    cluster.stop(3);

    let log = files(&store.join("metadata"), "log_").pop().unwrap();
    flip(&log, 20);
    assert_says(&cluster.refusal(3), &format!("{} is damaged at offset 0", name(&log)));
    flip(&log, 20);

    // Sled overwrites nothing, so there may be old copies of the value.
    let start = noise(&keys[10], 16);
    assert!(find(&store.join("slabs"), "", &start).is_some());
    while let Some((slab, offset)) = find(&store.join("slabs"), "", &start) {
        flip(&slab, offset);
    }
    cluster.spawn(3);
    let (node, path) = (cluster.node(3), format!("/v1/volumes/vol/keys/{}", keys[10]));
    wait_until("the node to find the damage", || {
        let reply = node.try_send("GET", &format!("{path}?consistency=stale"), &[], &[]);
        let value = reply.filter(|reply| reply.status == 200).map(|reply| reply.body);
        assert!(value.is_none_or(|value| value == noise(&keys[10], VALUE_BYTES)));
        !cluster.process(3).is_running()
    });
    let last_words = cluster.failure(3);
    assert_says(&last_words, store.to_str().unwrap());
    assert_says(&last_words, "corruption detected");

    empty_the_store(&cluster, 3);
    cluster.launch(3);
    wait_for_log(&mut cluster, 3, "dropped a failed replica");
    assert_is_whole_again(cluster, &keys);
}

#[test]
fn a_flipped_bit_in_the_journal_or_the_checkpoint_is_named_and_nothing_starts() {
    let (mut cluster, keys) = filled(1, &[], "memory");
    let (node, wal) = (cluster.node(1), cluster.data_folder(1).join("raft/wal"));
    locate(&wal.join("segments"), "2-", &keys[19]);
    let mut attempts = super::keys("middle", 100).into_iter();
    let middle = wait_for("writes that no checkpoint has followed", || {
        let control = || fs::read(wal.join("control")).unwrap();
        let (key, before) = (attempts.next().unwrap(), control());
        node.write("vol", &key, noise(&key, 16));
        node.write("vol", "last", "");
        cluster.kill([1]);
        if control() != before {
            cluster.restart([1]);
            return None;
        }
        Some(key)
    });

    let checkpoint = files(&wal, "checkpoint-").remove(0);
    for (file, offset) in [locate(&wal, "journal-", &middle), (checkpoint, 30)] {
        flip(&file, offset);
        assert_says(&cluster.refusal(1), &format!("{} is damaged at offset", name(&file)));
        flip(&file, offset);
    }
    cluster.restart([1]);
    assert_holds(&node, "vol", &keys, VALUE_BYTES);
    assert_holds(&node, "vol", &[middle], 16);
}
