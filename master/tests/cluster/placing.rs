//! Partitions that are placed by hand, and changes whose leader is killed half-way.

use std::thread;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::harness::{Cluster, Load, OWNER_KEY, column, wait_for, wait_until};

fn hosts(cluster: &Cluster, nodes: &[u16]) -> Value {
    nodes.iter().sorted().map(|&id| cluster.address(id)).collect()
}

#[track_caller]
fn wait_for_hosts(cluster: &Cluster, partition: u64, nodes: &[u16]) -> Value {
    wait_for("the move", || {
        let found = cluster.node(nodes[0]).admin(&format!("/dataPartition/get?id={partition}"));
        (found["Hosts"] == hosts(cluster, nodes) && found["IsRecover"] == false).then_some(found)
    })
}

#[test]
fn a_partition_is_moved_grown_shrunk_and_led_by_hand_and_stays_so() {
    let mut cluster = Cluster::start(3);
    let node = cluster.node(1);
    node.create_volume("vol", 1);
    node.admin("/cluster/freeze?enable=true");
    node.assert_refuses("/admin/createVol?name=new&owner=me&capacity=1", 1, "frozen");
    cluster.restart([4]);
    cluster.wait_for_status("the newcomer", |status| column(status, "State")[3] == "up");
    let load = Load::start((1..=4).map(|id| cluster.node(id)).collect());
    let on = |route: &str, id: u16| format!("{route}?id=2&addr={}", cluster.address(id));
    node.assert_refuses(&on("/dataReplica/add", 2), 1, "has a replica of partition 2 already");
    node.assert_refuses(&on("/dataReplica/delete", 4), 1, "node 4 has no replica");
    node.assert_refuses(&on("/dataPartition/changeleader", 4), 1, "node 4 has no replica");
    node.assert_refuses(&on("/dataPartition/decommission", 7), 12, "no node has the address");

    node.admin(&on("/dataPartition/decommission", 1));
    wait_for_hosts(&cluster, 2, &[2, 3, 4]);
    node.admin(&on("/dataReplica/add", 1));
    wait_for_hosts(&cluster, 2, &[1, 2, 3, 4]);
    assert_eq!(node.admin("/dataPartition/diagnose")["ExcessReplicaDpIDs"], json!([2]));
    node.assert_refuses(&on("/dataPartition/decommission", 1), 23, "no other node");
    for (gone, left) in [(2, &[1, 3, 4][..]), (3, &[1, 4])] {
        node.admin(&on("/dataReplica/delete", gone));
        wait_for_hosts(&cluster, 2, left);
    }
    node.assert_refuses(&on("/dataReplica/delete", 4), 32, "must keep 2 replicas");
    for leader in [1, 4] {
        cluster.node(2).admin(&on("/dataPartition/changeleader", leader));
        let leads =
            || node.admin("/dataPartition/get?id=2")["LeaderAddr"] == cluster.address(leader);
        wait_until("the new leader", leads);
    }
    cluster.wait_for_status("the old replicas to go", |status| {
        column(status, "Running") == json!([1, 0, 0, 1])
    });

    node.admin(&format!("/vol/update?name=vol&authKey={OWNER_KEY}&unpin=true"));
    cluster.wait_for_status("a third replica", |status| {
        status["Healthy"] == true && status["Moving"] == 0
    });
    load.wait_for_more();
    load.finish().check(&cluster.nodes());
}

