//! These tests show how a node treats its host's other users, home folder, network and file system,
//! and how Kubernetes restarts it.

use super::*;
use crate::harness::command;

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

fn open_up(path: &Path) {
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn new_and_existing_folders_are_closed_to_other_users_but_one_that_is_shared_stays_open() {
    let shared = tempfile::tempdir().unwrap();
    fs::create_dir(shared.path().join("another service")).unwrap();
    open_up(shared.path());
    let mut cluster = Cluster::start_with(1, &["--store-dir", shared.path().to_str().unwrap()]);
    let data = cluster.data_folder(1);
    let folders = [data.join("raft"), data, shared.path().join("store")];
    assert_eq!(folders.each_ref().map(|folder| mode(folder)), [0o700; 3]);

    cluster.stop(1);
    folders.iter().for_each(|folder| open_up(folder));
    cluster.restart([1]);
    assert_eq!(folders.each_ref().map(|folder| mode(folder)), [0o700; 3]);
    assert_eq!(mode(shared.path()), 0o755);
}

#[test]
fn a_tilde_is_the_home_folder_unless_a_folder_of_that_name_holds_the_path() {
    let (ports, [home, work]) = (Ports::reserve(), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    let address = ports.address(1);
    let settings = format!("id = 1\nlisten = {address:?}\ndata_dir = '~/raft'");
    fs::write(home.path().join("m.toml"), settings).unwrap();
    let start = |words: &str| {
        let mut master = Command::new(env!("CARGO_BIN_EXE_master"));
        master.current_dir(&work).env("HOME", home.path()).env("MASTER_CONFIG", "~/m.toml");
        Process::spawn(master, words.split(' '))
    };
    let mut node = start("serve");
    Client::new(address).wait_until_ready();
    assert_eq!(node.terminate(), Some(0));
    assert!(home.path().join("raft/node").exists());
    assert_eq!(start("wal verify --data-dir=~/raft").exit_code(), Some(0));

    fs::create_dir_all(work.path().join("~/raft")).unwrap();
    for (words, cause) in
        [("serve", "there is also ./~/raft"), ("serve --data-dir=~me/raft", "only ~/ stands for")]
    {
        start(words).assert_exits(2, cause);
    }
}

#[test]
#[ignore = "it needs root and IPv6"]
fn the_images_address_takes_both_ip_versions_whatever_the_systems_default_is() {
    let host = include_str!("../../../../deploy/Dockerfile").split("MASTER_LISTEN=").nth(1);
    let host = host.unwrap().split(":17010").next().unwrap();
    let (folder, master) = (tempfile::tempdir().unwrap(), env!("CARGO_BIN_EXE_master"));
    // The nodes have a network and process ids of their own, and end with the script.
    // They share the mounts, because a copy of those would keep other tests' disks in use.
    let script = r#"
        ip link set lo up && echo 1 >/proc/sys/net/ipv6/bindv6only
        head -c 24 /dev/urandom | base64 >key
        for id in 1 2; do
            "$0" serve --id $id --listen "$1:1701$id" --data-dir $id \
                --secret-file key --token-file key --public-reads \
                --peers '1:[::1]:17011,2:127.0.0.1:17012' &
        done
        for node in '[::1]:17011' 127.0.0.1:17012; do
            curl -gfs --noproxy '*' --retry 50 --retry-delay 1 --retry-all-errors -o /dev/null $node/readyz
            curl -gfs --noproxy '*' $node/admin/getIp
        done"#;
    let mut unshare = Command::new("unshare");
    unshare.current_dir(&folder).args(["--net", "--pid", "--kill-child"]);
    let mut run = Process::spawn(unshare, ["sh", "-ec", script, master, host]);
    assert_eq!(run.exit_code(), Some(0));
    assert_says(&run.output(), r#""Ip":"::1""#);
    assert_says(&run.output(), r#""Ip":"127.0.0.1""#);
    assert_says(&run.output(), "cross the network in the clear");
}

#[test]
#[ignore = "it needs strace"]
fn a_file_system_without_fallocate_keeps_a_nodes_data() {
    let mut cluster = Cluster::unstarted(1, &[]);
    let refusal = "--inject=fallocate:error=EOPNOTSUPP";
    cluster.run_under(1, &["strace", "-Df", "-o", "/dev/null", "--trace=fallocate", refusal]);
    cluster.restart([1]);
    cluster.node(1).create_volume("vol", 1);
    cluster.node(1).write("vol", "key", "kept");
    // A clean stop copies the journal into segments, which are allocated too.
    cluster.stop(1);
    cluster.restart([1]);
    assert_eq!(cluster.node(1).read("vol", "key").unwrap(), "kept");
    cluster.process(1).assert_nothing_failed(1);
}

#[test]
fn the_restart_of_a_statefulset_deletes_no_pod_while_another_is_down() {
    const MANIFEST: &str = include_str!("../../../../deploy/kubernetes/raftstore.yaml");
    assert_says(MANIFEST, "updateStrategy: {type: OnDelete}");
    let (mut cluster, folder) = (Cluster::start(3), tempfile::tempdir().unwrap());
    cluster.node(1).create_volume("vol", 3);
    // The stand-in asks node 2 in place of the pod, and only notes what it is to delete.
    let (kubectl, deleted) = (folder.path().join("kubectl"), folder.path().join("kubectl.deleted"));
    let stand_in = r#"#!/bin/sh
        case $1 in
            get) echo 3 ;;
            exec) shift 4; exec "$PROGRAM" "$@" ;;
            delete) echo "$3" >>"$0.deleted" ;;
        esac"#;
    fs::write(&kubectl, stand_in).and_then(|()| fs::write(&deleted, "")).unwrap();
    open_up(&kubectl);
    let address = cluster.address(2);
    let restart = |timeout| {
        let mut script =
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/kubernetes/restart"));
        script.env("PATH", format!("{}:/usr/bin:/bin", folder.path().display()));
        script.env("PROGRAM", env!("CARGO_BIN_EXE_master")).env("MASTER_ADDR", &address);
        (Process::spawn(script, [timeout]).exit_code(), fs::read_to_string(&deleted).unwrap())
    };

    cluster.kill([1]);
    wait_until("the loss to be noticed", || {
        command(&address, "node safe-to-stop 3").stderr.contains("is not safe to stop")
    });
    assert_eq!(restart("1s"), (Some(1), String::new()));
    cluster.restart([1]);
    assert_eq!(restart("1m"), (Some(0), "raftstore-2\nraftstore-1\nraftstore-0\n".to_owned()));
}
