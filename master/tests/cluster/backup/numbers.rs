//! These tests show that volumes which have had the same name never repeat a version, token or id.

use itertools::Itertools;
use raftstore_api::data::Ids;

use super::{assert_jumped, scratch, take_numbers};
use crate::data::Volume;
use crate::harness::{Client, Cluster, command, wait_for};

/// The last of a million ids, if the node gives them.
fn take_a_million(node: &Client) -> Result<u64, String> {
    let path = "sequences/ids?count=1000000&timeout_ms=3000";
    let reply = Volume::named(node, "vol").send("POST", path, &[], &[]);
    match reply.status {
        200 => Ok(reply.parse::<Ids>().first + 999_999),
        status => Err(format!("{status} {}", reply.text())),
    }
}

#[test]
fn a_volume_that_is_made_again_gives_out_higher_numbers_and_matches_no_old_version() {
    let mut cluster = Cluster::start(1);
    let node = cluster.node(1);
    node.create_volume("vol", 1);
    assert_eq!(take_numbers(&node, "vol"), [2, 1, 1]);
    for round in 0..4 {
        let mut old = take_numbers(&node, "vol");
        old[2] = wait_for("a million ids", || take_a_million(&node).ok());
        node.delete_volume("vol");
        if round == 2 {
            cluster.kill([1]);
            cluster.restart([1]);
        }
        let node = cluster.node(1);
        let volume = Volume::create(&node, "vol", "dpCount=1");
        assert_jumped(old, take_numbers(&node, "vol"));
        let swap = volume.send("PUT", "keys/k1", &[("If-Match", &old[0].to_string())], b"old");
        assert_eq!(swap.status, 412);
    }
}

#[test]
fn numbers_that_the_metadata_group_cannot_record_are_shown_to_nobody() {
    let mut cluster = Cluster::start(3);
    cluster.node(1).create_volume("vol", 1);
    cluster.node(1).delete_volume("vol");
    Volume::create(&cluster.node(1), "vol", "dpCount=1&replicaNum=1");
    let holder = cluster.leader_of("vol");
    let (node, others) = (cluster.node(holder), (1..=3).filter(|&id| id != holder).collect_vec());
    let mut shown = wait_for("a million ids", || take_a_million(&node).ok());

    cluster.kill(others.clone());
    node.write("vol", "key", "within the reservation");
    wait_for("the reservation to run out", || match take_a_million(&node) {
        Ok(last) => {
            shown = last;
            None
        }
        Err(error) => (error.starts_with("504") && error.contains("did not reserve")).then_some(()),
    });

    cluster.restart(others);
    node.delete_volume("vol");
    assert!(Volume::create(&node, "vol", "").next_id("ids") > shown);
}

#[test]
fn one_backup_restored_into_two_clusters_in_turn_gives_out_no_number_twice() {
    let (clusters, (_folder, file)) = ([(); 2].map(|()| Cluster::start(1)), scratch());
    let [one, other] = clusters.each_ref().map(|cluster| cluster.node(1));
    one.create_volume("vol", 1);
    // The second backup is of a volume that was itself restored.
    for _ in 0..2 {
        command(&one.address, &format!("backup --out {file}")).text();
        let mut given_out = take_numbers(&one, "vol");
        one.delete_volume("vol");
        for node in [&other, &one, &other] {
            command(&node.address, &format!("restore --from {file}")).text();
            let numbers = take_numbers(node, "vol");
            assert_jumped(given_out, numbers);
            given_out = numbers;
            node.delete_volume("vol");
        }
        command(&one.address, &format!("restore --from {file}")).text();
    }
}
