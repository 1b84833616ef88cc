//! These tests use compare-and-swap, locks, sequences and retries from many clients, while leaders
//! are killed.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;

use itertools::Itertools;
use serde_json::json;

use super::{Volume, succeeded};
use crate::harness::{Client, Cluster, Reply, StopOnDrop, command, wait_for, wait_until};

/// A client that knows all nodes.
struct Caller {
    name: String,
    nodes: Vec<Client>,
}

impl Caller {
    /// Makes one attempt through any node, and returns `None` unless the outcome is known and final.
    fn attempt(
        &self,
        method: &str,
        rest: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> Option<Reply> {
        let (node, path) = (fastrand::choice(&self.nodes)?, format!("/v1/volumes/vol/{rest}"));
        let reply = node.try_send(method, &path, headers, body.as_bytes())?;
        (!matches!(reply.status, 503 | 504)).then_some(reply)
    }

    /// Repeats a request under one idempotency key until it is answered, and then once more.
    fn once(&self, method: &str, rest: &str, headers: &[(&str, &str)], body: &str) -> Reply {
        let key = fastrand::u128(..).to_string();
        let headers = [headers, &[("Idempotency-Key", &key)]].concat();
        let [first, again] =
            [(); 2].map(|()| wait_for(rest, || self.attempt(method, rest, &headers, body)));
        assert_eq!((first.status, &first.body), (again.status, &again.body));
        first
    }

    fn counter(&self) -> (u64, u64) {
        let reply = wait_for("the counter", || self.attempt("GET", "keys/counter", &[], ""));
        (reply.text().parse().unwrap(), reply.version())
    }

    /// Tries to increment the counter, and returns the value that it wrote.
    fn increment(&self) -> Option<u64> {
        let (value, version) = self.counter();
        let condition = [("If-Match", &format!("\"{version}\"")[..])];
        let status = self.once("PUT", "keys/counter", &condition, &(value + 1).to_string()).status;
        assert!(matches!(status, 200 | 412), "{status}");
        (status == 200).then_some(value + 1)
    }

    /// Tries to take the lock, and returns the token. Half of the leases are left to run out.
    fn lock(&self) -> Option<u64> {
        let request = json!({ "owner": self.name, "ttl_ms": 100 }).to_string();
        let reply =
            self.attempt("POST", "locks/lock", &[], &request).filter(|it| it.status != 409)?;
        if fastrand::bool() {
            self.attempt("DELETE", &format!("locks/lock?owner={}", self.name), &[], "");
        }
        succeeded(reply)["token"].as_u64()
    }

    /// Takes ten ids, and returns the first. The request is not repeated, so some are lost.
    fn take_ids(&self) -> Option<u64> {
        succeeded(self.attempt("POST", "sequences/lossy?count=10", &[], "")?)["first"].as_u64()
    }

    fn take_id_once(&self) -> Option<u64> {
        succeeded(self.once("POST", "sequences/exact", &[], ""))["first"].as_u64()
    }
}

#[test]
fn swaps_locks_sequences_and_retries_hold_while_leaders_are_killed() {
    const CALLERS_PER_JOB: usize = 3;
    let jobs = [Caller::increment, Caller::lock, Caller::take_ids, Caller::take_id_once];
    let mut cluster = Cluster::start_with(3, &["--compact-after", "4096"]);
    cluster.node(1).create_volume("vol", 3);
    cluster.node(1).write("vol", "counter", "0");
    let (stop, successes) = (AtomicBool::new(false), jobs.map(|_| AtomicU64::new(0)));
    let wait_for_progress = || {
        for count in &successes {
            let target = count.load(Relaxed) + 5;
            wait_until("each job to get on", || count.load(Relaxed) >= target);
        }
    };

    // Each job yields the numbers that its callers got, each paired with the caller's number.
    let [written, tokens, blocks, ids] = thread::scope(|scope| {
        let guard = StopOnDrop(&stop);
        let start = |job: usize, number: usize| {
            let caller = Caller { name: format!("caller{number}"), nodes: cluster.nodes() };
            let (stop, count) = (&stop, &successes[job]);
            scope.spawn(move || {
                let tries = (0..100_000).take_while(|_| !stop.load(Relaxed));
                let gains = tries.filter_map(|_| jobs[job](&caller).or_else(pause));
                let gains = gains.inspect(|_| _ = count.fetch_add(1, Relaxed)).collect_vec();
                assert!(gains.is_sorted(), "a caller's numbers went back: {gains:?}");
                gains.into_iter().map(|gain| (gain, number)).collect_vec()
            })
        };
        let callers =
            [0, 1, 2, 3].map(|job| (0..CALLERS_PER_JOB).map(|it| start(job, it)).collect_vec());
        // Every node is killed in its turn, so every partition loses its leader.
        for node in 1..=3 {
            wait_for_progress();
            cluster.kill([node]);
            wait_for_progress();
            cluster.restart([node]);
        }
        drop(guard);
        callers.map(|job| job.into_iter().flat_map(|it| it.join().unwrap()).sorted().collect_vec())
    });

    let numbers = |gains: &[(u64, usize)]| gains.iter().map(|(gain, _)| *gain).collect_vec();
    let (total, _) = Caller { name: String::new(), nodes: cluster.nodes() }.counter();
    assert_eq!(numbers(&written), (1..=total).collect_vec(), "each increment counts once");
    let mut holders = BTreeMap::new();
    for (token, holder) in tokens {
        assert_eq!(*holders.entry(token).or_insert(holder), holder, "token {token}");
    }
    assert!(holders.values().unique().count() > 1);
    assert!(numbers(&blocks).iter().tuple_windows().all(|(first, next)| first + 10 <= *next));
    assert_eq!(numbers(&ids), (1..=ids.len() as u64).collect_vec(), "each retry applies once");
}

/// Keeps a caller that is refused from spinning.
fn pause() -> Option<u64> {
    thread::sleep(std::time::Duration::from_millis(5));
    None
}

#[test]
fn a_lock_names_its_holder_and_is_free_once_its_lease_ends() {
    let cluster = Cluster::start(1);
    let volume = Volume::create(&cluster.node(1), "vol", "");
    let take = |owner: &str, ttl_ms: u64| {
        volume.post("locks/a", json!({ "owner": owner, "ttl_ms": ttl_ms }))
    };
    let send = |method, query: &str| volume.send(method, &format!("locks/a{query}"), &[], &[]);

    let token = succeeded(take("ann", 86_400_000))["token"].take();
    for refused in [take("bob", 100), send("DELETE", "?owner=bob")] {
        refused.assert_error(409, "lock_held", "ann holds the lock");
        assert_eq!(refused.json()["owner"], "ann");
    }
    assert_eq!(succeeded(send("GET", ""))["token"], token);
    assert_eq!(volume.scan(""), json!([]), "a lock is no key");
    assert_eq!(succeeded(take("ann", 100))["token"], token);
    wait_until("the lease to end", || send("GET", "").status == 404);
    send("DELETE", "?owner=ann").assert_error(404, "no_key", "nobody holds");
    assert!(succeeded(take("bob", 100))["token"].as_u64() > token.as_u64());

    for (reply, cause) in [
        (take("ann", 99), "ttl_ms must be from 100 to 86400000"),
        (take("ann", 86_400_001), "ttl_ms must be"),
        (take("", 100), "1 to 256 bytes"),
        (send("DELETE", ""), "parameter owner"),
        (volume.post("locks/a", json!({ "owner": "ann" })), "missing field `ttl_ms`"),
        (volume.post("sequences/a?count=0", json!({})), "from 1 to 1000000"),
        (volume.post("sequences/", json!({})), "the name is empty"),
    ] {
        reply.assert_error(400, "bad_request", cause);
    }
}

#[test]
fn no_request_fails_while_a_leader_is_handed_round_and_replicas_move() {
    // Nodes that are slow on a busy machine must not be taken for lost.
    let cluster = Cluster::start_with(4, &["--compact-after", "4096", "--election-timeout", "3s"]);
    let first = cluster.node(1);
    let volumes = ["disk", "memory"]
        .map(|engine| Volume::create(&first, engine, &format!("dpCount=1&engine={engine}")));
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let _guard = StopOnDrop(&stop);
        for (volume, node) in volumes.iter().cartesian_product(cluster.nodes()) {
            let (path, stop) =
                (volume.path(&format!("keys/{}?timeout_ms=50000", node.address)), &stop);
            scope.spawn(move || {
                for value in
                    (0..100_000).take_while(|_| !stop.load(Relaxed)).map(|it| it.to_string())
                {
                    let reply = node.send("PUT", &path, &[], value.as_bytes());
                    assert_eq!(reply.status, 200, "{}", reply.text());
                    assert_eq!(node.get(&path).text(), value);
                }
            });
        }
        for (_, volume) in (0..2).cartesian_product(&volumes) {
            let partition = first.partitions(&volume.name).remove(0);
            let run = |verb: &str, flag: &str, host: &str| {
                let id = partition.id;
                command(&first.address, &format!("partition {verb} {id} {flag} {host}")).text();
            };
            let hosts = &partition.hosts;
            hosts.iter().for_each(|host| run("transfer", "--to", host));
            // The last host leads now, so this moves the leader.
            run("move", "--from", &hosts[2]);
        }
    });
}
