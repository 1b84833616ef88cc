//! Operator errors: wrong founders, a reused id, and a node on an older copy of its folder.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::ledger::{Kind, numbers};
use super::world::{MAIN, World, add, each_kind, event, quick, remove, retry, steady};
use crate::testkit::{wait_for, wait_until};
use crate::{
    Bytes, Error, Event, FolderError, MemberType, NodeId, PartitionConfig, RaftServer, Refusal,
    StartError, StoppedNode,
};

const OTHER: u64 = 7;

fn conflict(event: Event) -> Option<(u64, u64)> {
    match event {
        Event::Conflict { partition, node } => Some((partition.0, node.0)),
        _ => None,
    }
}

/// The numbers that one replica has applied.
async fn held(world: &World, node: u64, id: u64) -> Vec<u64> {
    numbers(&world.partition(node, id).query_local(Bytes::new()).await.unwrap())
}

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-aT").args([from, to]).status().unwrap().success());
}

/// Crashes `node`, and replaces its data folder with the copy in `older`.
async fn roll_back(world: &mut World, node: u64, older: &Path) {
    world.crash(node).await;
    fs::remove_dir_all(world.folder(node)).unwrap();
    copy(older, &world.folder(node));
}

#[tokio::test]
async fn a_founder_with_the_wrong_member_list_causes_a_conflict_and_no_data_loss() {
    let mut world = quick(3).start().await;
    let mut events = [1, 2].map(|node| world.server(node).events());
    for node in [2, 3] {
        let config = PartitionConfig::bootstrap(OTHER, [1, 2, 3]).first_leader(2);
        world.create_partition(node, config).await.unwrap();
    }
    world.submit(OTHER, 7u64.to_le_bytes().to_vec()).await;
    world.create_partition(1, PartitionConfig::bootstrap(OTHER, [1])).await.unwrap();

    let (partition, peer) = event(&mut events[0], conflict).await;
    assert!(partition == OTHER && peer != 1);
    if peer == 2 {
        assert_eq!(event(&mut events[1], conflict).await, (OTHER, 1));
    }
    world.crash(2).await;
    world.restart(2).await;
    assert_eq!(numbers(&retry(|| world.partition(2, OTHER).query(Bytes::new())).await), [7]);
    assert_eq!(held(&world, 1, OTHER).await, [0; 0]);
}

#[tokio::test]
async fn a_replica_of_another_founding_is_added_only_once_it_has_been_deleted() {
    let mut world = quick(4).start().await;
    world.fill(1, 3, 8).await;
    let alone = world.create_partition(4, PartitionConfig::bootstrap(MAIN, [4])).await.unwrap();
    retry(|| alone.submit(99u64.to_le_bytes().to_vec().into())).await;
    let mut events = world.server(4).events();
    retry(|| world.main(1).change_member(&[add(4, MemberType::Passive)])).await;
    assert_eq!(event(&mut events, conflict).await.0, MAIN);
    assert_eq!(held(&world, 4, MAIN).await, [99]);

    alone.delete().await.unwrap();
    world.join(4, MAIN).await;
    retry(|| world.main(1).change_member(&[add(4, MemberType::Active)])).await;
    assert!(!world.agree(MAIN).await.contains(&99));
}

#[tokio::test]
async fn a_node_on_an_older_copy_is_reported_by_both_sides_and_starts_only_after_a_recovery() {
    let (mut world, older) = (quick(3).start().await, tempfile::tempdir().unwrap());
    world.stop(3).await;
    copy(&world.folder(3), older.path());
    world.restart(3).await;
    world.fill(1, 5, 8).await;
    world.agree(MAIN).await;
    roll_back(&mut world, 3, older.path()).await;
    // What the peers have heard must outlast their own restarts.
    for node in [1, 2] {
        world.stop(node).await;
        world.restart(node).await;
    }

    world.cut_off(3);
    world.restart(3).await;
    let mut events = [1, 3].map(|node| world.server(node).events());
    world.cut_off(2);
    world.heal(3);
    for events in &mut events {
        let named = |event| matches!(event, Event::RolledBack { node: NodeId(3) }).then_some(());
        event(events, named).await;
    }
    assert_eq!(world.server(3).status().stopped, Some(Error::RolledBack(NodeId(1))));
    let is_refused =
        async || world.server(1).status().peers[1].refusal == Some(Refusal::PeerWasRolledBack);
    wait_until("the peer says why there is no link", is_refused).await;

    let config = world.server(3).node().config.clone();
    world.crash(3).await;
    let again = RaftServer::start(config).await;
    assert!(matches!(again, Err(StartError::RolledBack(NodeId(1)))), "{again:?}");
    let folder = StoppedNode::open(world.folder(3)).unwrap();
    assert!(matches!(folder.recover(&[NodeId(2)]), Err(FolderError::RolledBack(NodeId(1)))));
    assert_eq!(folder.recover(&[NodeId(1), NodeId(2)]).unwrap(), [MAIN.into()]);
    drop(folder);
    world.restart(3).await;
    retry(|| world.main(3).read_barrier()).await;
}

