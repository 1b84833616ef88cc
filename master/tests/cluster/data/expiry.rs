//! These tests give keys a time to live.

use std::time::{Duration, Instant};

use serde_json::json;

use super::{Volume, column};
use crate::harness::{Client, Cluster, command, wait_until};
use crate::reshaping::{ids, reshape};

const HOUR_MS: u64 = 3_600_000;

fn time_left(node: &Client, volume: &str, key: &str) -> Option<u64> {
    let reply = node.key("GET", volume, key, &[]);
    assert_eq!(reply.status, 200);
    reply.headers.get("expires-in-ms").map(|it| it.to_str().unwrap().parse().unwrap())
}

#[test]
fn a_key_goes_unasked_and_never_early_and_a_time_out_of_range_is_refused() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    let (volume, started) = (Volume::create(&node, "vol", ""), Instant::now());
    node.write("vol", "put?ttl_ms=700", "");
    let version = node.write("vol", "touched", "");
    let touch = |key: &str| json!({ "op": "touch", "key": key, "ttl_ms": 700 });
    let results = volume.batch([
        touch("touched"),
        touch("none"),
        json!({ "op": "put", "key": "batch", "value": "", "ttl_ms": 700 }),
    ]);
    assert_eq!(
        (column(&results, "status"), &results[0]["version"]),
        (json!([200, 404, 200]), &json!(version))
    );
    wait_until("a key to expire", || volume.items("").len() < 3);
    assert!(started.elapsed() >= Duration::from_millis(700));
    wait_until("all to expire", || volume.items("").is_empty());

    for ttl_ms in ["99", "40000000000", "soon"] {
        volume.send("PUT", &format!("keys/k?ttl_ms={ttl_ms}"), &[], b"").assert_error(
            400,
            "bad_request",
            "ttl_ms",
        );
    }
    volume.post("batch", json!({ "ops": [{ "op": "touch", "key": "k" }] })).assert_error(
        400,
        "bad_request",
        "ttl_ms",
    );
}

#[test]
fn an_expiry_survives_a_restart_a_split_and_a_restore_and_a_plain_put_clears_it() {
    let mut cluster = Cluster::start(3);
    let node = cluster.node(1);
    let file = cluster.data_folder(1).with_file_name("backup").display().to_string();
    for engine in ["disk", "memory"] {
        Volume::create(&node, engine, &format!("dpCount=1&layout=range&engine={engine}"));
        command(&node.address, &format!("kv put {engine} z v --ttl 1h")).text();
        reshape(&node, &format!("split {} --at m", ids(&node, engine)[0]));
    }
    cluster.kill(1..=3);
    cluster.restart(1..=3);
    cluster.wait_for_health();
    command(&node.address, &format!("backup --out {file}")).text();
    command(&node.address, &format!("restore --from {file} --volume disk --as copy")).text();
    for volume in ["disk", "memory", "copy"] {
        let left = time_left(&node, volume, "z").unwrap();
        assert!((HOUR_MS - 300_000..=HOUR_MS).contains(&left), "{volume} has {left} ms left");
        node.write(volume, "z", "");
        assert_eq!(time_left(&node, volume, "z"), None);
    }
}
