//! Cutting the log, by hand and automatically, and getting the disk back.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::ledger::Kind;
use super::world::{KIB, MAIN, MIB, World, each_kind, folder_bytes, quick, steady};
use crate::testkit::wait_until;
use crate::{Index, Room};

/// The size of a node's segments once the journal has been emptied into them.
fn segment_bytes(world: &World, node: u64) -> usize {
    world.server(node).node().wal.checkpoint().unwrap();
    folder_bytes(&world.folder(node).join("wal/segments"))
}

#[tokio::test]
async fn truncate_reaches_the_index_asked_for_and_never_passes_what_is_applied() {
    each_kind(async |kind| {
        let mut world = steady(1).kind(kind).start().await;
        world.fill(1, 10, 8).await;
        let replica = world.main(1);
        assert_eq!(replica.truncate(Index(0)).await, Ok(Index(0)));
        let applied = replica.applied_index();
        let reached = replica.truncate(Index(4)).await.unwrap();
        assert!((Index(4)..=applied).contains(&reached));
        assert_eq!(replica.truncate(Index(u64::MAX)).await, Ok(applied));
        assert_eq!(replica.truncate(Index(4)).await, Ok(applied));
        world.crash(1).await;
        world.restart(1).await;
        assert_eq!(world.status(1).await.compacted_index, applied);
        assert_eq!(world.agree(MAIN).await.len(), 10);
    })
    .await;
}

#[tokio::test]
async fn truncate_gives_the_disk_back_by_itself() {
    let world = steady(1).kind(Kind::OnDisk).start().await;
    world.fill(1, 64, 64 * KIB).await;
    assert!(segment_bytes(&world, 1) >= 4 * MIB);
    world.truncate(&[1]).await;
    let segments = world.folder(1).join("wal/segments");
    wait_until("the segments are gone", async || folder_bytes(&segments) == 0).await;
}

#[tokio::test]
async fn the_log_stays_short_however_much_is_written() {
    each_kind(async |kind| {
        let setup = steady(1).kind(kind);
        let setup = setup.tune(|_, config| config.snapshot_after_bytes(64 * KIB as u64));
        let mut world = setup.start().await;
        for _ in 0..16 {
            world.fill(1, 16, 32 * KIB).await;
            segment_bytes(&world, 1);
        }
        wait_until("8 MiB have shrunk to 2", async || {
            world.fill(1, 1, KIB).await;
            segment_bytes(&world, 1) < 2 * MIB && world.snapshot_files(1).len() <= 1
        })
        .await;
        world.crash(1).await;
        world.restart(1).await;
        world.agree(MAIN).await;
    })
    .await;
}

#[tokio::test]
async fn a_thousand_partitions_that_each_hold_a_little_are_kept_within_log_bytes() {
    let budget = Arc::new(AtomicU64::new(u64::MAX));
    let configured = Arc::clone(&budget);
    let setup = steady(1).kind(Kind::OnDisk);
    let setup = setup.tune(move |_, config| config.log_bytes(configured.load(SeqCst)));
    let mut world = setup.start().await;
    let ids = 10..1010;
    for id in ids.clone() {
        world.bootstrap(id, [1]).await;
    }
    let write_to_all = async |world: &World| {
        let writes = ids.clone().map(|id| world.write(&*world.partition(1, id), 8 * KIB));
        for write in writes.collect::<Vec<_>>() {
            write.await.unwrap();
        }
    };
    write_to_all(&world).await;
    assert!(segment_bytes(&world, 1) >= 8000 * KIB);

    budget.store(MIB as u64, SeqCst);
    world.stop(1).await;
    world.restart(1).await;
    // A segment is allocated in full, and may be four times the size of its entries.
    let is_within = async || {
        let wal = &world.server(1).node().wal;
        let logs = wal.groups().into_iter().filter_map(|id| wal.group(id));
        let logged: u64 = logs.map(|log| log.bytes).sum();
        logged < 3 * MIB as u64 / 2 && segment_bytes(&world, 1) <= 6 * MIB
    };
    wait_until("the log that was found is compacted", is_within).await;
    write_to_all(&world).await;
    wait_until("the new log is compacted", is_within).await;
    for id in ids {
        assert_eq!(world.agree(id).await.len(), 2);
    }
}

#[tokio::test]
async fn low_disk_room_compacts_the_log_without_waiting_for_a_write() {
    let mut world = steady(1).kind(Kind::OnDisk).start().await;
    world.fill(1, 4, 8 * KIB).await;
    let written = world.main(1).applied_index();
    world.stop(1).await;
    world.restart(1).await;
    assert!(world.status(1).await.compacted_index < written);

    world.server(1).set_room(Room::Low);
    wait_until("the log is cut", async || world.status(1).await.compacted_index >= written).await;
}

#[tokio::test]
async fn a_frozen_follower_does_not_make_the_leaders_log_grow() {
    let setup = quick(3).kind(Kind::File).breakable().tune(|_, config| {
        (config.snapshot_after_bytes(64 * KIB as u64)).retained_log_bytes(256 * KIB as u64)
    });
    let world = setup.start().await;
    // Its node goes on sending heartbeats, so the leader cannot just take it for dead.
    world.disk(3).hang_syncs(true);
    let frozen_at = world.status(3).await.last_index;
    wait_until("the log leaves the follower behind", async || {
        world.fill(1, 2, 8 * KIB).await;
        let leader = world.leader(MAIN).await.0;
        leader != 3 && world.status(leader).await.compacted_index > frozen_at + 64
    })
    .await;
    for _ in 0..4 {
        world.fill(1, 128, 8 * KIB).await;
        wait_until("the logs are short again", async || {
            world.fill(1, 1, 8 * KIB).await;
            let logs = [world.status(1).await, world.status(2).await];
            (logs.iter()).all(|log| log.last_index - log.compacted_index < 64)
        })
        .await;
    }
    world.disk(3).hang_syncs(false);
    world.agree(MAIN).await;
    assert!(world.probe(3).record().restores > 0);
}
