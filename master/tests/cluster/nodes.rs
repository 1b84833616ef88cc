//! Nodes that join, move, leave, die and are replaced, while the cluster is being written to.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::harness::{Cluster, Load, assert_says, column, wait_until};

fn voters(status: &Value) -> usize {
    column(status, "Voter").as_array().unwrap().iter().filter(|&votes| votes == true).count()
}

/// Waits until exactly these nodes are up, an odd number of them vote, and each runs and leads its
/// share of `vol`.
#[track_caller]
fn wait_until_even(cluster: &Cluster, nodes: &[u16], partitions: usize) {
    let each = |figure: usize| json!(vec![figure / nodes.len(); nodes.len()]);
    cluster.wait_for_status("an even cluster", |status| {
        let up = status["Nodes"].as_array().unwrap().iter().filter(|node| node["State"] == "up");
        let up = json!({ "Nodes": up.collect_vec() });
        column(&up, "ID") == json!(nodes)
            && voters(&up) == (nodes.len() - 1) | 1
            && ["Replicas", "Running"].map(|key| column(&up, key))
                == [0, 1].map(|_| each(3 * partitions))
            && column(&up, "Leaders") == each(partitions)
            && status["Moving"] == 0
    });
    let addresses = nodes.iter().map(|&id| Value::from(cluster.address(id))).collect_vec();
    for partition in cluster.node(nodes[0]).partitions("vol") {
        let hosts = partition["Hosts"].as_array().unwrap();
        assert!(
            hosts.len() == 3 && hosts.iter().all(|host| addresses.contains(host)),
            "{partition}"
        );
    }
}

fn wait_for_reason(cluster: &Cluster, id: u16, reason: &str) {
    wait_until(reason, || cluster.node(id).get("/readyz").text().contains(reason));
}

#[test]
fn three_nodes_grow_to_five_and_one_is_drained_one_dies_and_one_is_wiped() {
    // So little log is kept that replicas move by snapshot.
    let mut cluster = Cluster::start_with(3, &["--repair-after", "4s", "--compact-after", "1024"]);
    cluster.node(1).create_volume("vol", 60);
    let load = Load::start((1..=5).map(|id| cluster.node(id)).collect());
    load.wait_for_more();

    cluster.restart([4, 5]);
    wait_until_even(&cluster, &[1, 2, 3, 4, 5], 60);
    load.wait_for_more();

    let drained = cluster.metadata_leader();
    let staying = (1..=5).filter(|&id| id != drained).collect_vec();
    cluster
        .node(staying[0])
        .admin(&format!("/dataNode/decommission?addr={}", cluster.address(drained)));
    wait_for_reason(&cluster, drained, "has been removed from its cluster");
    cluster.stop(drained);
    wait_until_even(&cluster, &staying, 60);
    load.wait_for_more();

    let [wiped, dead, ..] = staying[..] else { unreachable!() };
    let left = staying.iter().copied().filter(|&id| id != dead).collect_vec();
    cluster.kill([dead]);
    wait_until_even(&cluster, &left, 60);
    let status = cluster.wait_for_status("the repair", |status| status["UnderReplicated"] == 0);
    assert_eq!(status["FailuresTolerated"], 1);
    assert_says(
        &status["Problems"].to_string(),
        &format!("node {dead} at {} is lost", cluster.address(dead)),
    );
    load.wait_for_more();

    cluster.kill([wiped]);
    cluster.wipe(wiped);
    cluster.launch(wiped);
    wait_for_reason(&cluster, wiped, &format!("master node replace {wiped}"));
    cluster.node(left[1]).admin(&format!("/dataNode/replace?id={wiped}"));
    wait_until("the empty node to be ready", || cluster.node(wiped).is_ready());
    wait_until_even(&cluster, &left, 60);
    load.wait_for_more();

    // From here on, every quorum needs the node that was refilled.
    cluster.kill([left[1]]);
    load.wait_for_more();
    load.finish().check(&[cluster.node(wiped), cluster.node(left[2])]);
}

