//! These tests read, write and delete one key at a time.

use itertools::Itertools;
use serde_json::json;

use super::{Volume, base64, column, escape, get, put, succeeded};
use crate::harness::Cluster;

const MAX_VALUE_BYTES: usize = 4 << 20;

#[test]
fn keys_and_values_round_trip_and_versions_only_grow() {
    let mut cluster = Cluster::start(1);
    let node = cluster.node(1);
    node.create_volume("vol", 3);
    let longest = "k".repeat(4096);
    let keys = [
        "a/b",
        "/a",
        "a/",
        "a+b",
        "a%20b",
        "%2541",
        "A",
        "%7Btag%7Dx",
        "%D0%BA%D0%BB",
        "%00",
        &longest,
    ];
    for key in keys {
        node.write("vol", key, key);
    }
    assert_eq!(node.read("vol", "a%2Fb").unwrap(), "a/b");

    let largest: Vec<u8> =
        std::iter::repeat_with(|| fastrand::u8(..)).take(MAX_VALUE_BYTES).collect();
    let first = node.write("vol", "key", "");
    assert_eq!(node.read("vol", "key").unwrap(), "");
    assert_eq!(node.key("DELETE", "vol", "key", &[]).status, 200);
    assert_eq!(node.read("vol", "key"), None);
    node.key("DELETE", "vol", "key", &[]).assert_error(404, "no_key", "no such key");
    let second = node.write("vol", "key", &largest);
    assert!(first < second);

    cluster.stop(1);
    cluster.restart([1]);
    let node = cluster.node(1);
    for key in keys {
        assert_eq!(node.read("vol", key).unwrap(), key);
    }
    let reply = node.key("GET", "vol", "key?consistency=stale", &[]);
    assert!(reply.body == largest && reply.version() == second);
    assert!(node.write("vol", "key", "last") > second);
}

#[test]
fn a_bad_request_is_refused_with_its_cause_and_changes_nothing() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    node.create_volume("vol", 1);
    let version = node.write("vol", "key", "kept");

    for length in [MAX_VALUE_BYTES + 1, 5 * MAX_VALUE_BYTES] {
        node.key("PUT", "vol", "key", &vec![0; length]).assert_error(
            413,
            "too_large",
            "limit of 4194304 bytes",
        );
    }
    node.key("PUT", "vol", &"k".repeat(4097), b"x").assert_error(
        413,
        "too_large",
        "limit of 4096 bytes",
    );
    node.key("PUT", "other", "key", &vec![0; MAX_VALUE_BYTES]).assert_error(
        404,
        "no_volume",
        "no volume",
    );
    node.key("PUT", "a%20b", "key", b"x").assert_error(400, "bad_request", "a volume's name is");
    for (key, cause) in [
        ("", "empty"),
        ("%2E", "`.`"),
        ("%2E%2E", "`..`"),
        ("%FF", "UTF-8"),
        ("key?timeout_ms=0", "timeout_ms"),
    ] {
        node.key("PUT", "vol", key, b"x").assert_error(400, "bad_request", cause);
    }
    node.key("GET", "vol", "key?consistency=eventual", &[]).assert_error(
        400,
        "bad_request",
        "consistency",
    );
    node.key("POST", "vol", "key", &[]).assert_error(405, "bad_method", "method");
    node.get("/nowhere").assert_error(404, "no_route", "route");
    for (header, cause) in [
        (("If-Match", "\"1\", \"2\""), "If-Match must be * or one version"),
        (("If-None-Match", "\"1\""), "If-None-Match must be *"),
        (("Idempotency-Key", &"k".repeat(257)[..]), "1 to 256 bytes"),
    ] {
        node.send("PUT", "/v1/volumes/vol/keys/key", &[header], b"x").assert_error(
            400,
            "bad_request",
            cause,
        );
    }
    let reply = node.key("GET", "vol", "key", &[]);
    assert_eq!((reply.text().as_str(), reply.version()), ("kept", version));
}

