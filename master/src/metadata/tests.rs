//! The metadata's formats and its state machine, with no Raft.

use std::time::{Duration, SystemTime};

use raftstore::{Command, Index, StateMachine};

use super::*;
use crate::format::assert_pinned;
use crate::kv::{RouteEpoch, Shape};
use crate::store::Store;

const LIMITS: Limits = Limits { volumes: 3, replicas_per_node: 100 };

fn node(id: u64) -> NodeRecord {
    NodeRecord { id: NodeId(id), address: format!("h:{id}") }
}

fn found() -> Change {
    Change::Found { name: "c".into(), nodes: vec![node(1), node(2)] }
}

fn settings(name: &str) -> VolumeSettings {
    VolumeSettings {
        name: name.parse().unwrap(),
        owner: "o".into(),
        description: "d".into(),
        capacity_gib: 10,
        shape: Shape::default(),
    }
}

fn placement(partitions: u32) -> Placement {
    Placement { rule: Rule::RoundRobin, partitions, replicas: 2, nodes: vec![NodeId(1), NodeId(2)] }
}

fn create(name: &str, partitions: u32) -> Change {
    Change::CreateVolume {
        settings: settings(name),
        placement: placement(partitions),
        limits: LIMITS,
    }
}

struct Replica {
    machine: MetadataFsm,
    index: Index,
}

impl Replica {
    fn open(folder: &tempfile::TempDir) -> Self {
        let machine = MetadataFsm::open(&Store::open(folder.path()).unwrap()).unwrap();
        Self { index: machine.durable_index().unwrap(), machine }
    }

    fn apply(&mut self, change: Change) -> Outcome {
        self.index = self.index + 1;
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(7);
        let reply = self
            .machine
            .apply(&Command::new(self.index, time, format::encode(&change).into()))
            .unwrap();
        self.machine.stage(self.index, &[]).unwrap();
        format::decode(&reply).unwrap()
    }

    fn view(&self) -> Arc<View> {
        self.machine.staged.borrow().clone()
    }

    fn deleted(&self) -> Vec<u64> {
        let deleted = self.view().deleted_partitions();
        (0..100).filter(|&id| deleted.contains(PartitionId(id))).collect()
    }
}

#[test]
fn the_bytes_are_pinned() {
    const SETTINGS: &[u8] = b"\x03vol\x01o\x01d\x0a\x00\x00\x00";
    const PLACEMENT: &[u8] = b"\x00\x09\x02\x02\x01\x02";
    assert_pinned(found(), b"\x01\x00\x01c\x02\x01\x03h:1\x02\x03h:2");
    assert_pinned(create("vol", 9), &[b"\x01\x01", SETTINGS, PLACEMENT, b"\x03\x64"].concat());
    assert_pinned(Change::DeleteVolume(VolumeId(4)), b"\x01\x02\x04");
    assert_pinned(node(1), b"\x01\x01\x03h:1");

    let (created, first) = (Timestamp(7), PartitionId(6));
    let cluster = Cluster {
        name: "c".into(),
        created,
        changed_at: Index(8),
        next_volume: VolumeId(4),
        next_partition: first,
    };
    assert_pinned(cluster, b"\x01\x01c\x07\x08\x04\x06");
    let birth = Birth { first, placement: placement(9) };
    let volume = Volume {
        id: VolumeId(4),
        created,
        settings: settings("vol"),
        route_epoch: RouteEpoch(5),
        birth,
    };
    let volume_bytes = [b"\x04\x07", SETTINGS, b"\x05\x06", PLACEMENT].concat();
    assert_pinned(volume.clone(), &[b"\x01", &volume_bytes[..]].concat());
    assert_pinned(Outcome::Created(volume), &[b"\x01\x02", &volume_bytes[..]].concat());
    assert_pinned(Outcome::Done, b"\x01\x01");
    for (refusal, bytes) in [
        (Refusal::NotFounded, &b"\x00"[..]),
        (Refusal::DuplicateVolume, b"\x01"),
        (Refusal::NoVolume, b"\x02"),
        (Refusal::BadPlacement, b"\x03"),
        (Refusal::TooManyVolumes { limit: 9 }, b"\x04\x09"),
        (Refusal::TooManyReplicas { node: NodeId(1), replicas: 9, limit: 8 }, b"\x05\x01\x09\x08"),
    ] {
        assert_pinned(Outcome::Refused(refusal), &[b"\x01\x00", bytes].concat());
    }
}

