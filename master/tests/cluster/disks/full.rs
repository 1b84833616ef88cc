//! These tests fill the nodes' disks up, and then make room again.

use std::thread;
use std::time::Duration;

use super::*;
use crate::harness::{Disk, Load, Reply, assert_says};

fn try_write(node: &Client, key: &str, bytes: usize) -> Reply {
    node.send("PUT", &format!("/v1/volumes/vol/keys/{key}"), &[], &noise(key, bytes))
}

fn is_refused(reply: &Reply) -> bool {
    reply.status == 503 && reply.json()["error"] == "disk_full"
}

fn delete_all(node: &Client, keys: &[String]) {
    for key in keys {
        let status = node.key("DELETE", "vol", key, &[]).status;
        assert!(matches!(status, 200 | 404), "{status}");
        assert_eq!(node.read("vol", key), None);
    }
}

#[test]
#[ignore = "it needs root"]
fn when_something_else_fills_all_disks_reads_and_deletes_go_on() {
    const VALUE_BYTES: usize = 64 * KIB;
    let disks = [(); 3].map(|()| Disk::new(1024));
    let mut cluster = Cluster::start_on(3, (1..).zip(&disks), &[]);
    let (node, kept, deleted) = (cluster.node(1), keys("kept", 20), keys("deleted", 100));
    node.create_volume("vol", 3);
    write_all(&node, "vol", &[&kept[..], &deleted].concat(), VALUE_BYTES);

    let load = Load::start(cluster.nodes());
    load.wait_for_more();
    disks.iter().for_each(Disk::fill);
    (1..=3).for_each(|id| cluster.wait_for_log(id, "the disk is full"));
    let written = load.finish();
    for (node, key) in cluster.nodes().iter().cycle().zip(keys("refused", 9)) {
        let reply = wait_for("a refusal", || Some(try_write(node, &key, 1)).filter(is_refused));
        assert!(reply.headers.contains_key("retry-after"));
        assert_eq!(node.read("vol", &key), None);
    }
    delete_all(&node, &deleted);
    written.check(&cluster.nodes());
    assert_holds(&node, "vol", &kept, VALUE_BYTES);

    // A node that starts with no room at all says so, and waits.
    cluster.kill([3]);
    disks[2].fill();
    cluster.launch(3);
    cluster.node(3).wait_for_reason("is full");

    disks.iter().for_each(Disk::unfill);
    let later = keys("later", 9);
    write_all(&node, "vol", &later, VALUE_BYTES);
    assert_holds(&cluster.node(3), "vol", &[kept, later].concat(), VALUE_BYTES);
    cluster.wait_for_health();
}

#[test]
#[ignore = "it needs root"]
fn with_two_of_three_disks_full_writes_are_refused_and_deletes_go_on() {
    let disks = [(); 2].map(|()| Disk::new(1024));
    let mut cluster = Cluster::start_on(3, (2..).zip(&disks), &[]);
    let (node, deleted) = (cluster.node(1), keys("deleted", 10));
    node.create_volume("vol", 3);
    write_all(&node, "vol", &deleted, KIB);

    disks.iter().for_each(Disk::fill);
    (2..=3).for_each(|id| cluster.wait_for_log(id, "the disk is full"));
    let leads_all = || node.partitions("vol").iter().all(|it| it.leader_addr == node.address);
    wait_until("the node with room to lead", leads_all);
    // Together these values are more than the followers' disk reserves.
    for key in keys("refused", 40) {
        assert!(is_refused(&try_write(&node, &key, 2 * MIB)), "{key}");
    }
    delete_all(&node, &deleted);

    disks[0].unfill();
    write_all(&node, "vol", &keys("later", 9), KIB);
    assert_nothing_failed(&mut cluster);
}

#[test]
#[ignore = "it needs root"]
fn writes_that_have_filled_the_disk_resume_after_deletes() {
    let disk = Disk::new(512);
    let mut cluster = Cluster::start_on(1, [(1, &disk)], &[]);
    let node = cluster.node(1);
    node.create_volume("vol", 3);
    let is_written = |key: &String| {
        // The log gives some disk back in a lull, so it is full only if refusals outlast one.
        let mut refusals = 0;
        wait_for("a write or six refusals", || {
            let reply = try_write(&node, key, 2 * MIB);
            if reply.status == 200 {
                return Some(true);
            }
            assert!(matches!(reply.status, 503 | 504), "{}", reply.text());
            refusals += usize::from(is_refused(&reply));
            thread::sleep(Duration::from_secs(1));
            (refusals == 6).then_some(false)
        })
    };
    let written: Vec<_> = keys("key", 1000).into_iter().take_while(is_written).collect();
    assert_says(&cluster.log(1), "the disk is full");

    let (kept, deleted) = written.split_at(4);
    assert_holds(&node, "vol", kept, 2 * MIB);
    delete_all(&node, deleted);
    write_all(&node, "vol", &keys("later", 4), 2 * MIB);
    assert_holds(&node, "vol", kept, 2 * MIB);
    assert_nothing_failed(&mut cluster);
}

#[test]
#[ignore = "it needs root"]
fn one_node_with_a_full_disk_hands_its_partitions_over_and_catches_up_later() {
    let disk = Disk::new(1024);
    let mut cluster = Cluster::start_on(3, [(3, &disk)], &[]);
    cluster.node(1).create_volume("vol", 3);
    let leading = |cluster: &Cluster| cluster.node(3).metric("raftstore_partitions_leading");
    wait_until("it to lead", || leading(&cluster) >= Some(1.0));

    disk.fill();
    cluster.wait_for_log(3, "the disk is full");
    // These values are more than the node's disk reserve, so it has to stop following.
    let keys = keys("key", 40);
    write_all(&cluster.node(3), "vol", &keys, 2 * MIB);
    disk.unfill();
    assert_holds(&cluster.node(3), "vol", &keys, 2 * MIB);
    assert_nothing_failed(&mut cluster);
    cluster.wait_for_health();
}
