//! Tests how the metadata records splits and merges.

use itertools::Itertools;

use super::*;
use crate::base::format::assert_pinned;
use crate::state::kv::{HandOverId, Layout, Region, RouteTable, Transfer};

const MIDDLE: &str = "8000000000000000";

impl Replica {
    fn only_volume(&self) -> Arc<Volume> {
        Arc::clone(self.view().volumes.values().next().unwrap())
    }

    fn grow(&mut self, change: GrowthChange) -> Outcome {
        self.apply(Change::Grow(self.only_volume().id, change))
    }

    fn begin_split(&mut self, from: u64, start: &str, is_automatic: bool) -> Outcome {
        let (from, volume) = (PartitionId(from), self.only_volume());
        let region = Region::new(start, volume.region(volume.slot(from).unwrap()).end());
        self.grow(GrowthChange::Split {
            from,
            region,
            birth: Birth { founders: list(&[1]), is_automatic },
        })
    }

    fn under_way(&self) -> HandOverId {
        self.only_volume().hand_overs()[0].transfer.id
    }

    fn complete(&mut self) {
        let id = self.under_way();
        self.grow(GrowthChange::Route(id)).unwrap();
        self.grow(GrowthChange::End(id, String::new())).unwrap();
    }

    /// Splits a partition of the first volume.
    pub(crate) fn split(&mut self, from: u64, start: &str, is_automatic: bool) {
        self.begin_split(from, start, is_automatic).unwrap();
        self.complete();
    }

    /// The first volume's routes, and the ids that count as deleted.
    fn routed_and_deleted(&self) -> (Vec<u64>, Vec<u64>) {
        let (view, ids) = (self.view(), (2..10).map(PartitionId));
        let deleted = ids.filter(|&id| view.deleted_partitions().contains(id)).collect_vec();
        assert!(
            view.partitions()
                .all(|it| !deleted.contains(&it.id()) && view.partition(it.id()).is_some())
        );
        assert!(deleted.iter().all(|&id| view.partition(id).is_none()));
        (
            self.only_volume().routed().map(|id| id.0).collect(),
            deleted.iter().map(|id| id.0).collect(),
        )
    }
}

#[test]
fn a_partition_exists_from_the_start_of_its_split_to_the_end_of_its_merge() {
    let mut replica = Replica::founded(&["a"]);
    replica.create("a-vol", &[&[1]], 2).unwrap();
    replica.create("b-vol", &[&[1]], 1).unwrap();
    replica.begin_split(2, "4000000000000000", true).unwrap();
    assert_eq!(replica.routed_and_deleted(), (vec![2, 3], vec![]));
    let merge = |from, to| GrowthChange::Merge { from: PartitionId(from), to: PartitionId(to) };
    assert_eq!(replica.grow(merge(3, 2)), Err(Refusal::Superseded), "it is in a hand-over");
    let called_off = replica.under_way();
    replica.grow(GrowthChange::End(called_off, "why".into())).unwrap();
    assert_eq!(replica.grow(GrowthChange::Route(called_off)), Err(Refusal::Superseded));
    assert_eq!(replica.routed_and_deleted(), (vec![2, 3], vec![5]));

    replica.split(2, "4000000000000000", true);
    assert_eq!(replica.grow(merge(3, 2)), Err(Refusal::Superseded), "they are not neighbours");
    replica.grow(merge(3, 6)).unwrap();
    replica.grow(GrowthChange::Route(replica.under_way())).unwrap();
    assert_eq!(replica.routed_and_deleted(), (vec![2, 6], vec![5]));
    replica.complete();
    assert_eq!(replica.routed_and_deleted(), (vec![2, 6], vec![3, 5]));

    replica.machine.flush().unwrap();
    let (before, Replica { machine, folder, .. }) = (replica.view(), replica);
    drop(machine);
    let mut replica = Replica::open(folder);
    assert_eq!(replica.view(), before);
    replica.apply(Change::DeleteVolume(replica.only_volume().id)).unwrap();
    assert_eq!(replica.routed_and_deleted(), (vec![4], vec![2, 3, 5, 6]));
}

