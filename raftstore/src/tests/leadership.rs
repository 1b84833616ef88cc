//! Who leads: transfers, handover, and leaders that go away while their node stays.

use std::time::Duration;

use super::ledger::Kind;
use super::world::{FIRST_TERM, KIB, MAIN, SECOND_TERM, add, event, quick, steady};
use crate::testkit::wait_until;
use crate::{Error, Event, MemberType, NodeId, PartitionConfig};

#[tokio::test]
async fn a_transfer_catches_its_target_up_and_everyone_is_told() {
    let mut world = steady(3).start().await;
    world.cut_off(3);
    world.fill(1, 200, KIB).await;
    let mut events = world.server(2).events();
    world.heal(3);
    world.lead(3, MAIN).await;
    assert_eq!(world.main(3).leader_term(), (Some(NodeId(3)), SECOND_TERM));
    let update = event(&mut events, |event| match event {
        Event::Leader { leader, term, .. } => leader.map(|leader| (leader, term)),
        _ => None,
    });
    assert_eq!(update.await, (NodeId(3), SECOND_TERM));
    assert_eq!(world.agree(MAIN).await.len(), 200);
    for node in 1..=3 {
        let leaders = world.probe(node).record().leaders.clone();
        assert_eq!(leaders.last(), Some(&(Some(NodeId(3)), SECOND_TERM)));
        assert_eq!(world.main(node).is_leader(), node == 3);
    }

    world.main(3).try_to_leader().await.unwrap();
    assert_eq!(world.main(3).leader_term().1, SECOND_TERM);
}

#[tokio::test]
async fn a_leader_stays_when_its_successor_is_out_of_reach() {
    let setup = steady(3).tune(|node, config| match node.0 {
        // The leader waits for its successor for this long.
        1 => config.election_timeout(Duration::from_secs(3)),
        3 => config.request_timeout(Duration::from_millis(100)),
        _ => config,
    });
    let mut world = setup.start().await;
    world.main(3).stop().await.unwrap();
    wait_until("the leader knows", async || {
        let progress = world.status(1).await.members[2].progress;
        progress.is_some_and(|progress| !progress.following)
    })
    .await;
    let transfer = world.main(2).transfer_leader(NodeId(3)).await;
    assert_eq!(transfer, Err(Error::NotCaughtUp(NodeId(3))));

    world.cut_off(3);
    let outsider = world.join(3, MAIN).await;
    assert_eq!(outsider.try_to_leader().await, Err(Error::NoLeader));
    world.heal(3);
    world.fill(1, 1, 8).await;
    world.agree(MAIN).await;
    assert_eq!(world.main(3).leader_term(), (Some(NodeId(1)), FIRST_TERM));
}

#[tokio::test]
async fn first_leaders_take_turns_unless_one_is_named() {
    let mut world = steady(3).start().await;
    for id in 10..19 {
        world.bootstrap(id, 1..=3).await;
        assert_eq!(world.leader(id).await.0, id % 3 + 1);
    }
    for node in 1..=3 {
        let config = PartitionConfig::bootstrap(30, 1..=3).first_leader(2);
        world.create_partition(node, config).await.unwrap();
    }
    assert_eq!(world.leader(30).await, NodeId(2));
}

#[tokio::test]
async fn a_node_that_shuts_down_hands_every_leadership_over() {
    let mut world = steady(3).start().await;
    let ids = (9..60).step_by(3);
    for id in ids.clone() {
        world.bootstrap(id, 1..=3).await;
        world.agree(id).await;
    }
    let load = world.load([world.main(2)], 8);
    world.progress(5).await;
    assert_eq!(world.server(1).status().leading, 18);
    world.stop(1).await;
    wait_until("the successors count themselves", async || {
        world.server(2).status().leading + world.server(3).status().leading == 18
    })
    .await;
    for id in ids {
        assert_eq!(world.partition(2, id).leader_term().1, SECOND_TERM);
    }
    world.progress(5).await;
    drop(load);
    world.agree(MAIN).await;
}

#[tokio::test]
async fn a_leader_replica_that_is_stopped_or_deleted_is_replaced() {
    for deletes in [false, true] {
        let mut world = quick(3).start().await;
        world.fill(1, 5, 8).await;
        let leader = world.leader(MAIN).await.0;
        wait_until("it has no timer", async || world.status(leader).await.settled).await;
        let replica = world.main(leader);
        (if deletes { replica.delete() } else { replica.stop() }).await.unwrap();
        assert!(!replica.is_leader());

        let successor = world.leader(MAIN).await.0;
        world.fill(successor, 5, 8).await;
        if !deletes {
            world.join(leader, MAIN).await;
        }
        world.agree(MAIN).await;
    }
}

#[tokio::test]
async fn an_election_follows_when_a_leader_restarts_within_the_election_timeout() {
    let timeout = Duration::from_secs(1);
    let setup = quick(3).tune(move |_, config| config.election_timeout(timeout));
    let mut world = setup.start().await;
    world.fill(1, 5, 8).await;
    let leader = world.leader(MAIN).await.0;
    let term = world.status(leader).await.term;
    world.crash(leader).await;
    world.restart(leader).await;
    let successor = world.leader(MAIN).await.0;
    assert!(world.status(successor).await.term > term);
    world.agree(MAIN).await;
}

#[tokio::test]
async fn no_election_follows_when_every_partition_gets_busy_while_snapshots_stream() {
    // The snapshots take longer to send than the election timeout.
    let setup = quick(4).kind(Kind::File).padding(256 * KIB).tune(|_, config| {
        let config = config.election_timeout(Duration::from_secs(3));
        config.snapshot_bytes_per_second(256 * KIB as u64)
    });
    let mut world = setup.start().await;
    let (ids, moving) = (10..110, 10..22);
    for id in ids.clone() {
        world.bootstrap(id, 1..=3).await;
    }
    let mut terms = Vec::new();
    for id in ids.clone() {
        let leader = world.partition(world.leader(id).await, id);
        terms.push(leader.leader_term().1);
        if moving.contains(&id) {
            leader.truncate(leader.applied_index()).await.unwrap();
            world.join(4, id).await;
        }
    }

    let load = world.load(ids.clone().map(|id| world.partition(id % 2 + 1, id)), 8);
    let change = [add(4, MemberType::Active)];
    let changes = moving.map(|id| world.partition(1, id).change_member(&change));
    for change in changes.collect::<Vec<_>>() {
        change.await.unwrap();
    }
    drop(load);
    for (id, term) in ids.zip(terms) {
        assert!(!world.agree(id).await.is_empty());
        assert_eq!(world.partition(1, id).leader_term().1, term);
    }
}
