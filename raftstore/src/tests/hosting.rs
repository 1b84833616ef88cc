//! Hosting, founding, locating and moving partitions.

use std::net::UdpSocket;
use std::time::{Duration, UNIX_EPOCH};

use super::ledger::{Kind, Ledger, numbers, padded};
use super::typed::Words;
use super::world::{MAIN, World, answer, each_kind, event, quick, remove, retry, steady};
use crate::format::errand::{Errand, ErrandReply};
use crate::testkit::{Cluster, wait_until};
use crate::{
    Bytes, Command, Config, Error, Event, Index, MemberChange, MemberType, MembershipError, NodeId,
    Partition, PartitionConfig, PartitionId, RaftServer, StateMachine,
};

const NEW: u64 = 20;

async fn hosting(nodes: u64, kind: Kind) -> World {
    let mut world = steady(nodes).kind(kind).start().await;
    world.host().await;
    world
}

/// A cluster whose calls give up soon.
async fn impatient(nodes: u64) -> Cluster {
    let configure = |_, config: Config| config.request_timeout(Duration::from_secs(2));
    Cluster::start_with(nodes, configure, |_| Ok(Words::default())).await
}

async fn local_numbers(replica: &dyn Partition) -> Vec<u64> {
    retry(|| replica.read_barrier()).await;
    numbers(&replica.query_local(Bytes::new()).await.unwrap())
}

fn holders(world: &Cluster, id: u64) -> Vec<u64> {
    world.replicas(id).iter().map(|(node, _)| node.0).collect()
}

#[tokio::test]
async fn a_partition_is_founded_from_a_node_that_is_no_founder_and_its_leaders_rotate() {
    let world = hosting(4, Kind::Inline).await;
    let mut leaders = Vec::new();
    for id in NEW..NEW + 3 {
        let partition = answer(world.server(4).found(id, [3, 1, 2])).await.unwrap();
        partition.submit(padded(7, 8)).await.unwrap();
        assert_eq!(partition.query_local(Bytes::new()).await, Err(Error::NotLocal));
        assert_eq!(holders(&world, id), [1, 2, 3]);
        leaders.push(world.leader(id).await.0);
    }
    assert_eq!(leaders, [3, 1, 2]);
}

#[tokio::test]
async fn foundings_that_race_with_any_founders_make_one_partition() {
    let world = hosting(4, Kind::Inline).await;
    let lists: [&[u64]; 4] = [&[1, 2], &[3, 4], &[1, 2, 3], &[4]];
    for id in NEW..NEW + 10 {
        let found = |(node, list): (u64, &[u64])| world.server(node).found(id, list.to_vec());
        let mut lengths = Vec::new();
        for founding in (1..).zip(lists).map(found).collect::<Vec<_>>() {
            lengths.push(answer(founding).await.unwrap().submit(padded(7, 8)).await.unwrap());
        }
        lengths.dedup();
        assert_eq!(lengths.len(), 4, "each command went to the same list");
        assert!(lists.contains(&&holders(&world, id)[..]));
    }
}

#[tokio::test]
async fn a_first_state_reaches_the_founders_and_later_members_and_a_repeat_changes_nothing() {
    each_kind(async |kind| {
        let mut world = hosting(4, kind).await;
        let mut first = Ledger::open(kind, 20 << 10, Default::default());
        first.apply(&Command::new(Index(1), UNIX_EPOCH, padded(5, 8))).unwrap();
        let founding = world.server(1).found_with(NEW, [1, 2, 3], first.snapshot().unwrap());
        answer(founding).await.unwrap().submit(padded(6, 8)).await.unwrap();
        answer(world.server(2).move_replica(NEW, 1, 4)).await.unwrap();
        wait_until("the old replica is gone", async || holders(&world, NEW) == [2, 3, 4]).await;
        world.stop(4).await;
        world.restart(4).await;

        answer(world.server(1).found(NEW, [1, 2, 3])).await.unwrap();
        assert_eq!(holders(&world, NEW), [2, 3, 4]);
        for node in [2, 3, 4] {
            assert_eq!(local_numbers(&*world.server(node).locate(NEW)).await, [5, 6]);
        }
    })
    .await;
}

