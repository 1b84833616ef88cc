//! These tests write values of several MiB, on a bad network and from a crowd of clients.
//!
//! The tests assert what comes first and what succeeds. They print their times, which
//! `docs/internals/performance.md` quotes.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use crate::harness::{Client, Cluster, Conditions, Relays, Reply};

const LARGE_BYTES: usize = 4 << 20;
/// No leader is replaced, however slowly a busy machine runs these tests.
const STEADY: [&str; 2] = ["--election-timeout", "20s"];

/// Starts three nodes with a round trip of 50 ms, 1% loss and 100 Mbit/s between them, and creates
/// the volumes `large` and `small`. Returns the leader of `large` too.
fn distant_cluster() -> (Cluster, Relays, Client) {
    let mut cluster = Cluster::unstarted(3, &STEADY);
    (1..=3).for_each(|id| cluster.give_port_of(id, id + 3));
    let conditions =
        Conditions { delay: Duration::from_millis(25), loss: 0.01, bytes_per_second: 12_500_000 };
    let pairs = (1..=3).map(|id| (cluster.ports.address(id), cluster.address(id)));
    let relays = Relays::start(pairs, conditions);
    cluster.restart(1..=3);
    create_volumes(&cluster);
    let advertised = cluster.node(1).partitions("large").remove(0).leader_addr;
    let leader = cluster.node((1..=3).find(|&id| advertised == cluster.ports.address(id)).unwrap());
    (cluster, relays, leader)
}

fn create_volumes(cluster: &Cluster) {
    for volume in ["large", "small"] {
        cluster.node(1).create_volume(volume, 1);
        cluster.nodes().iter().for_each(|node| _ = node.write(volume, "first", "value"));
    }
}

fn put(node: &Client, volume: &str, key: usize, bytes: usize, timeout_ms: u32) -> Reply {
    let path = format!("/v1/volumes/{volume}/keys/{key}?timeout_ms={timeout_ms}");
    node.send("PUT", &path, &[], &vec![7; bytes])
}

/// Writes to `small` for as long as `work` takes. Returns how long each write took, in rising order.
fn small_puts_during(node: &Client, work: impl FnOnce() + Send) -> Vec<Duration> {
    let mut times = Vec::new();
    thread::scope(|scope| {
        let work = scope.spawn(work);
        while !work.is_finished() {
            let started = Instant::now();
            let reply = put(node, "small", 0, 100, 30_000);
            assert_eq!(reply.status, 200, "{}", reply.text());
            times.push(started.elapsed());
        }
    });
    times.sort();
    times
}

#[test]
fn small_puts_pass_a_large_one_on_a_slow_lossy_network() {
    let (_cluster, _relays, leader) = distant_cluster();
    let times = small_puts_during(&leader, || {
        for key in 0..3 {
            let started = Instant::now();
            assert_eq!(put(&leader, "large", key, LARGE_BYTES, 50_000).status, 200);
            println!("a large put took {:?}", started.elapsed());
        }
    });
    println!(
        "small puts took {:?} at the median and {:?} at most",
        times[times.len() / 2],
        times[times.len() - 1]
    );
    // If small puts had to wait for large ones, there would be only one for each large put.
    assert!(times.len() > 4, "{times:?}");
}

#[test]
fn large_puts_whose_clients_have_given_up_are_not_sent() {
    let (_cluster, _relays, leader) = distant_cluster();
    let statuses: Vec<_> = thread::scope(|scope| {
        let leader = &leader;
        let puts =
            (0..24).map(|key| scope.spawn(move || put(leader, "large", key, LARGE_BYTES, 3000)));
        puts.collect::<Vec<_>>().into_iter().map(|put| put.join().unwrap().status).collect()
    });
    leader.write("large", "last?timeout_ms=50000", "value");
    let refused: Vec<_> = (0..).zip(&statuses).filter(|(_, status)| **status == 503).collect();
    assert!(refused.len() >= 8, "{statuses:?}");
    for (key, _) in refused {
        assert_eq!(leader.read("large", &key.to_string()), None);
    }
}

#[test]
fn a_crowd_with_large_values_is_refused_in_part_and_other_volumes_are_served() {
    let cluster = Cluster::start_with(3, &STEADY);
    create_volumes(&cluster);
    let (node, has_written) = (&cluster.node(1), &AtomicBool::new(false));
    // Together these puts are more bytes than the node may hold for all its requests.
    small_puts_during(node, || {
        thread::scope(|scope| {
            for _ in 0..80 {
                scope.spawn(|| {
                    let reply = put(node, "large", 0, LARGE_BYTES, 50_000);
                    has_written.fetch_or(reply.status == 200, Relaxed);
                    if reply.status != 200 {
                        reply.assert_error(503, "overloaded", "");
                    }
                });
            }
        })
    });
    assert!(has_written.load(Relaxed));
}
