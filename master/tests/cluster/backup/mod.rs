//! These tests run `master backup` and `master restore`.

mod access;
mod interruptions;
mod numbers;
mod pipes;
mod relay;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use raftstore_api::data::Lock;
use raftstore_api::users::{self, NewUser};
use raftstore_api::volumes::{self, Search};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::data::{Volume, put};
use crate::harness::{Client, Cluster, TOKEN, assert_says, command, credential, new_user, offline};

const SHAPES: [(&str, &str); 4] = [
    ("hash-disk", "dpCount=40&description=a%20note"),
    ("hash-memory", "dpCount=5&engine=memory&replicaNum=1"),
    ("range-disk", "layout=range&splitKeys=k3,k6,zz"),
    ("range-memory", "layout=range&splitKeys=k5&engine=memory&replicaNum=2"),
];

/// A folder, and the path of a file in it.
fn scratch() -> (TempDir, String) {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("backup").display().to_string();
    (folder, file)
}

fn contents(node: &Client, volume: &str) -> Value {
    Volume::named(node, volume).scan("")
}

/// Takes a new version, a new lock token and a new sequence id from a volume.
fn take_numbers(node: &Client, name: &str) -> [u64; 3] {
    let volume = Volume::named(node, name);
    let token = volume.lock_for_a_day("brief", "bob");
    assert_eq!(volume.send("DELETE", "locks/brief?owner=bob", &[], &[]).status, 200);
    [node.write(name, "k1", "later"), token, volume.next_id("ids")]
}

#[track_caller]
fn assert_jumped(before: [u64; 3], after: [u64; 3]) {
    assert!(before.iter().max() < after.iter().min(), "{before:?}, and then {after:?}");
}

#[test]
fn every_kind_of_volume_comes_back_in_a_smaller_cluster_and_its_numbers_jump() {
    let (source, (_folder, file)) = (Cluster::start(4), scratch());
    let from = source.node(4);
    command(&from.address, "user create alice --description owns-nothing").text();
    let originals = SHAPES.map(|(name, settings)| {
        let volume = Volume::create(&from, name, settings);
        volume.fill((0..100).map(|key| put(&format!("k{key}"), "é".repeat(key * key))));
        from.key("DELETE", name, "k7", &[]);
        take_numbers(&from, name);
        (volume.lock_for_a_day("held", "ann"), contents(&from, name))
    });
    let report = command(&from.address, &format!("backup --out {file} --json")).json();
    let metadata = fs::metadata(&file).unwrap();
    assert_eq!(metadata.permissions().mode() & 0o777, 0o600);
    let expected = json!({
        "users": 2, "volumes": 4, "keys": 396, "locks": 4, "sequences": 4, "bytes": metadata.len(), "notes": []
    });
    assert_eq!(report, expected);
    let given_out = SHAPES.map(|(name, _)| take_numbers(&from, name));

    let mut target = Cluster::start(2);
    let restore = format!("restore --from {file}");
    let said = command(&target.address(1), &restore).text();
    assert_says(&said, "2 users, 4 volumes, 396 keys, 4 locks, 4 sequences");
    assert_says(&said, "volume hash-disk has 1 replicas and had 3");
    target.kill(1..=2);
    target.restart(1..=2);
    let to = target.node(2);
    for user in ["alice", "me"] {
        let info = |node: &Client| command(&node.address, &format!("user info {user}")).text();
        assert_eq!(info(&to), info(&from));
    }
    for (((name, _), (token, keys)), before) in SHAPES.into_iter().zip(&originals).zip(given_out) {
        let settings = |node: &Client| {
            let it = node.volume(name);
            let shape = (it.dp_cnt, it.dp_replica_num, it.layout, it.split_keys, it.engine);
            (it.owner, it.description, it.capacity, shape)
        };
        assert_eq!(settings(&to), settings(&from), "{name}");
        assert!(contents(&to, name) == *keys, "{name}");
        let lock: Lock = Volume::named(&to, name).send("GET", "locks/held", &[], &[]).parse();
        assert_eq!((lock.owner.as_str(), lock.token), ("ann", *token));
        assert_jumped(before, take_numbers(&to, name));
    }

    let (name, only) = ("hash-disk", format!("{restore} --volume hash-disk"));
    let first = take_numbers(&to, name);
    to.delete_volume(name);
    command(&to.address, &restore).assert_fails(1, "volume hash-memory exists");
    to.assert_refuses("/admin/getVol?name=hash-disk", 7, "");
    command(&to.address, &only).text();
    assert!(contents(&to, name) == originals[0].1);
    let second = take_numbers(&to, name);
    assert_jumped(first, second);

    // The source knows nothing of those two restores, unless the operator or a backup tells it.
    from.delete_volume(name);
    command(&from.address, &format!("{only} --past {}", second[0])).text();
    let third = take_numbers(&from, name);
    assert_jumped(second.map(|number| number | ((1 << 45) - 1)), third);
    command(&from.address, &format!("backup --out {file} --volume {name}")).text();
    to.delete_volume(name);
    assert_says(&command(&to.address, &restore).text(), "1 users, 1 volumes, 99 keys");
    assert_jumped(third, take_numbers(&to, name));
}

