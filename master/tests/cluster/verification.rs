//! These tests change a value behind one node's back, and have the cluster find and replace that replica.

use std::fs;

use wal::{Batch, GroupId, Index, Wal};

use crate::harness::{Cluster, assert_says, command, wait_until};

const GOOD: &[u8] = b"the good value";
const EVIL: &[u8] = b"the evil value";

fn position(bytes: &[u8], value: &[u8]) -> Option<usize> {
    bytes.windows(value.len()).position(|window| window == value)
}

fn forged(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    position(&bytes, GOOD)
        .into_iter()
        .for_each(|at| bytes[at..][..EVIL.len()].copy_from_slice(EVIL));
    bytes
}

/// Stores [`GOOD`] in a volume of one partition, and then rewrites node 3's log so that it has [`EVIL`].
fn cluster_with_a_forged_replica(engine: &str, flags: &[&str]) -> Cluster {
    let mut cluster = Cluster::start_with(3, flags);
    command(&cluster.address(1), &format!("volume create vol --partitions 1 --engine {engine}"))
        .text();
    let (group, own_copy) = (
        GroupId(cluster.node(1).partitions("vol")[0].id),
        "/v1/volumes/vol/keys/key?consistency=stale",
    );
    cluster.node(1).write("vol", "key", GOOD);
    wait_until("node 3 to hold the key", || cluster.node(3).get(own_copy).status == 200);
    assert_says(&command(&cluster.address(1), "volume verify vol").text(), "agree in all 1");
    cluster.kill([3]);

    let log = Wal::open(&cluster.data_folder(3).join("raft/wal"), Default::default()).unwrap();
    let (info, mut batch) = (log.group(group).unwrap(), Batch::default());
    info.snapshot.iter().for_each(|snapshot| batch.set_snapshot(group, &forged(snapshot)));
    batch.truncate(group, info.compacted);
    for index in (info.compacted.0 + 1..=info.last.0).map(Index) {
        batch.append(
            group,
            index,
            &[&forged(&log.read(group, index, index, usize::MAX).unwrap()[0])],
        );
    }
    log.write(batch, || {});
    log.close().unwrap();
    cluster.restart([3]);
    cluster
}

fn assert_verify_fails(cluster: &Cluster, finding: &str, cause: &str) {
    let output = command(&cluster.address(2), "volume verify vol");
    assert_eq!(output.code, Some(1), "{output:?}");
    assert_says(&output.stdout, finding);
    assert_says(&output.stderr, cause);
}

fn assert_set_aside_and_rebuilt(cluster: &Cluster) {
    cluster.node(3).wait_for_metric("master_replicas_rebuilt_total", 1.0);
    let mut kept = fs::read_dir(cluster.data_folder(3).join("set-aside")).unwrap();
    assert!(position(&fs::read(kept.next().unwrap().unwrap().path()).unwrap(), EVIL).is_some());
    cluster.wait_for_redundancy();
    let own_copy = || cluster.node(3).get("/v1/volumes/vol/keys/key?consistency=stale").text();
    wait_until("node 3 to hold the good value", || own_copy().as_bytes() == GOOD);
    assert_says(&command(&cluster.address(3), "volume verify vol").text(), "agree in all 1");
}

#[test]
fn volume_verify_names_a_replica_that_differs_which_is_then_set_aside_and_rebuilt() {
    let cluster = cluster_with_a_forged_replica("disk", &["--verify-every", "0s"]);
    assert_verify_fails(&cluster, "differs from the majority", "replicas differ in 1 of");
    assert_set_aside_and_rebuilt(&cluster);
}

#[test]
fn a_replica_that_differs_is_found_and_rebuilt_with_no_command() {
    assert_set_aside_and_rebuilt(&cluster_with_a_forged_replica(
        "memory",
        &["--verify-every", "1s"],
    ));
}

#[test]
fn volume_verify_fails_if_a_replica_cannot_be_compared() {
    let mut cluster = Cluster::start(3);
    cluster.node(1).create_volume("vol", 2);
    cluster.stop(3);
    assert_verify_fails(&cluster, "not compared: ", "not compared in 2 of");
}
