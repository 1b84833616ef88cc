//! In these tests nodes join, move, leave, die and are replaced, while the cluster takes writes.

use itertools::Itertools;
use raftstore_api::cluster::NodeState::{Down, Expected, Up};
use raftstore_api::cluster::{self, ClusterStatus};
use raftstore_api::nodes::{self, AddNode, WhichNode};
use raftstore_api::raft::{self, Voter, WhoseStatus};
use raftstore_api::{NoParameters, partitions};

use crate::harness::{
    Cluster, Load, assert_says, column, ids, node_number, running_replicas, states, votes,
    wait_until,
};

fn voters(status: &ClusterStatus) -> usize {
    status.nodes.iter().filter(|node| node.voter).count()
}

/// Waits until exactly these nodes are up, an odd number of them vote, and each runs and leads its
/// share of `vol`.
#[track_caller]
fn wait_until_even(cluster: &Cluster, nodes: &[u16], partitions: u32) {
    let (replicas, leaders) =
        (3 * partitions / nodes.len() as u32, partitions / nodes.len() as u32);
    cluster.wait_for_status("an even cluster", |status| {
        let mut up = status.clone();
        up.nodes.retain(|node| node.state == Up);
        ids(&up) == nodes
            && voters(&up) == (nodes.len() - 1) | 1
            && up.nodes.iter().all(|node| {
                (node.replicas as u32, node.running, node.leaders)
                    == (replicas, Some(replicas), Some(leaders))
            })
            && status.moving == 0
    });
    let addresses = nodes.iter().map(|&id| cluster.address(id)).collect_vec();
    for partition in cluster.node(nodes[0]).partitions("vol") {
        let hosts = &partition.hosts;
        assert!(hosts.len() == 3 && hosts.iter().all(|it| addresses.contains(it)), "{partition:?}");
    }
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
    let addr = Some(cluster.address(drained).parse().unwrap());
    cluster.node(staying[0]).call(nodes::REMOVE, WhichNode { addr, id: None });
    cluster.node(drained).wait_for_reason("has been removed from its cluster");
    cluster.stop(drained);
    wait_until_even(&cluster, &staying, 60);
    load.wait_for_more();

    let [wiped, dead, ..] = staying[..] else { unreachable!() };
    let left = staying.iter().copied().filter(|&id| id != dead).collect_vec();
    cluster.kill([dead]);
    wait_until_even(&cluster, &left, 60);
    let status = cluster.wait_for_status("the repair", |status| status.under_replicated == 0);
    assert_eq!(status.failures_tolerated, 1);
    assert_says(
        &status.problems.join("\n"),
        &format!("node {dead} at {} is lost", cluster.address(dead)),
    );
    load.wait_for_more();

    cluster.kill([wiped]);
    cluster.wipe(wiped);
    cluster.launch(wiped);
    cluster.node(wiped).wait_for_reason(&format!("master node replace {wiped}"));
    cluster.node(left[1]).replace_node(wiped);
    cluster.node(wiped).wait_until_ready();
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
        running_replicas(status) == [Some(12); 6] && voters(status) == 5 && status.moving == 0
    });
    assert_eq!((status.survives_zone_loss, status.failures_tolerated), (true, 1));

    let first = (cluster.metadata_leader() - 1) % 3 + 1;
    cluster.kill([first, first + 3]);
    let survivors = cluster.running_nodes();
    for volume in ["vol", "later"] {
        (0..200).for_each(|key| _ = survivors[key % 4].write(volume, &format!("after{key}"), "v"));
        assert_eq!(survivors[0].volume(volume).rw_dp_cnt, 12);
    }
    survivors[1].freeze_cluster(false);
    load.wait_for_more();
    load.finish().check(&survivors);
}

