//! These tests use `raftstore-client` as a program would.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use futures_util::future::{join, join_all};
use itertools::Itertools;
use raftstore_api::ErrorKind;
use raftstore_api::data::ScanRequest;
use raftstore_client::{Condition, Fetched, LockOptions, TryStreamExt, WriteOptions};

use crate::harness::{Cluster, StopOnDrop, block_on, finish, wait_until};

#[test]
fn each_write_applies_once_and_none_fails_while_each_node_is_killed_or_frozen_in_turn() {
    let mut cluster = Cluster::start(3);
    cluster.node(1).create_volume("vol", 4);
    // It is told of one node, and finds the others.
    let (volume, is_over, done) =
        (cluster.client_of("vol", [1]), AtomicBool::new(false), AtomicI64::new(0));
    let count = async |key: usize| {
        for expected in (1..).take_while(|_| !is_over.load(Relaxed)) {
            assert_eq!(volume.increment(&key.to_string(), 1).await.unwrap(), expected);
            done.fetch_add(1, Relaxed);
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let take_ids = async {
        for expected in (1..).take_while(|_| !is_over.load(Relaxed)) {
            assert_eq!(volume.next_ids("ids", 1).await.unwrap(), expected..expected + 1);
        }
    };
    thread::scope(|scope| {
        let (_stop, load) = (
            StopOnDrop(&is_over),
            scope.spawn(|| block_on(join(join_all((0..20).map(count)), take_ids))),
        );
        let wait_for_more = || {
            let goal = done.load(Relaxed) + 300;
            wait_until("more writes", || load.is_finished() || done.load(Relaxed) > goal);
        };
        wait_for_more();
        for id in 1..=3 {
            cluster.kill([id]);
            wait_for_more();
            cluster.restart([id]);
        }
        cluster.process(1).set_frozen(true);
        wait_for_more();
        cluster.process(1).set_frozen(false);
    });
}

#[test]
fn calls_that_are_made_together_travel_together_and_each_gets_its_own_answer() {
    let cluster = Cluster::start(1);
    let (node, volume) = (cluster.node(1), cluster.client_of("vol", [1]));
    node.create_volume("vol", 3);
    let keys = (1000..2500).map(|number| number.to_string()).collect_vec();
    let put = async |key: &str| {
        let condition =
            if key.ends_with('7') { Condition::Version(99_999) } else { Condition::Absent };
        volume.put(key, key.to_owned(), WriteOptions { condition, ..Default::default() }).await
    };
    let (puts, empty) = finish(join(join_all(keys.iter().map(|key| put(key))), put("")));
    assert!(empty.is_err());
    let gets = finish(join_all(keys.iter().map(|key| volume.get(key))));
    for ((key, put), got) in keys.iter().zip(puts).zip(gets) {
        let expected =
            put.map(|version| (key.clone().into(), version)).map_err(|error| error.kind());
        let found = got
            .unwrap()
            .map(|it| (it.value, it.version))
            .ok_or(Some(ErrorKind::PreconditionFailed));
        assert!(found == expected && found.is_ok() != key.ends_with('7'), "{key} is {found:?}");
    }
    let requests = ["put", "get", "batch"]
        .map(|it| node.metric(&format!("master_key_request_seconds_count{{operation=\"{it}\"}}")));
    let requests = requests.into_iter().flatten().sum::<f64>() as u32;
    assert!((2..50).contains(&requests), "{requests} requests");

    let scan = volume.scan(ScanRequest { limit: Some(500), ..Default::default() });
    let found: Vec<_> = finish(scan.map_ok(|item| item.key).try_collect()).unwrap();
    assert!(found.iter().eq(keys.iter().filter(|key| !key.ends_with('7'))));
    let version = finish(volume.get("1000")).unwrap().unwrap().version;
    let fetched = [("1000", version), ("1000", 0), ("none", 0)]
        .map(|(key, at)| finish(volume.get_if_changed(key, at)).unwrap());
    assert!(matches!(fetched, [Fetched::Unchanged, Fetched::Changed(_), Fetched::Absent]));
}

#[test]
fn a_lease_outlasts_its_time_and_its_holder_is_told_when_it_is_lost() {
    let mut cluster = Cluster::start(1);
    let (node, volume, ttl) =
        (cluster.node(1), cluster.client_of("vol", [1]), Duration::from_secs(6));
    node.create_volume("vol", 1);
    let lock = finish(volume.lock("lock", LockOptions { ttl, ..Default::default() })).unwrap();
    let [dropped, overwritten, kept] = ["dropped", "overwritten", "kept"]
        .map(|key| finish(volume.put_leased(key, "", ttl, Condition::Absent)).unwrap());
    finish(volume.put("unleased", "", WriteOptions { ttl: Some(ttl), ..Default::default() }))
        .unwrap();
    drop(dropped);
    node.write("vol", "overwritten", "another's");
    finish(overwritten.lost());
    finish(overwritten.release()).unwrap();

    wait_until("a key to expire", || node.read("vol", "unleased").is_none());
    let values = ["dropped", "overwritten", "kept"].map(|key| node.read("vol", key));
    assert_eq!(values, [None, Some("another's".into()), Some(String::new())]);
    assert_eq!(finish(volume.holder("lock")).unwrap().unwrap().token, lock.token());
    assert!(!lock.is_lost() && !kept.is_lost());
    cluster.kill([1]);
    finish(join(lock.lost(), kept.lost()));
}
