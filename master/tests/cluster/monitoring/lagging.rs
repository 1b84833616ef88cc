//! These tests show that a replica does not count until it has caught up, even if its node is up.

use raftstore_api::cluster::NodeState::Up;
use raftstore_api::partitions;

use crate::harness::{
    Cluster, Disk, Strace, assert_says, command, running_replicas, states, wait_for, wait_until,
};

#[track_caller]
fn wait_until_node_3_is_behind(cluster: &Cluster) {
    let status = cluster.wait_for_status("node 3 to be behind", |status| {
        status.problems.iter().any(|it| it.starts_with("node 3 has") && it.contains("stay behind"))
            && states(status)[2] == Up
    });
    assert!(!status.healthy && status.failures_tolerated == 0, "{status:#?}");
}

#[test]
#[ignore = "it needs root"]
fn a_follower_that_stays_behind_does_not_count_though_its_node_is_up() {
    let disk = Disk::new(1024);
    let cluster = Cluster::start_on(3, [(3, &disk)], &[]);
    let node = cluster.node(1);
    node.create_volume("vol", 1);
    let leader = cluster.node(cluster.leader_of("vol"));
    assert_ne!(leader.address, cluster.address(3));

    let hang = disk.hang();
    node.write("vol", "key", "value");
    wait_until_node_3_is_behind(&cluster);
    wait_until("the leader's metrics to show it", || {
        leader.metric("master_lagging_replicas") > Some(0.0)
            && leader.metric("master_failures_tolerated") == Some(0.0)
    });
    drop(hang);
    cluster.wait_for_redundancy();
}

#[test]
#[ignore = "it needs root and strace"]
fn a_replica_that_is_restoring_a_snapshot_does_not_count_and_is_not_made_leader() {
    const INSTALLED: &str = "raftstore_snapshots_installed_total";
    const RESTORED: &str = r#"master_snapshots_restored_total{machine="keys",engine="disk"}"#;
    let mut cluster = Cluster::start_with(3, &["--compact-after", "65536"]);
    let (node, slow) = (cluster.node(1), cluster.node(3));
    node.create_volume("vol", 1);
    node.create_volume("idle", 1);
    for id in [2, 3] {
        node.call(partitions::CHANGE_LEADER, cluster.replica(id, 3));
    }
    cluster.process(3).set_frozen(true);
    wait_until("other leaders", || ["vol", "idle"].iter().all(|it| cluster.leader_of(it) != 3));
    (0..300).for_each(|key| _ = node.write("vol", &key.to_string(), [b'v'; 100_000]));

    // Only a snapshot is read with this call, so the restore crawls while the log is kept up with.
    let delay = Strace::delay_process(cluster.process(3).id(), "read", "200ms");
    cluster.process(3).set_frozen(false);
    wait_until("node 3 to hold the log", || {
        let member = node.get("/status/partition?id=2").json()["members"][2].take();
        member["state"] == "restoring" && member["log_lag"] == 0
    });
    wait_until_node_3_is_behind(&cluster);
    let refusal = wait_for("node 3 to be named", || {
        let verdict = command(&node.address, "node safe-to-stop 2");
        assert_eq!(verdict.code, Some(1), "{verdict:?}");
        verdict.stderr.contains("still to apply").then_some(verdict.stderr)
    });
    assert_says(&refusal, "1 partitions, such as 2 of vol, would have no caught-up quorum");
    wait_until("node 3 to lead what it has applied", || cluster.leader_of("idle") == 3);
    assert_ne!(cluster.leader_of("vol"), 3);

    drop(delay);
    command(&node.address, "node safe-to-stop 2 --wait").text();
    assert_eq!([slow.metric(INSTALLED), slow.metric(RESTORED)], [Some(1.0); 2]);
    wait_until("node 3 to lead", || cluster.leader_of("vol") == 3);
}

#[test]
fn replicas_that_are_moving_to_a_new_node_are_not_said_to_stay_without_a_leader() {
    let mut cluster = Cluster::start(3);
    cluster.node(1).create_volume("vol", 1200);
    cluster.restart([4]);
    cluster.wait_for_status("an even cluster", |status| {
        assert!(!status.problems.join("\n").contains("without a leader"), "{status:#?}");
        running_replicas(status).get(3) == Some(&Some(900)) && status.moving == 0
    });
}
