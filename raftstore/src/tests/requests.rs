//! Commands and reads: forwarding, order, request ids, remote handles and limits.

use std::time::Duration;

use super::ledger::{Fault, Step, command, numbers, padded};
use super::world::{KIB, MAIN, add, each_kind, quick, remove, retry, steady};
use crate::testkit::wait_until;
use crate::{
    Bytes, Error, MAX_BYTES, MemberType, NodeId, Partition, PartitionConfig, RequestOptions,
};

#[tokio::test]
async fn commands_apply_in_the_order_of_their_calls_through_any_handle() {
    let world = steady(4).start().await;
    let handles = [world.main(1), world.main(2), world.server(4).remote(MAIN, [3])];
    for (first, handle) in (0..).step_by(500).zip(handles) {
        let calls = (first..first + 500).map(|number| (number, handle.submit(command(number))));
        for (number, call) in calls.collect::<Vec<_>>().into_iter().rev() {
            assert_eq!(numbers(&call.await.unwrap()), [number + 1]);
        }
    }
    assert_eq!(world.agree(MAIN).await, Vec::from_iter(0..1500));
}

#[tokio::test]
async fn a_command_is_applied_even_if_its_future_is_dropped() {
    let world = steady(1).start().await;
    drop(world.main(1).submit(command(5)));
    world.main(1).submit(command(6)).await.unwrap();
    assert_eq!(world.agree(MAIN).await, [5, 6]);
}

#[tokio::test]
async fn order_is_kept_and_nothing_fails_across_transfers() {
    let world = steady(4).start().await;
    let mut next = 0;
    for handle in [world.main(1), world.server(4).remote(MAIN, [1, 2, 3])] {
        for successor in [2, 3, 1] {
            let transfer = world.main(2).transfer_leader(NodeId(successor));
            let mut calls = Vec::new();
            wait_until("the successor leads", async || {
                calls.extend((next..next + 20).map(|number| handle.submit(command(number))));
                next += 20;
                world.main(successor).is_leader()
            })
            .await;
            transfer.await.unwrap();
            for call in calls {
                call.await.unwrap();
            }
        }
    }
    assert_eq!(world.agree(MAIN).await, Vec::from_iter(0..next));
}

#[tokio::test]
async fn every_replica_reads_what_has_just_been_acknowledged() {
    let world = steady(3).start().await;
    for number in 0..60 {
        let (writer, reader) = (world.main(number % 3 + 1), world.main(number / 3 % 3 + 1));
        writer.submit(command(number)).await.unwrap();
        let list = if number % 2 == 0 {
            reader.query(Bytes::new()).await
        } else {
            reader.read_barrier().await.unwrap();
            reader.query_local(Bytes::new()).await
        };
        assert_eq!(numbers(&list.unwrap()).last(), Some(&number));
    }
}

#[tokio::test]
async fn a_barrier_on_a_follower_waits_for_its_state_machine() {
    let world = steady(3).start().await;
    world.probe(3).trap(Step::Apply, Fault::Block);
    world.fill(1, 1, 8).await;
    world.probe(3).wait_for_trap().await;
    let follower = world.main(3);
    wait_until("the commit shows", async || follower.applied_index() < follower.committed_index())
        .await;

    let mut barrier = follower.read_barrier();
    tokio::select! {
        biased;
        _ = &mut barrier => panic!("the barrier passed a command that is not applied"),
        () = async { for _ in 0..10 { follower.query(Bytes::new()).await.unwrap(); } } => {}
    }
    world.probe(3).release();
    barrier.await.unwrap();
    assert_eq!(follower.applied_index(), follower.committed_index());
}

