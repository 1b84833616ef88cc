//! These tests check what the metrics tell an operator.

use itertools::Itertools;

use crate::harness::{Client, Cluster, wait_until};

#[track_caller]
fn wait_until_metric(node: &Client, series: &str, test: impl Fn(f64) -> bool) {
    wait_until(series, || node.metric(series).is_some_and(&test));
}

#[track_caller]
fn wait_for_health(node: &Client, expected: [u8; 4]) {
    let series = [
        "master_under_replicated_partitions",
        "master_partitions_without_quorum",
        "master_failures_tolerated",
        "master_metadata_has_leader",
    ];
    wait_until(&format!("{series:?} to be {expected:?}"), || {
        series.map(|series| node.metric(series)) == expected.map(|value| Some(value.into()))
    });
}

#[test]
fn the_metrics_follow_a_cluster_as_it_loses_nodes_and_gets_them_back() {
    const ROUND_TRIP: &str = "raftstore_peer_round_trip_seconds{peer=\"3\"}";
    let mut cluster = Cluster::start(3);
    let node = cluster.node(1);
    node.create_volume("vol", 6);
    wait_for_health(&node, [0, 0, 1, 1]);
    assert_eq!(node.metric("master_partitions"), Some(6.0));
    (0..30).for_each(|key| _ = node.write("vol", &key.to_string(), "value"));
    for series in [
        "raftstore_commit_seconds_sum",
        "raftstore_apply_seconds_sum",
        "raftstore_budget_used_bytes{budget=\"log\"}",
        "master_disk_free_bytes{disk=\"data\"}",
        ROUND_TRIP,
    ] {
        wait_until_metric(&node, series, |value| value > 0.0);
    }
    node.wait_for_metric("raftstore_budget_used_bytes{budget=\"apply\"}", 0.0);

    let leader = cluster.leader_of("vol");
    let survivors = (1..=3).filter(|&id| id != leader).map(|id| cluster.node(id)).collect_vec();
    let won = || {
        survivors
            .iter()
            .filter_map(|node| node.metric("raftstore_elections_won_total"))
            .sum::<f64>()
    };
    let before = won();
    cluster.kill([leader]);
    wait_for_health(&survivors[0], [6, 0, 0, 1]);
    wait_until("an election to be counted", || won() > before);
    cluster.restart([leader]);

    cluster.kill([2, 3]);
    wait_for_health(&node, [6, 6, 0, 0]);
    node.wait_for_metric("raftstore_partitions_leaderless", 7.0);
    wait_until_metric(&node, ROUND_TRIP, f64::is_nan);
    cluster.restart([2, 3]);
    wait_for_health(&node, [0, 0, 1, 1]);
}

#[test]
fn every_series_has_help_text_and_the_process_is_measured() {
    let cluster = Cluster::start(3);
    let node = cluster.node(1);
    node.create_volume_with_replicas("vol", 1, 2);
    node.write("vol", "key", "value");
    let text = node.get("/metrics").text();
    let names = |kind: &str| {
        let lines = text.lines().filter_map(|line| line.strip_prefix(kind));
        lines.filter_map(|line| line.split(' ').next()).sorted().collect_vec()
    };
    assert_eq!(names("# HELP "), names("# TYPE "));
    for series in ["process_resident_memory_bytes", "process_open_fds", "raftstore_partitions"] {
        assert!(node.metric(series) > Some(0.0), "{series}");
    }
}
