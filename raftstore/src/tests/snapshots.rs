//! Taking, sending and installing snapshots, with a crash at each step.

use std::fs;

use super::ledger::{Fault, Kind, Step};
use super::world::{KIB, MAIN, Setup, World, add, each_kind, quick, steady};
use crate::testkit::wait_until;
use crate::{Bytes, Error, Index, MemberType, PartitionConfig, ReplicationMode, StoppedNode};

/// Starts a world in which node 3 is cut off, and so far behind that only a snapshot can repair it.
async fn with_straggler(setup: Setup) -> World {
    let mut world = setup.start().await;
    world.fill(1, 5, 8).await;
    world.agree(MAIN).await;
    world.truncate(&[3]).await;
    world.cut_off(3);
    world.fill(1, 5, 8).await;
    world.truncate(&[1, 2]).await;
    world
}

/// Asserts that the replicas take writes and agree, and that no file is left over on `node`.
async fn recovers(world: &World, node: u64, kind: Kind) {
    world.fill(node, 1, 8).await;
    world.agree(MAIN).await;
    let kept = usize::from(kind == Kind::File);
    let is_tidy = async || world.snapshot_files(node).len() <= kept;
    wait_until("the spare files are gone", is_tidy).await;
}

#[tokio::test]
async fn a_follower_is_repaired_by_a_snapshot_and_restarts_from_it() {
    each_kind(async |kind| {
        let mut world = with_straggler(steady(3).kind(kind)).await;
        world.heal(3);
        world.agree(MAIN).await;
        recovers(&world, 3, kind).await;
        assert_eq!(world.probe(3).record().restores, 1);
        assert_eq!(world.snapshot_files(3).len(), usize::from(kind == Kind::File));
        world.crash(3).await;
        StoppedNode::open(world.folder(3)).unwrap().verify(MAIN).unwrap();
        world.restart(3).await;
        assert_eq!(world.agree(MAIN).await.len(), 11);
        assert_eq!(world.probe(3).record().applied.len(), 1);
    })
    .await;
}

#[tokio::test]
async fn a_follower_that_was_away_briefly_needs_no_snapshot() {
    for kind in [Kind::File, Kind::OnDisk] {
        let setup = steady(3).kind(kind);
        let setup = setup.tune(|_, config| config.snapshot_after_bytes(8 * KIB as u64));
        let mut world = setup.start().await;
        world.cut_off(3);
        wait_until("a follower compacts", async || {
            world.fill(1, 20, KIB).await;
            world.status(2).await.compacted_index > Index(20)
        })
        .await;
        world.heal(3);
        world.agree(MAIN).await;
        assert_eq!(world.probe(3).record().restores, 0);
    }
}

#[tokio::test]
async fn commands_are_applied_while_a_snapshot_is_written() {
    let mut world = steady(1).kind(Kind::File).start().await;
    world.fill(1, 5, 8).await;
    world.probe(1).trap(Step::WriteOut, Fault::Block);
    let taken = world.main(1).applied_index();
    let truncation = world.main(1).truncate(taken);
    world.probe(1).wait_for_trap().await;
    world.fill(1, 3, 8).await;
    world.probe(1).release();
    assert_eq!(truncation.await, Ok(taken));
    world.crash(1).await;
    world.restart(1).await;
    assert_eq!(world.agree(MAIN).await.len(), 8);
    assert_eq!(world.probe(1).record().applied.len(), 3);
}

