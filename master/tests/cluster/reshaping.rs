//! These tests split and merge partitions, by hand and by the cluster's own choice.

use itertools::Itertools;
use raftstore_api::partitions::{self, VolumeRanges};
use serde_json::{Value, json};

use crate::data::{Volume, put};
use crate::harness::{
    Client, Cluster, Load, TOKEN, assert_says, command, file_with, offline, wait_for, wait_until,
    which_volume,
};

fn ranges(node: &Client, name: &str) -> VolumeRanges {
    node.call(partitions::RANGES, which_volume(name))
}

pub(crate) fn ids(node: &Client, name: &str) -> Vec<u64> {
    ranges(node, name).ranges.iter().map(|it| it.id).collect()
}

/// Runs `partition split` or `merge` until it is not refused or called off, as it may be by a move or an election.
#[track_caller]
pub(crate) fn reshape(node: &Client, words: &str) -> String {
    wait_for(words, || {
        let outcome = command(&node.address, &format!("partition {words}"));
        let is_passing = ["try again", "a leader changed", "that are up"]
            .iter()
            .any(|it| outcome.stderr.contains(it));
        (!is_passing).then(|| outcome.text())
    })
}

fn key(number: usize) -> String {
    format!("k{number:04}")
}

/// Sends requests of each kind with the same idempotency keys, and returns the answers.
fn send_once(volume: &Volume) -> Vec<Value> {
    let add = |key: &str| json!({ "op": "increment", "key": key });
    let range = json!({ "op": "delete_range", "start": key(150), "end": key(250) });
    let requests = [
        ("sequences/z-ids", json!({})),
        ("batch", json!({ "ops": [add("a"), range, put(&key(200), "again"), add("z")] })),
        ("batch", json!({ "atomic": true, "ops": [add("b"), add("y"), add("m")] })),
        (
            "batch",
            json!({ "atomic": true, "ops": [add("c"), { "op": "check", "key": "x", "if_version": 1 }] }),
        ),
    ];
    let send = |(number, (route, body)): (usize, (&str, Value))| {
        let body = if route == "batch" { body.to_string() } else { String::new() };
        volume
            .send("POST", route, &[("Idempotency-Key", &number.to_string())], body.as_bytes())
            .json()
    };
    requests.into_iter().enumerate().map(send).collect()
}

#[test]
fn keys_locks_sequences_and_first_answers_are_whole_after_splits_merges_and_a_restore() {
    let cluster = Cluster::start(4);
    let check = |name: &str, settings: &str| {
        let node = cluster.node(1);
        let volume = Volume::create(&node, name, &format!("dpCount=1&{settings}"));
        volume.fill((0..400).map(|number| put(&key(number), vec![number as u8; number * 50])));
        let (token, answers) = (volume.lock_for_a_day("z-lock", "ann"), send_once(&volume));
        assert_eq!(answers[1]["results"][1]["deleted"], 100);
        let contents = |volume: &Volume| json!(volume.items(""));
        let (before, first, other) =
            (contents(&volume), ids(&node, name)[0], volume.through(&cluster.node(4)));
        let assert_is_whole = || {
            assert_eq!(
                (other.lock_for_a_day("z-lock", "ann"), send_once(&other)),
                (token, answers.clone())
            );
            assert!(contents(&other) == before);
            let reuse = other.send("PUT", "keys/zz", &[("Idempotency-Key", "1")], b"");
            reuse.assert_error(422, "idempotency_key_reused", "");
        };

        assert_says(&reshape(&node, &format!("split {first}")), "has the upper part");
        reshape(&node, &format!("split {first}"));
        // A partition's bytes are counted only when its store next flushes.
        let parts = wait_for("each part to report its bytes", || {
            let parts = ranges(&node, name).ranges;
            assert_eq!(parts.len(), 3);
            parts.iter().all(|it| it.used_size > Some(300_000)).then_some(parts)
        });
        assert_is_whole();

        let file = cluster.data_folder(1).with_file_name(name).display().to_string();
        command(&node.address, &format!("backup --out {file} --volume {name}")).text();
        command(&node.address, &format!("restore --from {file} --volume {name} --as {name}-copy"))
            .text();
        assert!(contents(&Volume::named(&node, &format!("{name}-copy"))) == before);
        let starts =
            |name: &str| ranges(&node, name).ranges.into_iter().map(|it| it.start).collect_vec();
        assert_eq!(starts(&format!("{name}-copy")), starts(name));

        reshape(&node, &format!("merge {}", parts[1].id));
        assert_is_whole();
        reshape(&node, &format!("merge {first}"));
        assert_is_whole();
        assert_eq!((ids(&node, name), other.next_id("z-ids")), (vec![first], 2));
    };
    check("hashed", "engine=disk");
    check("ranged", "layout=range&engine=memory");
}