#[tokio::test]
async fn a_founding_that_was_cut_short_after_its_origin_had_stored_it_is_finished_by_a_repeat() {
    let mut world = hosting(3, Kind::Inline).await;
    let errand = Errand::Found { founders: vec![1, 2, 3], first_state: None };
    let reply = world.server(1).node().ask(NodeId(3), PartitionId(NEW), errand).reply().await;
    assert!(matches!(reply, Some(ErrandReply::Founded(_))), "{reply:?}");
    world.crash(3).await;
    world.restart(3).await;
    assert_eq!(holders(&world, NEW), [3]);

    answer(world.server(2).found(NEW, [1, 2, 3]))
        .await
        .unwrap()
        .submit(padded(7, 8))
        .await
        .unwrap();
    assert_eq!(local_numbers(&*world.partition(1, NEW)).await, [7]);
}

#[tokio::test]
async fn a_partition_whose_nodes_are_down_is_not_founded_again_and_its_id_is_not_called_used() {
    let mut cluster = impatient(3).await;
    cluster.host().await;
    answer(cluster.server(1).found(NEW, [1])).await.unwrap();
    answer(cluster.server(1).move_replica(NEW, 1, 3)).await.unwrap();
    wait_until("the old replica is gone", async || holders(&cluster, NEW) == [3]).await;
    answer(cluster.server(1).found(NEW + 1, [3])).await.unwrap();
    answer(cluster.server(1).found(NEW + 2, [1])).await.unwrap();
    cluster.crash(3).await;
    let found = |id| answer(cluster.server(2).found(id, [1, 2]));
    let (moved, elsewhere, running) = tokio::join!(found(NEW), found(NEW + 1), found(NEW + 2));
    let silent = Err(Error::Unreachable(NodeId(3)));
    assert_eq!(
        [moved, elsewhere, running].map(|it| it.map(drop)),
        [silent.clone(), silent, Ok(())]
    );
    assert_eq!(cluster.server(2).stored_partitions(), []);
}

#[tokio::test]
async fn a_founding_that_was_cut_short_is_not_finished_beside_a_later_one() {
    let world = hosting(4, Kind::Inline).await;
    let found = async |origin: u64, founders: Vec<u64>| {
        let errand = Errand::Found { founders, first_state: None };
        let reply = world.server(1).node().ask(NodeId(origin), PartitionId(NEW), errand).reply();
        assert!(matches!(reply.await, Some(ErrandReply::Founded(_))));
    };
    found(3, vec![1, 2, 3]).await;
    found(4, vec![4]).await;
    retry(|| world.partition(4, NEW).submit(padded(7, 8))).await;
    answer(world.server(1).found(NEW, [1, 2, 3])).await.unwrap();
    assert_eq!(holders(&world, NEW), [3, 4]);
}

