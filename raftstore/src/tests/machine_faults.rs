//! State machines that panic, fail, block, or come back from a crash at another index than the log.

use super::ledger::{Fault, Kind, State, Step, command};
use super::world::{MAIN, answer, event, quick, steady};
use crate::testkit::wait_until;
use crate::{Bytes, Error, Event, Index, NodeId, PartitionConfig};

#[tokio::test]
async fn a_machine_that_panics_or_fails_stops_only_its_replica() {
    let scenario = async |fault| {
        let mut world = quick(3).start().await;
        world.bootstrap(9, [1]).await;
        let (replica, mut events) = (world.main(1), world.server(1).events());
        world.probe(1).trap(Step::Apply, fault);
        // The write fails, unless an election has just made another node the one that answers it.
        let _ = answer(world.write(&*replica, 8)).await;
        world.fill(2, 1, 8).await;
        let (partition, error) = event(&mut events, |event| match event {
            Event::Fatal { partition, error } => Some((partition, error)),
            _ => None,
        })
        .await;
        assert_eq!(partition, Some(MAIN.into()));
        assert!(error.to_string().contains("trapped in Apply"), "{error}");
        assert_eq!(world.write(&*replica, 8).await, Err(error.clone()));
        assert_eq!(world.probe(1).record().fatal, [error]);
        assert_eq!(world.server(1).status().stopped, None);
        assert_ne!(world.leader(MAIN).await, NodeId(1));
        assert_eq!(world.submit(9, command(0)).await, command(1));

        world.probe(1).release();
        world.join(1, MAIN).await;
        world.agree(MAIN).await;
    };
    tokio::join!(scenario(Fault::Panic), scenario(Fault::Fail));
}

#[tokio::test]
async fn a_panic_in_any_step_is_contained_and_its_callers_are_answered() {
    let steps = [Step::Apply, Step::Query, Step::Snapshot, Step::WriteOut];
    let on_disk = [Step::Stage, Step::Flush].map(|step| (Kind::OnDisk, step));
    for (kind, step) in steps.map(|step| (Kind::File, step)).into_iter().chain(on_disk) {
        let mut world = steady(1).kind(kind).start().await;
        let replica = world.main(1);
        world.probe(1).trap(step, Fault::Panic);
        let write = answer(world.write(&*replica, 8)).await;
        let query = answer(replica.query(Bytes::new())).await;
        let truncation = answer(replica.truncate(Index(u64::MAX))).await;
        assert_eq!(write.is_err(), [Step::Apply, Step::Stage].contains(&step));
        assert!(truncation.is_err(), "{step:?}: {query:?}");
        wait_until("the replica has closed", async || {
            world.server(1).node().replica(MAIN.into()).is_none()
        })
        .await;
        assert_eq!(world.probe(1).record().fatal.len(), 1);

        world.probe(1).release();
        world.join(1, MAIN).await;
        assert_eq!(world.agree(MAIN).await.len(), 1);
    }
}

#[tokio::test]
async fn a_machine_that_blocks_loses_its_leadership_and_holds_up_no_other() {
    let mut world = quick(3).start().await;
    world.bootstrap(9, [1]).await;
    let replica = world.main(1);
    world.probe(1).trap(Step::Apply, Fault::Block);
    let stuck = world.write(&*replica, 8);
    let load = world.load([world.main(2)], 8);
    world.probe(1).wait_for_trap().await;
    let read = replica.query_local(Bytes::new());
    assert_eq!(world.submit(9, command(0)).await, command(1));

    assert_eq!(answer(read).await, Err(Error::Overloaded));
    // The write fails, unless an election has just made another node the one that answers it.
    let _ = answer(stuck).await;
    world.progress(5).await;
    drop(load);
    wait_until("it steps down", async || !replica.is_leader()).await;
    world.fill(1, 1, 8).await;

    world.probe(1).release();
    world.lead(1, MAIN).await;
    world.agree(MAIN).await;
}

#[tokio::test]
async fn a_machine_that_blocks_for_good_does_not_hold_up_a_shutdown() {
    let mut world = quick(1).start().await;
    world.probe(1).trap(Step::Apply, Fault::Block);
    let stuck = world.write(&*world.main(1), 8);
    world.probe(1).wait_for_trap().await;
    answer(world.stop(1)).await;
    assert_eq!(answer(stuck).await, Err(Error::OutcomeUnknown));
    world.probe(1).kill();
    world.restart(1).await;
    assert_eq!(world.agree(MAIN).await.len(), 1);
}

#[tokio::test]
async fn a_replica_that_is_stuck_replaying_its_log_does_not_lead() {
    let mut world = quick(3).start().await;
    world.fill(1, 10, 8).await;
    world.agree(MAIN).await;
    world.crash(2).await;
    world.probe(2).trap(Step::Apply, Fault::Block);
    world.restart(2).await;
    world.probe(2).wait_for_trap().await;
    let read = world.main(2).query_local(Bytes::new());
    assert_eq!(answer(read).await, Err(Error::Overloaded));
    world.fill(1, 1, 8).await;

    let mut events = world.server(2).events();
    world.crash(1).await;
    let successor = event(&mut events, |event| match event {
        Event::Leader { leader, .. } => leader.filter(|leader| *leader != NodeId(1)),
        _ => None,
    });
    if !world.main(3).is_leader() {
        assert_eq!(successor.await, NodeId(3));
    }
    world.fill(3, 1, 8).await;
    world.probe(2).release();
    world.agree(MAIN).await;
}

#[tokio::test]
async fn after_a_crash_in_mid_apply_a_machine_gets_exactly_what_it_lacks() {
    // An eager store is ahead of any commit index in the log, and a lazy one is far behind.
    for (is_eager, step) in [(true, Step::Apply), (true, Step::Stage), (false, Step::Stage)] {
        let mut world = steady(3).kind(Kind::OnDisk).breakable().start().await;
        let probe = world.probe(3);
        probe.record().is_eager = is_eager;
        world.fill(1, 10, 8).await;
        world.truncate(&[3]).await;
        world.fill(1, 200, 8).await;
        world.agree(MAIN).await;
        probe.trap(step, Fault::Block);
        world.fill(1, 10, 8).await;
        probe.wait_for_trap().await;
        world.cut_power(&[3]).await;

        let stored = probe.record().stored.clone();
        assert_eq!(stored.numbers.len(), if is_eager { 210 } else { 10 });
        world.restart(3).await;
        assert_eq!(world.agree(MAIN).await.len(), 220);
        let mut lacking = world.probe(1).record().applied.clone();
        lacking.retain(|index| *index > stored.index);
        assert_eq!(probe.record().applied, lacking);
    }
}

#[tokio::test]
async fn a_store_whose_index_is_outside_the_log_is_refused() {
    let mut world = steady(1).kind(Kind::OnDisk).start().await;
    world.fill(1, 5, 8).await;
    world.truncate(&[1]).await;
    world.main(1).stop().await.unwrap();
    let stored = world.probe(1).record().stored.clone();
    let mut ahead = stored.clone();
    ahead.index = Index(100);
    for (wrong, complaint) in [(State::default(), "log starts"), (ahead, "log ends")] {
        world.probe(1).record().stored = wrong;
        let opened = world.create_partition(1, PartitionConfig::join(MAIN)).await;
        let error = opened.unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
    world.probe(1).record().stored = stored;
    world.join(1, MAIN).await;
    assert_eq!(world.agree(MAIN).await.len(), 5);
}
