//! Tests what commands do to the view, and that the view survives a snapshot and a restart.

use raftstore_api::users::Permission;

use super::*;
use crate::state::planner::Vote;

fn three_nodes() -> Replica {
    Replica::founded(&["a", "b", "c"])
}

fn arrival(replica: &Replica, partition: u64) -> Change {
    let partition = PartitionId(partition);
    let revision = replica.view().partition(partition).unwrap().revision();
    Change::Arrived(vec![Arrival { partition, revision }])
}

fn deleted(replica: &Replica) -> Vec<u64> {
    let deleted = replica.view().deleted_partitions();
    (0..100).filter(|&id| deleted.contains(PartitionId(id))).collect()
}

#[test]
fn only_the_first_founding_counts_and_nothing_comes_before_it() {
    let mut replica = Replica::open(TempDir::new().unwrap());
    assert_eq!(replica.apply(Change::SetFrozen(true)), Err(Refusal::NotFounded));
    let mut replica = three_nodes();
    let before = replica.view();
    let again = Change::Found { name: "other".into(), uuid: Uuid::max(), nodes: vec![node(9)] };
    assert_eq!(replica.apply(again), Ok(()));
    assert_eq!(replica.view(), before);
}

#[test]
fn a_command_that_is_superseded_or_refused_leaves_no_trace() {
    let mut replica = three_nodes();
    let before_another_creation = replica.creation("late", &[&[1]], 1);
    replica.create("vol", &[&[1, 2]], 2).unwrap();
    let before_another_placing = replica.placing(2, &[1, 3]);
    replica.place(2, &[2, 3]);
    let (view, placing) = (replica.view(), replica.placing(3, &[3]));
    let (Change::Place { nodes_revision, orders: stale }, Change::Place { orders: good, .. }) =
        (before_another_placing, placing.clone())
    else {
        unreachable!()
    };
    let (name, revision) = ("vol".parse().unwrap(), Revision::default());
    let reused_key = Profile { access_key: profile("o").access_key, ..profile("p") };
    for (change, refusal) in [
        (before_another_creation, Refusal::Superseded),
        (Change::Place { nodes_revision, orders: [good, stale].concat() }, Refusal::Superseded),
        (
            Change::UpdateVolume { nodes_revision, name, revision, limits: limits(1), unpin: true },
            Refusal::Superseded,
        ),
        (replica.placing(3, &[]), Refusal::BadPlacement),
        (replica.creation("vol", &[&[1]], 1), Refusal::DuplicateVolume),
        (replica.creation("none", &[&[1]], 0), Refusal::BadPlacement),
        (Change::DeleteVolume(VolumeId(9)), Refusal::NoVolume),
        (Change::CreateUser(profile("o")), Refusal::DuplicateUser),
        (Change::CreateUser(reused_key), Refusal::DuplicateAccessKey),
        (Change::DeleteUser(profile("o").id), Refusal::UserOwnsVolume("vol".parse().unwrap())),
    ] {
        assert_eq!(replica.apply(change), Err(refusal));
        assert_eq!(replica.view(), view);
    }

    let creation = replica.creation("new", &[&[3]], 1);
    replica.set_node(NodeRecord { stage: Stage::Leaving, ..node(3) });
    for change in [placing, creation, Change::SetNodes { nodes_revision, nodes: vec![node(3)] }] {
        assert_eq!(replica.apply(change), Err(Refusal::Superseded));
    }
}

#[test]
fn a_redirected_move_involves_all_its_targets_until_it_reaches_the_last() {
    let mut replica = Replica::founded(&["a"; 5]);
    replica.create("vol", &[&[1, 2, 3]], 1).unwrap();
    let involved =
        |replica: &Replica| replica.view().partition(PartitionId(2)).unwrap().involved().to_vec();
    replica.place(2, &[2, 1, 3]);
    assert!(replica.view().moving.is_empty());

    replica.place(2, &[2, 1, 4]);
    let at_the_first_aim = arrival(&replica, 2);
    replica.place(2, &[2, 1, 5]);
    replica.apply(at_the_first_aim).unwrap();
    assert_eq!(involved(&replica), list(&[2, 1, 3, 4, 5]).0);
    assert_eq!(
        replica.view().partition(PartitionId(2)).unwrap().last_known_members(),
        list(&[2, 1, 3]).0
    );

    replica.apply(arrival(&replica, 2)).unwrap();
    assert_eq!(involved(&replica), list(&[2, 1, 5]).0);
    assert!(replica.view().moving.is_empty());
}

