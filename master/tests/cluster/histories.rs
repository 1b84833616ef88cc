//! These tests make the operator errors that give a cluster two histories: an older copy of a data
//! folder, a second founding, and a recovery among survivors that have missed something.

use std::fs;
use std::path::PathBuf;

use raftstore_api::cluster::NodeState::Expected;
use raftstore_api::{NoParameters, cluster, volumes};
use tempfile::TempDir;

use crate::harness::{
    Cluster, assert_says, copy_folder, offline, states, wait_for, wait_until, which_volume,
};

const KEYS: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];

/// Stops a node, copies its folder, and starts it again.
fn older_copy(cluster: &mut Cluster, node: u16) -> TempDir {
    let older = tempfile::tempdir().unwrap();
    cluster.stop(node);
    copy_folder(&cluster.data_folder(node), older.path());
    cluster.restart([node]);
    older
}

fn put_back(cluster: &Cluster, node: u16, older: &TempDir) {
    cluster.wipe(node);
    copy_folder(older.path(), &cluster.data_folder(node));
}

fn set_aside(cluster: &Cluster, node: u16) -> PathBuf {
    let finished = || {
        let mut folders = fs::read_dir(cluster.data_folder(node).join("set-aside")).ok()?;
        Some(folders.next()?.unwrap().path())
            .filter(|it| it.join("node").exists() && it.join("store").exists())
    };
    wait_for("data to be set aside", finished)
}

/// Waits until a node's own replicas hold `value` under each key. The node may restart meanwhile.
fn wait_for_own_copy(cluster: &Cluster, node: u16, value: &str) {
    for key in KEYS {
        let path = format!("/v1/volumes/vol/keys/{key}?consistency=stale");
        let reply = || cluster.node(node).try_send("GET", &path, &[], b"");
        wait_until("the node to hold the key", || reply().is_some_and(|it| it.text() == value));
    }
}

/// Waits until a node is not ready for this reason. The node may restart meanwhile.
fn wait_until_unready(cluster: &Cluster, node: u16, reason: &str) {
    let reply = || cluster.node(node).try_send("GET", "/readyz", &[], b"");
    wait_until(reason, || reply().is_some_and(|it| it.status == 503 && it.text().contains(reason)));
}

fn write_all(cluster: &Cluster, node: u16, value: &str) {
    KEYS.iter().for_each(|key| _ = cluster.node(node).write("vol", key, value));
}

#[test]
fn a_node_on_an_older_copy_is_named_sets_its_data_aside_and_is_filled_again() {
    let mut cluster = Cluster::start(3);
    cluster.node(1).create_volume("vol", 3);
    write_all(&cluster, 1, "old");
    let older = older_copy(&mut cluster, 3);
    write_all(&cluster, 1, "new");
    wait_for_own_copy(&cluster, 3, "new");
    cluster.stop(3);
    put_back(&cluster, 3, &older);
    cluster.spawn(3);

    let aside = set_aside(&cluster, 3);
    wait_for_own_copy(&cluster, 3, "new");
    cluster.wait_for_redundancy();
    assert_says(&cluster.log(3), "the data folder is an older copy");
    let caught = |node| cluster.node(node).metric("raftstore_rollbacks_total").unwrap();
    assert!(caught(1) + caught(2) >= 1.0);
    assert_eq!(cluster.node(3).metric("master_set_aside_total"), Some(1.0));
    offline(&aside, "wal verify").text();
    cluster.kill([2]);
    write_all(&cluster, 3, "without node 2");
}

#[test]
fn writes_that_an_older_copy_has_outvoted_are_set_aside_and_all_replicas_come_to_agree() {
    let mut cluster = Cluster::start(3);
    cluster.node(1).create_volume("vol", 1);
    write_all(&cluster, 1, "first");
    wait_for_own_copy(&cluster, 3, "first");
    // Node 2 stops before the copy is taken, so it can never tell the copy from the real folder.
    cluster.stop(2);
    let older = older_copy(&mut cluster, 3);
    write_all(&cluster, 1, "node 1");
    wait_for_own_copy(&cluster, 1, "node 1");
    cluster.stop(1);
    cluster.kill([3]);
    put_back(&cluster, 3, &older);
    cluster.restart([2, 3]);
    write_all(&cluster, 2, "node 2");
    wait_for_own_copy(&cluster, 2, "node 2");
    cluster.spawn(1);

    // Each of the two now has writes that the other lacks, and the terms decide whose history goes on.
    let is_overruled = |node: &u16| {
        cluster
            .log(*node)
            .lines()
            .any(|line| line.contains("dropping the data") && line.ends_with("partition=2"))
    };
    let loser = wait_for("a refill", || [1, 2].into_iter().find(is_overruled));
    let (winner, aside) = (3 - loser, set_aside(&cluster, loser));
    set_aside(&cluster, 3);
    cluster.wait_for_redundancy();
    [1, 2, 3]
        .into_iter()
        .for_each(|node| wait_for_own_copy(&cluster, node, &format!("node {winner}")));
    assert_says(&cluster.log(loser), "may hold the only copy of acknowledged writes");

    // What was set aside is a data folder, from which the outvoted writes can be read.
    cluster.kill([1, 2, 3]);
    let rescued = tempfile::tempdir().unwrap();
    copy_folder(&aside, rescued.path());
    put_back(&cluster, loser, &rescued);
    let recover = format!("recover --lost {winner},3 --accept-data-loss");
    offline(&cluster.data_folder(loser), &recover).text();
    cluster.restart([loser]);
    for key in KEYS {
        assert_eq!(cluster.node(loser).read("vol", key).unwrap(), format!("node {loser}"));
    }
}

#[test]
fn a_first_node_that_founds_a_second_cluster_stops_serving_when_it_meets_the_first() {
    let mut cluster = Cluster::start(1);
    cluster.restart([2, 3]);
    cluster.wait_for_three_voters();
    cluster.kill([1, 2, 3]);
    cluster.wipe(1);
    cluster.restart([1]);
    cluster.node(1).create_volume("vol", 1);

    [2, 3].into_iter().for_each(|node| cluster.launch(node));
    for _ in 0..2 {
        wait_until_unready(&cluster, 1, "founded a second cluster");
        cluster.node(1).send("PUT", "/v1/volumes/vol/keys/a", &[], b"").assert_error(
            503,
            "no_leader",
            "second cluster",
        );
        cluster.kill([1]);
        cluster.launch(1);
    }
    cluster.node(2).call(cluster::GET, NoParameters {});
}

#[test]
fn a_survivor_that_was_recovered_without_knowing_the_others_stops_and_retires_nobody() {
    let mut cluster = Cluster::start(3);
    cluster.kill([3]);
    cluster.restart([4, 5]);
    cluster.node(4).create_volume("vol", 1);
    cluster.stop(4);
    cluster.stop(5);
    cluster.kill([1, 2]);
    for node in [3, 4, 5] {
        offline(&cluster.data_folder(node), "recover --lost 1,2 --accept-data-loss").text();
    }
    cluster.restart([3]);
    cluster.wait_for_status("the loss to be recorded", |it| states(it).first() == Some(&Expected));

    [4, 5].into_iter().for_each(|node| cluster.launch(node));
    wait_until_unready(&cluster, 3, "recovered without knowing of nodes 4, 5");
    for node in [4, 5] {
        cluster.stop(node);
        offline(&cluster.data_folder(node), "recover --lost 1,2,3 --accept-data-loss").text();
    }
    cluster.launch(4);
    cluster.launch(5);
    wait_until("the volume to be known", || {
        cluster.node(4).try_call(volumes::GET, which_volume("vol")).is_ok()
    });
}