#[tokio::test]
async fn a_leader_that_is_cut_off_answers_only_local_queries() {
    let brief = Duration::from_millis(200);
    let setup = quick(3).tune(move |_, config| config.request_timeout(brief));
    let mut world = setup.start().await;
    world.fill(1, 1, 8).await;
    let before = world.agree(MAIN).await;
    world.cut_off(1);
    let old = world.main(1);
    let (query, barrier) = (old.query(Bytes::new()), old.read_barrier());
    world.fill(2, 1, 8).await;

    assert_eq!(query.await, Err(Error::NoLeader));
    assert_eq!(barrier.await, Err(Error::NoLeader));
    wait_until("it gives up", async || !old.has_quorum()).await;
    assert_eq!(world.write(&*old, 8).await, Err(Error::NoLeader));
    let stale = old.query_local(Bytes::new()).await.unwrap();
    assert_eq!(numbers(&stale), before);
    world.heal(1);
    assert!(world.agree(MAIN).await.len() > before.len());
}

#[tokio::test]
async fn a_request_gives_up_on_a_leader_after_its_own_timeout() {
    let mut world = steady(1).start().await;
    let blank = world.join(1, 9).await;
    let options = RequestOptions::new().timeout(Duration::ZERO);
    let patient = blank.submit(command(0));
    assert_eq!(blank.submit_with(command(1), options).await, Err(Error::NoLeader));
    assert_eq!(blank.query_with(Bytes::new(), options).await, Err(Error::NoLeader));
    blank.stop().await.unwrap();
    assert_eq!(patient.await, Err(Error::Stopped));
}

#[tokio::test]
async fn a_remote_handle_follows_the_leader_and_manages_the_partition() {
    let mut world = quick(4).start().await;
    let remote = world.server(4).remote(MAIN, [1, 2, 3]);
    assert_eq!(remote.id().0, MAIN);
    let load = world.load([remote.clone()], 8);
    world.progress(5).await;
    let leader = world.leader(MAIN).await;
    world.crash(leader).await;
    world.progress(5).await;
    world.restart(leader).await;
    retry(|| remote.transfer_leader(leader)).await;
    world.progress(5).await;

    // The handle outlives a replica on its own node.
    world.join(4, MAIN).await;
    retry(|| remote.change_member(&[add(4, MemberType::Active)])).await;
    world.lead(4, MAIN).await;
    world.progress(5).await;
    retry(|| remote.change_member(&[remove(4)])).await;
    world.departed(4).await;
    world.progress(5).await;
    drop(load);
    let list = numbers(&retry(|| remote.query(Bytes::new())).await);
    assert!(list.len() >= world.acknowledged());
    assert!(world.agree(MAIN).await.starts_with(&list));
}

/// Submits `number` with itself as the request id, retries until it is answered, and returns the reply.
async fn once(handle: &dyn Partition, number: u64) -> Vec<u64> {
    let options = RequestOptions::new().request_id(u128::from(number));
    numbers(&retry(|| handle.submit_with(command(number), options)).await)
}

#[tokio::test]
async fn a_request_id_is_remembered_across_leaders_snapshots_and_restarts() {
    each_kind(async |kind| {
        let mut world = quick(4).kind(kind).start().await;
        assert_eq!(once(&*world.main(1), 70).await, [1]);
        world.lead(2, MAIN).await;
        assert_eq!(once(&*world.main(2), 71).await, [2]);
        assert_eq!(once(&*world.main(3), 70).await, [1]);

        world.truncate(&[1, 2, 3]).await;
        world.join(4, MAIN).await;
        retry(|| world.main(1).change_member(&[add(4, MemberType::Active)])).await;
        world.lead(4, MAIN).await;
        assert!(world.probe(4).record().restores > 0);
        assert_eq!(once(&*world.main(4), 70).await, [1]);

        // This request is only in the log. The earlier two are only in snapshots or in the machine's
        // store.
        assert_eq!(once(&*world.main(4), 72).await, [3]);
        for node in 1..=4 {
            world.crash(node).await;
        }
        for node in 1..=4 {
            world.restart(node).await;
        }
        for (number, reply) in [(70, 1), (71, 2), (72, 3)] {
            assert_eq!(once(&*world.main(1), number).await, [reply]);
        }
        assert_eq!(world.agree(MAIN).await, [70, 71, 72]);
    })
    .await;
}