#[test]
fn losing_a_whole_zone_leaves_every_partition_writable() {
    let mut cluster = Cluster::start_in_zones(3, &["a", "b", "c"], &[]);
    cluster.node(1).create_volume("vol", 12);
    let load = Load::start(cluster.nodes());
    cluster.restart(4..=6);
    cluster.node(5).create_volume("later", 12);
    let status = cluster.wait_for_status("an even cluster", |status| {
        column(status, "Running") == json!(vec![12; 6])
            && voters(status) == 5
            && status["Moving"] == 0
    });
    assert_eq!(
        (&status["SurvivesZoneLoss"], &status["FailuresTolerated"]),
        (&json!(true), &json!(1))
    );

    let first = (cluster.metadata_leader() - 1) % 3 + 1;
    cluster.kill([first, first + 3]);
    let survivors = cluster.running().into_iter().map(|id| cluster.node(id)).collect_vec();
    for volume in ["vol", "later"] {
        (0..200).for_each(|key| _ = survivors[key % 4].write(volume, &format!("after{key}"), "v"));
        assert_eq!(survivors[0].admin(&format!("/admin/getVol?name={volume}"))["RwDpCnt"], 12);
    }
    survivors[1].admin("/cluster/freeze?enable=false");
    load.wait_for_more();
    load.finish().check(&survivors);
}

#[test]
fn a_restarted_node_is_marked_down_once_and_gets_its_leaderships_back() {
    let mut cluster = Cluster::start(3);
    cluster.node(1).create_volume("vol", 9);
    cluster.stop(3);
    let status = cluster.wait_for_status("the node to be down", |status| {
        column(status, "State") == json!(["up", "up", "down"]) && status["UnderReplicated"] != 0
    });
    assert_eq!(
        [&status["FailuresTolerated"], &status["UnderReplicated"], &status["Healthy"]],
        [&json!(0), &json!(9), &json!(false)]
    );
    let node = cluster.node(2);
    wait_until("the commit", || node.admin("/admin/getCluster")["DataNodes"][2]["Status"] == false);
    let inactive = node.admin("/dataPartition/diagnose")["InactiveDataNodes"].take();
    assert_eq!(inactive, json!([cluster.address(3)]));

    cluster.restart([3]);
    wait_until_even(&cluster, &[1, 2, 3], 9);
    // Reports go on arriving, and none of them reaches the log.
    let reported =
        || node.admin("/dataNode/get?id=3")["ReportTime"].as_str().unwrap()[..19].to_owned();
    let position = || ["Term", "Index"].map(|key| node.admin("/get/raftStatus")[key].take());
    wait_until("two reports with no entry between", || {
        let before = position();
        for time in (0..2).map(|_| reported()) {
            wait_until("a report", || reported() != time);
        }
        position() == before
    });
}

#[test]
fn nodes_that_come_back_at_other_addresses_are_found_even_by_one_that_was_away() {
    let mut cluster = Cluster::start(3);
    cluster.node(1).create_volume("vol", 3);
    cluster.node(1).write("vol", "key", "kept");
    cluster.kill(1..=3);
    // The lower id dials, so node 1 must be told where node 3 has gone.
    cluster.give_port_of(3, 6);
    cluster.restart([1, 3]);
    cluster.give_port_of(2, 5);
    cluster.restart([2]);

    let addresses = json!([1, 5, 6].map(|port| cluster.ports.address(port)));
    cluster.wait_for_status("the new addresses", |status| {
        column(status, "Addr") == addresses && status["Healthy"] == true
    });
    cluster.kill([1]);
    assert_eq!(cluster.node(2).read("vol", "key").unwrap(), "kept");
}

#[test]
fn a_node_that_was_removed_or_replaced_while_away_is_told_and_takes_no_part() {
    let mut cluster = Cluster::start(3);
    cluster.restart([4]);
    let node = cluster.node(1);
    node.create_volume("vol", 4);
    node.write("vol", "key", "kept");
    for (id, route) in [(4, "decommission"), (3, "replace")] {
        cluster.wait_for_status("health", |status| status["Healthy"] == true);
        cluster.kill([id]);
        node.admin(&format!("/dataNode/{route}?id={id}"));
        cluster.wait_for_status("it to be gone", |status| {
            status["Moving"] == 0 && column(status, "ID") == json!([1, 2, 3])
        });
        cluster.launch(id);
        wait_for_reason(&cluster, id, "removed from its cluster, or replaced");
        cluster.stop(id);
    }

    let voting = column(&node.admin("/admin/clusterStatus"), "Voter");
    assert_eq!(voting, json!([true, true, false]), "two go on voting while the third is expected");

    // A removed node's id is free for an empty folder.
    cluster.wipe(4);
    cluster.restart([4]);
    cluster.wait_for_status("the repair", |status| {
        column(status, "Running") == json!([4, 4, null, 4])
    });
    assert_eq!(cluster.node(4).read("vol", "key").unwrap(), "kept");
}

