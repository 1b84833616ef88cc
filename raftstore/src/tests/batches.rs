//! Tests of `submit_batch`, and of a state machine that falls behind the commands in its lane.

use std::time::Duration;

use super::ledger::{Fault, Step, command, numbers, padded};
use super::world::{KIB, MAIN, MIB, answer, steady};
use crate::testkit::wait_until;
use crate::{
    Bytes, Error, MAX_BATCH_COMMANDS, MAX_BYTES, PartitionConfig, RequestId, RequestOptions,
};

const OTHER: u64 = 9;

#[tokio::test]
async fn a_batch_from_any_node_applies_in_order_and_replies_in_the_order_of_its_commands() {
    let mut world = steady(4).start().await;
    world.bootstrap(OTHER, [1, 2, 3]).await;
    world.lead(2, OTHER).await;
    // Node 1 leads one partition and follows the other, and node 4 has a replica of neither.
    for (round, node) in (0..).zip([1, 4, 1]) {
        let places = round * 100..(round + 1) * 100;
        let commands =
            places.clone().flat_map(|number| [MAIN, OTHER].map(|id| (id, command(number))));
        let replies = world.server(node).submit_batch(commands).await.unwrap();
        let lengths: Vec<_> =
            places.flat_map(|number| [number + 1; 2]).map(|it| Ok(command(it))).collect();
        assert_eq!(replies, lengths);
    }
    for id in [MAIN, OTHER] {
        assert_eq!(world.agree(id).await, Vec::from_iter(0..300));
    }
}

#[tokio::test]
async fn a_command_that_fails_leaves_the_rest_of_its_batch_alone() {
    let world =
        steady(1).tune(|_, config| config.request_timeout(Duration::from_secs(2))).start().await;
    let commands = [(MAIN, command(1)), (404, command(2)), (MAIN, command(3))];
    let replies = world.server(1).submit_batch(commands).await.unwrap();
    assert_eq!(replies, [Ok(command(1)), Err(Error::UnknownPartition(404.into())), Ok(command(2))]);
}

#[tokio::test]
async fn a_batch_over_a_limit_is_refused_whole_and_an_empty_one_succeeds() {
    let world = steady(1).start().await;
    let server = world.server(1);
    let batch = |count, bytes| server.submit_batch(vec![(MAIN, padded(0, bytes)); count]);
    assert_eq!(batch(MAX_BATCH_COMMANDS + 1, 8).await, Err(Error::TooManyCommands));
    assert_eq!(batch(3, MAX_BYTES / 2).await, Err(Error::TooLarge(MAX_BYTES / 2 * 3)));
    assert_eq!(batch(0, 8).await, Ok(Vec::new()));
    assert_eq!(world.agree(MAIN).await, [0; 0]);
    assert!(batch(MAX_BATCH_COMMANDS, 8).await.unwrap().iter().all(Result::is_ok));
}

#[tokio::test]
async fn a_blocked_machine_holds_only_its_own_commands_share_of_the_budget() {
    let mut world = steady(1).start().await;
    world.bootstrap(OTHER, [1]).await;
    world.submit(OTHER, command(0)).await;
    world.probe(1).trap(Step::Apply, Fault::Block);
    let others = vec![(OTHER, padded(1, 10 * KIB)); 100];
    let batch = world.server(1).submit_batch([(MAIN, command(0))].into_iter().chain(others));
    let budget = &world.server(1).node().mailbox(MAIN.into()).budget;
    wait_until("the answered commands have left the budget", async || budget.used() < KIB).await;
    world.probe(1).release();
    assert!(answer(batch).await.unwrap().iter().all(Result::is_ok));
}

#[tokio::test]
async fn a_batch_for_a_reserved_partition_is_taken_when_the_budget_is_spent() {
    let setup = steady(1).tune(|_, config| config.workers(1).request_bytes(64 * KIB as u64));
    let mut world = setup.start().await;
    world.create_partition(1, PartitionConfig::bootstrap(OTHER, [1]).reserved()).await.unwrap();
    world.probe(1).trap(Step::Apply, Fault::Block);
    let held = world.write(&*world.main(1), 96 * KIB);
    let batch = |id| world.server(1).submit_batch([(id, command(0))]);
    assert_eq!(batch(MAIN).await, Err(Error::Overloaded));
    assert_eq!(batch(OTHER).await, Ok(vec![Ok(command(1))]));
    world.probe(1).release();
    held.await.unwrap();
}

#[tokio::test]
async fn a_machine_that_fell_far_behind_on_commands_with_ids_catches_up() {
    let world = steady(3).start().await;
    let (leader, probe) = (world.main(1), world.probe(3));
    probe.trap(Step::Apply, Fault::Block);
    let count = 12 * MIB / (32 * KIB);
    for number in 0..count as u64 {
        let options = RequestOptions::new().request_id(RequestId::from(u128::from(number) + 1));
        leader.submit_with(padded(number, 32 * KIB), options).await.unwrap();
    }
    probe.release();
    answer(world.main(3).read_barrier()).await.unwrap();
    assert_eq!(numbers(&world.main(3).query_local(Bytes::new()).await.unwrap()).len(), count);
}
