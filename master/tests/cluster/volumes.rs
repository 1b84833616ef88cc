//! These tests change volumes, fill them up and measure them.

use raftstore_api::nodes;
use raftstore_api::volumes::{self, Search, UpdateVolume};

use crate::harness::{
    Client, Cluster, Load, OWNER_KEY, node_number, running_replicas, volume_update, wait_until,
    which_volume,
};

fn change(route: &str, parameters: &str) -> String {
    format!("/vol/{route}?name=vol&authKey={OWNER_KEY}&{parameters}")
}

fn wait_for_use(node: &Client, bytes: u64) {
    wait_until("the volume's size", || node.used_bytes("vol") == Some(bytes));
}

#[test]
fn a_volume_is_updated_and_its_replica_count_changed_under_writes() {
    let cluster = Cluster::start(3);
    let node = cluster.node(1);
    node.create_volume("vol", 6);
    node.admin(&change("expand", "capacity=9"));
    cluster.node(2).admin(&change("shrink", "capacity=5"));
    cluster.node(3).admin(&change("update", "description=new&replicaNum=0&zoneName="));
    node.assert_refuses(&change("expand", "capacity=5"), 2, "more than the present 5 GiB");
    node.assert_refuses(&change("shrink", "capacity=5"), 2, "less than the present 5 GiB");
    node.assert_refuses(&change("update", "replicaNum=4&capacity=7"), 26, "the cluster has 3");
    node.assert_refuses("/vol/update?name=vol&authKey=wrong&capacity=7", 34, "authKey");
    let volume = node.volume("vol");
    assert_eq!(
        (volume.capacity, volume.description.as_str(), volume.dp_replica_num),
        (5, "new", 3)
    );

    let load = Load::start(cluster.nodes());
    for replicas in [1, 3] {
        load.wait_for_more();
        let update = UpdateVolume { replica_num: Some(replicas), ..volume_update("vol") };
        node.call(volumes::UPDATE, update);
        cluster.wait_for_status("the new count", |status| {
            status.moving == 0 && running_replicas(status) == [Some(2 * u32::from(replicas)); 3]
        });
    }
    load.finish().check(&cluster.nodes());
}

#[test]
fn usage_counts_keys_and_values_once_and_is_right_after_a_leader_change_and_a_restart() {
    let mut cluster = Cluster::start(3);
    let node = cluster.node(1);
    node.create_volume("vol", 4);
    (0..10).for_each(|key| _ = node.write("vol", &format!("k{key}"), [0; 98]));
    wait_for_use(&node, 1000);
    node.write("vol", "k0", [0; 48]);
    node.key("DELETE", "vol", "k1", &[]);
    wait_for_use(&node, 850);

    cluster.kill([cluster.metadata_leader()]);
    let survivor = cluster.node(cluster.running()[0]);
    wait_until("the new leader's figure", || {
        survivor.call(volumes::LIST, Search::default())[0].used_size == Some(850)
    });
    cluster.running().into_iter().for_each(|id| cluster.stop(id));
    cluster.restart(1..=3);
    wait_for_use(&node, 850);
    let size = |id| node.partition(id).replicas.first()?.used_size;
    wait_until("the partitions' sizes", || (2..6).map(size).sum::<Option<u64>>() == Some(850));
    let disk = node.call(nodes::GET, node_number(2).into());
    let system = rustix::fs::statvfs(cluster.data_folder(2)).unwrap();
    assert_eq!(disk.total_weight, Some(system.f_blocks * system.f_frsize));
}

#[test]
#[ignore = "it writes a gibibyte"]
fn a_full_volume_refuses_more_until_it_is_expanded_or_has_room_again() {
    let cluster = Cluster::start(1);
    let (node, value) = (cluster.node(1), vec![7; 4 << 20]);
    node.create_volume("vol", 4);
    let keyed = |id, key: &str| {
        node.send("PUT", &format!("/v1/volumes/vol/keys/{key}"), &[("Idempotency-Key", id)], b"")
    };
    let post = |rest: &str| {
        let lease = r#"{"owner": "me", "ttl_ms": 3600000}"#;
        let body = if rest.starts_with("locks/") { lease } else { "" };
        node.send("POST", &format!("/v1/volumes/vol/{rest}"), &[], body.as_bytes()).status
    };
    let first = keyed("applied", "early").version();
    assert_eq!(post("locks/held"), 200);
    (0..256).for_each(|key| _ = node.write("vol", &key.to_string(), &value));
    let wait_for_status = |status| {
        wait_until("a small write", || node.key("PUT", "vol", "small", b"v").status == status)
    };
    wait_until("the volume to be full", || {
        node.call(volumes::PARTITIONS, which_volume("vol")).vol_read_only
    });
    node.key("PUT", "vol", "more", b"v").assert_error(507, "volume_full", "capacity");
    assert_eq!(node.key("GET", "vol", "0", &[]).body, value);
    assert_eq!(keyed("applied", "early").version(), first);
    assert_eq!(
        ["applied", "refused", "refused"].map(|id| keyed(id, "late").status),
        [422, 507, 507]
    );
    assert_eq!(["locks/held", "locks/new", "sequences/new"].map(post), [200, 507, 507]);

    assert_eq!(node.key("DELETE", "vol", "0", &[]).status, 200);
    wait_for_status(200);
    node.write("vol", "0", &value);
    wait_for_status(507);
    node.admin(&change("expand", "capacity=2"));
    wait_for_status(200);
    keyed("refused", "late").assert_error(507, "volume_full", "was first used");
    assert_eq!(["refused", "new"].map(|id| keyed(id, "later").status), [422, 200]);
    node.assert_refuses(&change("shrink", "capacity=1"), 2, "bytes in use");
}