#[test]
fn a_replica_that_moved_away_while_its_node_was_down_is_dropped_when_that_returns() {
    let mut cluster = Cluster::start(3);
    let node = cluster.node(1);
    node.create_volume("vol", 1);
    node.write("vol", "key", "kept");
    node.admin("/cluster/freeze?enable=true");
    cluster.restart(4..=6);
    cluster.wait_for_status("the newcomers", |status| status["Healthy"] == true);
    cluster.stop(3);
    // In the end none of the nodes that it knows has a replica, so none tells it of its removal.
    for (from, to, then) in [(3, 4, [1, 2, 4]), (2, 5, [1, 4, 5]), (1, 6, [4, 5, 6])] {
        let (from, to) = (cluster.address(from), cluster.address(to));
        node.admin(&format!("/dataPartition/decommission?id=2&addr={from}&toAddr={to}"));
        wait_for_hosts(&cluster, 2, &then);
    }
    cluster.restart([3]);
    assert_eq!(cluster.node(3).read("vol", "key").unwrap(), "kept");
    wait_until("the replica to be dropped", || {
        cluster.process(3).output().contains("dropped replicas")
    });

    let (from, to) = (cluster.address(4), cluster.address(3));
    node.admin(&format!("/dataPartition/decommission?id=2&addr={from}&toAddr={to}"));
    wait_for_hosts(&cluster, 2, &[3, 5, 6]);
    wait_until("its new replica", || {
        cluster.node(3).read("vol", "key?consistency=stale").is_some()
    });
}

/// Sends a request to the metadata's leader, and kills that as soon as the change shows on another
/// node. A frozen node keeps the change from being finished before then.
fn kill_the_leader_during(cluster: &mut Cluster, frozen: u16, request: &str, shows: (&str, f64)) {
    let witness = (1..=5).filter(|&id| id != frozen).take(2).collect_tuple();
    let (leader, witness) = witness.unwrap();
    let (asked, witness) = (cluster.node(leader), cluster.node(witness));
    wait_until("it to lead", || asked.envelope("/master/changeleader")["code"] == 0);
    cluster.process(frozen).set_frozen(true);
    thread::scope(|scope| {
        scope.spawn(|| asked.try_send("GET", request, &[], &[]));
        wait_until("the change to show", || witness.metric(shows.0) == Some(shows.1));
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
        cluster
            .wait_for_status("health", |status| status["Healthy"] == true && status["Moving"] == 0)
    };

    let create = "/admin/createVol?name=new&owner=me&capacity=1&dpCount=300";
    kill_the_leader_during(&mut cluster, 5, create, ("master_volumes", 2.0));
    let node = cluster.node(2);
    wait_until("every partition to have a leader", || {
        node.admin("/admin/getVol?name=new")["RwDpCnt"] == 300
    });
    node.write("new", "key", "value");
    all_up(&mut cluster);

    let has = |partition: &Value, id| {
        partition["Hosts"].as_array().unwrap().contains(&json!(cluster.address(id)))
    };
    let chosen =
        node.partitions("vol").into_iter().find(|found| has(found, 1) && !has(found, 5)).unwrap();
    let after = (2..=5).filter(|&id| id == 5 || has(&chosen, id)).collect_vec();
    let (id, from, to) =
        (chosen["PartitionID"].as_u64().unwrap(), cluster.address(1), cluster.address(5));
    let relocate = format!("/dataPartition/decommission?id={id}&addr={from}&toAddr={to}");
    node.admin("/cluster/freeze?enable=true");
    kill_the_leader_during(&mut cluster, 5, &relocate, ("master_moving_partitions", 1.0));
    wait_for_hosts(&cluster, id, &after);
    all_up(&mut cluster);

    let delete = format!("/vol/delete?name=new&authKey={OWNER_KEY}");
    kill_the_leader_during(&mut cluster, 5, &delete, ("master_volumes", 1.0));
    node.assert_refuses("/admin/getVol?name=new", 7, "vol not exists");
    all_up(&mut cluster);
    cluster.wait_for_status("its replicas to go", |status| {
        column(status, "Running") == column(status, "Replicas")
    });

    // The allocator has gone on from where the dead leaders left it.
    node.admin("/cluster/freeze?enable=false");
    node.create_volume("new", 1);
    assert_eq!(node.partitions("new")[0]["PartitionID"], 2 + 5 + 300);
    assert_eq!(node.read("new", "key"), None);
    load.finish().check(&cluster.nodes());
}