#[test]
fn a_refused_command_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let mut replica = Replica::open(&folder);
    assert_eq!(replica.apply(create("one", 1)), Outcome::Refused(Refusal::NotFounded));
    replica.apply(found());
    replica.apply(create("one", 60));
    let before = replica.view();
    let placed =
        |placement| Change::CreateVolume { settings: settings("two"), placement, limits: LIMITS };
    for (change, refusal) in [
        (create("one", 1), Refusal::DuplicateVolume),
        (
            create("two", 41),
            Refusal::TooManyReplicas { node: NodeId(1), replicas: 101, limit: 100 },
        ),
        (create("two", 0), Refusal::BadPlacement),
        (placed(Placement { replicas: 3, ..placement(1) }), Refusal::BadPlacement),
        (
            placed(Placement { nodes: vec![NodeId(1), NodeId(9)], ..placement(1) }),
            Refusal::BadPlacement,
        ),
        (Change::DeleteVolume(VolumeId(2)), Refusal::NoVolume),
    ] {
        assert_eq!(replica.apply(change), Outcome::Refused(refusal));
    }
    assert_eq!(
        replica.apply(Change::Found { name: "other".into(), nodes: vec![node(3)] }),
        Outcome::Done
    );
    assert_eq!(replica.view(), before);

    assert!(matches!(replica.apply(create("two", 39)), Outcome::Created(_)));
    assert!(matches!(replica.apply(create("three", 1)), Outcome::Created(_)));
    assert_eq!(
        replica.apply(create("four", 1)),
        Outcome::Refused(Refusal::TooManyVolumes { limit: 3 })
    );
}

#[test]
fn only_ids_of_deleted_volumes_count_as_deleted_and_they_are_never_reused() {
    let folder = tempfile::tempdir().unwrap();
    let mut replica = Replica::open(&folder);
    assert!(replica.deleted().is_empty());
    for change in [found(), create("ccc", 2), create("bbb", 3), create("aaa", 2)] {
        replica.apply(change);
    }
    assert!(replica.deleted().is_empty());
    replica.apply(Change::DeleteVolume(VolumeId(1)));
    replica.apply(Change::DeleteVolume(VolumeId(3)));
    for node in [1, 2].map(NodeId) {
        replica.apply(Change::Released { node, volumes: vec![VolumeId(1), VolumeId(3)] });
    }
    assert_eq!(replica.deleted(), [2, 3, 7, 8]);

    let Outcome::Created(again) = replica.apply(create("aaa", 1)) else {
        panic!("the name is free")
    };
    assert_eq!((again.id, again.birth.first), (VolumeId(4), PartitionId(9)));
    assert_eq!(replica.deleted(), [2, 3, 7, 8]);
}

#[test]
fn the_view_survives_a_restart_and_a_snapshot_and_is_never_seen_partly_restored() {
    let [folder, other_folder] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let mut replica = Replica::open(&folder);
    for change in [found(), create("one", 2), create("two", 3), Change::DeleteVolume(VolumeId(1))] {
        replica.apply(change);
    }
    replica.machine.flush().unwrap();
    let view = replica.view();
    drop(replica);
    let mut replica = Replica::open(&folder);
    assert_eq!(replica.view(), view);

    let mut snapshot = Vec::new();
    replica.machine.snapshot().unwrap().write_to(&mut snapshot).unwrap();
    let mut other = Replica::open(&other_folder);
    assert!(other.machine.restore(&mut &snapshot[..snapshot.len() - 10]).is_err());
    assert_eq!(*other.machine.applied.borrow(), Arc::default());
    other.machine.restore(&mut &snapshot[..]).unwrap();
    assert_eq!(other.view(), Arc::default());
    other.machine.stage(replica.index, &[]).unwrap();
    assert_eq!(other.view(), view);
}

#[test]
fn a_deleted_volume_keeps_its_name_until_no_partition_can_have_a_quorum() {
    let folder = tempfile::tempdir().unwrap();
    let mut replica = Replica::open(&folder);
    let released = |node| Change::Released { node: NodeId(node), volumes: vec![VolumeId(1)] };
    let alone = || Change::CreateVolume {
        settings: settings("vol"),
        placement: Placement { replicas: 1, ..placement(2) },
        limits: Limits::CURRENT,
    };
    for change in [found(), alone(), Change::DeleteVolume(VolumeId(1)), released(1), released(1)] {
        replica.apply(change);
    }
    let refusal = || Outcome::Refused(Refusal::NameRetired(vec![NodeId(2)]));
    assert_eq!(replica.apply(alone()), refusal());
    assert_pinned(refusal(), b"\x01\x00\x06\x01\x02");
    assert_pinned(released(2), b"\x01\x03\x02\x01\x01");
    let record = replica.view().retired[&VolumeId(1)].clone();
    assert_pinned(record, b"\x01\x01\x03vol\x02\x00\x02\x01\x02\x01\x02\x01\x02");

    replica.apply(released(2));
    assert!(matches!(replica.apply(alone()), Outcome::Created(_)));
}
