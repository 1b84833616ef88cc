//! A server's own calls: status, events, the address book, and the opening and closing of its replicas.

use super::ledger::{Kind, command};
use super::world::{FIRST_TERM, MAIN, each_kind, event, steady};
use crate::testkit::{wait_for, wait_until};
use crate::{
    Availability, Config, Error, Event, Index, NodeId, PartitionConfig, PartitionId, RaftServer,
    ReplicationMode,
};

#[tokio::test]
async fn status_shows_the_log_and_each_members_progress() {
    let mut world = steady(3).start().await;
    world.fill(1, 4, 8).await;
    world.agree(MAIN).await;
    wait_until("it is settled", async || world.status(1).await.settled).await;
    let status = world.status(1).await;
    let here = NodeId(1);
    assert_eq!((status.id.0, status.node, status.term), (MAIN, here, FIRST_TERM));
    assert_eq!((status.leader, status.vote), (Some(here), Some(here)));
    let indexes = [status.applied_index, status.committed_index, status.last_index];
    assert_eq!(indexes, [Index(6); 3]);
    assert_eq!(status.members[0].progress, None);
    for member in &status.members[1..] {
        let progress = member.progress.unwrap();
        assert_eq!((progress.matched_index, progress.next_index), (Index(6), Index(7)));
        assert_eq!((progress.mode, progress.in_flight), (ReplicationMode::Replicate, 0));
    }
    let followers_view = world.status(2).await.members;
    assert!(followers_view.iter().all(|member| member.progress.is_none()));

    world.join(1, 9).await;
    let status = world.server(1).status();
    assert_eq!((status.partitions, status.leading, status.leaderless), (2, 1, 1));
    let peer = &status.peers[0];
    assert_eq!(peer.address, world.server(2).local_addr().to_string());
    assert!(peer.round_trip.is_some() && peer.refusal.is_none());
}

#[tokio::test]
async fn a_peer_is_unavailable_while_it_is_out_of_the_address_book() {
    let world = steady(3).start().await;
    let server = world.server(1);
    let shows = async |availability| {
        let is_shown = async || world.status(1).await.members[2].availability == availability;
        wait_until("the status shows it", is_shown).await;
    };
    let update = |availability| Event::Peer { node: NodeId(3), availability };
    let mut events = server.events();
    shows(Availability::Available).await;
    server.remove_node(3);
    let gone = update(Availability::Unavailable);
    event(&mut events, |event| (event == gone).then_some(())).await;
    shows(Availability::Unavailable).await;
    assert_eq!(server.status().peers.len(), 1);
    assert_eq!(world.main(1).members().len(), 3);
    world.fill(1, 1, 8).await;

    server.add_node(3, world.server(3).local_addr()).unwrap();
    let back = update(Availability::Available);
    event(&mut events, |event| (event == back).then_some(())).await;
    shows(Availability::Available).await;
    world.agree(MAIN).await;
}

#[tokio::test]
async fn a_slow_subscriber_is_told_how_much_it_missed_and_events_end_with_the_server() {
    let mut world = steady(1).start().await;
    let server = world.server(1).clone();
    let mut events = server.events();
    let deletions: Vec<_> = (10..5010).map(|id| server.delete_partition(id)).collect();
    for deletion in deletions {
        deletion.await.unwrap();
    }
    assert_eq!(events.next().await, Some(Event::Lagged(5000 - 4096)));
    world.stop(1).await;
    let mut removals = 0;
    while let Some(event) = events.next().await {
        removals += usize::from(matches!(event, Event::Removed { .. }));
    }
    assert!((4090..=4096).contains(&removals), "{removals}");
    assert_eq!(server.events().next().await, None);
}

#[tokio::test]
async fn a_stopped_replica_reopens_with_its_data_and_its_stored_membership() {
    each_kind(async |kind| {
        let mut world = steady(1).kind(kind).start().await;
        world.fill(1, 5, 8).await;
        let old = world.main(1);
        old.stop().await.unwrap();
        assert!(world.server(1).partition(MAIN).is_none());
        assert_eq!(world.server(1).stored_partitions(), [PartitionId(MAIN)]);

        let config = PartitionConfig::bootstrap(MAIN, 1..=3);
        let reopened = world.create_partition(1, config).await.unwrap();
        assert_eq!(reopened.members().len(), 1);
        assert_eq!(old.submit(command(9)).await, Err(Error::Stopped));
        assert_eq!(old.delete().await, Err(Error::Stopped));
        assert_eq!(world.agree(MAIN).await.len(), 5);
        let replayed = world.probe(1).record().applied.len();
        assert_eq!(replayed, if kind == Kind::OnDisk { 0 } else { 5 });
    })
    .await;
}

#[tokio::test]
async fn a_replica_that_is_not_running_can_be_deleted_for_good() {
    each_kind(async |kind| {
        let mut world = steady(1).kind(kind).start().await;
        world.fill(1, 5, 8).await;
        world.truncate(&[1]).await;
        world.main(1).stop().await.unwrap();
        for _ in 0..2 {
            world.server(1).delete_partition(MAIN).await.unwrap();
        }
        wait_until("its files are gone", async || world.snapshot_files(1).is_empty()).await;
        world.crash(1).await;
        world.restart(1).await;
        assert_eq!(world.server(1).stored_partitions(), []);
        assert!(world.probe(1).record().stored.numbers.is_empty());
    })
    .await;
}

#[tokio::test]
async fn a_server_that_is_dropped_frees_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    let config = Config::new(1, ([127, 0, 0, 1], 0), folder.path());
    drop(RaftServer::start(config.clone()).await.unwrap());
    let start = async || RaftServer::start(config.clone()).await.ok();
    let server = wait_for("the folder is free", start).await;
    server.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_servers_threads_run_under_sched_batch_and_its_callers_thread_does_not() {
    use scheduler::{Policy, get_self_policy};
    let world = steady(1).start().await;
    let is_batch = || matches!(get_self_policy(), Ok(Policy::Batch));
    assert!(world.server(1).node().runtime.spawn(async move { is_batch() }).await.unwrap());
    assert!(!is_batch());
}
