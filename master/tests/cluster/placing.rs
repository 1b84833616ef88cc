//! These tests place partitions by hand, and kill the metadata's leader half-way through a change.

use std::thread;

use itertools::Itertools;
use raftstore_api::cluster::NodeState::Up;
use raftstore_api::volumes::{self, PartitionRow, UpdateVolume};
use raftstore_api::{NoParameters, partitions};

use crate::harness::{
    Cluster, Load, OWNER_KEY, running_replicas, runs_its_replicas, states, volume_update,
    wait_until,
};

#[track_caller]
fn wait_for_hosts(cluster: &Cluster, partition: u64, nodes: &[u16]) {
    let hosts = nodes.iter().sorted().map(|&id| cluster.address(id)).collect_vec();
    wait_until("the move", || {
        let found = cluster.node(nodes[0]).partition(partition);
        found.hosts == hosts && !found.is_recover
    });
}

#[test]
fn a_partition_is_moved_grown_shrunk_and_led_by_hand_and_stays_so() {
    let mut cluster = Cluster::start(3);
    let node = cluster.node(1);
    node.create_volume("vol", 1);
    node.freeze_cluster(true);
    node.assert_refuses("/admin/createVol?name=new&owner=me&capacity=1", 1, "frozen");
    cluster.restart([4]);
    cluster.wait_for_status("the newcomer", |status| states(status).get(3) == Some(&Up));
    let load = Load::start((1..=4).map(|id| cluster.node(id)).collect());
    let on = |route: &str, id: u16| format!("{route}?id=2&addr={}", cluster.address(id));
    node.assert_refuses(&on("/dataReplica/add", 2), 1, "has a replica of partition 2 already");
    node.assert_refuses(&on("/dataReplica/delete", 4), 1, "node 4 has no replica");
    node.assert_refuses(&on("/dataPartition/changeleader", 4), 1, "node 4 has no replica");
    node.assert_refuses(&on("/dataPartition/decommission", 7), 12, "no node has the address");

    node.call(partitions::MOVE, cluster.replica_move(2, 1, None));
    wait_for_hosts(&cluster, 2, &[2, 3, 4]);
    node.call(partitions::ADD_REPLICA, cluster.replica(2, 1));
    wait_for_hosts(&cluster, 2, &[1, 2, 3, 4]);
    assert_eq!(node.call(partitions::DIAGNOSE, NoParameters {}).over_replicated, [2]);
    node.assert_refuses(&on("/dataPartition/decommission", 1), 23, "no other node");
    for (gone, left) in [(2, &[1, 3, 4][..]), (3, &[1, 4])] {
        node.call(partitions::REMOVE_REPLICA, cluster.replica(2, gone));
        wait_for_hosts(&cluster, 2, left);
    }
    node.assert_refuses(&on("/dataReplica/delete", 4), 32, "must keep 2 replicas");
    for leader in [1, 4] {
        cluster.node(2).call(partitions::CHANGE_LEADER, cluster.replica(2, leader));
        wait_until("the new leader", || node.partition(2).leader_addr == cluster.address(leader));
    }
    cluster.wait_for_status("the old replicas to go", |status| {
        running_replicas(status) == [1, 0, 0, 1].map(Some)
    });

    node.call(volumes::UPDATE, UpdateVolume { unpin: Some(true), ..volume_update("vol") });
    cluster.wait_for_rest();
    load.wait_for_more();
    load.finish().check(&cluster.nodes());
}

