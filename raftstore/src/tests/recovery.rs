//! Recovery of partitions whose quorum is gone for good, and inspection of a stopped node's folder.

use std::fs;

use consensus::Losses;

use super::ledger::{Kind, numbers};
use super::world::{MAIN, World, add, quick, retry, steady};
use crate::testkit::wait_until;
use crate::{Bytes, EntryContent, Error, FolderError, MemberType, NodeId, StoppedNode};

fn members(world: &World, node: u64) -> Vec<(u64, MemberType)> {
    world.main(node).members().iter().map(|member| (member.node.0, member.member_type)).collect()
}

/// Declares the `lost` nodes lost in the folder of the stopped `survivor`, and restarts it.
async fn recover(world: &mut World, survivor: u64, lost: &[u64]) {
    let lost: Vec<_> = lost.iter().copied().map(NodeId).collect();
    let stranded = StoppedNode::open(world.folder(survivor)).unwrap().recover(&lost).unwrap();
    assert_eq!(stranded, [MAIN.into()]);
    world.restart(survivor).await;
}

#[tokio::test]
async fn a_lone_survivor_continues_from_its_own_log_and_refuses_the_lost_nodes() {
    let mut world = quick(3).start().await;
    world.fill(1, 5, 8).await;
    let kept = world.agree(MAIN).await;
    world.crash(3).await;
    world.fill(1, 5, 8).await;
    world.crash(1).await;
    world.crash(2).await;

    recover(&mut world, 3, &[1, 2]).await;
    assert_eq!(numbers(&retry(|| world.main(3).query(Bytes::new())).await), kept);
    assert_eq!(members(&world, 3), [(3, MemberType::Active)]);
    assert_eq!(Losses::recoveries_by(world.status(3).await.term), 1);
    assert_eq!(world.server(3).add_node(1, "127.0.0.1:1"), Err(Error::LostNode(NodeId(1))));

    world.restart(1).await;
    let is_refused = async || world.server(1).status().peers.iter().any(|it| it.refusal.is_some());
    wait_until("the lost node is refused", is_refused).await;
    let newcomer = world.add_node().await.0;
    world.join(newcomer, MAIN).await;
    retry(|| world.main(3).change_member(&[add(newcomer, MemberType::Active)])).await;
    retry(|| world.main(newcomer).read_barrier()).await;
    assert_eq!(numbers(&world.main(newcomer).query_local(Bytes::new()).await.unwrap()), kept);
}

#[tokio::test]
async fn recovery_keeps_the_best_surviving_log_even_if_a_passive_member_has_it() {
    let mut world = quick(4).start().await;
    world.join(4, MAIN).await;
    retry(|| world.main(1).change_member(&[add(4, MemberType::Passive)])).await;
    world.agree(MAIN).await;
    world.crash(3).await;
    world.fill(1, 5, 8).await;
    let all = world.agree(MAIN).await;
    for node in [1, 2, 4] {
        world.crash(node).await;
    }

    recover(&mut world, 3, &[1, 2]).await;
    let alone = async || world.status(3).await.leader.is_some();
    for _ in 0..10 {
        assert!(!alone().await, "it must wait for the other survivor");
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    recover(&mut world, 4, &[1, 2]).await;
    assert_eq!(world.agree(MAIN).await, all);
    assert_eq!(members(&world, 3), [(3, MemberType::Active), (4, MemberType::Active)]);
}

#[tokio::test]
async fn a_newcomer_that_never_heard_from_a_leader_does_not_hold_a_recovery_up() {
    let mut world = quick(4).start().await;
    world.fill(1, 5, 8).await;
    let kept = world.agree(MAIN).await;
    world.cut_off(4);
    world.join(4, MAIN).await;
    retry(|| world.main(1).change_member(&[add(4, MemberType::Passive)])).await;
    retry(|| world.main(3).read_barrier()).await;
    for node in 1..=4 {
        world.crash(node).await;
    }

    let lost = [NodeId(1), NodeId(2)];
    assert_eq!(StoppedNode::open(world.folder(4)).unwrap().recover(&lost).unwrap(), []);
    world.heal(4);
    world.restart(4).await;
    recover(&mut world, 3, &[1, 2]).await;
    assert_eq!(world.agree(MAIN).await, kept);
    assert_eq!(members(&world, 4), [(3, MemberType::Active), (4, MemberType::Passive)]);
}

#[tokio::test]
async fn a_partition_that_has_a_quorum_left_is_not_touched() {
    let mut world = quick(3).start().await;
    world.fill(1, 5, 8).await;
    world.crash(1).await;
    world.crash(2).await;
    let folder = StoppedNode::open(world.folder(2)).unwrap();
    assert!(matches!(folder.recover(&[NodeId(2)]), Err(FolderError::OwnNode(NodeId(2)))));
    assert_eq!(folder.stranded_by(&[NodeId(1), NodeId(3)]).unwrap(), [MAIN.into()]);
    assert_eq!(folder.recover(&[NodeId(1)]).unwrap(), []);
    assert_eq!(folder.lost_nodes(), [NodeId(1)]);
    drop(folder);

    world.restart(2).await;
    world.fill(2, 1, 8).await;
    world.agree(MAIN).await;
    assert_eq!(
        (members(&world, 2).len(), Losses::recoveries_by(world.status(2).await.term)),
        (3, 0)
    );
}

#[tokio::test]
async fn a_stopped_node_shows_its_log_and_names_a_damaged_snapshot() {
    let mut world = steady(1).kind(Kind::File).start().await;
    world.fill(1, 2, 8).await;
    world.truncate(&[1]).await;
    world.fill(1, 3, 8).await;
    let locked = StoppedNode::open(world.folder(1)).unwrap_err();
    assert!(locked.to_string().contains("locked by another process"), "{locked}");
    world.crash(1).await;

    let folder = StoppedNode::open(world.folder(1)).unwrap();
    let replica = folder.replica(MAIN).unwrap();
    assert_eq!((replica.snapshot, replica.last - replica.compacted), (Some(replica.compacted), 3));
    let written = folder.entries(MAIN).unwrap().flat_map(|entry| match entry.unwrap().content {
        EntryContent::Command(command) => numbers(command.data()),
        other => panic!("{other:?}"),
    });
    assert_eq!(written.collect::<Vec<_>>(), [2, 3, 4]);
    assert!(matches!(folder.replica(99), Err(FolderError::UnknownPartition(_))));
    folder.verify(MAIN).unwrap();

    let file = world.snapshot_files(1).remove(0);
    let mut bytes = fs::read(&file).unwrap();
    bytes[1000] ^= 1;
    fs::write(&file, bytes).unwrap();
    let damage = folder.verify(MAIN).unwrap_err().to_string();
    assert!(damage.contains(file.to_str().unwrap()), "{damage}");
}