#[tokio::test]
async fn a_crash_at_each_step_of_taking_a_snapshot_loses_nothing() {
    each_kind(async |kind| {
        let mut world = quick(1).kind(kind).breakable().start().await;
        let steps: &[_] = match kind {
            Kind::Inline => &[Step::Snapshot],
            Kind::File => &[Step::Snapshot, Step::WriteOut],
            Kind::OnDisk => &[Step::Flush],
        };
        // The last two crashes come before and after the journal has synced the record and the cut.
        for moment in 0..steps.len() + 2 {
            world.fill(1, 3, 8).await;
            let applied = world.main(1).applied_index();
            if let Some(&step) = steps.get(moment) {
                world.probe(1).trap(step, Fault::Block);
                drop(world.main(1).truncate(applied));
                world.probe(1).wait_for_trap().await;
            } else if moment == steps.len() {
                world.disk(1).hang_syncs(true);
                drop(world.main(1).truncate(applied));
                let is_cut = async || world.status(1).await.compacted_index == applied;
                wait_until("the cut is on its way to the disk", is_cut).await;
            } else {
                world.truncate(&[1]).await;
            }
            world.cut_power(&[1]).await;
            world.disk(1).hang_syncs(false);
            world.restart(1).await;
            recovers(&world, 1, kind).await;
            world.truncate(&[1]).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_crash_of_either_end_while_a_snapshot_is_sent_loses_nothing() {
    let scenario = async |kind, sender_crashes| {
        let setup = quick(3).kind(kind).padding(512 * KIB).breakable();
        let setup = setup.tune(|_, config| config.snapshot_bytes_per_second(512 * KIB as u64));
        let mut world = with_straggler(setup).await;
        let before = world.snapshot_files(3);
        let sender = world.leader(MAIN).await.0;
        world.heal(3);
        let is_arriving = async || {
            world.snapshot_files(3).iter().any(|file| !before.contains(file))
                || world.probe(3).record().restores > 0
        };
        wait_until("the snapshot is arriving", is_arriving).await;
        let victim = if sender_crashes { sender } else { 3 };
        world.cut_power(&[victim]).await;
        world.restart(victim).await;
        recovers(&world, 3, kind).await;
        recovers(&world, sender, kind).await;
    };
    tokio::join!(
        Box::pin(scenario(Kind::File, false)),
        Box::pin(scenario(Kind::File, true)),
        Box::pin(scenario(Kind::OnDisk, false)),
        Box::pin(scenario(Kind::OnDisk, true)),
    );
}

#[tokio::test]
async fn a_crash_before_an_install_is_durable_leaves_the_old_state() {
    each_kind(async |kind| {
        let mut world = with_straggler(steady(3).kind(kind).breakable()).await;
        let old = world.status(3).await.compacted_index;
        world.disk(3).hang_syncs(true);
        world.heal(3);
        let is_accepted = async || world.status(3).await.compacted_index > old;
        wait_until("the install is on its way to the disk", is_accepted).await;
        assert_eq!(world.probe(3).record().restores, 0);

        world.cut_off(3);
        world.cut_power(&[3]).await;
        world.disk(3).hang_syncs(false);
        world.restart(3).await;
        let list = world.main(3).query_local(Bytes::new()).await.unwrap();
        assert_eq!(list.len(), 5 * 8);
        world.heal(3);
        recovers(&world, 3, kind).await;
    })
    .await;
}

#[tokio::test]
async fn a_restore_that_a_crash_cuts_short_is_redone_before_any_read() {
    each_kind(async |kind| {
        let steps: &[_] = match kind {
            Kind::OnDisk => &[Step::Restore, Step::Stage, Step::Flush],
            _ => &[Step::Restore],
        };
        for &step in steps {
            let mut world = with_straggler(steady(3).kind(kind).breakable()).await;
            world.probe(3).trap(step, Fault::Block);
            world.heal(3);
            world.probe(3).wait_for_trap().await;
            assert!(world.status(3).await.restoring);
            let read = world.main(3).query_local(Bytes::new());

            world.cut_off(3);
            world.cut_power(&[3]).await;
            assert!(read.await.is_err());
            world.restart(3).await;
            let list = world.main(3).query_local(Bytes::new()).await.unwrap();
            assert_eq!(list.len(), 10 * 8);
            world.heal(3);
            recovers(&world, 3, kind).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_log_that_has_diverged_is_replaced_by_entries_or_by_a_snapshot() {
    let scenario = async |kind, compacts| {
        let mut world = quick(3).kind(kind).start().await;
        // Only a node that still leads when it is cut off takes the commands.
        let mut orphans = Vec::new();
        wait_until("node 1 has entries of its own", async || {
            world.heal(1);
            world.lead(1, MAIN).await;
            world.cut_off(1);
            let before = world.status(1).await.last_index;
            orphans.extend((0..30).map(|_| world.write(&*world.main(1), 8)));
            world.status(1).await.last_index >= before + 30
        })
        .await;
        world.fill(2, 5, 8).await;
        if compacts {
            world.truncate(&[2, 3]).await;
        }
        world.heal(1);
        let last = orphans.pop().unwrap();
        assert_eq!(last.await, Err(Error::OutcomeUnknown));
        recovers(&world, 1, kind).await;
        assert_eq!(world.probe(1).record().restores > 0, compacts);
        let list = world.agree(MAIN).await;
        world.crash(1).await;
        world.restart(1).await;
        assert_eq!(world.agree(MAIN).await, list);
    };
    each_kind(async |kind| {
        tokio::join!(scenario(kind, false), scenario(kind, true));
    })
    .await;
}

#[tokio::test]
async fn a_slow_install_under_steady_writes_finishes() {
    let scenario = async |kind| {
        let setup = steady(4).kind(kind).padding(64 * KIB).tune(|_, config| {
            let config = config.snapshot_after_bytes(4 * KIB as u64);
            (config.retained_log_bytes(0)).snapshot_bytes_per_second(64 * KIB as u64)
        });
        let mut world = setup.start().await;
        let load = world.load([world.main(1), world.main(2)], 4 * KIB);
        world.progress(10).await;
        world.truncate(&[1]).await;
        world.join(4, MAIN).await;
        let change = world.main(1).change_member(&[add(4, MemberType::Active)]);
        wait_until("the snapshot is on its way", async || {
            let members = world.status(1).await.members;
            let progress = members.get(3).and_then(|member| member.progress);
            progress.is_some_and(|progress| progress.mode == ReplicationMode::Snapshot)
                || world.probe(4).record().restores > 0
        })
        .await;
        change.await.unwrap();
        drop(load);
        world.agree(MAIN).await;
        assert_eq!(world.probe(4).record().restores, 1);
    };
    tokio::join!(Box::pin(scenario(Kind::File)), Box::pin(scenario(Kind::OnDisk)));
}

#[tokio::test]
async fn a_snapshot_that_fails_compacts_nothing() {
    let mut world = steady(1).kind(Kind::File).start().await;
    world.probe(1).trap(Step::WriteOut, Fault::Fail);
    world.fill(1, 20, KIB).await;
    let error = world.main(1).truncate(Index(10)).await.unwrap_err();
    assert!(error.to_string().contains("trapped in WriteOut"), "{error}");
    assert_eq!(world.status(1).await.compacted_index, Index(0));
    wait_until("the partial file is gone", async || world.snapshot_files(1).is_empty()).await;

    world.crash(1).await;
    world.probe(1).release();
    world.restart(1).await;
    assert_eq!(world.agree(MAIN).await.len(), 20);
    world.truncate(&[1]).await;
}

fn damage_snapshot(world: &World, node: u64) {
    let path = &world.snapshot_files(node)[0];
    let mut bytes = fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[tokio::test]
async fn a_damaged_snapshot_is_never_restored_and_a_leader_takes_another() {
    let mut world = with_straggler(quick(3).kind(Kind::File)).await;
    for node in [1, 2] {
        let is_alone = async || world.snapshot_files(node).len() == 1;
        wait_until("there is one snapshot", is_alone).await;
        damage_snapshot(&world, node);
    }
    world.heal(3);
    recovers(&world, 3, Kind::File).await;

    world.main(3).stop().await.unwrap();
    damage_snapshot(&world, 3);
    let reopened = world.create_partition(3, PartitionConfig::join(MAIN)).await;
    assert!(matches!(reopened, Err(Error::Failed(_))), "{reopened:?}");
}
