//! Tests which moves are planned in particular cases.

use itertools::Itertools;
use raftstore::NodeId;

use super::world::{PACE, World, ids, range};
use crate::state::planner::{Health, Pace, exchange, replacement};
use crate::state::usage::Weight;

const NO_BALANCE: Pace = Pace { balance: false, ..PACE };

/// Each move's partition, and its nodes in order of id.
fn planned(world: &World, pace: Pace) -> Vec<(u64, Vec<u64>)> {
    let moves = world.plan(pace).into_iter();
    moves.map(|it| (it.partition.0, it.nodes.iter().map(|id| id.0).sorted().collect())).collect()
}

#[test]
fn the_weakest_partition_is_mended_first_and_a_changed_count_last() {
    let mut world = World::new("aaaaaaa");
    world.place(&[1, 2, 3]).wanted = 4;
    world.place(&[1, 2, 6]);
    world.place(&[1, 2, 3, 4, 7]);
    world.place(&[1, 2, 7]);
    world.node(6).is_leaving = true;
    world.node(7).health = Health::Lost;
    let order = |pace| planned(&world, pace).into_iter().map(|(id, _)| id).collect_vec();
    assert_eq!(order(NO_BALANCE), [3, 2, 1, 0]);
    assert_eq!(order(Pace { moves: 1, ..NO_BALANCE }), [3]);
}

#[test]
fn a_node_that_is_only_down_keeps_its_replicas_and_its_leaders() {
    let mut world = World::new("aaa");
    world.create(30, 3);
    world.join("a");
    world.node(1).health = Health::Down;
    assert_eq!(world.plan(PACE), []);
}

#[test]
fn a_lost_replica_stays_listed_until_a_node_can_take_it() {
    let mut world = World::new("aaa");
    world.create(30, 3);
    world.node(1).health = Health::Lost;
    world.settle(PACE);
    assert_eq!((world.replicas(), world.leaders()), (vec![30; 3], vec![0, 15, 15]));
    world.join("a");
    world.settle(PACE);
    assert_eq!((world.replicas(), world.leaders()), (vec![0, 30, 30, 30], vec![0, 10, 10, 10]));
}

#[test]
fn an_unknown_node_counts_as_lost() {
    let mut world = World::new("aaa");
    world.place(&[1, 2, 99]);
    world.place(&[1, 98, 99]);
    assert_eq!(planned(&world, PACE), [(0, vec![1, 2, 3])]);
}

#[test]
fn repair_waits_for_a_busy_node_of_the_right_zone() {
    let mut world = World::new("abccab");
    (0..5).for_each(|_| _ = world.place(&[1, 2, 3]));
    world.node(3).health = Health::Lost;
    assert_eq!(planned(&world, NO_BALANCE), [(0, vec![1, 2, 4]), (1, vec![1, 2, 4])]);
}

#[test]
fn a_stranded_move_goes_elsewhere_if_it_must_and_otherwise_back() {
    let mut world = World::new("aaaaaa");
    world.place(&[1, 2, 5]).from = Some(ids(&[1, 2, 3]));
    world.place(&[1, 2, 5]).from = Some(ids(&[1, 2, 4]));
    world.node(4).health = Health::Lost;
    world.node(5).health = Health::Down;
    let pace = Pace { moves: 2, ..PACE };
    assert_eq!(planned(&world, pace), [(0, vec![1, 2, 3]), (1, vec![1, 2, 6])]);
}

#[test]
fn a_lone_replica_stays_where_it_is_until_it_can_become_three() {
    let mut world = World::new("aa");
    (0..6).for_each(|_| world.place(&[1]).wanted = 3);
    assert_eq!(world.plan(PACE), []);
    world.join("a");
    while world.step(PACE) + world.finish(|| true) > 0 {
        assert!(world.records.iter().all(|record| record.nodes.len() != 2));
    }
    assert_eq!((world.replicas(), world.leaders()), (vec![6; 3], vec![2; 3]));
}

#[test]
fn growth_to_three_is_called_off_if_a_newcomer_goes_down() {
    let mut world = World::new("aaa");
    world.place(&[1, 2, 3]).from = Some(ids(&[1]));
    world.node(3).health = Health::Down;
    assert_eq!(planned(&world, PACE), [(0, vec![1])]);
}

#[test]
fn a_lower_count_drops_a_silent_replica_and_then_a_crowded_one() {
    let mut world = World::new("abcab");
    world.place(&[1, 2, 3, 4, 5]).wanted = 3;
    world.node(2).health = Health::Down;
    assert_eq!(planned(&world, PACE), [(0, vec![1, 3, 5])]);
}