#[tokio::test]
async fn a_copy_that_was_taken_while_the_node_ran_is_caught_too() {
    let (mut world, older) = (steady(3).start().await, tempfile::tempdir().unwrap());
    copy(&world.folder(3), older.path());
    world.fill(1, 1, 8).await;
    world.agree(MAIN).await;
    roll_back(&mut world, 3, older.path()).await;
    world.cut_off(3);
    world.restart(3).await;
    // Writes to a partition of its own raise node 3's count of synced writes past the one that its
    // peers remember. The rollback must be caught even so.
    let own = world.create_partition(3, PartitionConfig::bootstrap(OTHER, [3])).await.unwrap();
    for number in 0..20u64 {
        own.submit(number.to_le_bytes().to_vec().into()).await.unwrap();
    }
    world.heal(3);
    let stopped = wait_for("the node stops", async || world.server(3).status().stopped).await;
    assert!(matches!(stopped, Error::RolledBack(_)), "{stopped}");
}

#[tokio::test]
async fn a_contradicted_replica_stops_and_is_refilled_only_when_that_is_asked_for() {
    each_kind(async |kind| {
        let (mut world, older) = (quick(3).kind(kind).start().await, tempfile::tempdir().unwrap());
        world.stop(3).await;
        copy(&world.folder(3), older.path());
        let older_store = world.probe(3).record().stored.clone();
        world.stop(2).await;
        world.restart(3).await;
        let lost = 99u64.to_le_bytes().to_vec();
        world.submit(MAIN, lost).await;
        retry(|| world.main(1).read_barrier()).await;

        // Node 3 forgets that write, and with node 2, which cannot know, commits others.
        world.cut_off(1);
        roll_back(&mut world, 3, older.path()).await;
        world.probe(3).record().stored = older_store;
        world.restart(2).await;
        world.restart(3).await;
        world.fill(2, 5, 8).await;
        retry(|| world.main(2).read_barrier()).await;
        world.crash(3).await;
        world.heal(1);

        let is_named = async || world.server(1).contradicted_partitions() == [MAIN.into()];
        wait_until("the replica is contradicted", is_named).await;
        let reopen = async |world: &mut World, config: PartitionConfig| loop {
            match world.create_partition(1, config.clone()).await {
                Err(Error::Busy | Error::AlreadyOpen(_)) => tokio::task::yield_now().await,
                opened => break opened.map(drop),
            }
        };
        let config = PartitionConfig::join(MAIN);
        assert_eq!(reopen(&mut world, config.clone()).await, Err(Error::Contradicted(NodeId(2))));
        assert_eq!(reopen(&mut world, config.refill_if_contradicted()).await, Ok(()));
        assert!(!world.agree(MAIN).await.contains(&99));
        assert_eq!(world.server(1).contradicted_partitions(), []);
        world.crash(1).await;
        world.restart(1).await;
        world.agree(MAIN).await;
    })
    .await;
}

#[tokio::test]
async fn a_survivor_that_missed_its_removal_does_not_revive_the_partition() {
    let mut world = quick(4).start().await;
    world.crash(3).await;
    world.join(4, MAIN).await;
    retry(|| world.main(1).change_member(&[add(4, MemberType::Active), remove(3)])).await;
    world.fill(1, 5, 8).await;
    let all = world.agree(MAIN).await;
    for node in [1, 2, 4] {
        world.crash(node).await;
    }
    for node in [3, 4] {
        StoppedNode::open(world.folder(node)).unwrap().recover(&[NodeId(1), NodeId(2)]).unwrap();
        world.restart(node).await;
    }
    world.departed(3).await;
    assert_eq!(world.agree(MAIN).await, all);
}

#[tokio::test]
async fn a_survivor_whose_replica_cannot_be_read_is_refused_while_others_would_wait_for_it() {
    let mut world = quick(4).kind(Kind::File).start().await;
    world.join(4, MAIN).await;
    retry(|| world.main(1).change_member(&[add(4, MemberType::Passive)])).await;
    world.truncate(&[3]).await;
    world.stop(3).await;
    world.snapshot_files(3).into_iter().for_each(|file| fs::write(file, "damage").unwrap());
    let folder = StoppedNode::open(world.folder(3)).unwrap();
    let refusal = folder.recover(&[NodeId(1), NodeId(2)]).unwrap_err();
    assert!(matches!(refusal, FolderError::UnfitReplica(id, _) if id == MAIN.into()), "{refusal}");
    assert_eq!(folder.lost_nodes(), []);
}

#[tokio::test]
async fn a_change_that_is_already_in_force_is_not_confirmed_without_a_quorum() {
    let mut world = steady(3).start().await;
    world.cut_off(1);
    let (leader, change) = (world.main(1), [add(2, MemberType::Active)]);
    let mut answer = leader.change_member(&change);
    // The worker answers these two calls in later turns than the one that handled the change. So a
    // change that needed no quorum would have been answered by the end of them.
    leader.status().await.unwrap();
    leader.status().await.unwrap();
    tokio::select! {
        biased;
        answer = &mut answer => panic!("it was answered with {answer:?}"),
        () = std::future::ready(()) => {}
    }
    world.heal(1);
    assert_eq!(answer.await, Ok(()));
}