#[test]
fn after_a_recovery_no_hand_over_goes_on_and_only_the_latest_rebuild_counts() {
    let mut replica = Replica::founded(&["a"; 2]);
    replica.create("vol", &[&[1]], 1).unwrap();
    replica.begin_split(2, MIDDLE, false).unwrap();
    replica.apply(Change::WriteOff(list(&[2]))).unwrap();
    assert!(replica.view().doubts_routes(&replica.only_volume()));
    assert_eq!(replica.grow(GrowthChange::Route(replica.under_way())), Err(Refusal::Superseded));
    let [first, second] = [(); 2].map(|()| {
        replica.grow(GrowthChange::BeginRebuild).unwrap();
        replica.only_volume().growth.as_ref().unwrap().rebuilding.unwrap().0
    });
    let table = RouteTable { layout: Layout::Hash, partitions: vec![PartitionId(2)] };
    assert_eq!(
        replica.grow(GrowthChange::EndRebuild(first, table.clone())),
        Err(Refusal::Superseded)
    );
    replica.grow(GrowthChange::EndRebuild(second, table)).unwrap();
    assert!(!replica.view().doubts_routes(&replica.only_volume()));
    assert_eq!(replica.grow(GrowthChange::BeginRebuild), Err(Refusal::Superseded));
    assert_eq!(replica.routed_and_deleted(), (vec![2], vec![3]));
}

#[test]
fn the_bytes_are_pinned() {
    const TABLE: &[u8] = b"\x02\x01\x01m\x02\x02\x03";
    const TRANSFER: &[u8] = b"\x09\x02\x03\x01m\x01\xff";
    let (id, from, to, region) =
        (HandOverId(9), PartitionId(2), PartitionId(3), Region::new("m", None));
    let table =
        RouteTable { layout: Layout::HashRanges(vec!["m".into()]), partitions: vec![from, to] };
    let (birth, transfer) = (
        Birth { founders: list(&[1]), is_automatic: true },
        Transfer { id, from, to, region: region.clone() },
    );
    let growth = Growth {
        name: "vol".parse().unwrap(),
        split_bytes: SplitBytes(7),
        table: Some(table.clone()),
        born: [(to, birth.clone())].into(),
        gone: [PartitionId(4)].into(),
        hand_overs: vec![HandOver { transfer: transfer.clone(), is_merge: false, is_routed: true }],
        setback: Some((transfer, "s".into())),
        checked_at: 5,
        rebuilding: Some((id, 6)),
    };
    let fields = [
        b"\x01\x03vol\x07\x01",
        TABLE,
        b"\x01\x03\x01\x01\x01\x01\x04\x01",
        TRANSFER,
        b"\x00\x01\x01",
        TRANSFER,
        b"\x01s\x05\x01\x09\x06",
    ];
    assert_pinned(growth, &fields.concat());
    let changes: [(GrowthChange, &[&[u8]]); 7] = [
        (GrowthChange::SetSplitBytes(SplitBytes(7)), &[b"\x07"]),
        (GrowthChange::Split { from, region, birth }, &[b"\x02\x01m\x01\xff\x01\x01\x01"]),
        (GrowthChange::Merge { from, to }, &[b"\x02\x03"]),
        (GrowthChange::Route(id), &[b"\x09"]),
        (GrowthChange::End(id, "s".into()), &[b"\x09\x01s"]),
        (GrowthChange::BeginRebuild, &[]),
        (GrowthChange::EndRebuild(id, table), &[b"\x09", TABLE]),
    ];
    for ((change, fields), variant) in changes.into_iter().zip(0..) {
        assert_pinned(
            Change::Grow(VolumeId(4), change),
            &[&[1, 23, 4, variant], &fields.concat()[..]].concat(),
        );
    }
}