#[test]
fn any_of_five_nodes_serves_any_key_of_three_replicas() {
    let mut cluster = Cluster::start(5);
    let nodes = cluster.nodes();
    nodes[0].create_volume("vol", 10);
    for node in &nodes {
        let partitions = node.partitions("vol");
        assert!(partitions.iter().all(|partition| partition.status == 2));
        let hosts = partitions.iter().flat_map(|partition| &partition.hosts).counts();
        assert_eq!(hosts.into_values().collect_vec(), [6; 5]);
    }
    let keys = (0..15).map(|number| format!("key{number}")).collect_vec();
    for (key, writer) in keys.iter().zip(nodes.iter().cycle()) {
        writer.write("vol", key, key);
        assert!(nodes.iter().all(|node| node.read("vol", key).as_ref() == Some(key)));
    }

    cluster.kill([5]);
    for (key, node) in keys.iter().cartesian_product(&nodes[..4]) {
        assert_eq!(node.read("vol", key).as_ref(), Some(key));
        assert_eq!(node.read("vol", &format!("{key}-missing?consistency=stale")), None);
    }
}

#[test]
fn awkward_keys_and_the_smallest_and_largest_values_round_trip_through_every_route() {
    let cluster = Cluster::start(1);
    let longest = "\u{1}".repeat(4096);
    let mut keys = [
        "a b",
        "a+b",
        "100%",
        "%41",
        "/a//b/",
        "../a",
        "{tag}x",
        "}{",
        "ключ/鍵/🔑",
        "a?b=c&d#e",
        "\"\\\n\0",
        &longest,
    ];
    keys.sort_unstable();
    let largest = std::iter::repeat_with(|| fastrand::u8(..)).take(MAX_VALUE_BYTES).collect_vec();
    let range = format!("layout=range&engine=memory&splitKeys={}", escape("a b,a+b,ключ"));
    for (name, settings) in [("hashed", "dpCount=5"), ("ranged", &range)] {
        let volume = Volume::create(&cluster.node(1), name, settings);
        for key in keys {
            let (text, path) = (escape(key), format!("keys/{}", escape(key)));
            assert_eq!(volume.send("PUT", &path, &[], b"alone").status, 200);
            let results = volume.batch([get(key), put(key, key)]);
            assert_eq!(results[0]["value"], base64("alone"), "{key}");
            assert_eq!(volume.send("GET", &path, &[], &[]).text(), key);
            assert_eq!(column(&volume.scan(&format!("prefix={text}")), "key"), json!([key]));
            assert_eq!(volume.page(&format!("start={text}&limit=1"))["items"][0]["key"], key);

            let (lock, owner) = (format!("locks/{text}"), key.get(..20).unwrap_or(key));
            succeeded(volume.post(&lock, json!({ "owner": owner, "ttl_ms": 600_000 })));
            assert_eq!(succeeded(volume.send("GET", &lock, &[], &[]))["owner"], owner);
            let release = format!("{lock}?owner={}", escape(owner));
            assert_eq!(volume.send("DELETE", &release, &[], &[]).status, 200);
            assert_eq!(succeeded(volume.post(&format!("sequences/{text}"), json!({})))["first"], 1);
        }
        assert_eq!(column(&volume.scan("limit=1"), "key"), json!(keys));
        let range = json!({ "op": "delete_range", "start": "a b", "end": "a+b" });
        assert_eq!(volume.batch([range])[0]["deleted"], 1);
        for key in keys {
            let status = volume.send("DELETE", &format!("keys/{}", escape(key)), &[], &[]).status;
            assert_eq!(status, if key == "a b" { 404 } else { 200 }, "{key}");
        }

        for value in [&[][..], &largest] {
            assert_eq!(volume.send("PUT", "keys/alone", &[], value).status, 200);
            let results = volume.batch([put("batched", value), get("alone")]);
            assert!(results[1]["value"] == base64(value));
            assert!(volume.send("GET", "keys/batched", &[], &[]).body == value);
            assert!(column(&volume.scan(""), "value") == json!([base64(value), base64(value)]));
        }
    }
}