#[test]
fn what_cannot_be_met_is_refused_with_the_reason_and_changes_nothing() {
    let mut cluster = Cluster::start(3);
    let node = cluster.node(1);
    node.create_volume("vol", 3);
    node.assert_refuses("/dataNode/decommission?id=2", 25, "volume vol needs 3 nodes");
    node.assert_refuses("/dataNode/decommission?id=9", 12, "no node 9");
    node.assert_refuses("/dataNode/decommission", 2, "give either it or id");
    node.assert_refuses("/dataNode/replace?id=2", 25, "is running");
    node.admin("/admin/createVol?name=single&owner=me&capacity=1&dpCount=3&replicaNum=1");

    cluster.kill([3]);
    cluster.wait_for_status("the loss", |status| {
        status["WithoutQuorum"] == 1 && status["Leader"] != 0
    });
    node.assert_refuses(
        "/dataNode/decommission?id=2",
        25,
        "the quorum of the metadata group needs node 2",
    );
    node.assert_refuses("/dataNode/decommission?id=3", 25, "of volume single needs node 3");
    node.assert_refuses("/dataNode/replace?id=3", 25, "no quorum without node 3's old data folder");
    node.assert_refuses(
        &format!("/raftNode/remove?id=2&addr={}", cluster.address(2)),
        25,
        "needs node 2",
    );
    node.assert_refuses(
        &format!("/raftNode/add?id=2&addr={}", cluster.address(1)),
        2,
        "node 2 is at",
    );

    cluster.launch_with(4, &["--join", &cluster.address(1), "--cluster-name", "other"]);
    wait_for_reason(&cluster, 4, "its cluster is named \"raftstore\"");
    cluster.give_port_of(5, 3);
    cluster.launch(5);
    wait_for_reason(&cluster, 5, "is the address of node 3");
    assert_eq!(column(&node.admin("/admin/clusterStatus"), "State"), json!(["up", "up", "down"]));
}

#[test]
fn a_lone_node_grows_and_its_votes_and_leader_can_be_chosen() {
    let mut cluster = Cluster::start(1);
    let node = cluster.node(1);
    node.assert_refuses("/dataNode/decommission?id=1", 25, "no other live node");
    let add = format!("/dataNode/add?addr={}&zoneName=b", cluster.address(2));
    assert_eq!([node.admin(&add), node.admin(&add)], [2, 2]);
    assert_eq!(column(&node.admin("/admin/clusterStatus"), "State"), json!(["up", "expected"]));
    cluster.restart([2, 3]);
    let voters = || column(&node.admin("/admin/clusterStatus"), "Voter");
    wait_until("three voters", || voters() == json!([true, true, true]));

    wait_until("node 3 to lead", || cluster.node(3).envelope("/master/changeleader")["code"] == 0);
    let status = node.admin("/get/raftStatus");
    assert_eq!([&status["NodeID"], &status["State"]], [&json!(3), &json!("StateLeader")]);
    let third = format!("id=3&addr={}", cluster.address(3));
    node.admin(&format!("/raftNode/remove?{third}"));
    assert_eq!(voters(), json!([true, false, false]));
    node.admin(&format!("/raftNode/add?{third}"));
    assert_eq!(voters(), json!([true, true, true]));
}

