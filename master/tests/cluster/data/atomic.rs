//! These tests run atomic batches that span partitions.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use itertools::Itertools;
use serde_json::{Value, json};

use super::{Volume, base64, column, get, put, succeeded};
use crate::harness::{Cluster, Reply};

fn atomically(volume: &Volume, key: Option<&str>, ops: impl IntoIterator<Item = Value>) -> Reply {
    let body = json!({ "atomic": true, "ops": Value::from_iter(ops) }).to_string();
    let headers = key.map(|key| ("Idempotency-Key", key));
    volume.send("POST", "batch?timeout_ms=50000", headers.as_slice(), body.as_bytes())
}

#[test]
fn a_fenced_batch_applies_once_on_all_its_partitions_or_on_none() {
    let cluster = Cluster::start(3);
    let volume = Volume::create(&cluster.node(1), "vol", "layout=range&splitKeys=g,p");
    let token = volume.lock_for_a_day("lock", "ann");
    let fenced = |token| {
        let fence = json!({ "op": "check_lock", "name": "lock", "token": token });
        [json!({ "op": "increment", "key": "z" }), put("a", "1"), fence, get("a")]
    };
    let refused = atomically(&volume, None, fenced(token + 1));
    refused.assert_error(412, "precondition_failed", "ops[2]: the lock is not held");
    assert_eq!(volume.scan(""), json!([]));

    let through = |node| atomically(&volume.through(node), Some("once"), fenced(token));
    let answers = cluster.nodes().iter().map(through).map(succeeded).collect_vec();
    assert!(answers.iter().all_equal());
    assert_eq!(answers[0]["results"][3]["version"], answers[0]["results"][1]["version"]);
    assert_eq!(column(&volume.scan(""), "value"), json!(["1", "1"].map(base64)));

    let if_empty = || {
        atomically(&volume, Some("twice"), [json!({ "op": "check", "prefix": "" }), put("b", "")])
    };
    assert_eq!(if_empty().status, 412);
    let all = succeeded(atomically(&volume, None, [json!({ "op": "delete_range", "start": "" })]));
    assert_eq!(all["results"][0]["deleted"], 2);
    assert_eq!(if_empty().status, 412, "a repeat gets the first answer");
    atomically(&volume, Some("once"), [put("a", ""), put("z", "")]).assert_error(
        422,
        "idempotency_key_reused",
        "",
    );
}

#[test]
fn a_batch_spans_up_to_1024_partitions_and_its_gets_share_one_allowance() {
    let cluster = Cluster::start(1);
    let keys = (0..1025).map(|number| format!("{number:04}")).collect_vec();
    let settings = format!("layout=range&splitKeys={}", keys[1..].join(","));
    let volume = Volume::create(&cluster.node(1), "vol", &settings);
    let puts =
        |count: usize| atomically(&volume, None, keys[..count].iter().map(|key| put(key, "")));
    puts(1025).assert_error(413, "too_large", "1025 partitions, and the limit is 1024");
    succeeded(puts(1024));
    assert_eq!(volume.items("limit=10000").len(), 1024);

    keys[..3].iter().for_each(|key| _ = volume.node.write("vol", key, vec![0; 4 << 20]));
    let gets = |count: usize| keys[..count].iter().map(|key| get(key)).chain([put("x", "")]);
    atomically(&volume, None, gets(3)).assert_error(413, "too_large", "ops[2]");
    assert_eq!(volume.node.read("vol", "x"), None);
    succeeded(atomically(&volume, None, gets(2)));
}

#[test]
fn a_write_gets_its_turn_among_readers_that_each_hold_its_key_for_as_long_as_they_may() {
    let mut cluster = Cluster::start(3);
    let volume = Volume::create(&cluster.node(1), "vol", "layout=range&splitKeys=g&replicaNum=1");
    let lost = cluster.leader_of("vol");
    let volume = volume.through(&cluster.node(lost % 3 + 1));
    cluster.stop(lost);
    // Each reader prepares `z`, and then waits in vain for the partition of `a`.
    let read = json!({ "atomic": true, "ops": [get("z"), get("a")] }).to_string();
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for timeout_ms in [700, 900, 1100, 1300] {
            let path = volume.path(&format!("batch?timeout_ms={timeout_ms}"));
            let (volume, read, is_over) = (&volume, &read, &is_over);
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    assert_eq!(volume.node.send("POST", &path, &[], read.as_bytes()).status, 503);
                }
            });
        }
        let put = |timeout_ms: u32| {
            volume.node.send(
                "PUT",
                &volume.path(&format!("keys/z?timeout_ms={timeout_ms}")),
                &[],
                b"",
            )
        };
        let was_held = (0..1000).any(|_| put(100).text().contains("held what the request needs"));
        let status = put(30_000).status;
        is_over.store(true, Relaxed);
        assert_eq!((was_held, status), (true, 200));
    });
}
