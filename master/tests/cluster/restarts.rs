//! These tests ask `master node safe-to-stop`, and restart one node after another.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread;

use itertools::Itertools;
use raftstore_api::data::Ids;
use serde_json::json;

use crate::data::Volume;
use crate::harness::{Client, Cluster, Reply, command, wait_for, wait_until};

#[test]
fn a_node_is_safe_to_stop_only_while_every_group_has_a_quorum_without_it() {
    let mut cluster = Cluster::start(3);
    let node = cluster.node(1);
    let ask = |words: &str| command(&node.address, &format!("node safe-to-stop {words}"));
    node.create_volume("vol", 6);
    for id in 1..=3 {
        assert_eq!(ask(&format!("{id} --wait")).text(), format!("node {id} is safe to stop\n"));
    }
    let verdict = ask(&format!("{} --wait --json", cluster.address(2))).json();
    assert_eq!(verdict, json!({ "ID": 2, "Safe": true, "Reasons": [] }));
    ask("9 --wait").assert_fails(1, "there is no node 9");

    // The question comes before the leaders have noticed that the node is gone.
    cluster.kill([(2..=3).find(|&id| id != cluster.metadata_leader()).unwrap()]);
    let (up, down) = (cluster.running()[1], 5 - cluster.running()[1]);
    let refusal = ask(&up.to_string());
    for reason in ["the metadata group", "6 partitions", &format!("node {down} does not answer")] {
        refusal.assert_fails(1, reason);
    }
    ask("1 --wait --timeout 3s").assert_fails(1, "node 1 is not safe to stop");
    ask(&format!("{down} --wait")).text();
    cluster.launch(down);
    ask("1 --wait").text();

    Volume::create(&node, "lonely", "dpCount=1&replicaNum=1");
    let holder = cluster.leader_of("lonely");
    ask(&holder.to_string()).assert_fails(1, "1 partitions, such as 8 of lonely, would have no");
    ask(&format!("{} --wait", holder % 3 + 1)).text();
}

/// Sends a request to one node after another, with the same idempotency key, until it succeeds.
fn retry(nodes: &[Client], first: usize, method: &str, rest: &str, key: &str) -> Reply {
    let (path, mut nodes) = (format!("/v1/volumes/vol/{rest}"), nodes.iter().cycle().skip(first));
    let body = if method == "PUT" { key.as_bytes() } else { &[] };
    let reply = wait_for(&path, || {
        let reply = nodes.next()?.try_send(method, &path, &[("Idempotency-Key", key)], body);
        reply.filter(|reply| !matches!(reply.status, 503 | 504))
    });
    assert_eq!(reply.status, 200, "{method} {path}: {}", reply.text());
    reply
}

/// Writes keys, reads each back and counts it in a sequence, until `stop` is dropped.
fn work(nodes: &[Client], worker: usize, rounds: &AtomicUsize, stop: Receiver<()>) -> Vec<String> {
    let mut written = Vec::new();
    while stop.try_recv() == Err(TryRecvError::Empty) {
        let key = format!("{worker}-{}", written.len());
        let (path, sequence) = (format!("keys/{key}"), format!("sequences/{worker}"));
        retry(nodes, worker, "PUT", &path, &key);
        assert_eq!(retry(nodes, worker + 1, "GET", &path, &key).text(), key);
        let id = retry(nodes, worker, "POST", &sequence, &format!("id-{key}")).parse::<Ids>().first;
        written.push(key);
        assert_eq!(id, written.len() as u64, "an id was lost, or taken twice");
        rounds.fetch_add(1, Ordering::Relaxed);
    }
    written
}

#[test]
fn a_rolling_restart_under_load_fails_no_request_that_is_retried_and_loses_nothing() {
    let mut cluster = Cluster::start(4);
    let (nodes, rounds) = (&cluster.nodes(), &AtomicUsize::new(0));
    let addresses = nodes.iter().map(|node| &node.address).join(",");
    nodes[0].create_volume("vol", 24);
    let more_load = || {
        let target = rounds.load(Ordering::Relaxed) + 40;
        wait_until("more requests", || rounds.load(Ordering::Relaxed) >= target);
    };
    let written = thread::scope(|scope| {
        let start = |worker| {
            let (running, stop) = mpsc::channel();
            (running, scope.spawn(move || work(nodes, worker, rounds, stop)))
        };
        let (running, workers): (Vec<_>, Vec<_>) = (0..4).map(start).unzip();
        more_load();
        for id in 1..=4 {
            command(&addresses, &format!("node safe-to-stop {id} --wait")).text();
            cluster.stop(id);
            more_load();
            // Nothing but the next `safe-to-stop` waits for the node to be back.
            cluster.spawn(id);
        }
        more_load();
        drop(running);
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).sorted().collect_vec()
    });
    let found = Volume::named(&nodes[0], "vol").items("values=false");
    assert_eq!(found.into_iter().map(|item| item.key).collect_vec(), written);
}
