//! Tests the choice of the metadata group's voters.

use itertools::Itertools;

use super::properties::{for_many_seeds, random_zones};
use super::world::{World, ids};
use crate::state::planner::{Health, Vote, voters};

fn chosen(world: &World, current: &[u64]) -> Vec<u64> {
    voters(&world.node_infos, &ids(current)).into_iter().map(|id| id.0).collect()
}

#[test]
fn there_are_up_to_five_voters_unless_only_fewer_survive_the_loss_of_a_zone() {
    assert_eq!(chosen(&World::new("aaaaaaa"), &[5, 6, 7]), [1, 2, 5, 6, 7]);
    assert_eq!(chosen(&World::new("aaaaabbc"), &[1, 2, 3, 4, 5]), [1, 2, 6, 7, 8]);
    assert_eq!(chosen(&World::new("abcaa"), &[1, 2, 3]), [1, 2, 3]);
}

#[test]
fn the_number_of_voters_is_odd_unless_an_operator_has_chosen_them_all() {
    assert_eq!(chosen(&World::new("aa"), &[1]), [1]);
    assert_eq!(chosen(&World::new("aa"), &[2]), [2]);
    assert_eq!(chosen(&World::new("ab"), &[1, 2]), [1]);
    assert_eq!(chosen(&World::new("aaaa"), &[2, 3, 4]), [2, 3, 4]);
    assert_eq!(chosen(&World::new("abcd"), &[1, 2, 3, 4]), [1, 2, 3]);
    let mut world = World::new("aa");
    world.node_infos.iter_mut().for_each(|info| info.vote = Vote::Always);
    assert_eq!(chosen(&world, &[1]), [1, 2]);
}

#[test]
fn a_voter_is_kept_while_down_and_replaced_once_lost_or_leaving() {
    let mut world = World::new("aaaaaaa");
    world.node(1).health = Health::Down;
    assert_eq!(chosen(&world, &[1, 2, 3, 4, 5]), [1, 2, 3, 4, 5]);
    world.node(1).health = Health::Lost;
    world.node(2).is_leaving = true;
    assert_eq!(chosen(&world, &[1, 2, 3, 4, 5]), [3, 4, 5, 6, 7]);
}

#[test]
fn with_no_node_to_take_its_vote_a_lost_voter_stays_only_in_a_group_of_three() {
    let (mut three, mut five) = (World::new("aaa"), World::new("aaaaa"));
    three.node(1).health = Health::Lost;
    five.node(1).health = Health::Lost;
    assert_eq!(chosen(&three, &[1, 2, 3]), [1, 2, 3]);
    assert_eq!(chosen(&five, &[1, 2, 3, 4, 5]), [2, 3, 4]);
}

#[test]
fn an_operators_choice_is_honoured_unless_it_leaves_no_voter() {
    let mut world = World::new("aaaaaaa");
    world.node(1).vote = Vote::Never;
    world.node(7).vote = Vote::Always;
    assert_eq!(chosen(&world, &[1, 2, 3, 4, 5]), [2, 3, 4, 5, 7]);
    world.node_infos.iter_mut().for_each(|info| info.vote = Vote::Never);
    assert_eq!(chosen(&world, &[2, 1]), [2, 1]);
}

#[test]
fn new_voters_have_a_live_majority_and_are_chosen_again_next_time() {
    for_many_seeds(|rng| {
        let mut world = World::new(&random_zones(rng, 8));
        for _ in 0..10 {
            let info = world.node(rng.usize(1..=8));
            match rng.u8(..3) {
                0 => info.health = rng.choice([Health::Up, Health::Down, Health::Lost]).unwrap(),
                1 => info.vote = rng.choice([Vote::Auto, Vote::Always, Vote::Never]).unwrap(),
                _ => info.is_leaving ^= true,
            }
            let current = (1..=8).filter(|&number| number == 1 || rng.bool()).collect_vec();
            let next = chosen(&world, &current);
            assert!(next == current || world.has_quorum(&ids(&next)), "{current:?} to {next:?}");
            assert_eq!(chosen(&world, &next), next, "from {current:?} in {:?}", world.node_infos);
        }
    });
}
