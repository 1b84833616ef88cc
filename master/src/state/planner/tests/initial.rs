//! Tests the initial placement of new volumes.

use itertools::Itertools;

use super::properties::{for_many_seeds, random_zones};
use super::world::{PACE, World, ids, range};
use crate::state::planner::Health;

#[test]
fn a_pattern_is_one_rotation_of_the_nodes() {
    for (zones, length) in [("a", 1), ("aaa", 3), ("aaaaa", 5), ("aabbcc", 6), ("aabbccdd", 8)] {
        let mut world = World::new(zones);
        let pattern = world.create(10_000, zones.len().min(3) as u8).unwrap();
        assert_eq!(pattern.len(), length, "{zones}");
        assert!(range(world.replicas()) <= 1 && range(world.leaders()) <= 1, "{zones}");
    }
}

#[test]
fn a_large_volume_has_a_short_pattern_though_its_first_rotations_differ() {
    let mut world = World::new("abcda");
    assert!(world.create(10_000, 3).unwrap().len() <= 30);
    world.settle(PACE);
    assert_eq!(world.moved, 0);
}

#[test]
fn a_pattern_is_no_longer_than_the_volume_or_the_limit() {
    let mut world = World::new(&("a".repeat(19) + &"b".repeat(23) + &"c".repeat(29)));
    assert_eq!(world.create(2, 3).unwrap().len(), 2);
    assert!(world.create(100_000, 3).unwrap().len() <= 4096);
}

#[test]
fn new_volumes_on_an_even_cluster_need_no_move() {
    for_many_seeds(|rng| {
        let (zones, replicas) = match rng.u8(..4) {
            0 => ("a".repeat(rng.usize(5..=12)), rng.u8(1..=5)),
            1 => ("abcdefghij"[..rng.usize(5..=10)].to_owned(), rng.u8(1..=5)),
            2 => ("abc".repeat(rng.usize(2..=4)), rng.u8(1..=5)),
            _ => (["a", "b", "c"].map(|zone| zone.repeat(rng.usize(1..=4))).concat(), 3),
        };
        let mut world = World::new(&zones);
        for _ in 0..4 {
            world.create(rng.u32(1..=40), replicas).unwrap();
            world.settle(PACE);
            assert_eq!(world.moved, 0, "{zones}, {replicas} replicas");
        }
    });
}

#[test]
fn on_any_nodes_a_new_volume_is_spread_over_the_zones() {
    for_many_seeds(|rng| {
        let mut world = World::new(&random_zones(rng, 9));
        let (zones, replicas) =
            (world.node_infos.iter().map(|it| it.zone).unique().count(), rng.u8(1..=7));
        for set in world.create(rng.u32(1..=40), replicas).unwrap() {
            assert_eq!(set.iter().unique().count(), usize::from(replicas));
            assert_eq!(world.by_zone(&set).len(), zones.min(set.len()), "{set:?}");
        }
        assert!(world.range_within_zones() <= 1, "{:?}", world.replicas());
    });
}

#[test]
fn small_volumes_take_turns_to_lead() {
    let mut world = World::new("abcab");
    (0..20).for_each(|_| _ = world.create(1, 3));
    assert_eq!(world.leaders(), [4; 5]);
}

#[test]
fn a_node_that_is_down_is_used_only_for_want_of_another_and_never_leads() {
    let mut world = World::new("aaaaaaa");
    world.node(1).health = Health::Down;
    world.node(2).health = Health::Down;
    world.node(3).health = Health::Lost;
    world.node(4).is_leaving = true;
    world.node(5).is_full = true;
    for (replicas, nodes) in [(2, ids(&[6, 7])), (3, ids(&[1, 6, 7]))] {
        for set in world.create(10, replicas).unwrap() {
            assert_eq!(world.info(set[0]).health, Health::Up);
            assert_eq!(set.into_iter().sorted().collect_vec(), nodes);
        }
    }
    assert_eq!(world.create(10, 5), None);
}