#[test]
fn a_cluster_that_grows_from_one_node_is_no_worse_at_two_and_safe_at_three() {
    const FRAGILE: &str = r#"master_fragile_volume_replicas{volume="single"}"#;
    let mut cluster = Cluster::start(1);
    let node = cluster.node(1);
    node.create_volume("early", 4);
    cluster.restart([2]);
    node.create_volume("later", 4);
    let keys = || ["early", "later"].into_iter().cartesian_product((0..20).map(|n| n.to_string()));
    let status = cluster.wait_for_status("health", |status| status["Healthy"] == true);
    assert_eq!(column(&status, "Replicas"), json!([8, 0]));
    assert_eq!(column(&status, "Voter"), json!([true, false]));
    assert_says(&status["Warnings"].to_string(), "fewer than 3 nodes cannot bear a failure");
    cluster.kill([2]);
    keys().for_each(|(volume, key)| _ = node.write(volume, &key, "kept"));

    cluster.restart([2]);
    node.admin("/admin/createVol?name=single&owner=me&capacity=1&dpCount=1&replicaNum=1");
    cluster.restart([3]);
    let status = cluster.wait_for_status("three replicas", |status| {
        status["Healthy"] == true && status["Moving"] == 0 && voters(status) == 3
    });
    assert_eq!(node.partitions("single")[0]["Hosts"].as_array().unwrap().len(), 1);
    assert_eq!((&status["FailuresTolerated"], node.metric(FRAGILE)), (&json!(0), Some(1.0)));
    assert_says(&status["Warnings"].to_string(), "volume single cannot bear a failure");
    node.delete_volume("single");
    cluster.wait_for_status("a cluster that can bear a failure", |status| {
        status["FailuresTolerated"] == 1 && status["Warnings"] == json!([])
    });
    assert_eq!(node.metric(FRAGILE), None);

    cluster.kill([1]);
    keys()
        .for_each(|(volume, key)| assert_eq!(cluster.node(3).read(volume, &key).unwrap(), "kept"));
}

#[test]
fn the_first_of_two_nodes_hands_its_vote_and_its_replicas_to_the_second_when_removed() {
    let mut cluster = Cluster::start(1);
    cluster.node(1).create_volume("vol", 2);
    cluster.node(1).write("vol", "key", "kept");
    cluster.restart([2]);
    cluster.wait_for_status("health", |status| status["Healthy"] == true);
    cluster.node(2).admin("/dataNode/decommission?id=1");
    wait_for_reason(&cluster, 1, "has been removed from its cluster");
    cluster.stop(1);
    assert_eq!(cluster.node(2).read("vol", "key").unwrap(), "kept");
}

#[test]
fn a_lone_founder_that_has_lost_its_disk_is_found_by_those_who_joined_it() {
    let mut cluster = Cluster::start(1);
    cluster.restart([2, 3]);
    cluster.wait_for_status("three voters", |status| {
        column(status, "Voter") == json!([true, true, true])
    });
    cluster.node(1).create_volume("vol", 1);
    cluster.node(1).write("vol", "key", "kept");
    cluster.kill([1]);
    cluster.wipe(1);
    // It waits one and a half of these for them, which is enough however busy the machine.
    cluster.launch_with(1, &["--election-timeout", "10s"]);
    wait_for_reason(&cluster, 1, "master node replace 1");
    cluster.node(2).admin("/dataNode/replace?id=1");
    wait_until("it to rejoin", || cluster.node(1).is_ready());
    assert_eq!(cluster.node(1).read("vol", "key").unwrap(), "kept");
}

#[test]
fn a_volume_is_not_born_on_a_node_that_its_fellow_founders_have_never_met() {
    let mut cluster = Cluster::start(3);
    cluster.kill([3]);
    cluster.wait_for_status("the loss", |status| {
        status["Problems"].to_string().contains("is down") && status["Leader"] != 0
    });
    cluster.restart([4]);
    cluster.wait_for_status("the newcomer", |status| column(status, "State")[3] == "up");
    let node = cluster.node(1);
    node.admin("/admin/createVol?name=vol&owner=me&capacity=1&dpCount=1&replicaNum=4");
    assert_eq!(node.partitions("vol")[0]["Hosts"], json!([1, 2, 4].map(|id| cluster.address(id))));
    cluster.restart([3]);
    cluster.wait_for_status("the fourth replica", |status| {
        column(status, "Running") == json!([1, 1, 1, 1])
    });
}
