//! These tests write the bytes of format version 1 by hand, for the states that the fixtures lack.

use std::panic::{self, AssertUnwindSafe};

use raftstore::{Bytes, Index};
use tempfile::TempDir;

use super::*;
use crate::store::{DEFAULT_CACHE_BYTES, Table};

const METADATA: PartitionId = PartitionId(1);

fn whole(value: &[u8]) -> Vec<u8> {
    [&b"\x01\x00"[..], &postcard::to_stdvec(value).unwrap()].concat()
}

/// Partition 2 has deferred changes and a long value, and partition 3 is only leftovers.
fn old_store() -> TempDir {
    let folder = TempDir::new().unwrap();
    let tree = sled_folder::open(folder.path()).unwrap();
    let insert = |area: u8, partition: u64, key: &[u8], value: Vec<u8>| {
        tree.insert([&[area][..], &partition.to_be_bytes(), key].concat(), value).unwrap();
    };
    insert(1, 1, b"\x00", whole(b"\x01\x07\x00\x00"));
    insert(1, 1, b"\x25ann", whole(b"user"));
    insert(1, 2, b"\x00", whole(b"\x01\x09\x03\x64"));
    insert(1, 2, b"\x01id", whole(b"receipt"));
    insert(1, 2, b"\x02\x11changed", whole(b"\x01\x01\x03new"));
    insert(1, 2, b"\x02\x11removed", whole(b"\x01\x00"));
    insert(1, 2, b"\x11changed", whole(b"old"));
    insert(1, 2, b"\x11long", [&b"\x01\x01\x81\x80\x01\x10"[..], &[7; 16]].concat());
    insert(2, 2, b"\x11long\0\0\0\0", whole(&[7; 16 << 10]));
    insert(2, 2, b"\x11long\0\0\0\x01", whole(&[7]));
    insert(1, 2, b"\x11removed", whole(b"old"));
    insert(1, 3, b"\x11leftover", whole(b"old"));
    sled_folder::flush(&tree, folder.path()).unwrap();
    folder
}

fn assert_upgraded(folder: &Path) {
    assert!(Upgrade::of(folder).unwrap().is_none());
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["cluster", "flushed", "volumes"]);

    let store = Store::open(folder).unwrap();
    let metadata = store.metadata_space().unwrap();
    assert_eq!(metadata.durable_index(), Index(7));
    assert_eq!(metadata.values(Table::Users).unwrap(), ["user"]);
    let [space, leftovers] = [2, 3].map(|id| store.space(PartitionId(id)).unwrap());
    assert_eq!(
        (space.durable_index(), space.receipts().unwrap()),
        (Index(9), vec!["receipt".into()])
    );
    let values =
        [&b"changed"[..], b"long", b"removed"].map(|it| space.get(Table::Keys, it).unwrap());
    assert_eq!(values, [Some("new".into()), Some(Bytes::from(vec![7; 16_385])), None]);
    assert_eq!(leftovers.get(Table::Keys, b"leftover").unwrap(), None);
}

#[test]
fn an_upgrade_that_is_cut_short_at_any_record_starts_again_and_loses_nothing() {
    let folder = old_store();
    for cut in 1.. {
        assert!(Store::open(folder.path()).is_err());
        let (upgrade, mut records) = (Upgrade::of(folder.path()).unwrap().unwrap(), 0);
        assert_eq!(upgrade.data_bytes(), 100);
        let crash = |_| {
            records += 1;
            if records == cut {
                panic::resume_unwind(Box::new("cut short"));
            }
        };
        let run = || upgrade.run(METADATA, DEFAULT_CACHE_BYTES, crash).unwrap();
        if panic::catch_unwind(AssertUnwindSafe(run)).is_ok() {
            assert_eq!(cut, 7, "partition 2 has six records");
            break;
        }
    }
    assert_upgraded(folder.path());
}

#[test]
fn old_files_that_outlast_the_commit_are_deleted_at_the_next_start() {
    let (folder, copy) = (old_store(), old_store());
    Upgrade::of(folder.path()).unwrap().unwrap().run(METADATA, DEFAULT_CACHE_BYTES, drop).unwrap();
    for name in ["metadata", "slabs"] {
        fs::rename(copy.path().join(name), folder.path().join(name)).unwrap();
    }
    assert_upgraded(folder.path());
}
