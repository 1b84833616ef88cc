//! Pins the bytes of the metadata's records, commands and queries, so that no format changes by
//! accident.

use std::collections::BTreeMap;

use raftstore_api::users::Permission;

use super::super::placement::PendingMove;
use super::super::reports::{Answer, Question};
use super::*;
use crate::base::format::assert_pinned;
use crate::base::timestamp::Timestamp;
use crate::state::kv::{EpochNumber, NumberBound, RouteEpoch};
use crate::state::usage::Usage;

const REVISION: Revision = Revision(Index(9));
const PARTITION: PartitionId = PartitionId(2);
const UUID: &[u8] = b"\x100123456789abcdef";
const NODE: &[u8] = b"\x01\x03h:1\x07default\x01\x00\x00\x00\x00\x00";
const SETTINGS: &[u8] = b"\x03vol\x01o\x00\x00\x00";
const LIMITS: &[u8] = b"\x01d\x0a\x02\x00";
const INITIAL: &[u8] = b"\x02\x05\x01\x02\x01\x02";
const PROFILE: &[u8] = b"\x01o\x01\x10oAAAAAAAAAAAAAAA\x20SSSSSSSSSSSSSSSSSSSSSSSSSSSSSSSS\x00";
const LIMIT: &[u8] = b"\x01r\x05\x03\x00";

fn uuid() -> Uuid {
    Uuid::from_bytes(*b"0123456789abcdef")
}

fn initial() -> InitialPlacement {
    InitialPlacement { first: PARTITION, partitions: 5, pattern: vec![list(&[1, 2])] }
}

fn limit() -> RateLimit {
    RateLimit { route: "r".into(), per_second: 5, patience: Duration::from_secs(3) }
}

#[test]
fn the_records_are_pinned() {
    let (name, created, id, revision) = (settings("vol").name, Timestamp(7), VolumeId(4), REVISION);
    let cluster = Cluster {
        name: "c".into(),
        uuid: uuid(),
        created,
        revision,
        nodes_revision: Revision(Index(8)),
        is_frozen: true,
        next_volume: id,
        next_partition: PARTITION,
        lost: NodeList(vec![NodeId(3)]),
    };
    assert_pinned(cluster, &[b"\x01\x01c", UUID, b"\x07\x09\x08\x01\x04\x02\x01\x03"].concat());
    assert_pinned(node(1), &[b"\x01", NODE].concat());
    let (settings, limits, route_epoch) = (settings("vol"), limits(2), RouteEpoch(1));
    let volume = Volume {
        id,
        created,
        revision,
        settings,
        limits,
        route_epoch,
        initial: initial(),
        own_floor: None,
        growth: None,
    };
    assert_pinned(volume, &[b"\x01\x04\x07\x09", SETTINGS, LIMITS, b"\x01", INITIAL].concat());
    let (epoch, awaits) = (EpochNumber(3), Some(BackupId(uuid())));
    let restoration = Restoration { name: name.clone(), volume: id, epoch, awaits };
    assert_pinned(restoration, &[b"\x01\x03vol\x04\x03\x01", UUID].concat());
    let (floor, ceiling) = (NumberBound(5), NumberBound(6));
    let numbering = Numbering { name: name.clone(), volume: id, floor, ceiling, recoveries: 2 };
    assert_pinned(numbering, b"\x01\x03vol\x04\x05\x06\x02");
    let grant =
        Grant { user: profile("o").id, volume: name.clone(), permission: Permission::Write };
    assert_pinned(grant, b"\x01\x01o\x03vol\x01");
    let retired = RetiredVolume { id, name, holders: list(&[1, 3]), quorum: 2 };
    assert_pinned(retired, b"\x01\x04\x03vol\x02\x01\x03\x02");
    let pending_move = Some(PendingMove { from: list(&[1]), involved: list(&[1, 3]) });
    let placement = Placement {
        partition: PARTITION,
        revision,
        nodes: list(&[3]),
        pending_move,
        is_pinned: false,
    };
    assert_pinned(placement, b"\x01\x02\x09\x01\x03\x01\x01\x01\x02\x01\x03\x00");
    assert_pinned(User { profile: profile("o"), created }, &[b"\x01", PROFILE, b"\x07"].concat());
    assert_pinned(limit(), &[b"\x01", LIMIT].concat());
}

#[test]
fn the_variants_in_a_node_record_are_pinned() {
    use crate::state::planner::{Health, Vote};
    let stages = [Stage::Expected, Stage::Member, Stage::Leaving, Stage::Removed];
    let variants =
        (stages, [Health::Up, Health::Down, Health::Lost], [Vote::Auto, Vote::Always, Vote::Never]);
    assert_eq!(postcard::to_stdvec(&variants).unwrap(), [0, 1, 2, 3, 0, 1, 2, 0, 1, 2]);
}