#[tokio::test]
async fn new_nodes_that_know_only_each_other_found_nothing_while_a_seed_is_silent() {
    let (folder, silent) = (tempfile::tempdir().unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let (first_seed, mut servers) = (silent.local_addr().unwrap(), Vec::<RaftServer>::new());
    for node in [1, 2] {
        let config = Config::new(node, ([127, 0, 0, 1], 0), folder.path().join(node.to_string()))
            .seeds([servers.last().map_or(first_seed, RaftServer::local_addr)])
            .request_timeout(Duration::from_secs(2));
        let server = RaftServer::start(config).await.unwrap();
        server.host(|_| Ok(Words::default())).await.unwrap();
        servers.push(server);
    }
    wait_until("the nodes have met", async || servers[1].node().has_met(NodeId(1))).await;
    let founding = answer(servers[1].found(NEW, [1, 2])).await.map(drop);
    assert_eq!(founding, Err(Error::SilentSeed(first_seed.to_string())));
}

#[tokio::test]
async fn a_move_never_changes_the_number_of_voters() {
    let world = hosting(4, Kind::Inline).await;
    answer(world.server(1).found(NEW, [1, 2])).await.unwrap();
    let shift = |from: u64, to: u64| answer(world.server(4).move_replica(NEW, from, to));
    assert_eq!(shift(1, 2).await, Err(MembershipError::VotesAlready(NodeId(2)).into()));
    assert_eq!(shift(3, 4).await, Err(MembershipError::NoVoteToMove(NodeId(3)).into()));
    assert_eq!([shift(1, 3).await, shift(1, 3).await], [Ok(()), Ok(())]);
    wait_until("the old replica is gone", async || holders(&world, NEW) == [2, 3]).await;
}

#[tokio::test]
async fn a_located_handle_follows_its_partition_off_all_its_nodes_and_onto_its_own() {
    let world = hosting(4, Kind::Inline).await;
    let partition = answer(world.server(4).found(NEW, [1])).await.unwrap();
    for (from, to) in [(1, 2), (2, 3), (3, 4)] {
        partition.submit(padded(from, 8)).await.unwrap();
        assert!(partition.members().is_empty());
        answer(world.server(1).move_replica(NEW, from, to)).await.unwrap();
    }
    assert_eq!(local_numbers(&*partition).await, [1, 2, 3]);
}

#[tokio::test]
async fn a_leader_brings_back_no_replica_that_was_stopped_or_deleted_but_a_new_member_opens() {
    let mut world = quick(3).start().await;
    world.host().await;
    let others = answer(world.server(1).found(NEW, [1, 2, 3])).await.unwrap();
    world.partition(3, NEW).stop().await.unwrap();
    world.main(3).delete().await.unwrap();
    // Each of these makes a leader send node 3 an append.
    for _ in 0..20 {
        retry(|| others.submit(padded(1, 8))).await;
        world.fill(1, 1, 8).await;
    }
    assert_eq!((holders(&world, NEW), holders(&world, MAIN)), (vec![1, 2], vec![1, 2]));

    for change in [remove(3), MemberChange::Add(NodeId(3), MemberType::Active)] {
        retry(|| world.main(1).change_member(&[change])).await;
    }
    assert_eq!(holders(&world, MAIN), [1, 2, 3]);
    world.agree(MAIN).await;
}

#[tokio::test]
async fn a_node_that_lost_its_disk_opens_nothing_for_a_leader_that_never_met_it() {
    let mut cluster = impatient(2).await;
    cluster.host().await;
    answer(cluster.server(1).found(NEW, [1, 2])).await.unwrap();
    cluster.crash(2).await;
    std::fs::remove_dir_all(cluster.folder(2)).unwrap();
    cluster.restart(2).await;
    cluster.add_node().await;
    let is_refused = async || cluster.server(2).status().peers[0].refusal.is_some();
    wait_until("node 1 refuses the new disk", is_refused).await;
    let error = answer(cluster.server(3).found(NEW + 1, [2, 3])).await.unwrap_err().to_string();
    assert!(error.contains("replace_node"), "{error}");
}

#[tokio::test]
async fn each_misuse_of_founding_is_named() {
    let mut cluster = impatient(3).await;
    let found = async |cluster: &Cluster, id: u64, nodes: &[u64]| {
        answer(cluster.server(1).found(id, nodes.to_vec())).await.map(drop)
    };
    assert_eq!(found(&cluster, 1, &[1]).await, Err(Error::NotHosting(NodeId(1))));
    cluster.host().await;
    assert_eq!(cluster.server(1).host(|_| Ok(Words::default())).await, Err(Error::AlreadyHosting));
    assert_eq!(found(&cluster, 1, &[]).await, Err(MembershipError::NoVoter.into()));
    assert_eq!(
        found(&cluster, 1, &[2, 2]).await,
        Err(MembershipError::NamedTwice(NodeId(2)).into())
    );
    assert_eq!(found(&cluster, 1, &[1, 9]).await, Err(Error::Unreachable(NodeId(9))));

    let garbled = cluster.server(1).found_with(1, [1], b"no words".to_vec().into()).await;
    assert!(matches!(garbled, Err(Error::Failed(cause)) if cause.contains("first state")));
    assert_eq!(cluster.server(1).stored_partitions(), []);

    assert_eq!(found(&cluster, 1, &[1]).await, Ok(()));
    cluster.server(1).delete_partition(1).await.unwrap();
    assert_eq!(found(&cluster, 1, &[2, 3]).await, Err(Error::IdUsed(PartitionId(1))));
}

#[tokio::test]
async fn a_stored_replica_that_does_not_open_is_named_and_the_others_run() {
    let folder = tempfile::tempdir().unwrap();
    let start = || RaftServer::start(Config::new(1, ([127, 0, 0, 1], 0), folder.path()));
    let server = start().await.unwrap();
    server.host(|_| Ok(Words::default())).await.unwrap();
    for id in 1..=3 {
        answer(server.found(id, [1])).await.unwrap();
    }
    server.shutdown().await.unwrap();

    let server = start().await.unwrap();
    let mut events = server.events();
    let configure = |config: PartitionConfig| (config.id().0 != 3).then_some(config);
    let factory =
        |id: PartitionId| if id.0 == 1 { Err("no store".into()) } else { Ok(Words::default()) };
    assert_eq!(server.host_with(configure, factory).await, Err(Error::Failed("no store".into())));
    assert_eq!([1, 2, 3].map(|id| server.partition(id).is_some()), [false, true, false]);
    let failed = |event| if let Event::Fatal { partition, .. } = event { partition } else { None };
    assert_eq!(event(&mut events, failed).await, PartitionId(1));
}
