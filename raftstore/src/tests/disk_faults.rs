//! Disks that hang, fail, fill up and lose power.

use super::ledger::Kind;
use super::world::{KIB, MAIN, answer, each_kind, event, quick, steady};
use crate::testkit::wait_until;
use crate::{Error, Event, Room};

#[tokio::test]
async fn a_leader_whose_syncs_hang_loses_its_partitions() {
    let mut world = quick(3).breakable().start().await;
    world.bootstrap(9, 1..=3).await;
    world.lead(1, 9).await;
    world.disk(1).hang_syncs(true);
    let stuck = world.write(&*world.main(1), 8);
    // The idle partition moves too.
    for id in [MAIN, 9] {
        wait_until("another node leads", async || {
            world.partition(2, id).is_leader() || world.partition(3, id).is_leader()
        })
        .await;
    }
    world.fill(2, 5, 8).await;
    // The other nodes may have committed the write, so any answer is allowed. `agree` checks that the
    // answer was true.
    let _ = answer(stuck).await;
    world.disk(1).hang_syncs(false);
    world.lead(1, MAIN).await;
    world.agree(MAIN).await;
}

#[tokio::test]
async fn a_failed_sync_stops_the_node_though_the_next_would_succeed() {
    let mut world = quick(3).breakable().start().await;
    let (replica, mut events) = (world.main(1), world.server(1).events());
    let load = world.load([world.main(1), world.main(2)], 8);
    world.progress(10).await;
    world.disk(1).fail_sync_after(0);
    let cause = event(&mut events, |event| match event {
        Event::Fatal { partition: None, error } => Some(error),
        _ => None,
    })
    .await;
    assert!(matches!(cause, Error::Failed(_)));
    assert_eq!(world.server(1).status().stopped.as_ref(), Some(&cause));
    assert_eq!(world.write(&*replica, 8).await, Err(cause.clone()));
    let is_told = async || world.probe(1).record().fatal == [cause.clone()];
    wait_until("the machine is told", is_told).await;
    world.progress(10).await;
    drop(load);
    assert!(answer(world.server(1).shutdown()).await.is_err());

    world.cut_power(&[1]).await;
    world.restart(1).await;
    world.agree(MAIN).await;
}

#[tokio::test]
async fn a_deletion_whose_sync_fails_ends_the_machine_and_keeps_its_data() {
    let mut world = steady(1).kind(Kind::OnDisk).breakable().start().await;
    world.fill(1, 5, 8).await;
    world.truncate(&[1]).await;
    world.disk(1).fail_sync_after(0);
    assert!(matches!(answer(world.main(1).delete()).await, Err(Error::Failed(_))));
    wait_until("the machine is told", async || !world.probe(1).record().fatal.is_empty()).await;

    world.cut_power(&[1]).await;
    world.restart(1).await;
    assert_eq!(world.agree(MAIN).await.len(), 5);
}

#[tokio::test]
async fn a_full_disk_refuses_commands_until_there_is_space() {
    let world = steady(1).kind(Kind::OnDisk).breakable().start().await;
    world.fill(1, 4, 16 * KIB).await;
    world.disk(1).set_capacity(Some(0));
    assert!(world.server(1).node().wal.checkpoint().is_err());
    wait_until("it is full", async || world.server(1).status().disk_full).await;
    assert_eq!(world.write(&*world.main(1), 8).await, Err(Error::DiskFull));
    assert_eq!(world.agree(MAIN).await.len(), 4);
    world.disk(1).set_capacity(None);
    world.fill(1, 1, 8).await;
    assert_eq!(world.agree(MAIN).await.len(), 5);
}

#[tokio::test]
async fn a_follower_with_a_full_disk_takes_no_commands_and_catches_up_later() {
    let world = steady(3).kind(Kind::OnDisk).breakable().start().await;
    world.fill(1, 4, 16 * KIB).await;
    world.agree(MAIN).await;
    world.disk(3).set_capacity(Some(0));
    assert!(world.server(3).node().wal.checkpoint().is_err());
    let before = world.status(3).await.last_index;
    world.fill(1, 20, 8).await;
    assert_eq!(world.status(3).await.last_index, before);
    world.disk(3).set_capacity(None);
    assert_eq!(world.agree(MAIN).await.len(), 24);
}

#[tokio::test]
async fn a_leader_with_room_refuses_commands_unless_a_quorum_has_room() {
    let world = steady(3).start().await;
    let leader = world.main(1);
    let is_refused = async || world.write(&*leader, 8).await == Err(Error::DiskFull);
    [2, 3].into_iter().for_each(|node| world.server(node).set_room(Room::Low));
    wait_until("it refuses", is_refused).await;
    world.server(2).set_room(Room::Plenty);
    wait_until("it takes one", async || world.write(&*leader, 8).await.is_ok()).await;
    world.agree(MAIN).await;
}

#[tokio::test]
async fn all_nodes_lose_power_at_once_and_nothing_acknowledged_is_lost() {
    each_kind(async |kind| {
        let setup = quick(3).kind(kind).breakable();
        let setup = setup.tune(|_, config| config.snapshot_after_bytes(4 * KIB as u64));
        let mut world = setup.start().await;
        for round in 0..3 {
            let load = world.load([1, 2, 3, 1, 2, 3].map(|node| world.main(node)), 200);
            world.progress(60).await;
            if round == 0 {
                // No sync finishes, so a node that acknowledged before its sync would have plenty of
                // time to do so. A correct node answers only when the leader gives up.
                let leader = world.main(world.leader(MAIN).await.0);
                (1..=3).for_each(|node| world.disk(node).hang_syncs(true));
                let _ = answer(world.write(&*leader, 8)).await;
                (1..=3).for_each(|node| world.disk(node).crash_keeping(|| false));
            } else {
                (1..=3).for_each(|node| world.disk(node).crash());
            }
            world.cut_power(&[1, 2, 3]).await;
            drop(load);
            for node in 1..=3 {
                world.disk(node).hang_syncs(false);
                world.restart(node).await;
            }
            world.agree(MAIN).await;
        }
    })
    .await;
}
