//! These tests run the commands for a stopped node: `recover` after a lost quorum, and `wal`.

use std::fs;

use raftstore_api::cluster::NodeState::{Expected, Up};

use crate::data::Volume;
use crate::harness::{
    Cluster, assert_says, column, command, file_hashes, offline, states, votes, wait_until,
};
use crate::samples::procedure;

#[test]
fn one_survivor_of_three_serves_what_it_has_repeats_no_number_and_grows_back() {
    let mut cluster = Cluster::start(3);
    let volume = Volume::create(&cluster.node(1), "vol", "dpCount=3");
    let keys = ["a", "b", "c", "d", "e", "f"];
    keys.iter().for_each(|key| _ = cluster.node(1).write("vol", key, key));
    keys.iter().for_each(|key| cluster.node(1).wait_for_key("vol", key));
    cluster.stop(1);
    // The others go on without node 1, which never hears of these changes.
    let other = volume.through(&cluster.node(2));
    let version = cluster.node(2).write("vol", "a", "lost");
    let (token, id) = (other.lock_for_a_day("lock", "ann"), other.next_id("ids"));
    cluster.node(2).freeze_cluster(true);
    cluster.kill([2, 3]);

    let folder = cluster.data_folder(1);
    let before = file_hashes(&folder);
    offline(&folder, "recover --lost 2,3").assert_fails(2, "--accept-data-loss");
    offline(&folder, "recover --lost 1,2 --accept-data-loss").assert_fails(1, "folder of node 1");
    offline(&folder, "recover --lost 2,9 --accept-data-loss").assert_fails(1, "knows no node 9");
    assert_says(&offline(&folder, "recover --lost 2 --dry-run").text(), "Every partition");
    let [dry_run, recover] =
        procedure("Most nodes are lost for good").map(|it| it.replace(" --data-dir one", ""));
    assert_says(&offline(&folder, &dry_run).text(), "lost writes: 1-4\n");
    assert_eq!(file_hashes(&folder), before);
    for _ in 0..2 {
        let done = offline(&folder, &recover).text();
        assert_says(&done, "lost writes: 1-4\n");
    }

    cluster.restart([1]);
    keys.iter().for_each(|key| assert_eq!(cluster.node(1).read("vol", key).unwrap(), *key));
    assert!(cluster.node(1).write("vol", "a", "a") > version);
    assert!(volume.lock_for_a_day("lock", "bob") > token);
    assert!(volume.next_id("ids") > id);
    cluster.wait_for_status("the loss to be recorded", |status| {
        states(status) == [Up, Expected, Expected]
    });

    cluster.launch(2);
    cluster.node(2).wait_for_reason("removed from its cluster, or replaced");
    cluster.kill([2]);
    [2, 3].into_iter().for_each(|node| cluster.wipe(node));
    cluster.restart([2, 3]);
    cluster.wait_for_status("three of everything", |status| {
        status.healthy
            && votes(status) == [true; 3]
            && column(status, |node| node.replicas) == [3; 3]
    });
    cluster.kill([1]);
    keys.iter().for_each(|key| assert_eq!(cluster.node(2).read("vol", key).unwrap(), *key));
}

#[test]
fn two_survivors_of_five_serve_every_partition_that_either_has() {
    let mut cluster = Cluster::start(5);
    Volume::create(&cluster.node(1), "wide", "dpCount=10&replicaNum=4");
    Volume::create(&cluster.node(1), "thin", "dpCount=5&replicaNum=1");
    let keys = (0..40).map(|key| key.to_string());
    keys.clone().for_each(|key| _ = cluster.node(1).write("wide", &key, &key));
    for (key, node) in itertools::iproduct!(keys.clone(), [1, 2]) {
        cluster.node(node).wait_for_key("wide", &key);
    }
    cluster.kill(1..=5);
    for node in [1, 2] {
        offline(&cluster.data_folder(node), "recover --lost 3,4,5 --accept-data-loss").text();
    }

    cluster.restart([1, 2]);
    keys.for_each(|key| assert_eq!(cluster.node(2).read("wide", &key), Some(key)));
    cluster.wait_for_log(1, "volume=thin partitions=3");
    let address = cluster.address(1);
    command(&address, "volume delete thin").text();
    command(&address, "volume update wide --replicas 2").text();
    (3..=5).for_each(|node| _ = command(&address, &format!("node remove {node}")).text());
    cluster.wait_for_health();
}

#[test]
fn a_survivor_that_missed_a_move_does_not_revive_the_partition_as_it_was() {
    let mut cluster = Cluster::start(4);
    cluster.node(1).create_volume("vol", 1);
    cluster.node(1).write("vol", "key", "old");
    let hosts = cluster.node(1).partitions("vol").remove(0).hosts;
    let is_host = |node: &u16| hosts.contains(&cluster.address(*node));
    let (hosts, spare): (Vec<_>, Vec<_>) = (1..=4).partition(is_host);
    let (stale, lost, heir) = (hosts[0], [hosts[1], hosts[2]], spare[0]);
    cluster.stop(stale);
    command(&cluster.address(heir), &format!("partition move 2 --from {stale} --to {heir}")).text();
    cluster.node(heir).write("vol", "key", "new");
    wait_until("the heir to have it", || {
        cluster.node(heir).read("vol", "key?consistency=stale").unwrap() == "new"
    });
    cluster.kill([heir, lost[0], lost[1]]);

    for node in [stale, heir] {
        let words = format!("recover --lost {},{} --accept-data-loss", lost[0], lost[1]);
        assert_says(&offline(&cluster.data_folder(node), &words).text(), "lost writes: 1-2\n");
    }
    cluster.restart([stale, heir]);
    for node in [stale, heir] {
        assert_eq!(cluster.node(node).read("vol", "key").unwrap(), "new");
    }
}

#[test]
fn the_log_is_shown_and_checked_only_on_a_stopped_node_and_is_not_changed() {
    let mut cluster = Cluster::start(1);
    Volume::create(&cluster.node(1), "vol", "dpCount=1&engine=memory");
    cluster.node(1).write("vol", "key", "red\x1b[31m");
    let folder = cluster.data_folder(1);
    offline(&folder, "wal verify").assert_fails(1, "locked by another process");
    offline(&folder.join("nowhere"), "wal dump").assert_fails(1, "is not the data folder");
    cluster.kill([1]);

    let before = file_hashes(&folder);
    let replicas = offline(&folder, "wal dump").text();
    let first_column = replicas.lines().map(|line| line.split(' ').next().unwrap());
    assert_eq!(first_column.collect::<Vec<_>>(), ["PARTITION", "1", "2"]);
    let entries = offline(&folder, "wal dump --partition 2").text();
    assert!(entries.contains("\tcommand\t") && !entries.contains("red"), "{entries}");
    assert_says(&offline(&folder, "wal dump --partition 2 --data").text(), "red\\x1b[31m");
    offline(&folder, "wal dump --partition 3").assert_fails(1, "no replica of partition 3");
    assert_says(&offline(&folder, "wal verify").text(), "all 2 replicas are whole");
    assert_eq!(file_hashes(&folder), before);

    let control = folder.join("raft/wal/control");
    let mut bytes = fs::read(&control).unwrap();
    bytes[8] = 9;
    fs::write(&control, bytes).unwrap();
    offline(&folder, "wal verify").assert_fails(1, "control has format version 9");
}