#[test]
fn numbers_jump_past_those_of_a_recovery_of_which_the_records_show_nothing() {
    let (mut cluster, (_folder, file)) = (Cluster::start(3), scratch());
    Volume::create(&cluster.node(1), "vol", "dpCount=1&replicaNum=2");
    command(&cluster.address(1), &format!("backup --out {file}-before")).text();
    // The partition loses its quorum, and the metadata group does not.
    let lost = cluster.leader_of("vol");
    let survivors = (1..=3).filter(|&node| node != lost);
    cluster.kill(1..=3);
    for node in survivors.clone() {
        let recover = format!("recover --lost {lost} --accept-data-loss");
        offline(&cluster.data_folder(node), &recover).text();
    }
    cluster.restart(survivors);
    let node = cluster.node(cluster.running()[0]);
    command(&node.address, &format!("backup --out {file}-after")).text();
    let given_out = take_numbers(&node, "vol");
    node.delete_volume("vol");

    let fresh = Cluster::start(1);
    for (node, when) in [(node, "before"), (fresh.node(1), "after")] {
        command(&node.address, &format!("restore --from {file}-{when}")).text();
        assert_jumped(given_out, take_numbers(&node, "vol"));
    }
}

#[test]
fn a_restore_that_cannot_be_finished_is_refused_before_anything_changes() {
    let (cluster, (_folder, file)) = (Cluster::start(1), scratch());
    let node = cluster.node(1);
    let run = |words: &str| command(&node.address, words);
    node.create_volume("vol", 3);
    node.write("vol", "key", "value");
    let access_key = node.user("me").access_key;
    run(&format!("backup --out {file} --volume none")).assert_fails(1, "there is no volume none");
    run(&format!("backup --out {file}/in/nowhere")).assert_fails(1, "cannot write");
    run(&format!("backup --out {file}")).text();
    node.delete_volume("vol");
    node.delete_user("me");

    let (whole, restore) = (fs::read(&file).unwrap(), format!("restore --from {file}"));
    let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 2], &whole[at + 1..]].concat();
    for (bytes, cause) in [
        (flipped(whole.len() - 1), "its checksum is wrong"),
        (whole[..whole.len() - 14].to_vec(), "cut short"),
        (flipped(16), "the backup has format version 0, and this release reads versions 1 to 2"),
        (Vec::new(), "it is not a backup"),
    ] {
        fs::write(&file, bytes).unwrap();
        run(&restore).assert_fails(1, cause);
        run(&format!("{restore} --check")).assert_fails(1, cause);
    }
    fs::write(&file, whole).unwrap();
    assert_says(&run(&format!("{restore} --check")).text(), "1 volumes, 1 keys");
    run(&format!("{restore} --volume none")).assert_fails(1, "it has no volume none");
    run(&format!("{restore} --past 9007199254740991")).assert_fails(1, "no numbers left");
    node.freeze_cluster(true);
    run(&restore).assert_fails(1, "frozen");
    node.freeze_cluster(false);
    node.call(users::CREATE, NewUser { ak: Some(access_key.to_string()), ..new_user("other") });
    run(&restore).assert_fails(1, "user other has the access key that user me has");
    node.delete_user("other");
    assert!(node.call(volumes::LIST, Search::default()).is_empty());
    assert!(node.call(users::LIST, Search::default()).is_empty());

    run("user create me").text();
    assert_says(&run(&restore).text(), "user me exists, and keeps keys that are not the backup's");
    assert_eq!(node.read("vol", "key").unwrap(), "value");
}

#[test]
fn only_an_operators_token_takes_a_backup() {
    let (folder, file) = scratch();
    let [tokens, keys] = ["tokens", "keys"].map(|it| folder.path().join(it).display().to_string());
    fs::write(&tokens, TOKEN).unwrap();
    let cluster = Cluster::start_with(1, &["--token-file", &tokens, "--public-reads"]);
    let run = |words: String| command(&cluster.address(1), &words);
    let user = run(format!("user create me --json --token-file {tokens}")).parse();
    fs::write(&keys, credential(&user)).unwrap();

    run(format!("backup --out {file}")).assert_fails(1, "Bearer");
    run(format!("backup --out {file} --token-file {keys}")).assert_fails(1, "only the data routes");
    assert_says(&run(format!("backup --out {file} --token-file {tokens}")).text(), "1 users");
}
