//! Tests properties that must hold of any cluster, on seeded random ones. [`World::step`] also checks
//! every plan for quorums and pace.

use std::collections::HashSet;
use std::time::Instant;

use fastrand::Rng;
use itertools::Itertools;

use super::world::{World, range};
use crate::state::planner::{Health, Pace};

/// Runs `check` with each of a few hundred seeds. The output of a failed test ends with its seed.
pub(super) fn for_many_seeds(check: impl Fn(&mut Rng)) {
    for seed in 0..200 {
        println!("seed {seed}");
        check(&mut Rng::with_seed(seed));
    }
}

pub(super) fn random_zones(rng: &mut Rng, nodes: usize) -> String {
    let last = rng.char('a'..='e');
    (0..nodes).map(|_| rng.char('a'..=last)).collect()
}

/// Builds a cluster whose volumes are placed at random, with no regard for zones or balance.
fn random_world(rng: &mut Rng) -> World {
    let nodes = rng.usize(1..=12);
    let mut world = World::new(&random_zones(rng, nodes));
    let mut numbers = (1..=nodes as u64).collect_vec();
    for volume in 0..rng.u64(1..=3) {
        let replicas = rng.usize(1..=nodes.min(5));
        for _ in 0..rng.usize(1..=20) {
            rng.shuffle(&mut numbers[..nodes.min(replicas + 2)]);
            world.place(&numbers[..replicas]).volume = volume;
        }
        rng.shuffle(&mut numbers);
    }
    world
}

fn random_pace(rng: &mut Rng) -> Pace {
    let (moves_per_node, moves) = (rng.usize(1..=4), rng.usize(1..=16));
    Pace { moves_per_node, moves, leader_changes: rng.usize(1..=16), ..Pace::UNLIMITED }
}

/// Makes one random change to a node or a partition.
fn disturb(world: &mut World, rng: &mut Rng) {
    let (node, record) = (rng.usize(1..=world.node_infos.len()), rng.usize(..world.records.len()));
    match rng.u8(..9) {
        0 => world.node(node).health = Health::Down,
        1 => world.node(node).health = Health::Lost,
        2 | 3 => world.node(node).health = Health::Up,
        4 => world.node(node).is_leaving ^= true,
        5 => world.node(node).is_full ^= true,
        6 => world.join(&random_zones(rng, 1)),
        7 => world.records[record].is_pinned = true,
        _ => world.records[record].wanted = rng.u8(1..=5),
    }
}

#[test]
fn after_random_disturbances_planning_ends_with_every_possible_repair_made() {
    for_many_seeds(|rng| {
        let mut world = random_world(rng);
        let replicas_per_node = if rng.bool() { u32::MAX } else { rng.u32(5..40) };
        let pace = Pace { replicas_per_node, balance: rng.u8(..4) > 0, ..random_pace(rng) };
        for _ in 0..20 {
            disturb(&mut world, rng);
            world.step(pace);
            world.finish(|| rng.bool());
        }
        // Lift the limits, so that moves which are stuck without a quorum do not use them up.
        world.settle(Pace { moves: usize::MAX, moves_per_node: usize::MAX, ..pace });

        let open = world.node_infos.iter().zip(world.replicas()).filter(|(info, replicas)| {
            let has_space = !info.is_full && *replicas < replicas_per_node as usize;
            info.health == Health::Up && !info.is_leaving && has_space
        });
        let open = open.map(|(info, _)| info.id).collect_vec();
        let must_be_vacated =
            |&id| world.info(id).health == Health::Lost || world.info(id).is_leaving;
        for record in &world.records {
            if record.from.is_none() && world.has_quorum(&record.nodes) {
                let staying = record.nodes.iter().filter(|id| !must_be_vacated(*id)).count();
                let spare = open.iter().filter(|id| !record.nodes.contains(id)).count();
                let skips_two = (record.nodes.len(), staying) == (1, 1) && record.wanted > 2;
                let has_spare = spare > usize::from(skips_two);
                assert!(record.nodes.len() <= usize::from(record.wanted), "{record:?}");
                assert!(staying == usize::from(record.wanted) || !has_spare, "{record:?}");
            }
        }
    });
}

