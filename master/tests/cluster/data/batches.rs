//! These tests take batches to their limits. The `model` test covers what they do within those.

use std::io::Write;
use std::net::TcpStream;

use itertools::Itertools;
use serde_json::{Value, json};

use super::{Volume, base64, column, get, put, succeeded};
use crate::harness::{Cluster, wait_until};

fn delete_from(start: &str) -> Value {
    json!({ "op": "delete_range", "start": start })
}

#[test]
fn a_bad_batch_is_refused_whole_and_the_operation_is_named() {
    let cluster = Cluster::start(1);
    let volume = Volume::create(&cluster.node(1), "vol", "dpCount=20");
    let after_a_put = |op| volume.post("batch", json!({ "ops": [put("a", "1"), op] }));
    for (op, cause) in [
        (json!({ "op": "swap", "key": "k" }), "unknown variant `swap`"),
        (json!({ "op": "get", "key": "k", "if": 1 }), "unknown field `if`"),
        (json!({ "op": "put", "key": "k", "value": "%" }), "not standard base64"),
        (json!({ "op": "put", "key": "k" }), "ops[1]: it needs a value"),
        (json!({ "op": "delete" }), "ops[1]: it needs a key"),
        (json!({ "op": "delete_range" }), "ops[1]: it needs a start or an end"),
        (json!({ "op": "delete_range", "key": "k" }), "ops[1]: this operation takes no key"),
        (json!({ "op": "get", "key": "k", "if_version": 1, "if_absent": true }), "not both"),
        (json!({ "op": "check", "key": "k" }), "it needs if_version, if_absent or a prefix"),
        (json!({ "op": "check", "key": "k", "prefix": "k" }), "takes no key"),
        (json!({ "op": "check_lock", "name": "n" }), "it needs a name and a token"),
        (json!({ "op": "get", "key": "k", "by": 1 }), "takes no by"),
        (get(""), "ops[1]: the key is empty"),
        (get(".."), "ops[1]: the key cannot be"),
    ] {
        after_a_put(op).assert_error(400, "bad_request", cause);
    }
    after_a_put(get(&"k".repeat(4097))).assert_error(413, "too_large", "ops[1]: the key is over");
    after_a_put(put("k", vec![0; (4 << 20) + 1])).assert_error(
        413,
        "too_large",
        "limit of 4194304",
    );
    for (ops, cause) in [
        (vec![put("a", ""); 10_002], "limit of 10000 operations"),
        (vec![put("a", vec![0; 4 << 20]); 3], "limit of 16777216 bytes"),
        (vec![json!({ "op": "check", "prefix": "a" }); 101], "limit of 100 prefixes"),
        (vec![delete_from("a"); 5001], "limit of 100000 partitions"),
    ] {
        volume.post("batch", json!({ "ops": ops })).assert_error(413, "too_large", cause);
    }
    let ranges = json!({ "atomic": true, "ops": vec![delete_from("a"); 101] });
    volume.post("batch", ranges).assert_error(413, "too_large", "may delete 100 ranges");
    volume.send("POST", "batch", &[], b"{").assert_error(
        400,
        "bad_request",
        "not the JSON expected",
    );
    assert_eq!(volume.scan(""), json!([]));
    assert_eq!(volume.batch([]), json!([]));
}

#[test]
fn checks_change_nothing_and_an_increment_takes_only_numbers_that_fit() {
    let cluster = Cluster::start(1);
    let volume = Volume::create(&cluster.node(1), "vol", "dpCount=20");
    let token = volume.lock_for_a_day("lock", "ann");
    volume.batch([put("line", "41\n"), put("text", "4x"), put("most", i64::MAX.to_string())]);
    let increment = |key: &str, by: i64| json!({ "op": "increment", "key": key, "by": by });
    let results = volume.batch([
        json!({ "op": "increment", "key": "line" }),
        increment("new", -5),
        increment("text", 1),
        increment("most", 1),
        json!({ "op": "check", "key": "none", "if_absent": true }),
        json!({ "op": "check", "key": "text", "if_absent": true }),
        json!({ "op": "check", "prefix": "z" }),
        json!({ "op": "check", "prefix": "te" }),
        json!({ "op": "check_lock", "name": "lock", "token": token }),
        json!({ "op": "check_lock", "name": "lock", "token": token + 1 }),
    ]);
    let statuses = json!([200, 200, 412, 412, 200, 412, 200, 412, 200, 412]);
    assert_eq!(column(&results, "status"), statuses);
    assert_eq!(results[0]["value"], base64("42"));
    let values = ["42", &i64::MAX.to_string(), "-5", "4x"].map(base64);
    assert_eq!(column(&volume.scan(""), "value"), json!(values));
}

