//! These tests show what `master serve` refuses at a start, and what it remembers from its first.

mod hosts;

use std::fs;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use raftstore_api::{NoParameters, cluster};

use crate::harness::{
    Client, Cluster, Ports, Process, assert_says, file_hashes, file_with, wait_for, wait_until,
};

#[track_caller]
fn assert_refused(id: &str, listen: &str, folder: &Path, flags: &[&str], cause: &str) {
    let arguments =
        ["serve", "--id", id, "--listen", listen, "--data-dir", folder.to_str().unwrap()];
    Process::start(arguments.iter().chain(flags)).assert_exits(1, cause);
}

#[test]
fn a_port_in_use_or_a_bad_flag_is_named_and_no_folder_is_made() {
    let (ports, parent) = (Ports::reserve(), tempfile::tempdir().unwrap());
    let (folder, secrets) = (parent.path().join("data"), parent.path().join("secrets"));
    let [tcp, udp, free] = [1, 2, 3].map(|id| ports.address(id));
    // A child that another test is starting holds a copy of the probes' sockets for a moment.
    let _taken =
        wait_for("the ports", || TcpListener::bind(&tcp).ok().zip(UdpSocket::bind(&udp).ok()));
    fs::write(&secrets, "short\n").unwrap();

    assert_refused(
        "1",
        &tcp,
        &folder,
        &[],
        &format!("cannot listen on TCP {tcp}: Address already in use"),
    );
    assert_refused(
        "1",
        &udp,
        &folder,
        &[],
        &format!("cannot listen on UDP {udp}: Address already in use"),
    );
    // The port is taken on loopback, so even a node that failed to refuse could not listen.
    assert_refused(
        "1",
        &format!("0.0.0.0:{}", ports.of(1)),
        &folder,
        &[],
        "pass --secret-file and --token-file",
    );
    assert_refused("1", "no-port", &folder, &[], "is not a usable host:port");
    assert_refused(
        "1",
        &free,
        &folder,
        &["--peers", &format!("2:{free}")],
        "--peers does not list this node",
    );
    assert_refused("1", &free, &folder, &["--heartbeat", "2s"], "must be from four heartbeats");
    assert_refused(
        "1",
        &free,
        &folder,
        &["--secret-file", secrets.to_str().unwrap()],
        "a secret is under 16 bytes",
    );
    assert!(!folder.exists());
}

#[test]
fn a_folder_that_is_locked_or_another_nodes_is_named_and_left_alone() {
    let mut cluster = Cluster::start(1);
    let (folder, spare) = (cluster.data_folder(1), cluster.ports.address(2));
    cluster.node(1).create_volume("vol", 2);
    cluster.node(1).write("vol", "key", "kept");
    assert_refused("1", &spare, &folder, &[], "is locked by another process");
    cluster.stop(1);

    let before = file_hashes(&folder);
    assert_refused("2", &spare, &folder, &[], "belongs to node 1, not to node 2");
    assert_refused(
        "1",
        &spare,
        &folder,
        &["--cluster-name", "other"],
        "belongs to cluster \"raftstore\"",
    );
    assert_eq!(file_hashes(&folder), before);

    let (store, elsewhere) = (folder.join("store"), cluster.data_folder(2));
    fs::rename(&store, &elsewhere).unwrap();
    assert_refused("1", &spare, &folder, &[], "store is missing");
    let mut other = Cluster::start(1);
    other.stop(1);
    fs::rename(other.data_folder(1).join("store"), &store).unwrap();
    let before = file_hashes(&store);
    assert_refused("1", &spare, &folder, &[], "belongs to another data folder");
    assert_eq!(file_hashes(&store), before);
    fs::remove_dir_all(&store).unwrap();
    fs::rename(&elsewhere, &store).unwrap();
    cluster.restart([1]);
    assert_eq!(cluster.node(1).read("vol", "key").unwrap(), "kept");
}

