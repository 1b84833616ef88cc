//! Kept replies, which lie in annexes, behave like any other record.

use itertools::Itertools;

use super::*;
use crate::store::Period;

fn key(period: u32, id: u32) -> Vec<u8> {
    [Period(period).prefix(), id.to_be_bytes()].concat()
}

fn keep(space: &mut Space, period: u32, id: u32, reply: impl Into<Bytes>) {
    space.set(Table::KeptReplies, &key(period, id), Some(reply.into()));
}

fn viewed(space: &Space, start: &[u8]) -> Vec<(Vec<u8>, Bytes)> {
    space.view(start, Table::Transactions).try_collect().unwrap()
}

/// Keeps so many MiB of replies that cannot be compressed.
fn keep_noise(space: &mut Space, period: u32, mebibytes: u32) {
    let mut random = fastrand::Rng::with_seed(period.into());
    for id in 0..mebibytes * 16 {
        let mut noise = vec![0; MIB / 16];
        random.fill(&mut noise);
        keep(space, period, id, noise);
    }
    store_changes(space);
}

#[test]
fn replies_agree_with_a_map_through_stages_removed_periods_crashes_and_restores() {
    for seed in 0..4 {
        let (folder, mut random) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(seed));
        let (mut space, mut expected) = (open(&folder), BTreeMap::<Vec<u8>, Bytes>::new());
        let (mut durable, mut index) = (expected.clone(), Index(0));
        for step in 1..400u32 {
            let table = [Table::Keys, Table::KeptReplies, Table::Transactions][random.usize(..3)];
            let (period, id) = (random.u32(..4), random.u32(..5));
            let own = key(period, id);
            match random.u8(..40) {
                0 => {
                    drop(space);
                    (space, expected) = (open(&folder), durable.clone());
                }
                choice @ 1..=6 => {
                    index = index + 1;
                    space.stage(index, &[]).unwrap();
                    if choice == 1 {
                        space.restore(&mut &bytes_of(space.snapshot())[..]).unwrap();
                        space.stage(index, &[]).unwrap();
                    }
                    space.flush().unwrap();
                    durable = expected.clone();
                }
                7..=9 => {
                    space.remove_period(Period(period));
                    expected.retain(|key, _| Period::of_record(key) != Some(Period(period)));
                }
                10..=14 => {
                    space.set(table, &own, None);
                    expected.remove(&table.key(&own));
                }
                _ => {
                    let repeats = if random.u8(..10) == 0 { 20_000 } else { 1 };
                    let value = Bytes::from(step.to_string().repeat(repeats));
                    space.set(table, &own, Some(value.clone()));
                    expected.insert(table.key(&own), value);
                }
            }
            assert_eq!(space.get(table, &own).unwrap().as_ref(), expected.get(&table.key(&own)));
            for start in [Table::Keys.key(&[]), table.key(&own)] {
                let rest =
                    expected.range(start.clone()..).map(|(key, it)| (key.clone(), it.clone()));
                assert!(viewed(&space, &start) == rest.collect_vec(), "seed {seed}, step {step}");
            }
        }
    }
}

#[test]
fn a_snapshot_keeps_the_replies_of_its_instant_when_their_period_is_removed_and_merged_away() {
    let folder = TempDir::new().unwrap();
    let (store, engine) = without_compactor(&folder);
    let mut space = store.space(PARTITION).unwrap();
    (0..3).for_each(|period| keep(&mut space, period, 1, "first"));
    space.stage(Index(1), &[]).unwrap();
    let (expected, snapshot) = (bytes_of(space.snapshot()), space.snapshot());
    space.remove_period(Period(1));
    keep(&mut space, 2, 1, "later");
    space.stage(Index(2), &[]).unwrap();
    space.flush().unwrap();
    assert_eq!(engine.tree.merge(Merge::Everything).unwrap(), Ok(true));
    assert_eq!(bytes_of(snapshot), expected);
    let replies = viewed(&space, &Table::Keys.key(&[])).into_iter().map(|(_, it)| it);
    assert_eq!(replies.collect_vec(), ["first", "later"]);
}

#[test]
fn a_merge_after_a_restart_keeps_the_replies_of_a_partition_that_has_not_been_opened() {
    let folder = TempDir::new().unwrap();
    let mut space = open(&folder);
    keep(&mut space, 0, 1, "kept");
    store_changes(&mut space);
    drop(space);

    let (store, engine) = without_compactor(&folder);
    assert_eq!(engine.tree.merge(Merge::Everything).unwrap(), Ok(true));
    let kept = store.space(PARTITION).unwrap().get(Table::KeptReplies, &key(0, 1));
    assert_eq!(kept.unwrap().unwrap(), "kept");
}

#[test]
fn the_disk_space_of_replies_comes_back_with_their_period_or_their_partition() {
    let folder = TempDir::new().unwrap();
    let mut space = open(&folder);
    (0..2).for_each(|period| keep_noise(&mut space, period, 4));
    assert!(table_bytes(&folder) > 8 * MIB);
    space.remove_period(Period(0));
    store_changes(&mut space);
    wait_until(|| (4 * MIB..5 * MIB).contains(&table_bytes(&folder)));
    space.destroy().unwrap();
    wait_until(|| table_bytes(&folder) < MIB);
}
