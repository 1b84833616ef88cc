//! No snapshot makes its reader panic, hang or allocate wildly, even with good checksums.

use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use consensus::{Index, Receipt, RequestId, Timestamp};
use fuzz::Fuzzer;

use super::file::{SnapshotReader, SnapshotWriter};
use super::layout::{Chain, Kind, MAX_PAYLOAD_BYTES};
use super::read_records;
use crate::format::stored;

/// Corrects the checksum of each chunk that can be found.
fn seal(file: &mut [u8]) -> Option<()> {
    let (mut chain, mut rest) = (Chain::new(), file.get_mut(Chain::preamble().len()..)?);
    loop {
        let &mut [tag, length @ ..] = rest.split_off_mut(..5)?.first_chunk_mut::<5>()?;
        let kinds = [Kind::Meta, Kind::Data, Kind::End];
        let kind = kinds.into_iter().find(|&kind| kind as u8 == tag)?;
        let payload = rest.split_off_mut(..u32::from_le_bytes(length) as usize)?;
        rest.split_off_mut(..4)?.copy_from_slice(&chain.seal(kind, payload).1);
    }
}

/// This covers snapshots from peers too, because their streams go through the same checker.
#[test]
fn fuzz_a_snapshot_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("snapshot");
    let samples = [&b""[..], b"the data"].map(|data| {
        let mut writer = SnapshotWriter::create(&path, b"meta").unwrap();
        writer.write_all(data).unwrap();
        writer.finish().unwrap();
        std::fs::read(&path).unwrap()
    });
    let file = std::fs::File::create(&path).unwrap();
    // The reader allocates room for a whole chunk before it reads the chunk.
    let fuzzer = Fuzzer::new("a snapshot file", samples).allowing(MAX_PAYLOAD_BYTES + (16 << 10));
    fuzzer.run(|input| {
        let mut sealed = input.to_vec();
        seal(&mut sealed);
        file.write_all_at(&sealed, 0).and_then(|()| file.set_len(sealed.len() as u64)).unwrap();
        io::copy(&mut SnapshotReader::open(&path)?, &mut io::sink()).map(drop)
    });
}

#[test]
fn fuzz_the_request_table() {
    let receipt = stored::encode_receipt(&Receipt {
        clock: consensus::Elapsed(1),
        id: RequestId([1; 16]),
        index: Index(2),
        time: Timestamp(3),
        fingerprint: 4,
        reply: Bytes::from_static(b"reply"),
    });
    let field = [&(receipt.len() as u32).to_le_bytes(), &receipt[..]].concat();
    let table = [&2u32.to_le_bytes(), &field[..], &field].concat();
    Fuzzer::new("the request table", [table]).run(|mut table| read_records(&mut table).map(drop));
}
