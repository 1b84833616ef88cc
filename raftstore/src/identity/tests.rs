//! Tests of the identity file: its owner, its pins, the folder's lock, and damage.

use std::os::unix::fs::MetadataExt;

use super::*;

const PEER: NodeId = NodeId(2);
const PEER_DISK: DiskId = DiskId([2; 16]);

fn open(folder: &Path) -> Result<Identity, IdentityError> {
    Identity::open(folder, "blue", NodeId(1))
}

#[test]
fn the_disk_id_and_pins_survive_a_restart() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("not/yet/made");
    let first = open(&folder).unwrap();
    let disk = first.disk();
    first.pin(PEER, PEER_DISK).unwrap();
    assert!(!first.is_introduced(PEER));
    first.mark_introduced(PEER, PEER_DISK).unwrap();
    first.pin(NodeId(3), PEER_DISK).unwrap();
    first.forget(NodeId(3)).unwrap();
    drop(first);

    let second = open(&folder).unwrap();
    assert_eq!(second.disk(), disk);
    assert!(second.is_introduced(PEER));
    assert_eq!(second.pinned_disk(NodeId(3)), None);
    assert!(second.pin(PEER, DiskId([9; 16])).is_err());
    assert!(second.mark_introduced(NodeId(3), PEER_DISK).is_err());
}

#[test]
fn meeting_a_known_peer_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let identity = open(folder.path()).unwrap();
    identity.pin(PEER, PEER_DISK).unwrap();
    identity.mark_introduced(PEER, PEER_DISK).unwrap();
    let before = File::open(folder.path().join(FILE_NAME)).unwrap();
    identity.pin(PEER, PEER_DISK).unwrap();
    identity.mark_introduced(PEER, PEER_DISK).unwrap();
    assert_eq!(before.metadata().unwrap().nlink(), 1, "it was replaced");
}

#[test]
fn a_folder_is_locked_until_it_is_released() {
    let folder = tempfile::tempdir().unwrap();
    let first = open(folder.path()).unwrap();
    let error = open(folder.path()).unwrap_err();
    assert!(matches!(error, IdentityError::Locked { .. }), "{error}");
    first.release();
    assert_eq!(open(folder.path()).unwrap().disk(), first.disk());
    assert!(first.pin(PEER, PEER_DISK).is_err());
}

#[test]
fn another_owner_is_refused_and_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let disk = open(folder.path()).unwrap().disk();
    for (cluster, node, cause) in [
        ("blue", 7, "belongs to node 1, not to node 7"),
        ("red", 1, r#"to cluster "blue", not to cluster "red""#),
        ("", 1, "1 to 255 bytes"),
    ] {
        let error = Identity::open(folder.path(), cluster, NodeId(node)).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert_eq!(open(folder.path()).unwrap().disk(), disk);
}

#[test]
fn a_file_damaged_or_cut_at_any_offset_is_refused_and_kept() {
    let folder = tempfile::tempdir().unwrap();
    open(folder.path()).unwrap();
    let file = folder.path().join(FILE_NAME);
    let good = fs::read(&file).unwrap();
    for offset in 0..good.len() {
        let mut flipped = good.clone();
        flipped[offset] ^= 1;
        for bad in [&flipped[..], &good[..offset]] {
            fs::write(&file, bad).unwrap();
            let error = open(folder.path()).unwrap_err();
            assert!(matches!(error, IdentityError::Damaged { .. }), "{error}");
            assert_eq!(fs::read(&file).unwrap(), bad);
        }
    }
}

#[test]
fn a_log_with_no_identity_is_not_claimed() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join(LOG_FOLDER_NAME)).unwrap();
    let error = open(folder.path()).unwrap_err();
    assert!(matches!(error, IdentityError::Missing { .. }), "{error}");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn the_bytes_are_pinned() {
    let folder = tempfile::tempdir().unwrap();
    let record = Record {
        cluster: "blue".to_owned(),
        node: 1,
        disk: DiskId(*b"the disk of no.1"),
        pins: vec![Pin { node: 2, disk: DiskId(*b"the disk of no.2"), introduced: true }],
        lost: vec![3],
        recoveries: 1,
    };
    record.store(folder.path()).unwrap();
    let golden = b"\x02\0\0\0\0\0\0\0the disk of no.2\x01\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\
        blue\xff\xff\xff\xff\x01\0\0\0\0\0\0\0the disk of no.1\xb8\xff\xff\xff\x01\0\0\0\
        \xd0\xff\xff\xff\x01\0\0\0\x01\0\0\0\0\0\0\0\x60\0\0\0\x01\x6c\x2b\x87\x34";
    assert_eq!(fs::read(folder.path().join(FILE_NAME)).unwrap(), golden);
}

#[test]
fn fuzz_the_identity_file() {
    let pins = vec![Pin { node: PEER.0, disk: PEER_DISK, introduced: true }];
    let record = Record {
        cluster: "blue".to_owned(),
        node: 1,
        disk: DiskId([1; 16]),
        pins,
        lost: vec![3],
        recoveries: 1,
    };
    let fuzzer = fuzz::Fuzzer::new("the identity file", [archive::encode(&record)]);
    fuzzer.mending(archive::mend).run(|body| {
        let file = [body, &crc32fast::hash(body).to_le_bytes()].concat();
        Record::load(FILE_NAME.into(), &file).map(drop)
    });
}
