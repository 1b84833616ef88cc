//! These tests check `/readyz`, `/healthz`, and the exit code of `cluster status`.

use serde_json::Value;

use crate::harness::{Client, Cluster, Strace, assert_says, command, wait_for, wait_until};

#[track_caller]
fn wait_for_failure(node: &Client, probe: &str) -> String {
    wait_for(probe, || Some(node.get(probe)).filter(|reply| reply.status == 503)).text()
}

#[test]
fn a_node_that_is_cut_off_is_not_ready_until_it_hears_a_quorum_again() {
    let mut cluster = Cluster::start(3);
    let node = cluster.node(1);
    node.create_volume("vol", 3);
    [2, 3].into_iter().for_each(|id| cluster.process(id).set_frozen(true));
    let reason = wait_for_failure(&node, "/readyz");
    assert_says(&reason, "is cut off");
    assert_says(&reason, &format!("node 3 at {} has fallen silent", cluster.address(3)));
    assert_eq!((node.get("/healthz").status, node.metric("master_ready")), (200, Some(0.0)));

    cluster.process(2).set_frozen(false);
    node.wait_until_ready();
}

#[test]
fn a_node_that_can_serve_its_volumes_is_ready_without_the_metadata_group() {
    let mut cluster = Cluster::start(3);
    cluster.node(1).create_volume_with_replicas("vol", 1, 1);
    let survivor = cluster.leader_of("vol");
    let node = cluster.node(survivor);
    node.write("vol", "key", "kept");
    cluster.kill(1..=3);

    cluster.restart([survivor]);
    assert_eq!(node.read("vol", "key").unwrap(), "kept");
    assert_eq!((node.is_ready(), node.metric("master_metadata_has_leader")), (true, Some(0.0)));
}

#[test]
#[ignore = "it needs root and strace"]
fn a_node_whose_workers_are_stuck_fails_both_probes_until_they_move() {
    let mut cluster = Cluster::start(1);
    let node = cluster.node(1);
    let delay = Strace::delay_threads(cluster.process(1).id(), "raft-worker", "futex", "600s");
    assert_says(&wait_for_failure(&node, "/healthz"), "a worker is stuck");
    assert_says(&wait_for_failure(&node, "/readyz"), "a worker is stuck");

    drop(delay);
    wait_until("the node to recover", || node.get("/healthz").status == 200 && node.is_ready());
}

#[test]
fn cluster_status_exits_0_only_if_the_cluster_is_healthy() {
    let mut cluster = Cluster::start(3);
    let address = cluster.address(1);
    wait_until("a healthy verdict", || command(&address, "cluster status").code == Some(0));

    cluster.kill([3]);
    cluster.wait_for_status("the loss", |status| !status.healthy);
    let (text, json) =
        (command(&address, "cluster status"), command(&address, "cluster status --json"));
    assert_eq!((text.code, json.code), (Some(1), Some(1)));
    assert_says(&text.stdout, "is NOT healthy");
    assert_says(&text.stderr, "cluster raftstore is not healthy");
    assert_eq!(serde_json::from_str::<Value>(&json.stdout).unwrap()["Healthy"], false);
}
