//! Member types, changes of membership, and the tombstones of replicas that have left.

use super::ledger::{Fault, Kind, Step, command};
use super::world::{KIB, MAIN, SECOND_TERM, add, each_kind, event, quick, remove, retry, steady};
use crate::MemberType::{Active, Inactive, Passive, Reserve};
use crate::testkit::wait_until;
use crate::{
    Bytes, Error, Event, Index, Member, MemberChange, MemberType, NodeId, PartitionConfig,
};

fn types(members: &[Member]) -> Vec<(u64, MemberType)> {
    (members.iter().map(|member| (member.node.0, member.member_type))).collect()
}

#[tokio::test]
async fn a_member_goes_through_every_type() {
    let mut world = steady(4).start().await;
    world.fill(1, 3, 8).await;
    let (newcomer, follower) = (world.join(4, MAIN).await, world.main(2));
    assert!(newcomer.members().is_empty() && !newcomer.has_quorum());
    let becomes = async |change, member_type| {
        // The second call shows that repeating does no harm.
        for _ in 0..2 {
            follower.change_member(&[change]).await.unwrap();
        }
        let expected = [(1, Active), (2, Active), (3, Active), (4, member_type)];
        assert_eq!(types(&world.main(1).members()), expected);
        wait_until("the member knows its type and its leader", async || {
            types(&newcomer.members()) == expected && newcomer.has_quorum()
        })
        .await;
    };

    becomes(add(4, Reserve), Reserve).await;
    world.write(&*newcomer, 8).await.unwrap();
    assert_eq!(newcomer.status().await.unwrap().last_index, Index(0));
    assert_eq!(newcomer.query_local(Bytes::new()).await, Err(Error::NotLocal));
    assert_eq!(newcomer.read_barrier().await, Err(Error::NotLocal));

    becomes(add(4, Passive), Passive).await;
    world.agree(MAIN).await;
    assert_eq!(world.probe(4).record().applied.len(), 4);
    assert_eq!(newcomer.try_to_leader().await, Err(Error::NotAVoter(NodeId(4))));

    becomes(MemberChange::Promote(NodeId(4)), Active).await;
    newcomer.try_to_leader().await.unwrap();
    world.lead(1, MAIN).await;
    becomes(MemberChange::Demote(NodeId(4)), Passive).await;
    becomes(add(4, Reserve), Reserve).await;

    follower.change_member(&[add(4, Inactive)]).await.unwrap();
    world.departed(4).await;
    assert_eq!(newcomer.submit(command(0)).await, Err(Error::Removed));
    assert_eq!(world.main(1).members().len(), 3);
}

#[tokio::test]
async fn passive_members_do_not_count_towards_a_quorum() {
    let mut world = steady(3).start().await;
    let demotion = [MemberChange::Demote(NodeId(3))];
    world.main(1).change_member(&demotion).await.unwrap();
    world.cut_off(3);
    world.fill(1, 1, 8).await;
    world.heal(3);
    world.cut_off(2);

    let committed = world.main(1).committed_index();
    let write = world.write(&*world.main(1), 8);
    wait_until("the passive member has the command", async || {
        let progress = world.status(1).await.members[2].progress;
        progress.is_some_and(|progress| progress.matched_index > committed)
    })
    .await;
    assert_eq!(world.status(1).await.committed_index, committed);
    world.heal(2);
    write.await.unwrap();
}

#[tokio::test]
async fn all_the_voters_are_swapped_in_one_change_under_writes() {
    let mut world = quick(6).kind(Kind::OnDisk).start().await;
    let remote = world.server(4).remote(MAIN, 1..=6);
    let load = world.load([remote.clone(), world.main(2)], 8);
    world.progress(10).await;
    for node in 4..=6 {
        world.join(node, MAIN).await;
    }
    let swap = [1, 2, 3].map(|node| [remove(node), add(node + 3, Active)]);
    retry(|| remote.change_member(swap.as_flattened())).await;
    for node in 1..=3 {
        world.departed(node).await;
        assert!(world.probe(node).record().stored.numbers.is_empty());
    }
    world.progress(10).await;
    drop(load);
    world.agree(MAIN).await;
    let status = world.status(5).await;
    assert!(!status.joint);
    let voters = [(4, Active), (5, Active), (6, Active)];
    assert_eq!(types(&world.main(5).members()), voters);
}

