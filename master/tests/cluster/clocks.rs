//! These tests make the nodes' wall clocks jump and differ. Debian's `faketime` sets those clocks,
//! and leaves the monotonic ones alone.

use std::fs;
use std::time::{Duration, Instant};

use raftstore_api::data::{Ids, LockRequest};
use tempfile::TempDir;

use crate::harness::{Cluster, Reply, wait_until};

const YEAR: i64 = 365 * 86_400;

struct Clocks(TempDir);

impl Clocks {
    fn start(size: u16) -> (Self, Cluster) {
        let (clocks, mut cluster) =
            (Self(tempfile::tempdir().unwrap()), Cluster::unstarted(size, &[]));
        let library =
            format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
        assert!(fs::exists(&library).unwrap(), "{library} is missing");
        let library = format!("LD_PRELOAD={library}");
        for node in 1..=size {
            clocks.shift(node, 0);
            let file = format!("FAKETIME_TIMESTAMP_FILE={}/{node}", clocks.0.path().display());
            let settings = [
                "FAKETIME_NO_CACHE=1",
                "FAKETIME_DONT_FAKE_MONOTONIC=1",
                "FAKETIME_FORCE_MONOTONIC_FIX=0",
            ];
            cluster.run_under(node, &[&["env", &library, &file], &settings[..]].concat());
        }
        cluster.restart(1..=size);
        cluster.node(1).create_volume("vol", 1);
        (clocks, cluster)
    }

    fn shift(&self, node: u16, seconds: i64) {
        let draft = self.0.path().join("draft");
        fs::write(&draft, format!("{seconds:+}\n")).unwrap();
        fs::rename(draft, self.0.path().join(node.to_string())).unwrap();
    }
}

fn lock(cluster: &Cluster, node: u16, name: &str, owner: &str, ttl_ms: u64) -> Reply {
    let body = serde_json::to_vec(&LockRequest {
        owner: owner.into(),
        ttl_ms,
        wait_ms: None,
        token: None,
    })
    .unwrap();
    cluster.node(node).send("POST", &format!("/v1/volumes/vol/locks/{name}"), &[], &body)
}

#[test]
#[ignore = "needs faketime"]
fn a_jump_of_the_wall_clock_neither_shortens_nor_lengthens_a_lease() {
    let (clocks, cluster) = Clocks::start(1);
    assert_eq!(lock(&cluster, 1, "long", "ann", 3_600_000).status, 200);
    clocks.shift(1, YEAR);
    assert_eq!(lock(&cluster, 1, "long", "bob", 1000).status, 409);
    let asked = Instant::now();
    assert_eq!(lock(&cluster, 1, "short", "ann", 500).status, 200);
    clocks.shift(1, 0);

    wait_until("the lease to end", || {
        cluster.node(1).get("/v1/volumes/vol/locks/short").status == 404
    });
    assert!(asked.elapsed() >= Duration::from_millis(500));
    assert_eq!(lock(&cluster, 1, "long", "bob", 1000).status, 409);
}

#[test]
#[ignore = "needs faketime"]
fn a_repeat_is_applied_once_though_its_first_leader_had_a_slow_clock() {
    let (clocks, mut cluster) = Clocks::start(3);
    let leader = cluster.leader_of("vol");
    clocks.shift(leader, -YEAR);
    let other = leader % 3 + 1;
    let next_id = |cluster: &Cluster| {
        let path = "/v1/volumes/vol/sequences/ids?timeout_ms=60000";
        let reply = cluster.node(other).send("POST", path, &[("Idempotency-Key", "once")], b"");
        let Ids { first, count } = reply.parse();
        (first, count)
    };
    let first = next_id(&cluster);
    cluster.kill([leader]);
    assert_eq!([first, next_id(&cluster)], [(1, 1); 2]);
}
