//! Tests that a volume's numbers start above those of every earlier volume of its name.

use super::*;
use crate::state::kv::{EpochNumber, NumberBound};

fn volume(replica: &Replica) -> Arc<Volume> {
    Arc::clone(&replica.view().volumes[&settings("vol").name])
}

fn creation(replica: &Replica) -> Creation {
    let Change::CreateVolume(creation, _) = replica.creation("vol", &[&[1]], 1) else {
        unreachable!()
    };
    creation
}

/// Deletes the volume by this command, and frees its name.
fn delete(replica: &mut Replica, command: fn(VolumeId) -> Change) {
    let id = volume(replica).id;
    replica.apply(command(id)).unwrap();
    replica.apply(Change::Released { node: NodeId(1), volumes: vec![id] }).unwrap();
}

/// Deletes the volume, creates another of its name, and returns that one's floor.
fn make_again(replica: &mut Replica) -> NumberBound {
    delete(replica, Change::DeleteVolume);
    replica.create("vol", &[&[1]], 1).unwrap();
    volume(replica).floor()
}

fn with_a_volume() -> Replica {
    let mut replica = Replica::founded(&["a"]);
    replica.create("vol", &[&[1]], 1).unwrap();
    replica
}

#[test]
fn a_name_that_is_created_or_restored_a_thousand_times_starts_above_all_that_it_reserved() {
    let mut replica = with_a_volume();
    assert_eq!(volume(&replica).floor(), NumberBound(0));
    let mut highest = NumberBound(1 << 45);
    for round in 0..1000 {
        delete(&mut replica, Change::DeleteVolume);
        let (creation, backup) = (creation(&replica), BackupId(Uuid::nil()));
        let change = match round % 2 {
            0 => Change::CreateVolume(creation, SplitBytes::default()),
            _ => Change::BeginRestore {
                creation,
                backup,
                floor: NumberBound(9),
                split_bytes: SplitBytes::default(),
            },
        };
        replica.apply(change).unwrap();
        let created = volume(&replica);
        assert_eq!(created.floor(), highest);
        highest = highest.plus(1 << 32);
        for ceiling in [highest, created.floor()] {
            replica.apply(Change::ReserveNumbers { volume: created.id, ceiling }).unwrap();
        }
    }
    replica.create("other", &[&[1]], 1).unwrap();
    assert_eq!(replica.view().volumes[&settings("other").name].floor(), NumberBound(0));
}

#[test]
fn a_deleted_volume_reserves_nothing_more() {
    let mut replica = with_a_volume();
    make_again(&mut replica);
    let old = volume(&replica).id;
    let ceiling = make_again(&mut replica).plus(1 << 20);
    assert_eq!(
        replica.apply(Change::ReserveNumbers { volume: old, ceiling }),
        Err(Refusal::NoVolume)
    );
}

#[test]
fn a_recovery_costs_a_name_some_epochs_once() {
    let mut replica = with_a_volume();
    let before = make_again(&mut replica);
    replica.apply(Change::WriteOff(list(&[9]))).unwrap();
    let after = make_again(&mut replica);
    assert_eq!(after, before.plus_epochs(2));
    assert_eq!(
        make_again(&mut replica),
        after.plus(crate::state::metadata::numbering::CREATION_RESERVATION)
    );
}

#[test]
fn the_commands_of_the_first_release_still_give_the_same_epochs() {
    let mut replica = with_a_volume();
    delete(&mut replica, Change::DeleteVolumeV1);
    let mut restored = creation(&replica);
    restored.settings.shape.version_epoch = EpochNumber(3);
    replica.apply(Change::BeginRestoreV1(restored, BackupId(Uuid::nil()))).unwrap();
    assert_eq!(volume(&replica).floor(), NumberBound(3 << 45));
    delete(&mut replica, Change::DeleteVolumeV1);
    replica.apply(Change::CreateVolumeV1(creation(&replica))).unwrap();
    assert_eq!(volume(&replica).floor(), NumberBound(0));
    assert!(replica.view().numberings.is_empty());

    // The record of the restore above is the only trace of the name's earlier numbers.
    delete(&mut replica, Change::DeleteVolumeV1);
    replica.create("vol", &[&[1]], 1).unwrap();
    assert_eq!(volume(&replica).floor(), NumberBound(4 << 45));
}