#[tokio::test]
async fn a_leader_that_removes_itself_hands_over_and_everyone_is_told() {
    let world = steady(3).start().await;
    let (mut leaving, mut staying) = (world.server(1).events(), world.server(2).events());
    world.main(1).change_member(&[remove(1)]).await.unwrap();
    let removed = Event::Removed { partition: MAIN.into() };
    event(&mut leaving, |event| (event == removed).then_some(())).await;
    let members = event(&mut staying, |event| match event {
        Event::Membership { members, .. } => Some(members),
        _ => None,
    })
    .await;
    assert_eq!(types(&members), [(2, Active), (3, Active)]);
    assert_eq!(world.probe(2).record().members.last(), Some(&members));
    world.write(&*world.main(2), 8).await.unwrap();
    assert_eq!(world.status(2).await.term, SECOND_TERM);
}

#[tokio::test]
async fn a_new_member_that_cannot_catch_up_stays_passive() {
    let mut world = quick(2).start().await;
    let absent = world.add_node().await;
    let change = [add(absent.0, Active)];
    wait_until("the change is refused", async || {
        let refusal = world.main(1).change_member(&change).await.unwrap_err();
        refusal == Error::NotCaughtUp(absent)
    })
    .await;
    world.fill(1, 1, 8).await;
    assert_eq!(types(&world.main(1).members())[2], (3, Passive));

    world.join(3, MAIN).await;
    retry(|| world.main(1).change_member(&change)).await;
    world.lead(3, MAIN).await;
    world.agree(MAIN).await;
}

#[tokio::test]
async fn a_replica_that_was_removed_while_it_was_down_comes_back_only_by_joining() {
    each_kind(async |kind| {
        let mut world = quick(3).kind(kind).start().await;
        world.fill(1, 5, 8).await;
        world.truncate(&[3]).await;
        world.stop(3).await;
        retry(|| world.main(1).change_member(&[remove(3)])).await;
        world.restart(3).await;
        world.departed(3).await;
        wait_until("its files are gone", async || world.snapshot_files(3).is_empty()).await;

        world.crash(3).await;
        world.restart(3).await;
        let refounded = world.create_partition(3, PartitionConfig::bootstrap(MAIN, 1..=3));
        assert_eq!(refounded.await.unwrap_err(), Error::Removed);

        world.fill(1, 5, 8).await;
        world.join(3, MAIN).await;
        retry(|| world.main(1).change_member(&[add(3, Active)])).await;
        world.lead(3, MAIN).await;
        world.agree(MAIN).await;
    })
    .await;
}

#[tokio::test]
async fn a_partition_that_is_deleted_during_catch_up_stays_deleted() {
    let scenario = async |kind, step| {
        let mut world = steady(4).kind(kind).start().await;
        world.fill(1, 20, KIB).await;
        if step == Step::Restore {
            world.truncate(&[1]).await;
        }
        let load = world.load([world.main(1)], 8);
        world.probe(4).trap(step, Fault::Block);
        let newcomer = world.join(4, MAIN).await;
        world.main(1).change_member(&[add(4, Passive)]).await.unwrap();
        world.probe(4).wait_for_trap().await;

        let deleted = newcomer.delete();
        wait_until("it has stopped", async || world.server(4).partition(MAIN).is_none()).await;
        world.probe(4).release();
        deleted.await.unwrap();
        for _ in 0..2 {
            world.progress(10).await;
            assert_eq!(world.server(4).stored_partitions(), []);
            assert!(world.probe(4).record().stored.numbers.is_empty());
            wait_until("its files are gone", async || world.snapshot_files(4).is_empty()).await;
            world.crash(4).await;
            world.restart(4).await;
        }
        drop(load);
        world.agree(MAIN).await;
    };
    each_kind(async |kind| {
        scenario(kind, Step::Apply).await;
        scenario(kind, Step::Restore).await;
    })
    .await;
}