#[test]
fn an_operator_is_told_why_a_partition_cannot_be_split_or_merged() {
    let mut cluster = Cluster::start(1);
    let node = cluster.node(1);
    Volume::create(&node, "vol", "layout=range&splitKeys=m");
    node.assert_refuses("/dataPartition/split?id=2", 1, "no key at which");
    node.assert_refuses("/dataPartition/split?id=2&key=x", 2, "must lie within partition 2");
    node.assert_refuses("/dataPartition/split?id=3&key=m", 2, "not at its start");
    node.assert_refuses("/dataPartition/merge?id=3", 1, "its volume's last");
    node.assert_refuses("/dataPartition/create?name=vol&count=3", 2, "only 2 partitions");
    node.assert_refuses(
        "/admin/createVol?name=other&owner=me&capacity=1&splitBytes=9",
        2,
        "splitBytes",
    );
    node.admin("/dataPartition/split?id=2&key=hidden");
    node.assert_refuses("/dataPartition/merge?id=2", 1, "being split or merged");
    wait_until("the split", || ids(&node, "vol").len() == 3);
    assert_eq!(node.volume("vol").split_keys.unwrap(), ["hidden", "m"]);

    let tokens = file_with(TOKEN);
    cluster.kill([1]);
    cluster.set_flags(&["--token-file", tokens.path().to_str().unwrap(), "--public-reads"]);
    cluster.restart([1]);
    assert_eq!(node.volume("vol").split_keys, None, "these may be parts of users' keys");
    node.get("/dataPartition/list?name=vol").assert_error(401, "unauthorized", "Bearer");
}

#[test]
fn a_volume_splits_as_it_grows_and_merges_when_it_is_emptied() {
    let cluster = Cluster::start_with(1, &["--heartbeat", "50ms", "--election-timeout", "250ms"]);
    let node = cluster.node(1);
    let volume = Volume::create(&node, "vol", "layout=range&splitBytes=100000");
    let fixed = Volume::create(&node, "fixed", "dpCount=1&splitBytes=0");
    for volume in [&volume, &fixed] {
        volume.fill((0..250).map(|number| put(&key(number), [0; 1000])));
    }
    let at_rest = |is_wanted: fn(u64) -> bool| {
        let now = ranges(&node, "vol");
        now.hand_overs.is_empty() && now.ranges.iter().all(|it| it.used_size.is_some_and(is_wanted))
    };
    wait_until("splits", || at_rest(|bytes| (1..100_000).contains(&bytes)));
    assert!(ids(&node, "vol").len() <= 4 && ids(&node, "fixed").len() == 1);
    assert_eq!(
        (volume.items("values=false").len(), node.used_bytes("vol")),
        (250, Some(250 * 1005))
    );

    volume.batch([json!({ "op": "delete_range", "start": key(1) })]);
    wait_until("merges", || at_rest(|bytes| bytes == 1005));
    wait_until("the merged replicas to go", || node.status().nodes[0].running == Some(2));
}

