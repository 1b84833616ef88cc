//! What the metrics and the log tell an operator.

use itertools::Itertools;
use serde_json::Value;

use crate::harness::{Client, Cluster, assert_says, wait_until};

#[track_caller]
fn wait_for_metric(node: &Client, series: &str, test: impl Fn(f64) -> bool) {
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
        wait_for_metric(&node, series, |value| value > 0.0);
    }
    wait_for_metric(&node, "raftstore_budget_used_bytes{budget=\"apply\"}", |bytes| bytes == 0.0);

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
    wait_for_metric(&node, "raftstore_partitions_leaderless", |count| count == 7.0);
    wait_for_metric(&node, ROUND_TRIP, f64::is_nan);
    cluster.restart([2, 3]);
    wait_for_health(&node, [0, 0, 1, 1]);
}

#[track_caller]
fn json_lines(log: &str) -> Vec<Value> {
    let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[test]
fn a_json_log_sums_up_changes_of_leader_and_ends_in_json_too() {
    const PARTITIONS: u32 = 600;
    let mut cluster = Cluster::start_with(3, &["--log-format", "json"]);
    cluster.node(1).create_volume("vol", PARTITIONS);
    cluster.kill([3]);
    let mut lines = Vec::new();
    wait_until("the log to count the changes", || {
        lines = json_lines(&cluster.process(1).output());
        let summaries = lines.iter().filter(|line| line["message"] == "leaders have changed");
        summaries.map(|line| line["changes"].as_u64().unwrap()).sum::<u64>()
            > u64::from(PARTITIONS + PARTITIONS / 4)
    });
    assert!(lines.len() < 60, "{lines:#?}");

    cluster.set_flags(&["--log-format", "json", "--cluster-name", "other\n\"name\""]);
    let last = json_lines(&cluster.refusal(3)).pop().unwrap();
    assert_eq!(last["level"], "ERROR");
    assert_says(last["message"].as_str().unwrap(), "belongs to cluster \"raftstore\"");
}
