//! These tests run the client commands against clusters of real processes.

use itertools::Itertools;
use serde_json::Value;

use crate::harness::{Cluster, assert_says, command, wait_for, wait_until};
use crate::samples::procedure;

/// Reduces white space to single spaces, so that a column's width does not matter.
fn squeezed(text: &str) -> String {
    text.split_whitespace().join(" ")
}

/// The nodes that hold a partition.
fn holders(cluster: &Cluster, partition: &Value) -> Vec<u16> {
    let hosts = partition["Hosts"].as_array().unwrap();
    (1..=4).filter(|&id| hosts.contains(&cluster.ports.address(id).into())).collect()
}

#[test]
fn volumes_and_users_are_made_changed_and_deleted() {
    let cluster = Cluster::start(1);
    let run = |words: &str| command(&cluster.ports.address(1), words);
    let user = run("user create alice --description A&B --json").json();
    assert_eq!((&user["user_id"], &user["description"]), (&"alice".into(), &"A&B".into()));
    let secret = user["secret_key"].as_str().unwrap();
    assert_says(&run("user info alice").text(), secret);
    assert!(!run("user list").text().contains(secret));

    run("volume create vol --owner alice --partitions 5 --capacity 2").text();
    run("volume create vol").assert_fails(1, "duplicate vol");
    run("volume create big --replicas 3").assert_fails(1, "replicas");
    run("volume expand vol 9").text();
    run("volume shrink vol 20").assert_fails(1, "capacity");
    run("volume shrink vol 4").text();
    run("volume update vol --description é+%").text();
    let info = squeezed(&run("volume info vol").text());
    for fact in ["Owner alice", "Description é+%", "of 4 GiB", "Partitions 5, of which 5 writable"]
    {
        assert_says(&info, fact);
    }
    assert_eq!(run("volume info vol --partitions").text().lines().count(), 1 + 5);

    run("user delete alice").assert_fails(1, "vol");
    run("volume delete vol").text();
    run("volume info vol").assert_fails(1, "vol not exists");
    run("user delete alice").text();
    assert_eq!(run("user list alice --json").json(), Value::Array(Vec::new()));
}

#[test]
fn a_volume_is_made_with_the_layout_and_engine_that_are_asked_for() {
    let cluster = Cluster::start(1);
    let run = |words: &str| command(&cluster.ports.address(1), words);
    run("volume create vol --layout range --split-keys g,p,t --engine memory").text();
    let info = squeezed(&run("volume info vol").text());
    assert_says(&info, "Layout range Engine memory");
    assert_says(&info, "Partitions 4,");
}

#[test]
fn a_leader_is_transferred_and_a_replica_is_moved() {
    let cluster = Cluster::start(4);
    let run = |words: &str| command(&cluster.ports.address(1), words);
    run("volume create vol --partitions 1").text();
    cluster.node(1).write("vol", "key", "kept");
    let before = holders(&cluster, &run("partition info 2 --json").json());
    let spare = (1..=4).find(|id| !before.contains(id)).unwrap();

    run(&format!("partition transfer 2 --to {spare}")).assert_fails(1, "replica");
    run("partition move 2 --from 9").assert_fails(1, "there is no node 9");
    run(&format!("partition move 2 --from {} --to {spare}", before[0])).text();
    let after = holders(&cluster, &run("partition info 2 --json").json());
    assert_eq!(after, (1..=4).filter(|&id| id != before[0]).collect_vec());

    let address = cluster.ports.address(spare);
    run(&format!("partition transfer 2 --to {address}")).text();
    let leads = format!("{address} default yes");
    wait_until("the new leader", || squeezed(&run("partition info 2").text()).contains(&leads));
    assert_says(&squeezed(&run("partition info 2").text()), "Pinned yes");
    run("volume update vol --unpin").text();
    assert_says(&squeezed(&run("partition info 2").text()), "Pinned no");
    assert_eq!(cluster.node(spare).read("vol", "key").unwrap(), "kept");
}

#[test]
fn a_node_is_removed_through_its_own_address() {
    let cluster = Cluster::start(4);
    let run = |id, words: &str| command(&cluster.ports.address(id), words);
    run(1, "volume create vol --partitions 8").text();
    cluster.node(1).write("vol", "key", "kept");
    assert_eq!(run(4, "node remove 4").text(), "removed node 4\n");

    let nodes = run(1, "node list --json").json();
    let nodes = nodes.as_array().unwrap().iter();
    let replicas =
        nodes.map(|node| (node["ID"].as_u64().unwrap(), node["Replicas"].as_u64().unwrap()));
    assert_eq!(replicas.collect_vec(), [(1, 8), (2, 8), (3, 8)]);
    assert_eq!(cluster.node(1).read("vol", "key").unwrap(), "kept");
    let [remove] = procedure("Removing a node");
    run(1, &remove).assert_fails(1, "volume vol needs 3 nodes");
    assert_eq!(run(1, "node keep 3").text(), "node 3 stays\n");
}

#[test]
fn status_names_a_wiped_node_and_replacing_it_waits_for_the_refill() {
    let mut cluster = Cluster::start(3);
    let addresses = [3, 1].map(|id| cluster.ports.address(id)).join(",");
    let run = |words: &str| command(&addresses, words);
    run("volume create vol --partitions 4").text();
    cluster.node(1).write("vol", "key", "kept");

    cluster.kill([3]);
    cluster.wipe(3);
    let status = wait_for("the node to be missed", || {
        let status = squeezed(&run("cluster status").stdout);
        let signs = ["default down", "short of replicas", "leader node"];
        signs.iter().all(|sign| status.contains(sign)).then_some(status)
    });
    assert_says(&status, "is NOT healthy. - ");
    assert_says(&status, "Further node failures it can bear 0");

    cluster.launch(3);
    let [replace] = procedure("A node's disk is lost");
    assert_says(&run(&replace).text(), "node 3 has rejoined and been refilled");
    // A quorum now needs the refilled node.
    cluster.kill([2]);
    assert_eq!(cluster.node(3).read("vol", "key").unwrap(), "kept");
}