#[test]
fn a_long_range_is_deleted_in_steps_before_what_follows_it_and_only_once() {
    let cluster = Cluster::start(1);
    let volume = Volume::create(&cluster.node(1), "vol", "layout=range&splitKeys=21000");
    let keys = (0..25_000).map(|number| format!("{number:05}")).collect_vec();
    for keys in keys.chunks(10_000) {
        volume.batch(keys.iter().map(|key| put(key, "")));
    }
    let range = json!({ "op": "delete_range", "end": "21000" });
    let atomic = volume.post("batch?timeout_ms=50000", json!({ "atomic": true, "ops": [range] }));
    atomic.assert_error(413, "too_large", "may hold 10000 keys");

    let body = json!({ "ops": [delete_from("00001"), put("20999", ""), get("20998")] }).to_string();
    for _ in 0..2 {
        let headers = [("Idempotency-Key", "once")];
        let reply =
            succeeded(volume.send("POST", "batch?timeout_ms=50000", &headers, body.as_bytes()));
        assert_eq!(column(&reply["results"], "status"), json!([200, 200, 404]));
        assert_eq!(reply["results"][0]["deleted"], 24_999);
        assert_eq!(column(&volume.scan(""), "key"), json!(["00000", "20999"]));
    }
}

#[test]
fn gets_share_one_allowance_however_their_values_are_spread() {
    let cluster = Cluster::start(1);
    let volume = Volume::create(&cluster.node(1), "vol", "layout=range&splitKeys=m");
    volume.batch([put("a", vec![0; 4 << 20]), put("z", "small")]);
    let ops = [get("a"), get("a"), get("a"), put("a", "new"), get("a")];
    let results = volume.batch(ops.iter().cloned().chain(vec![get("z"); 20]));
    assert_eq!(column(&results, "status"), json!([&[200, 200, 413][..], &[200; 22]].concat()));
    assert_eq!(results[4]["version"], results[3]["version"]);
}

#[test]
fn a_partition_with_no_leader_fails_only_its_own_operations() {
    let mut cluster = Cluster::start(3);
    let volume = Volume::create(&cluster.node(1), "vol", "layout=range&splitKeys=g,p&replicaNum=1");
    let lost = cluster.leader_of("vol");
    let volume = volume.through(&cluster.node(lost % 3 + 1));
    volume.batch([put("h", "old"), put("q", "old")]);
    cluster.stop(lost);

    let ops = json!({ "ops": [get("a"), put("i", "new"), get("q"), delete_from("b")] });
    let results = succeeded(volume.post("batch?timeout_ms=3000", ops))["results"].take();
    // The range is deleted in part.
    assert_eq!(column(&results, "status"), json!([503, 200, 200, 504]));
    assert_eq!(volume.scan("start=g"), json!([]));
    let whole = volume.node.get(&volume.path("keys?timeout_ms=500"));
    assert_eq!(whole.status, 503, "a scan leaves no partition out");
}

#[test]
fn reads_that_wait_for_one_partition_are_charged_for_what_the_others_have_sent() {
    let mut cluster = Cluster::start(3);
    let volume = Volume::create(&cluster.node(1), "vol", "layout=range&splitKeys=g&replicaNum=1");
    let lost = cluster.leader_of("vol");
    let volume = volume.through(&cluster.node(lost % 3 + 1));
    assert_eq!(volume.send("PUT", "keys/z", &[], &vec![0; 4 << 20]).status, 200);
    cluster.stop(lost);

    // Each request holds 4 MiB, so there is room for the scans or for the batches, and not for both.
    let batch = json!({ "ops": [get("z"), get("a"), get("y")] }).to_string();
    let ask = |(method, rest, body): (&str, &str, &str)| {
        let (path, length) = (volume.path(rest), body.len());
        let mut client = TcpStream::connect(&volume.node.address).unwrap();
        write!(client, "{method} {path} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{body}")
            .unwrap();
        client.set_nonblocking(true).unwrap();
        client
    };
    let scan = ("GET", "keys?reverse=true&timeout_ms=600000", "");
    let requests = [scan, ("POST", "batch?timeout_ms=600000", &batch)].repeat(34);
    let clients = requests.into_iter().map(ask).collect_vec();
    wait_until("a refusal", || {
        clients.iter().any(|client| {
            let mut answer = [0; 1000];
            _ = client.peek(&mut answer);
            String::from_utf8_lossy(&answer).contains("too many answers")
        })
    });
    assert_eq!(volume.send("PUT", "keys/y", &[], b"small").status, 200);
}