#[test]
fn a_replica_that_moved_away_while_its_node_was_down_is_dropped_when_that_returns() {
    let mut cluster = Cluster::start(3);
    let node = cluster.node(1);
    node.create_volume("vol", 1);
    node.write("vol", "key", "kept");
    node.freeze_cluster(true);
    cluster.restart(4..=6);
    cluster.wait_for_health();
    cluster.stop(3);
    // In the end no member that node 3 knows of has a replica, so none tells it of its removal.
    for (from, to, then) in [(3, 4, [1, 2, 4]), (2, 5, [1, 4, 5]), (1, 6, [4, 5, 6])] {
        node.call(partitions::MOVE, cluster.replica_move(2, from, Some(to)));
        wait_for_hosts(&cluster, 2, &then);
    }
    cluster.restart([3]);
    assert_eq!(cluster.node(3).read("vol", "key").unwrap(), "kept");
    cluster.wait_for_log(3, "dropped replicas");

    node.call(partitions::MOVE, cluster.replica_move(2, 4, Some(3)));
    wait_for_hosts(&cluster, 2, &[3, 5, 6]);
    cluster.node(3).wait_for_key("vol", "key");
}

/// Sends a request to the metadata's leader, and kills that as soon as the change shows on another
/// node. A frozen node keeps the change from being finished before then.
fn kill_the_leader_during(cluster: &mut Cluster, frozen: u16, request: &str, shows: (&str, f64)) {
    let witness = (1..=5).filter(|&id| id != frozen).take(2).collect_tuple();
    let (leader, witness) = witness.unwrap();
    let (asked, witness) = (cluster.node(leader), cluster.node(witness));
    asked.take_the_metadata_lead();
    cluster.process(frozen).set_frozen(true);
    thread::scope(|scope| {
        scope.spawn(|| asked.try_send("GET", request, &[], &[]));
        witness.wait_for_metric(shows.0, shows.1);
        cluster.kill([leader]);
    });
    cluster.process(frozen).set_frozen(false);
    assert_ne!(cluster.metadata_leader(), leader);
}

#[test]
fn a_creation_a_move_and_a_deletion_each_finish_though_the_metadata_leader_is_killed() {
    // A frozen node is heard for an election timeout, and the request must come within that.
    let mut cluster = Cluster::start_with(5, &["--election-timeout", "2s"]);
    cluster.node(1).create_volume("vol", 5);
    let load = Load::start(cluster.nodes());
    let all_up = |cluster: &mut Cluster| {
        cluster.restart([1]);
        load.wait_for_more();
        cluster.wait_for_rest();
    };

    let create = "/admin/createVol?name=new&owner=me&capacity=1&dpCount=300";
    kill_the_leader_during(&mut cluster, 5, create, ("master_volumes", 2.0));
    let node = cluster.node(2);
    wait_until("every partition to have a leader", || node.volume("new").rw_dp_cnt == 300);
    node.write("new", "key", "value");
    all_up(&mut cluster);

    let has = |partition: &PartitionRow, id| partition.hosts.contains(&cluster.address(id));
    let chosen =
        node.partitions("vol").into_iter().find(|found| has(found, 1) && !has(found, 5)).unwrap();
    let after = (2..=5).filter(|&id| id == 5 || has(&chosen, id)).collect_vec();
    let (id, from, to) = (chosen.id, cluster.address(1), cluster.address(5));
    let relocate = format!("/dataPartition/decommission?id={id}&addr={from}&toAddr={to}");
    node.freeze_cluster(true);
    kill_the_leader_during(&mut cluster, 5, &relocate, ("master_moving_partitions", 1.0));
    wait_for_hosts(&cluster, id, &after);
    all_up(&mut cluster);

    let delete = format!("/vol/delete?name=new&authKey={OWNER_KEY}");
    kill_the_leader_during(&mut cluster, 5, &delete, ("master_volumes", 1.0));
    node.assert_refuses("/admin/getVol?name=new", 7, "vol not exists");
    all_up(&mut cluster);
    cluster
        .wait_for_status("its replicas to go", |status| status.nodes.iter().all(runs_its_replicas));

    // Partition ids go on from where the killed leaders left them.
    node.freeze_cluster(false);
    node.create_volume("new", 1);
    assert_eq!(node.partitions("new")[0].id, 2 + 5 + 300);
    assert_eq!(node.read("new", "key"), None);
    load.finish().check(&cluster.nodes());
}
