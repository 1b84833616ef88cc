//! Tests of cluster health, on clusters that exist only as metadata.

use std::sync::Arc;

use raftstore_api::VolumeName;

use super::*;
use crate::service::status::condition::Behind;
use crate::service::status::{IdSet, MissingLink};
use crate::state::metadata::tests::Replica;

const NOTHING: [&str; 0] = [];

fn nodes(numbers: &[u64]) -> Vec<NodeId> {
    numbers.iter().copied().map(NodeId).collect()
}

fn only(id: u64) -> IdSet {
    IdSet::from_iter([PartitionId(id)])
}

/// A cluster of nodes 1 to 5, in zones a, b, c, a and b. Partition 2 is on nodes 1, 2 and 3, and
/// partition 3 is on `second`.
fn five_nodes(second: &[u64]) -> Arc<View> {
    let mut replica = Replica::founded(&["a", "b", "c", "a", "b"]);
    replica.create("vol", &[&[1, 2, 3], second], 2).unwrap();
    replica.view()
}

/// Judges a cluster whose members all vote in the metadata group.
fn examine(view: &View, live: &[u64], conditions: Conditions) -> ClusterHealth {
    let voters = view.members().map(|node| node.id).collect_vec();
    ClusterHealth::of(view, &voters, true, &Live(nodes(live).into_iter().collect()), &conditions)
}

/// The verdict when all five nodes are heard, and node 1 gives this answer.
fn when_node_1_says(condition: Option<Condition>) -> ClusterHealth {
    examine(&five_nodes(&[3, 4, 5]), &[1, 2, 3, 4, 5], [(NodeId(1), condition)].into())
}

#[test]
fn the_weakest_group_decides_how_many_failures_are_tolerated() {
    let health = |second: [u64; 3], live| examine(&five_nodes(&second), live, Conditions::new());
    let healthy = health([3, 4, 5], &[1, 2, 3, 4, 5]);
    assert_eq!((healthy.failures_tolerated, healthy.survives_zone_loss), (1, true));
    assert_eq!([healthy.problems, healthy.warnings], [NOTHING; 2]);
    assert!(!health([1, 4, 5], &[1, 2, 3, 4, 5]).survives_zone_loss);

    let hurt = health([3, 4, 5], &[1, 2, 3]);
    assert_eq!((hurt.failures_tolerated, hurt.survives_zone_loss), (0, false));
    assert_eq!([&hurt.without_quorum, &hurt.lacking], [&[PartitionId(3)]; 2]);
    assert_eq!(hurt.problems[2..], ["node 4 at h:4 is down", "node 5 at h:5 is down"]);
}

#[test]
fn a_replica_on_a_node_that_is_heard_counts_only_if_it_works() {
    let sound = Condition::default;
    let behind = vec![Behind { node: NodeId(2), partitions: only(2) }];
    let refused = vec![MissingLink { peer: NodeId(2), refusal: Some("it has forgotten".into()) }];
    let stuck = Some("a worker is stuck".to_owned());
    for (condition, problem) in [
        (Some(Condition { behind, ..sound() }), "node 2 has 1 replicas that stay behind"),
        (Some(Condition { stopped: only(2), ..sound() }), "have a replica that has stopped"),
        (Some(Condition { leaderless: only(2), ..sound() }), "stay without a leader"),
        (Some(Condition { missing_links: refused, ..sound() }), "to node 2: it has forgotten"),
        (Some(Condition { is_disk_full: true, ..sound() }), "node 1 at h:1 is out of disk"),
        (Some(Condition { is_halted: true, obstacle: stuck, ..sound() }), "not ready: a worker"),
        (None, "node 1 at h:1 does not answer"),
    ] {
        let health = when_node_1_says(condition);
        assert!(health.problems.iter().any(|it| it.contains(problem)), "{problem}: {health:?}");
        assert_eq!(health.failures_tolerated, 0, "{problem}");
        assert_eq!((health.lacking, health.without_quorum), (vec![PartitionId(2)], vec![]));
    }
    assert_eq!(when_node_1_says(Some(sound())).problems, NOTHING);
}

#[test]
fn a_full_volume_is_a_warning_and_no_problem() {
    let mut view = View::clone(&five_nodes(&[3, 4, 5]));
    let name: VolumeName = "vol".parse().unwrap();
    Arc::make_mut(view.volumes.get_mut(&name).unwrap()).limits.is_full = true;
    let health = examine(&view, &[1, 2, 3, 4, 5], Conditions::new());
    assert_eq!(health.problems, NOTHING);
    assert_eq!(health.warnings, ["volume vol has reached its capacity"]);
}

#[test]
fn volumes_with_too_few_replicas_are_named_and_the_rest_counted() {
    let mut replica = Replica::founded(&["a"; 3]);
    (0..7).for_each(|number| replica.create(&format!("vol{number}"), &[&[1]], 1).unwrap());
    let health = examine(&replica.view(), &[1, 2, 3], Conditions::new());
    assert_eq!((health.problems.len(), health.failures_tolerated), (0, 0));
    assert!(health.warnings[0].ends_with("run `master volume update vol0 --replicas 3`"));
    assert_eq!(health.warnings[EXAMPLES..], ["2 more volumes have too few replicas"]);
}