#[test]
fn ids_are_never_reused_and_a_name_is_held_while_a_quorum_may_serve_it() {
    let mut replica = Replica::founded(&["a"; 4]);
    for name in ["one", "two", "three"] {
        replica.create(name, &[&[1, 2, 3]], 2).unwrap();
    }
    replica.place(4, &[1, 2, 4]);
    replica.apply(Change::DeleteVolume(VolumeId(2))).unwrap();
    assert_eq!((deleted(&replica), replica.view().moving.len()), (vec![4, 5], 0));

    for node in [1, 2].map(NodeId) {
        replica.apply(Change::Released { node, volumes: vec![VolumeId(2)] }).unwrap();
    }
    assert_eq!(replica.create("two", &[&[1]], 1), Err(Refusal::NameRetired(list(&[3, 4]))));
    replica.set_node(node(3).next_incarnation());
    replica.create("two", &[&[1]], 1).unwrap();
    let again = Arc::clone(&replica.view().volumes[&settings("two").name]);
    assert_eq!((again.id, again.initial.first), (VolumeId(4), PartitionId(8)));
    assert_eq!(deleted(&replica), [4, 5]);
}

#[test]
fn a_replaced_node_keeps_its_number_and_its_old_id_has_ended() {
    let mut replica = three_nodes();
    replica.set_node(NodeRecord { vote: Vote::Never, ..node(3) }.next_incarnation());
    let (view, next_incarnation) = (replica.view(), NodeId(1_000_000_003));
    let record = &view.nodes[&number_of(NodeId(3))];
    assert_eq!((record.id, record.vote), (next_incarnation, Vote::Never));
    assert_eq!(
        [3, 2, 4, next_incarnation.0].map(|id| view.has_ended(NodeId(id))),
        [true, false, false, false]
    );
    assert_eq!(view.members().count(), 2);
}

#[test]
fn every_record_and_allocator_is_the_same_after_a_restore_and_after_a_restart() {
    let mut replica = three_nodes();
    for name in ["kept", "gone"] {
        replica.create(name, &[&[1, 2], &[2, 3]], 3).unwrap();
    }
    replica.place(2, &[1, 3]);
    replica.place(5, &[1, 3]);
    replica.create("again", &[&[1]], 1).unwrap();
    let grant_to_both = |volume| {
        let grants = ["kept", "gone"].map(|id| (profile(id).id, Some(Permission::Read))).into();
        Change::SetGrants { volume, grants }
    };
    let new_key =
        ProfileUpdate { access_key: Some(profile("new").access_key), ..Default::default() };
    let limit =
        |route: &str| RateLimit { route: route.into(), per_second: 5, patience: Duration::ZERO };
    for change in [
        Change::SetFrozen(true),
        Change::CreateUser(profile("kept")),
        Change::CreateUser(profile("gone")),
        grant_to_both(VolumeId(1)),
        grant_to_both(VolumeId(2)),
        Change::DeleteVolume(VolumeId(2)),
        Change::DeleteVolume(VolumeId(3)),
        Change::Released { node: NodeId(1), volumes: vec![VolumeId(3)] },
        Change::DeleteUser(profile("gone").id),
        Change::UpdateUser(profile("kept").id, new_key),
        Change::SetRateLimit(limit("kept")),
        Change::SetRateLimit(limit("gone")),
        Change::RemoveRateLimit { route: "gone".into() },
    ] {
        replica.apply(change).unwrap();
    }
    replica.create("again", &[&[1]], 1).unwrap();
    let view = replica.view();
    assert_eq!((view.grants().count(), view.numberings.len()), (1, 2));
    assert_eq!(
        [view.users.len(), view.rate_limits.len(), view.retired.len(), view.moving.len()],
        [2, 1, 1, 1]
    );

    let (mut snapshot, mut other) = (Vec::new(), Replica::founded(&["z"; 5]));
    other.create("stale", &[&[5]], 40).unwrap();
    replica.machine.snapshot().unwrap().write_to(&mut snapshot).unwrap();
    other.machine.restore(&mut &snapshot[..]).unwrap();
    other.machine.stage(replica.index, &[]).unwrap();
    assert_eq!(other.view(), view);

    other.machine.flush().unwrap();
    drop(other.machine);
    assert_eq!(Replica::open(other.folder).view(), view);
}
