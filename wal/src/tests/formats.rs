//! Pins the bytes on disk. A change that breaks one of these tests needs a new format version.

use super::*;
use crate::ReadError;
use crate::control::{JournalExtent, Manifest, TableExtent};
use crate::ids::Sequence;
use crate::journal::frame;

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Leaves a closed log on `disk` that has a segment, a tail, a snapshot blob and a tombstone.
fn checkpointed(disk: &MemoryDisk) {
    let wal = open(disk);
    commit(&wal, |batch| append(batch, ONE, 1..=2, 3000));
    wal.checkpoint().unwrap();
    commit(&wal, |batch| {
        batch.set_snapshot(ONE, b"snap");
        batch.append(ONE, Index(3), &[b"tail"]);
        batch.remove(TWO, b"gone");
    });
    wal.checkpoint().unwrap();
    wal.close().unwrap();
}

#[test]
fn a_frame_has_its_pinned_bytes() {
    let batch = batch(|batch| {
        batch.set_state(ONE, b"s");
        batch.set_snapshot(ONE, b"p");
        batch.append(ONE, Index(300), &[b"a", b"b"]);
        batch.truncate(ONE, Index(4));
        batch.compact(ONE, Index(5));
        batch.reset(ONE, Index(6));
        batch.remove(TWO, b"t");
        batch.append_run(ONE, Index(7), b"x", &"_c_".into(), &[1, 2, 2]);
    });
    let mut memory = bytes::BytesMut::from(&[0xff; 2 * 4096][..]);
    memory.clear();
    let frame = frame::encode(&mut memory, 0x0807_0605_0403_0201, Sequence(9), batch.parts());
    assert_eq!(frame.as_ptr().addr() % 4096, 0);
    assert_eq!(
        hex(&frame[..32]),
        "010203040506070809000000000000000200000027000000c6c80273438961c0"
    );
    assert_eq!(hex(&frame[32..60]), "01010173020101700301ac0202616204010405010506010607020174");
    assert_eq!(hex(&frame[60..71]), "0801070201780201000163");
    assert_eq!(frame[71..], [0; 4096 - 71]);
}

#[test]
fn the_control_file_has_its_pinned_bytes() {
    let sector = Manifest {
        salt: 0x0807_0605_0403_0201,
        replay_from: Sequence(3),
        synced_before: Sequence(4),
        table: TableExtent { generation: 5, size: 6 },
        next_segment: 7,
        journal: vec![JournalExtent { number: 8, size: 4096 }],
    }
    .encode();
    assert_eq!(hex(&sector[..29]), "525357414c43544c010000000102030405060708030405060701088020");
    assert_eq!(sector[29..508], [0; 479]);
    assert_eq!(hex(&sector[508..]), "b99ce2ad");
}

#[test]
fn segments_and_the_checkpoint_file_have_their_pinned_bytes() {
    let disk = MemoryDisk::new(0);
    checkpointed(&disk);
    let content = |name| disk.content(&Path::new(FOLDER).join(name)).unwrap();
    assert_eq!(
        hex(&content("segments/1-0.segment")[..38]),
        "525357414c5345470100000001000000000000000100000000000000b80b0000164f75413c31"
    );
    assert_eq!(
        hex(&content("checkpoint-1")),
        concat!(
            "525357414c434b5001000000",
            "180000007a438b400101057374617465000000020001008080011c9c2f010200",
            "22000000cfadceb401010573746174650104736e617000000305047461696c01008080011c9c2f010200",
            "020000005111e19d0202",
            "0700000071521037030204676f6e65"
        )
    );
}

#[test]
fn an_unknown_version_is_refused_by_name() {
    for name in ["control", "checkpoint-", ".segment"] {
        let disk = MemoryDisk::new(0);
        checkpointed(&disk);
        let path = files_named(&disk, name).remove(0);
        overwrite(&disk, &path, 8, &[2]);
        let error = match open_with(options(&disk)).map(|wal| wal.read(ONE, Index(1), Index(1), 1))
        {
            Err(error) | Ok(Err(ReadError::Damaged(error))) => error,
            other => panic!("{name} was accepted: {other:?}"),
        };
        let expected =
            format!("{} has format version 2, which this release cannot read", path.display());
        assert_eq!(error.to_string(), expected);
    }
}
