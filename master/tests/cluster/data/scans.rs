//! These tests check the pages, the cursors and the cost of scans.

use itertools::Itertools;
use serde_json::json;

use super::{Volume, column, get, put};
use crate::harness::Cluster;

#[test]
fn a_page_of_large_values_stays_within_its_limit_and_the_cursor_leads_to_the_rest() {
    let cluster = Cluster::start(1);
    let volume = Volume::create(&cluster.node(1), "vol", "dpCount=40");
    let keys = (10..24).map(|number| number.to_string()).collect_vec();
    for key in &keys {
        cluster.node(1).write("vol", key, vec![7; 1 << 20]);
    }
    let reply = volume.send("GET", "keys?timeout_ms=50000", &[], &[]);
    assert!(reply.body.len() <= 16 << 20);
    let first = reply.json();
    assert_eq!(column(&first["items"], "key"), json!(keys[..11]));
    let second = volume.page(&format!("cursor={}", first["cursor"].as_str().unwrap()));
    assert_eq!(column(&second["items"], "key"), json!(keys[11..]));
    assert_eq!(second["cursor"], json!(null));

    let bare = volume.page("values=false");
    assert_eq!(column(&bare["items"], "key"), json!(keys));
    assert_eq!(bare["items"][0].get("value"), None);
}

#[test]
fn a_bad_scan_is_refused_with_its_cause() {
    let cluster = Cluster::start(1);
    let [volume, other] = ["vol", "other"].map(|name| Volume::create(&cluster.node(1), name, ""));
    volume.fill([put("a1", ""), put("a2", ""), put("b", "")]);
    let cursor = format!("cursor={}", volume.page("prefix=a&limit=1")["cursor"].as_str().unwrap());
    assert_eq!(column(&volume.page(&cursor)["items"], "key"), json!(["a2"]));

    let send =
        |volume: &Volume, query: &str| volume.send("GET", &format!("keys?{query}"), &[], &[]);
    for (query, cause) in [
        ("limit=0", "from 1 to 10000"),
        ("limit=10001", "from 1 to 10000"),
        ("reverse=yes", "parameter reverse: provided string was not `true` or `false`"),
        ("values=0", "parameter values"),
        ("prefix=%FF", "not UTF-8"),
        ("cursor=nonsense", "damaged"),
        (&format!("{cursor}&prefix=b"), "another prefix"),
        (&format!("{cursor}&reverse=true"), "direction"),
    ] {
        send(&volume, query).assert_error(400, "bad_request", cause);
    }
    send(&other, &cursor).assert_error(400, "bad_request", "not of a scan of this volume");
    let long = format!("start={}", "k".repeat(4097));
    send(&volume, &long).assert_error(413, "too_large", "start is over the limit of 4096");
}

#[test]
fn a_scan_or_a_batch_over_many_partitions_sends_far_fewer_frames_than_partitions() {
    const PARTITIONS: usize = 1500;
    let cluster = Cluster::start(3);
    let node = cluster.node(1);
    // With one replica, all that this node sends is requests and heartbeats.
    let volume = Volume::create(&node, "vol", &format!("dpCount={PARTITIONS}&replicaNum=1"));
    let keys = (10_000..15_000).map(|number| number.to_string()).collect_vec();
    let write = || drop(volume.batch(keys.iter().map(|key| put(key, ""))));
    let read = || drop(volume.batch(keys.iter().map(|key| get(key))));
    let scan = || assert_eq!(column(&volume.page("limit=100")["items"], "key"), json!(keys[..100]));
    for (what, request) in [("write", &write as &dyn Fn()), ("read", &read), ("scan", &scan)] {
        let frames = || node.metric("raftstore_transport_sent_frames_total").unwrap();
        let count = |_| {
            let before = frames();
            request();
            (frames() - before) as usize
        };
        // The first request also finds the leaders, and heartbeats count too, so the fewest is taken.
        let fewest = (0..3).map(count).min().unwrap();
        println!("a {what} over {PARTITIONS} partitions sent {fewest} frames");
        assert!(fewest < PARTITIONS / 5, "a {what} sent {fewest} frames");
    }
}
