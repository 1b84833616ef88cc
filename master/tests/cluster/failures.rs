//! In these tests nodes are killed, stay away, or lose their disks.

use std::fs;

use itertools::Itertools;
use raftstore_api::raft::{self, WhoseStatus};
use raftstore_api::{NoParameters, cluster};

use crate::harness::{Cluster, Load, assert_says, wait_for, wait_until};

#[test]
fn every_acknowledged_write_survives_killing_the_leader_and_then_all_nodes() {
    // So little log is kept that the store, too, must have what is read back.
    let mut cluster = Cluster::start_with(3, &["--compact-after", "4096"]);
    cluster.node(1).create_volume("vol", 6);
    let load = Load::start(cluster.nodes());
    load.wait_for_more();
    let leader = cluster.leader_of("vol");
    cluster.kill([leader]);
    load.wait_for_more();
    cluster.restart([leader]);
    load.wait_for_more();
    cluster.kill(1..=3);
    let written = load.finish();

    cluster.restart(1..=3);
    written.check(&cluster.nodes());
}

/// Whether any table of a node's store holds these bytes.
fn store_holds(cluster: &Cluster, node: u16, bytes: &[u8]) -> bool {
    let tables = fs::read_dir(cluster.data_folder(node).join("store/volumes/tables")).unwrap();
    let mut tables = tables.filter_map(|table| fs::read(table.ok()?.path()).ok());
    tables.any(|table| table.windows(bytes.len()).any(|found| found == bytes))
}

#[test]
fn a_node_that_was_down_catches_up_through_snapshots_and_drops_a_deleted_volume() {
    let mut doomed = vec![0; 2 << 20];
    fastrand::fill(&mut doomed);
    let mut cluster = Cluster::start_with(3, &["--compact-after", "1024"]);
    let node = cluster.node(1);
    node.create_volume("vol", 1);
    node.create_volume("doomed", 5);
    node.write("doomed", "large", &doomed);
    node.write("doomed", "key", "value");
    node.write("vol", "removed", "old");
    cluster.node(3).wait_for_key("vol", "removed");
    cluster.node(3).wait_for_key("doomed", "key");
    cluster.node(3).wait_for_key("doomed", "large");
    cluster.stop(3);
    assert!(store_holds(&cluster, 3, &doomed[..32]));

    node.delete_volume("doomed");
    assert_eq!(node.key("DELETE", "vol", "removed", &[]).status, 200);
    let value = "v".repeat(40_000);
    let mut rounds = 0;
    // Compaction runs behind the writes, so they go on until the node has needed both snapshots.
    wait_until("both machines to be restored", || {
        for number in 0..20 {
            node.write("vol", &format!("{rounds}-{number}"), &value);
            node.describe_volume("vol", &value[..1000]);
        }
        node.create_volume(&format!("new{rounds}"), 1);
        rounds += 1;
        cluster.restart([3]);
        let returned = cluster.node(3);
        returned.wait_for_key("vol", &format!("{}-19", rounds - 1));
        let restored = |labels| {
            returned.metric(&format!("master_snapshots_restored_total{{{labels}}}")) > Some(0.0)
        };
        if rounds == 1 {
            cluster.wait_for_log(3, "erased the data");
        }
        let is_done =
            restored(r#"machine="keys",engine="disk""#) && restored(r#"machine="metadata""#);
        if !is_done {
            cluster.stop(3);
        }
        is_done
    });
    // The node runs replicas of the metadata group, of `vol`, and of each new volume.
    cluster.node(3).wait_for_metric("raftstore_partitions", f64::from(2 + rounds));

    wait_until("the deleted volume to leave the disk", || !store_holds(&cluster, 3, &doomed[..32]));

    // Alone, the node has only what it has stored.
    cluster.kill(1..=3);

    cluster.launch(3);
    let alone = cluster.node(3);
    for (round, number) in (0..rounds).cartesian_product(0..19) {
        assert_eq!(
            alone.read("vol", &format!("{round}-{number}?consistency=stale")).as_ref(),
            Some(&value)
        );
    }
    assert_eq!(alone.read("vol", "removed?consistency=stale"), None);
    assert_eq!(alone.read("new0", "key?consistency=stale"), None);
    assert_eq!(alone.metric("master_volumes"), Some(f64::from(1 + rounds)));
}

#[test]
fn data_is_served_while_the_metadata_group_has_no_quorum_even_after_a_restart() {
    let mut cluster = Cluster::start(3);
    cluster.node(1).create_volume_with_replicas("single", 1, 1);
    cluster.node(1).create_volume("triple", 1);
    let survivor = cluster.leader_of("single");
    cluster.node(survivor).volume("triple");
    cluster.node(survivor).write("triple", "key", "before");
    cluster.node(survivor).wait_for_metric("raftstore_partitions", 3.0);
    cluster.kill(1..=3);
    cluster.launch(survivor);

    let node = cluster.node(survivor);
    node.write("single", "key", "value");
    assert_eq!(node.read("single", "key").unwrap(), "value");
    // On a busy machine the time may run out before the node can tell that it has done nothing.
    let put = || node.send("PUT", "/v1/volumes/triple/keys/other?timeout_ms=1000", &[], b"after");
    let refused = wait_for("a refusal", || Some(put()).filter(|reply| reply.status != 504));
    refused.assert_error(503, "no_leader", "no leader");
    assert_eq!(refused.headers["retry-after"], "1");
    node.get("/v1/volumes/unknown/keys/key?timeout_ms=100").assert_error(
        503,
        "no_leader",
        "does not know the volume",
    );
    assert_says(&node.get("/readyz").text(), "the metadata group has no leader");
    let view = node.call(cluster::GET, NoParameters {});
    assert_eq!(view.leader_addr, "");
    assert_eq!(view.data_nodes.iter().filter(|node| node.is_active).count(), 1);

    cluster.restart((1..=3).filter(|&id| id != survivor));
    assert_eq!(node.read("triple", "key").unwrap(), "before");
}

#[test]
fn a_wiped_node_stays_up_never_votes_and_says_why() {
    let mut cluster = Cluster::start(3);
    cluster.node(1).create_volume("vol", 3);
    cluster.node(1).write("vol", "key", "kept");
    cluster.kill([2, 3]);
    cluster.wipe(3);
    cluster.launch(3);
    let (first, wiped) = (cluster.node(1), cluster.node(3));
    let unready = wait_for("the reason", || {
        Some(wiped.get("/readyz")).filter(|reply| reply.text().contains("another data folder"))
    });
    assert_eq!(unready.status, 503);
    assert_says(&unready.text(), "master node replace 3");

    // If the wiped node voted, nodes 1 and 3 would be a quorum.
    wait_until("node 1 to lose its leader", || {
        first.call(raft::STATUS, WhoseStatus { local: None }).leader == 0
    });
    assert_eq!(first.get("/v1/volumes/vol/keys/key?timeout_ms=3000").status, 503);
    wiped.get("/v1/volumes/vol/keys/key").assert_error(503, "no_leader", "another data folder");

    cluster.restart([2]);
    assert_eq!(first.read("vol", "key").unwrap(), "kept");
    assert_eq!((wiped.get("/healthz").status, wiped.is_ready()), (200, false));
    cluster.stop(3);
}