#[test]
fn the_commands_and_their_outcomes_are_pinned() {
    let (nodes_revision, revision, partition) = (Revision(Index(8)), REVISION, PARTITION);
    let (name, owner) = (settings("vol").name, profile("o"));
    let order = PlacementChange { partition, revision, nodes: list(&[3]), is_pinned: true };
    let creation = Creation {
        nodes_revision,
        settings: settings("vol"),
        limits: limits(2),
        initial: initial(),
        owner,
    };
    let volume = VolumeId(4);
    let update = ProfileUpdate {
        kind: Some(UserKind::Admin),
        access_key: Some(profile("o").access_key),
        secret_key: None,
        description: Some("d".into()),
    };
    let commands: [(Change, &[&[u8]]); 23] = [
        (
            Change::Found { name: "c".into(), uuid: uuid(), nodes: vec![node(1)] },
            &[b"\x01c", UUID, b"\x01", NODE],
        ),
        (Change::SetNodes { nodes_revision, nodes: vec![node(1)] }, &[b"\x08\x01", NODE]),
        (Change::SetFrozen(true), &[b"\x01"]),
        (Change::CreateVolumeV1(creation.clone()), &[b"\x08", SETTINGS, LIMITS, INITIAL, PROFILE]),
        (
            Change::UpdateVolume {
                nodes_revision,
                name: name.clone(),
                revision,
                limits: limits(2),
                unpin: true,
            },
            &[b"\x08\x03vol\x09", LIMITS, b"\x01"],
        ),
        (Change::DeleteVolumeV1(VolumeId(4)), &[b"\x04"]),
        (Change::Released { node: NodeId(3), volumes: vec![VolumeId(4)] }, &[b"\x03\x01\x04"]),
        (Change::Place { nodes_revision, orders: vec![order] }, &[b"\x08\x01\x02\x09\x01\x03\x01"]),
        (Change::Arrived(vec![Arrival { partition, revision }]), &[b"\x01\x02\x09"]),
        (Change::CreateUser(profile("o")), &[PROFILE]),
        (Change::DeleteUser(profile("o").id), &[b"\x01o"]),
        (Change::SetRateLimit(limit()), &[LIMIT]),
        (Change::RemoveRateLimit { route: "r".into() }, &[b"\x01r"]),
        (
            Change::BeginRestoreV1(creation.clone(), BackupId(uuid())),
            &[b"\x08", SETTINGS, LIMITS, INITIAL, PROFILE, UUID],
        ),
        (Change::FinishRestore(vec![VolumeId(4)]), &[b"\x01\x04"]),
        (Change::WriteOff(NodeList(vec![NodeId(3)])), &[b"\x01\x03"]),
        (
            Change::CreateVolume(creation.clone(), SplitBytes(3)),
            &[b"\x08", SETTINGS, LIMITS, INITIAL, PROFILE, b"\x03"],
        ),
        (Change::DeleteVolume(volume), &[b"\x04"]),
        (
            Change::BeginRestore {
                creation,
                backup: BackupId(uuid()),
                floor: NumberBound(5),
                split_bytes: SplitBytes(3),
            },
            &[b"\x08", SETTINGS, LIMITS, INITIAL, PROFILE, UUID, b"\x05\x03"],
        ),
        (Change::ReserveNumbers { volume, ceiling: NumberBound(6) }, &[b"\x04\x06"]),
        (
            Change::UpdateUser(profile("o").id, update),
            &[b"\x01o\x01\x00\x01\x10oAAAAAAAAAAAAAAA\x00\x01\x01d"],
        ),
        (Change::SetOwner { volume, revision, owner: profile("o").id }, &[b"\x04\x09\x01o"]),
        (
            Change::SetGrants { volume, grants: vec![(profile("o").id, Some(Permission::Read))] },
            &[b"\x04\x01\x01o\x01\x00"],
        ),
    ];
    for ((command, fields), variant) in commands.into_iter().zip(0..) {
        assert_pinned(command, &[&[1, variant], &fields.concat()[..]].concat());
    }

    assert_pinned::<Outcome>(Ok(()), b"\x01\x00");
    let refusals: [(Refusal, &[u8]); 12] = [
        (Refusal::NotFounded, b""),
        (Refusal::Superseded, b""),
        (Refusal::BadPlacement, b""),
        (Refusal::DuplicateVolume, b""),
        (Refusal::NoVolume, b""),
        (Refusal::NameRetired(list(&[3])), b"\x01\x03"),
        (Refusal::DuplicateUser, b""),
        (Refusal::DuplicateAccessKey, b""),
        (Refusal::NoUser, b""),
        (Refusal::UserOwnsVolume(name.clone()), b"\x03vol"),
        (Refusal::IsOwner, b""),
        (Refusal::NoNumbersLeft(name), b"\x03vol"),
    ];
    for ((refusal, fields), variant) in refusals.into_iter().zip(0..) {
        assert_pinned::<Outcome>(Err(refusal), &[&[1, 1, variant], fields].concat());
    }
}

#[test]
fn the_reports_are_pinned() {
    const GAUGES: &[u8] = b"\x09\x08\x01\x07\x06\x01\x02";
    let (id, number) = (PARTITION, number_of(NodeId(3)));
    let gauges = Gauges {
        total_bytes: 9,
        free_bytes: 8,
        is_disk_full: true,
        running: 7,
        leading: 6,
        stopped: vec![id],
    };
    let sizes = vec![(id, Usage { index: Index(5), bytes: 4 })];
    let report =
        Report { node: NodeId(3), number: 1, gauges: gauges.clone(), sizes, loads: vec![(id, 3)] };
    assert_pinned(
        Question::Report(report),
        &[b"\x01\x00\x03\x01", GAUGES, b"\x01\x02\x05\x04\x01\x02\x03"].concat(),
    );
    assert_pinned(Question::Summary, b"\x01\x01");
    assert_pinned(Question::Sizes(id), b"\x01\x02\x02");
    assert_pinned(Answer::Noted, b"\x01\x00");
    assert_pinned(Answer::StartAgain, b"\x01\x01");
    let summary = Summary {
        nodes: BTreeMap::from([(number, (gauges, Duration::from_secs(1)))]),
        volumes: BTreeMap::from([(VolumeId(4), 5)]),
        is_complete: true,
    };
    assert_pinned(
        Answer::Summary(summary),
        &[b"\x01\x02\x01\x03", GAUGES, b"\x01\x00\x01\x04\x05\x01"].concat(),
    );
    assert_pinned(Answer::Sizes(BTreeMap::from([(number, 5)])), b"\x01\x03\x01\x03\x05");
}