#[tokio::test]
async fn a_request_id_belongs_to_one_command_of_one_partition() {
    let mut world = steady(3).start().await;
    world.bootstrap(9, 1..=3).await;
    let options = RequestOptions::new().request_id([1; 16]);
    let submit = |id, number| world.partition(2, id).submit_with(command(number), options);
    let (first, repeat) = tokio::join!(submit(MAIN, 1), submit(MAIN, 1));
    assert_eq!((first, repeat), (Ok(command(1)), Ok(command(1))));
    assert_eq!(submit(MAIN, 2).await, Err(Error::RequestIdReused));
    submit(9, 2).await.unwrap();
    assert_eq!(world.agree(MAIN).await, [1]);
    assert_eq!(world.agree(9).await, [2]);
}

#[tokio::test]
async fn a_command_whose_reply_is_lost_with_its_leader_applies_once() {
    each_kind(async |kind| {
        let mut world = steady(3).kind(kind).start().await;
        let client = world.main(2);
        world.probe(1).trap(Step::Apply, Fault::Block);
        let options = RequestOptions::new().request_id(70u128);
        let lost = client.submit_with(command(70), options);
        world.probe(1).wait_for_trap().await;
        world.cut_off(1);
        assert_eq!(lost.await, Err(Error::OutcomeUnknown));

        world.probe(1).release();
        world.heal(1);
        world.lead(3, MAIN).await;
        assert_eq!(once(&*client, 71).await, [2]);
        assert_eq!(once(&*client, 70).await, [1]);
        assert_eq!(world.agree(MAIN).await, [70, 71]);
    })
    .await;
}

#[tokio::test]
async fn a_partition_over_its_budget_is_overloaded_and_others_are_not() {
    let setup = steady(2).tune(|node, config| match node.0 {
        1 => config.request_bytes(64 * KIB as u64),
        _ => config,
    });
    let mut world = setup.start().await;
    let other = PartitionConfig::bootstrap(9, [1]).reserved();
    let other = world.create_partition(1, other).await.unwrap();
    world.probe(1).trap(Step::Apply, Fault::Block);
    let held = world.write(&*world.main(1), 32 * KIB);
    for node in [1, 2] {
        let refused = world.write(&*world.main(node), 8).await.unwrap_err();
        assert_eq!(refused, Error::Overloaded);
        assert!(refused.is_transient() && !refused.is_outcome_unknown());
    }
    world.write(&*other, 8).await.unwrap();

    world.probe(1).release();
    held.await.unwrap();
    world.write(&*world.main(2), 8).await.unwrap();
    assert_eq!(world.agree(MAIN).await.len(), 2);
}

#[tokio::test]
async fn the_largest_command_and_reply_cross_a_link() {
    let world = steady(2).start().await;
    let follower = world.main(2);
    follower.submit(padded(5, MAX_BYTES)).await.unwrap();
    let reply = follower.query(command(MAX_BYTES as u64)).await.unwrap();
    assert!(reply == vec![7; MAX_BYTES]);
    assert_eq!(world.agree(MAIN).await, [5]);
}

#[tokio::test]
async fn nodes_with_different_numbers_of_workers_work_together() {
    let setup = quick(3).tune(|node, config| config.workers([1, 3, 16][node.0 as usize - 1]));
    let mut world = setup.start().await;
    for id in 10..40 {
        world.bootstrap(id, 1..=3).await;
    }
    for round in 0..2 {
        for id in 10..40 {
            for node in 1..=3 {
                once(&*world.partition(node, id), round * 3 + node).await;
            }
        }
        world.stop(round + 2).await;
        world.restart(round + 2).await;
    }
    for id in 10..40 {
        assert_eq!(world.agree(id).await, [1, 2, 3, 4, 5, 6]);
    }
}
