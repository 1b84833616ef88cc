//! Reading one's own writes on a follower, and following a partition without polling.

use std::time::Duration;

use super::ledger::{Kind, Ledger, numbers, padded};
use super::world::{KIB, MAIN, answer, each_kind, quick, retry, steady};
use crate::testkit::Cluster;
use crate::{Bytes, Config, Error, Index, MemberChange, MemberType, NodeId, RequestOptions};

#[tokio::test]
async fn a_follower_that_is_awaited_applies_each_commit_without_waiting_for_a_timer() {
    // With these timings, a commit that waits for a tick takes seconds, and the test cannot
    // end within its patience. Small commands take a lane, and large ones do not.
    let slow = |_, config: Config| {
        config.heartbeat(Duration::from_secs(16)).election_timeout(Duration::from_secs(100))
    };
    let mut cluster =
        Cluster::start_with(3, slow, |_| Ok(Ledger::open(Kind::Inline, 0, Default::default())))
            .await;
    cluster.bootstrap(MAIN, [1, 2, 3]).await;
    let (writer, follower) = (cluster.partition(3, MAIN), cluster.partition(2, MAIN));
    answer(async {
        for number in 0..60 {
            let command = padded(number, if number < 30 { 8 } else { 200 * KIB });
            // The wait begins before the commit for some commands, and after it for the others.
            let early =
                (number % 2 == 1).then(|| follower.wait_applied(follower.applied_index() + 1));
            let (index, _) = writer.submit_indexed(command, RequestOptions::new()).await.unwrap();
            assert!(early.unwrap_or_else(|| follower.wait_applied(index)).await.unwrap() >= index);
            assert_eq!(
                numbers(&follower.query_local(Bytes::new()).await.unwrap()).last(),
                Some(&number)
            );
        }
    })
    .await;
}

#[tokio::test]
async fn a_wait_is_answered_by_a_snapshot_that_skips_its_index() {
    each_kind(async |kind| {
        let mut world = steady(3).kind(kind).start().await;
        world.cut_off(3);
        let wanted = world.main(1).applied_index() + 2;
        let waiting = world.main(3).wait_applied(wanted);
        world.fill(1, 10, 8).await;
        world.truncate(&[1, 2]).await;
        world.heal(3);
        assert!(answer(waiting).await.unwrap() > wanted);
    })
    .await;
}

#[tokio::test]
async fn a_wait_ends_with_its_replica_and_those_that_are_given_up_free_their_room() {
    let world = quick(3).tune(|_, config| config.request_bytes(256 * KIB as u64)).start().await;
    let (replica, never) = (world.main(2), Index(u64::MAX));
    // A partition's share of the budget has room for 256 waits.
    for _ in 0..1000 {
        drop(replica.wait_applied(never));
        replica.wait_applied(Index(1)).await.unwrap();
    }
    let waiting = replica.wait_applied(never);
    replica.stop().await.unwrap();
    assert_eq!(answer(waiting).await, Err(Error::Stopped));
}

#[tokio::test]
async fn a_wait_ends_when_its_node_becomes_a_reserve_member() {
    let world = steady(3).start().await;
    let waiting = world.main(3).wait_applied(Index(u64::MAX));
    let demotion = [MemberChange::Add(NodeId(3), MemberType::Reserve)];
    retry(|| world.main(1).change_member(&demotion)).await;
    assert_eq!(answer(waiting).await, Err(Error::NotLocal));
}

#[tokio::test]
async fn a_node_with_no_replica_waits_on_the_leaders() {
    let world = steady(4).start().await;
    let handle = world.server(4).locate(MAIN);
    let seen = answer(handle.wait_applied(Index(1))).await.unwrap();
    let mut waiting = handle.wait_applied(seen + 5);
    answer(handle.query(Bytes::new())).await.unwrap();
    assert!(tokio::time::timeout(Duration::from_millis(50), &mut waiting).await.is_err());
    world.fill(1, 5, 8).await;
    assert!(answer(waiting).await.unwrap() >= seen + 5);
}
