//! What a server says of voters that are behind, and of workers that are stuck.

use super::ledger::{Fault, Step};
use super::world::{MAIN, World, quick, steady};
use crate::testkit::{wait_for, wait_until};
use crate::{Lag, NodeId, PartitionId};

/// Waits until `observer` reports that `node` is the only voter that is behind.
async fn only_lag(world: &World, observer: u64, node: u64) -> Lag {
    wait_for("one voter lags", async || match world.server(observer).lags().await.unwrap()[..] {
        [lag] if lag.node == NodeId(node) => Some(lag),
        _ => None,
    })
    .await
}

async fn wait_for_no_lag(world: &World, observer: u64) {
    let is_level = async || world.server(observer).lags().await.unwrap().is_empty();
    wait_until("no voter lags", is_level).await;
}

#[tokio::test]
async fn a_leader_reports_a_follower_that_has_not_stored_the_log() {
    let world = steady(3).breakable().start().await;
    world.agree(MAIN).await;
    world.disk(3).hang_syncs(true);
    world.fill(1, 4, 8).await;
    let lag = only_lag(&world, 1, 3).await;
    assert_eq!((lag.partition, lag.restoring), (PartitionId(MAIN), false));
    assert!(lag.reached_index < lag.committed_index, "{lag:?}");

    world.disk(3).hang_syncs(false);
    wait_for_no_lag(&world, 1).await;
}

#[tokio::test]
async fn a_follower_reports_a_log_that_it_has_stored_and_not_applied() {
    let world = steady(3).start().await;
    world.agree(MAIN).await;
    world.probe(3).trap(Step::Apply, Fault::Block);
    world.fill(1, 4, 8).await;
    world.probe(3).wait_for_trap().await;
    wait_for_no_lag(&world, 1).await;
    assert_eq!(only_lag(&world, 3, 3).await.reached_index, world.main(3).applied_index());

    world.probe(3).release();
    wait_for_no_lag(&world, 3).await;
}

#[tokio::test]
async fn the_status_says_when_a_worker_is_stuck() {
    let world = quick(1).start().await;
    let server = world.server(1);
    let (release, released) = crossbeam_channel::bounded::<()>(0);
    server.node().mailbox(PartitionId(MAIN)).tell(crate::node::input::Control::Hang(released));
    wait_until("the worker is stuck", async || server.status().stuck).await;
    drop(release);
    wait_until("the worker has recovered", async || !server.status().stuck).await;
}