#[test]
fn a_restarted_node_is_marked_down_once_and_gets_its_leaderships_back() {
    let mut cluster = Cluster::start(3);
    cluster.node(1).create_volume("vol", 9);
    cluster.stop(3);
    let status = cluster.wait_for_status("the node to be down", |status| {
        states(status) == [Up, Up, Down] && status.under_replicated != 0
    });
    assert_eq!((status.failures_tolerated, status.under_replicated, status.healthy), (0, 9, false));
    let node = cluster.node(2);
    wait_until("the commit", || !node.call(cluster::GET, NoParameters {}).data_nodes[2].is_active);
    let inactive = node.call(partitions::DIAGNOSE, NoParameters {}).inactive_data_nodes;
    assert_eq!(inactive, [cluster.address(3).parse().unwrap()]);

    cluster.restart([3]);
    wait_until_even(&cluster, &[1, 2, 3], 9);
    // Reports go on arriving, and none of them reaches the log.
    let reported =
        || node.call(nodes::GET, node_number(3).into()).report_time.unwrap()[..19].to_owned();
    let position = || {
        let status = node.call(raft::STATUS, WhoseStatus { local: None });
        (status.term, status.index)
    };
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

    let addresses = [1, 5, 6].map(|port| cluster.ports.address(port));
    cluster.wait_for_status("the new addresses", |status| {
        column(status, |node| node.addr.to_string()) == addresses && status.healthy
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
    for (id, is_replaced) in [(4, false), (3, true)] {
        cluster.wait_for_health();
        cluster.kill([id]);
        if is_replaced {
            node.replace_node(id)
        } else {
            node.remove_node(id)
        }
        cluster.wait_for_status("it to be gone", |status| {
            status.moving == 0 && ids(status) == [1, 2, 3]
        });
        cluster.launch(id);
        cluster.node(id).wait_for_reason("removed from its cluster, or replaced");
        cluster.stop(id);
    }

    let voting = votes(&node.status());
    assert_eq!(voting, [true, true, false], "two go on voting while the third is expected");

    // A removed node's id is free for an empty folder.
    cluster.wipe(4);
    cluster.restart([4]);
    cluster.wait_for_status("the repair", |status| {
        running_replicas(status) == [Some(4), Some(4), None, Some(4)]
    });
    assert_eq!(cluster.node(4).read("vol", "key").unwrap(), "kept");
}

#[test]
fn a_change_of_nodes_that_cannot_be_made_is_refused_with_the_reason_and_changes_nothing() {
    let mut cluster = Cluster::start(3);
    let node = cluster.node(1);
    node.create_volume("vol", 3);
    node.assert_refuses("/dataNode/decommission?id=2", 25, "volume vol needs 3 nodes");
    node.assert_refuses("/dataNode/decommission?id=9", 12, "no node 9");
    node.assert_refuses("/dataNode/decommission", 2, "give either it or id");
    node.assert_refuses("/dataNode/replace?id=2", 25, "is running");
    node.create_volume_with_replicas("single", 3, 1);

    cluster.kill([3]);
    cluster.wait_for_status("the loss", |status| status.without_quorum == 1 && status.leader != 0);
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
    cluster.node(4).wait_for_reason("its cluster is named \"raftstore\"");
    cluster.give_port_of(5, 3);
    cluster.launch(5);
    cluster.node(5).wait_for_reason("is the address of node 3");
    assert_eq!(states(&node.status()), [Up, Up, Down]);
}

#[test]
fn a_lone_node_grows_and_its_votes_and_leader_can_be_chosen() {
    let mut cluster = Cluster::start(1);
    let node = cluster.node(1);
    node.assert_refuses("/dataNode/decommission?id=1", 25, "no other live node");
    let second = AddNode {
        addr: cluster.address(2).parse().unwrap(),
        zone_name: Some("b".parse().unwrap()),
    };
    let add = || node.call(nodes::ADD, second.clone()).get();
    assert_eq!([add(), add()], [2, 2]);
    assert_eq!(states(&node.status()), [Up, Expected]);
    cluster.restart([2, 3]);
    cluster.wait_for_three_voters();

    cluster.node(3).take_the_metadata_lead();
    let status = node.call(raft::STATUS, WhoseStatus { local: None });
    assert_eq!((status.node.get(), status.state.as_str()), (3, "StateLeader"));
    let third = Voter { id: node_number(3), addr: cluster.address(3).parse().unwrap() };
    node.call(raft::REMOVE_VOTER, third.clone());
    assert_eq!(votes(&node.status()), [true, false, false]);
    node.call(raft::ADD_VOTER, third);
    assert_eq!(votes(&node.status()), [true, true, true]);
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
    let status = cluster.wait_for_health();
    assert_eq!(column(&status, |node| node.replicas), [8, 0]);
    assert_eq!(votes(&status), [true, false]);
    assert_says(&status.warnings.join("\n"), "fewer than 3 nodes cannot bear a failure");
    cluster.kill([2]);
    keys().for_each(|(volume, key)| _ = node.write(volume, &key, "kept"));

    cluster.restart([2]);
    node.create_volume_with_replicas("single", 1, 1);
    cluster.restart([3]);
    let status = cluster.wait_for_status("three replicas", |status| {
        status.healthy && status.moving == 0 && voters(status) == 3
    });
    assert_eq!(node.partitions("single")[0].hosts.len(), 1);
    assert_eq!((status.failures_tolerated, node.metric(FRAGILE)), (0, Some(1.0)));
    assert_says(&status.warnings.join("\n"), "volume single cannot bear a failure");
    node.delete_volume("single");
    cluster.wait_for_status("a cluster that can bear a failure", |status| {
        status.failures_tolerated == 1 && status.warnings.is_empty()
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
    cluster.wait_for_health();
    cluster.node(2).remove_node(1);
    cluster.node(1).wait_for_reason("has been removed from its cluster");
    cluster.stop(1);
    assert_eq!(cluster.node(2).read("vol", "key").unwrap(), "kept");
}

#[test]
fn a_lone_founder_that_has_lost_its_disk_is_found_by_those_who_joined_it() {
    let mut cluster = Cluster::start(1);
    cluster.restart([2, 3]);
    cluster.wait_for_three_voters();
    cluster.node(1).create_volume("vol", 1);
    cluster.node(1).write("vol", "key", "kept");
    cluster.kill([1]);
    cluster.wipe(1);
    // An empty founder waits one and a half election timeouts to be contacted by former members.
    // With this timeout, that is enough however busy the machine is.
    cluster.launch_with(1, &["--election-timeout", "10s"]);
    cluster.node(1).wait_for_reason("master node replace 1");
    cluster.node(2).replace_node(1);
    cluster.node(1).wait_until_ready();
    assert_eq!(cluster.node(1).read("vol", "key").unwrap(), "kept");
}

#[test]
fn the_initial_placement_leaves_out_a_node_that_the_other_founders_have_never_met() {
    let mut cluster = Cluster::start(3);
    cluster.kill([3]);
    cluster.wait_for_status("the loss", |status| {
        status.problems.join("\n").contains("is down") && status.leader != 0
    });
    cluster.restart([4]);
    cluster.wait_for_status("the newcomer", |status| states(status).get(3) == Some(&Up));
    let node = cluster.node(1);
    node.create_volume_with_replicas("vol", 1, 4);
    assert_eq!(node.partitions("vol")[0].hosts, [1, 2, 4].map(|id| cluster.address(id)));
    cluster.restart([3]);
    cluster
        .wait_for_status("the fourth replica", |status| running_replicas(status) == [Some(1); 4]);
}