#[test]
fn a_node_restarted_without_peers_rejoins_its_cluster() {
    let secrets = file_with("the first of two secrets\nthe second of two secrets\n");
    let mut cluster = Cluster::start_with(2, &["--secret-file", secrets.path().to_str().unwrap()]);
    cluster.kill([2]);
    cluster.launch_with(2, &[]);
    cluster.node(2).wait_until_ready();
    cluster.node(2).create_volume("vol", 1);
    let volume = cluster.node(1).volume("vol");
    assert_eq!((volume.fewest_replicas, volume.dp_replica_num), (Some(1), 3));
    assert_eq!(cluster.node(1).partitions("vol")[0].replica_num, 1);
}

#[test]
fn a_node_says_that_a_longer_list_of_peers_adds_no_node() {
    let mut cluster = Cluster::start(1);
    assert!(!cluster.log(1).contains("--peers"));
    cluster.kill([1]);
    let peers = format!("1:{},2:{}", cluster.address(1), cluster.address(2));
    cluster.launch_with(1, &["--peers", &peers]);
    cluster.wait_for_log(1, "adds or removes none");
}

#[test]
fn founders_with_different_lists_refuse_each_other_and_say_so() {
    let mut cluster = Cluster::start(2);
    cluster.kill([1, 2]);
    let peers = [1, 2, 3].map(|id| format!("{id}:{}", cluster.ports.address(id)));
    for id in [1, 2] {
        cluster.wipe(id);
        cluster.launch_with(id, &["--peers", &peers[..=usize::from(id)].join(",")]);
    }
    for id in [1, 2] {
        wait_until("the node to name both lists", || {
            let reason = cluster.node(id).get("/readyz").text();
            reason.contains("by nodes 1, 2\"") && reason.contains("by nodes 1, 2, 3\"")
        });
    }
}

#[test]
fn a_node_whose_replica_does_not_open_is_not_ready_and_says_why() {
    let mut cluster = Cluster::start_with(1, &["--compact-after", "65536"]);
    cluster.node(1).create_volume("vol", 1);
    for _ in 0..5 {
        cluster.node(1).write("vol", "key", vec![0; 100_000]);
    }
    cluster.stop(1);
    cluster.empty_store(1);

    cluster.launch(1);
    cluster.node(1).wait_for_reason("such as that of partition 2");
    assert!(!cluster.node(1).is_ready());
}

#[test]
fn a_node_starts_from_a_cubefs_config_and_names_the_keys_that_it_does_not_use() {
    let (ports, folder) = (Ports::reserve(), tempfile::tempdir().unwrap());
    let config = serde_json::json!({
        "role": "master", "clusterName": "cubefs01", "id": "1", "listen": ports.of(1).to_string(),
        "peers": format!("1:{}", ports.address(1)), "walDir": folder.path().join("wal"),
        "storeDir": folder.path().join("store"), "prof": "17020", "retainLogs": "20000",
    });
    let file = folder.path().join("master.json");
    fs::write(&file, config.to_string()).unwrap();
    let process = Process::start(["serve", "--stop-with-stdin", "-c", file.to_str().unwrap()]);
    let node = Client::new(ports.address(1));
    node.wait_until_ready();
    assert_eq!(node.call(cluster::GET, NoParameters {}).name, "cubefs01");
    assert_says(&process.output(), r#"keys that are not used: ["prof", "retainLogs"]"#);

    fs::write(&file, r#"{"data_dri": "typo"}"#).unwrap();
    Process::start(["serve", "-c", file.to_str().unwrap()])
        .assert_exits(2, "is not a setting (the nearest is --data-dir)");
}

#[test]
fn a_node_does_not_sync_the_machines_other_disks() {
    let (ports, folder) = (Ports::reserve(), tempfile::tempdir().unwrap());
    let [sync, trace, data] = ["sync", "sync.ran", "data"].map(|name| folder.path().join(name));
    fs::write(&sync, "#!/bin/sh\n: >\"$0.ran\"\n").unwrap();
    fs::set_permissions(&sync, fs::Permissions::from_mode(0o755)).unwrap();
    let (mut master, address) = (Command::new(env!("CARGO_BIN_EXE_master")), ports.address(1));
    master.env("PATH", folder.path()).args(["serve", "--id", "1", "--listen", &address]);
    let _node = Process::spawn(master, [Path::new("--data-dir"), &data]);
    Client::new(address).wait_until_ready();
    assert!(!trace.exists());
}