#[test]
fn no_write_is_lost_when_every_node_is_killed_during_hand_overs() {
    let mut cluster = Cluster::start(3);
    let volume = Volume::create(&cluster.node(1), "vol", "dpCount=2");
    (0..8).for_each(|round| volume.fill((0..500).map(|at| put(&key(round * 500 + at), [7; 1000]))));
    let load = Load::start(cluster.nodes());
    for (round, pause_ms) in [0, 150, 400, 900].into_iter().enumerate() {
        let route = ["create?name=vol&count=1", "merge?id=2"][round % 2];
        wait_until(route, || {
            cluster.node(1).envelope(&format!("/dataPartition/{route}"))["code"] == 0
        });
        std::thread::sleep(std::time::Duration::from_millis(pause_ms));
        cluster.kill(1..=3);
        cluster.restart(1..=3);
        wait_until("it to be settled", || ranges(&cluster.node(1), "vol").hand_overs.is_empty());
        if ids(&cluster.node(1), "vol").len() == 1 {
            reshape(&cluster.node(1), "split 2");
        }
    }
    load.wait_for_more();
    load.finish().check(&cluster.nodes());
    assert_eq!(volume.items("prefix=k&values=false").len(), 4000);
    cluster.wait_for_health();
    command(&cluster.address(1), "volume verify vol").text();
}

#[test]
fn a_survivor_that_missed_the_end_of_a_split_serves_every_key_once() {
    let mut cluster = Cluster::start(3);
    let volume = Volume::create(&cluster.node(1), "vol", "layout=range");
    volume.fill((0..100).map(|number| put(&key(number), "old")));
    reshape(&cluster.node(1), &format!("split 2 --at {}", key(70)));
    (0..100).for_each(|number| cluster.node(1).wait_for_key("vol", &key(number)));
    cluster.node(1).admin(&format!("/dataPartition/split?id=2&key={}", key(30)));
    cluster.kill([1]);
    wait_until("the others to go on", || ranges(&cluster.node(2), "vol").hand_overs.is_empty());
    let version = cluster.node(2).write("vol", &key(50), "lost");
    cluster.kill([2, 3]);

    offline(&cluster.data_folder(1), "recover --lost 2,3 --accept-data-loss").text();
    cluster.restart([1]);
    assert_eq!(volume.items("").len(), 100);
    assert!(cluster.node(1).write("vol", &key(50), "new") > version);
    assert!(ranges(&cluster.node(1), "vol").hand_overs.is_empty());
    reshape(&cluster.node(1), "merge 2");
    assert_eq!(volume.items("").len(), 100);
}

#[test]
fn a_split_that_has_begun_is_served_to_its_end_without_the_metadata_group() {
    let mut cluster = Cluster::start(3);
    let volume = Volume::create(&cluster.node(1), "vol", "layout=range&replicaNum=1");
    (0..12).for_each(|number| _ = cluster.node(1).write("vol", &key(number), vec![0; 4 << 20]));
    let own = cluster.leader_of("vol");
    let (node, others) = (cluster.node(own), (1..=3).filter(|&id| id != own).collect_vec());
    // With a replica on each of the others, the next is founded on this node too.
    node.create_volume_with_replicas("ballast", 2, 1);
    node.admin(&format!("/dataPartition/split?id=2&key={}", key(1)));
    let taker = ranges(&node, "vol").hand_overs[0].to;
    assert_eq!(node.partition(taker).hosts, [cluster.address(own)]);
    cluster.kill(others.clone());

    let volume = volume.through(&node);
    cluster.wait_for_log(own, "its route is not committed");
    node.write("vol", &key(5), "later");
    assert_eq!(volume.batch([put(&key(0), "a"), put(&key(6), "b")])[1]["status"], 200);
    assert_eq!(volume.items("values=false").len(), 12);
    cluster.restart(others);
    wait_until("the route", || ranges(&node, "vol").ranges.len() == 2);
    assert_eq!(node.read("vol", &key(5)).unwrap(), "later");
}