#[test]
fn a_write_whose_condition_fails_changes_nothing() {
    let cluster = Cluster::start(1);
    let volume = Volume::create(&cluster.node(1), "vol", "");
    let send =
        |method, header, value: &str| volume.send(method, "keys/k", &[header], value.as_bytes());
    let (absent, present) = (("If-None-Match", "*"), ("If-Match", "*"));
    for method in ["PUT", "DELETE"] {
        send(method, present, "").assert_error(412, "precondition_failed", "does not exist");
    }
    let old = format!("\"{}\"", send("PUT", absent, "first").version());
    let new = send("PUT", ("If-Match", &old), "second").version();
    let cause = format!("exists at version {new}");
    for (method, header) in
        ["PUT", "DELETE"].into_iter().cartesian_product([absent, ("If-Match", &old)])
    {
        send(method, header, "third").assert_error(412, "precondition_failed", &cause);
    }
    assert_eq!(send("GET", present, "").text(), "second");
    let new = format!("\"{new}\"");
    assert_eq!(send("DELETE", ("If-Match", &new), "").status, 200);
    send("PUT", ("If-Match", &new), "").assert_error(412, "precondition_failed", "does not exist");
}

#[test]
fn a_repeat_gets_the_first_answer_on_every_route_and_another_request_422() {
    let mut cluster = Cluster::start(1);
    let volumes = [("single", "dpCount=1"), ("many", "dpCount=50"), ("memory", "engine=memory")]
        .map(|(name, settings)| Volume::create(&cluster.node(1), name, settings));
    let batch = json!({ "ops": [put("a", "1"), put("b", "2"), get("a"), get("key")] }).to_string();
    let requests = [
        ("PUT", "keys/key", "value"),
        ("POST", "batch", &batch),
        ("DELETE", "keys/key", ""),
        ("POST", "locks/lock", r#"{"owner": "me", "ttl_ms": 600000}"#),
        ("DELETE", "locks/lock?owner=me", ""),
        ("POST", "sequences/ids?count=5", ""),
    ];
    let send_all = |volume: &Volume| {
        requests.map(|(method, path, body)| {
            let key = format!("{method} {path}");
            let reply = volume.send(method, path, &[("Idempotency-Key", &key)], body.as_bytes());
            assert_eq!(reply.status, 200, "{key}: {}", reply.text());
            (reply.headers.get("etag").cloned(), reply.body)
        })
    };
    let first_answers = volumes.each_ref().map(send_all);
    cluster.kill([1]);
    cluster.restart([1]);

    for (volume, first) in volumes.iter().zip(first_answers) {
        let volume = volume.through(&cluster.node(1));
        let before = volume.scan("");
        assert_eq!(send_all(&volume), first);
        let others = (0..10).map(|number| format!("keys/other{number}"));
        for path in others.chain(["keys/key".to_owned()]) {
            let reply = volume.send("PUT", &path, &[("Idempotency-Key", "PUT keys/key")], b"new");
            reply.assert_error(422, "idempotency_key_reused", "another request");
        }
        assert_eq!(volume.scan(""), before);
        assert_eq!(succeeded(volume.post("sequences/ids", json!({})))["first"], 6);
    }
}

#[test]
fn bad_split_keys_are_refused_and_a_volume_shows_its_layout_and_engine() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    for (settings, cause) in [
        ("splitKeys=g", "only layout=range"),
        ("layout=range&splitKeys=p,g", "ascending"),
        ("layout=range&splitKeys=g,g", "none twice"),
        ("layout=range&splitKeys=,g", "1 to 4096 bytes"),
        ("layout=range&splitKeys=g,p&dpCount=4", "splitKeys make it 3"),
    ] {
        let path = format!("/admin/createVol?name=vol&owner=me&capacity=1&{settings}");
        node.assert_refuses(&path, 2, cause);
    }
    Volume::create(&node, "vol", "layout=range&splitKeys=g,p&engine=memory");
    let shown = node.admin("/admin/getVol?name=vol");
    let shape = ["Layout", "SplitKeys", "Engine", "DpCnt"].map(|key| &shown[key]);
    assert_eq!(json!(shape), json!(["range", ["g", "p"], "memory", 3]));
}