#[test]
fn a_manual_placement_is_repaired_but_not_balanced() {
    let mut world = World::new("aaabc");
    (0..4).for_each(|_| world.place(&[1, 2, 3]).is_pinned = true);
    assert_eq!(world.plan(PACE), []);
    world.node(3).health = Health::Lost;
    world.settle(PACE);
    assert_eq!(world.replicas(), [4, 4, 0, 2, 2]);
}

#[test]
fn new_nodes_get_their_share_of_every_volume_and_no_replica_moves_twice() {
    let mut world = World::new("aaa");
    (0..3).for_each(|_| _ = world.create(100, 3));
    world.join("aa");
    assert_eq!(world.plan(NO_BALANCE), []);
    world.settle(PACE);
    assert_eq!((world.replicas(), world.leaders()), (vec![180; 5], vec![60; 5]));
    assert_eq!(world.moved, 2 * 180);
    for volume in world.records.chunks(100) {
        let shares = world.count_by_node(volume.iter().flat_map(|record| &record.nodes));
        assert!(range(shares.clone()) <= 2, "{shares:?}");
    }
}

#[test]
fn a_node_alone_in_one_of_three_zones_keeps_every_partition() {
    let mut world = World::new("abc");
    world.create(100, 3);
    world.join("ab");
    world.settle(PACE);
    assert_eq!((world.replicas(), world.moved), (vec![50, 50, 100, 50, 50], 100));
    assert!(range(world.leaders()) <= 2, "{:?}", world.leaders());
}

#[test]
fn a_replacement_keeps_the_spread_and_is_the_lightest_that_does() {
    let mut world = World::new("abcacc");
    world.place(&[1, 2, 3]);
    world.place(&[1, 2, 5]);
    let choose = |world: &World| {
        replacement(&world.node_infos, world.states(), world.states().next()?, NodeId(3))
    };
    assert_eq!(choose(&world), Some(NodeId(6)));
    world.node(6).is_full = true;
    assert_eq!(choose(&world), Some(NodeId(5)));
    world.node(5).is_leaving = true;
    assert_eq!(choose(&world), Some(NodeId(4)));
    world.node(4).health = Health::Down;
    assert_eq!(choose(&world), None);
}

#[test]
fn a_leadership_is_passed_along_when_the_busiest_node_shares_nothing_with_the_idlest() {
    let mut world = World::new("aaa");
    for nodes in [[1, 2], [1, 2], [2, 3]] {
        world.place(&nodes);
    }
    world.node_infos.iter_mut().for_each(|info| info.is_full = true);
    assert_eq!(world.step(Pace { leader_changes: 1, ..PACE }), 0);
    assert_eq!(world.step(PACE), 2);
    assert_eq!(world.leaders(), [1, 1, 1]);
}

#[test]
fn exchanges_even_out_bytes_and_load_and_leave_the_counts_even() {
    for seed in 0..20 {
        let (mut world, mut random) = (World::new("aaaaa"), fastrand::Rng::with_seed(seed));
        world.create(25, 3);
        // Those that the first node has are large, and those that the second leads are busy.
        let mut weigh = |record: &super::world::Record| Weight {
            bytes: random.u64(50..if record.nodes.contains(&NodeId(1)) { 256 } else { 60 }) << 20,
            load: if record.nodes[0] == NodeId(2) { 5000 } else { 0 },
        };
        let weights = world.records.iter().map(&mut weigh).collect_vec();
        for round in 0.. {
            world.settle(PACE);
            let moves = exchange(&world.node_infos, world.states(), &weights, PACE);
            if moves.is_empty() {
                break;
            }
            assert!(round < 40, "seed {seed} goes back and forth");
            moves
                .into_iter()
                .for_each(|it| world.records[it.partition.0 as usize].nodes = it.nodes);
        }
        let borne = |node, of: fn(&[NodeId], Weight, NodeId) -> u64| {
            world
                .records
                .iter()
                .zip(&weights)
                .map(|(it, &weight)| of(&it.nodes, weight, node))
                .sum::<u64>()
        };
        let bytes = (1..=5)
            .map(|id| borne(NodeId(id), |nodes, it, id| it.bytes * u64::from(nodes.contains(&id))));
        let (least, most) = bytes.minmax().into_option().unwrap();
        let load = (1..=5)
            .map(|id| borne(NodeId(id), |nodes, it, id| it.load * u64::from(nodes[0] == id)))
            .max();
        assert!(
            most - least <= most / 6 && load <= Some(10_000),
            "seed {seed}: {least} to {most}, and {load:?}"
        );
        assert!(range(world.replicas()) <= 1 && range(world.leaders()) <= 1);
    }
}
