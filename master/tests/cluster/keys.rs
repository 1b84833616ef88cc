//! The data routes.

use itertools::Itertools;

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
        assert!(partitions.iter().all(|partition| partition["Status"] == 2));
        let hosts =
            partitions.iter().flat_map(|partition| partition["Hosts"].as_array().unwrap()).counts();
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