#[test]
fn a_sound_cluster_ends_spread_and_even_and_never_returns_to_an_earlier_state() {
    for_many_seeds(|rng| {
        let (mut world, pace) = (random_world(rng), random_pace(rng));
        let mut seen = HashSet::new();
        loop {
            let has_planned = world.step(pace) > 0;
            let state = world.records.iter().map(|record| record.nodes.clone()).collect_vec();
            assert!(!has_planned || seen.insert(state), "it oscillates");
            if world.finish(|| rng.bool()) == 0 && !has_planned {
                break;
            }
        }
        let (replicas, leaders) = (world.replicas(), world.leaders());
        assert!(world.range_within_zones() <= 1, "{replicas:?}");
        for record in &world.records {
            let zones = world.by_zone(&record.nodes);
            let most = zones.values().max().unwrap();
            for spare in world.node_infos.iter().filter(|info| !record.nodes.contains(&info.id)) {
                assert!(zones.get(spare.zone).unwrap_or(&0) + 1 >= *most, "{record:?}");
            }
            let led = record.nodes.iter().map(|id| leaders[id.0 as usize - 1]).collect_vec();
            assert!(led.iter().all(|other| led[0] <= other + 1), "{leaders:?}");
        }
    });
}

#[test]
fn when_every_node_has_its_share_of_replicas_it_leads_its_share() {
    for_many_seeds(|rng| {
        let (nodes, share) = (rng.usize(4..=9), rng.usize(1..=12));
        let mut world = World::new("aaa");
        world.create((nodes * share) as u32, 3);
        for _ in 3..nodes {
            world.join("a");
            world.step(random_pace(rng));
            world.finish(|| rng.bool());
        }
        world.settle(Pace { leader_changes: nodes, ..random_pace(rng) });
        assert_eq!(world.replicas(), vec![3 * share; nodes]);
        assert_eq!(world.leaders(), vec![share; nodes]);
    });
}

#[test]
fn with_three_zones_every_partition_outlives_any_one() {
    for_many_seeds(|rng| {
        let mut world = World::new("aaaaa");
        world.create(rng.u32(1..20), 3);
        world.create(rng.u32(1..20), 5);
        world.join(&("b".repeat(rng.usize(2..5)) + &"c".repeat(rng.usize(2..5))));
        world.settle(random_pace(rng));
        for record in &world.records {
            let zones = world.by_zone(&record.nodes);
            assert!(zones.values().all(|there| 2 * there < record.nodes.len()), "{record:?}");
        }
    });
}

#[test]
#[ignore = "takes over ten seconds unoptimised"]
fn a_million_partitions_on_a_thousand_nodes_settle() {
    let mut world = World::new(&"abcde".repeat(198));
    (0..4).for_each(|_| _ = world.create(250_000, 3));
    world.join(&"abcde".repeat(2));
    (1..=5).for_each(|number| world.node(number * 101).health = Health::Lost);
    (1..=5).for_each(|number| world.node(number * 101 + 50).is_leaving = true);

    let pace = Pace { moves_per_node: 1000, moves: 8000, leader_changes: 8000, ..Pace::UNLIMITED };
    let started = Instant::now();
    let rounds = world.settle(pace);
    println!("{} moves in {rounds} plans and {:?}", world.moved, started.elapsed());

    let stays = |index: &usize| world.node_infos[*index].health == Health::Up;
    let staying = (0..1000).filter(stays).filter(|&index| !world.node_infos[index].is_leaving);
    let (staying, replicas, leaders) = (staying.collect_vec(), world.replicas(), world.leaders());
    assert_eq!(staying.iter().map(|&index| replicas[index]).sum::<usize>(), 3_000_000);
    assert!(range(staying.iter().map(|&index| replicas[index])) <= 1);
    assert!(range(staying.iter().map(|&index| leaders[index])) <= 1);
    // The ten nodes that went held 30,303 replicas, and a few more make the rest level.
    assert!(world.moved < 31_000, "{} moves", world.moved);
}
