//! Tests of the backup file and of the protocol's encoding, which need no cluster.

use anyhow::Result;
use itertools::Itertools;
use raftstore_api::users::Permission;
use uuid::Uuid;

use super::file::MAGIC;
use super::*;
use crate::base::format::assert_pinned;
use crate::base::timestamp::Timestamp;
use crate::state::kv::{
    Age, BackupChunk, Bookmark, ChunkNumber, Content, Layout, NumberBound, Record, Shape,
    TransactionId, Version,
};
use crate::state::metadata::{BackupId, Profile, SplitBytes, User, VolumeId, VolumeSettings};

const ID: BackupId = BackupId(Uuid::from_bytes(*b"0123456789abcdef"));
const UUID: &[u8] = b"\x100123456789abcdef";
const PROFILE: &[u8] = b"\x01o\x01\x10AAAAAAAAAAAAAAAA\x20SSSSSSSSSSSSSSSSSSSSSSSSSSSSSSSS\x00";
const SPEC: &[u8] = b"\x03vol\x01o\x01\x01\x01m\x00\x00\x01d\x0a\x03\x02";
const GRANT: &[u8] = b"\x01g\x10GGGGGGGGGGGGGGGG\x07\x01";
const CHUNK: &[u8] =
    b"\x00\x00\x01\x09\x03\x01a\x00\x07\x02vv\x01b\x01\x02me\x08\xac\x02\x01c\x02\x05";

fn profile() -> Profile {
    Profile {
        access_key: "A".repeat(16).parse().unwrap(),
        secret_key: "S".repeat(32).parse().unwrap(),
        ..Profile::with_random_keys("o".parse().unwrap())
    }
}

fn spec() -> VolumeSpec {
    let shape = Shape { layout: Layout::Range(vec!["m".into()]), ..Shape::default() };
    let settings = VolumeSettings { name: "vol".parse().unwrap(), owner: profile().id, shape };
    VolumeSpec { settings, description: "d".into(), capacity_gib: 10, replicas: 3, partitions: 2 }
}

fn grant() -> SavedGrant {
    SavedGrant {
        user: "g".parse().unwrap(),
        access_key: "G".repeat(16).parse().unwrap(),
        user_created: Timestamp(7),
        permission: Permission::Write,
    }
}

fn part(slot: u32, records: impl IntoIterator<Item = (&'static str, Content)>) -> PartitionChunk {
    let records = records.into_iter().map(|(name, content)| Record { name: name.into(), content });
    let (number, last_version) = (ChunkNumber::FIRST, Version(9));
    let chunk = BackupChunk { number, is_last: true, last_version, records: records.collect() };
    PartitionChunk { slot, chunk }
}

fn full_chunk() -> PartitionChunk {
    let lock = Content::DatedLock { owner: "me".into(), token: Version(8), end: Timestamp(300) };
    let key = Content::Key(Version(7), b"vv".into());
    part(0, [("a", key), ("b", lock), ("c", Content::Sequence { last: 5 })])
}

fn frames() -> Vec<Frame> {
    vec![
        Frame::Header(Header { id: ID, cluster_name: "c".into(), begun: Timestamp(7) }),
        Frame::User(profile()),
        Frame::Volume(spec()),
        Frame::Ceiling(NumberBound(6)),
        Frame::PartitionChunk(full_chunk()),
        Frame::PartitionChunk(part(1, [])),
        Frame::End,
    ]
}

fn file_of(frames: &[Frame]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = Writer::new(&mut bytes).unwrap();
    frames.iter().for_each(|frame| writer.write(frame).unwrap());
    bytes
}

fn read(bytes: &[u8]) -> Result<Vec<Frame>> {
    let (mut reader, header) = Reader::new(std::io::Cursor::new(bytes))?;
    let mut frames = vec![Frame::Header(header)];
    while let Some(frame) = reader.next_frame()? {
        frames.push(frame);
    }
    frames.push(Frame::End);
    Ok(frames)
}

fn refusal(bytes: &[u8]) -> String {
    format!("{:#}", read(bytes).unwrap_err())
}

/// Builds the bytes of a file of this version, with the `added` frames between the volume and its
/// chunks.
fn golden_file(version: u8, added: &[&[&[u8]]]) -> Vec<u8> {
    let before: [&[&[u8]]; 3] =
        [&[b"\x01\x00", UUID, b"\x01c\x07"], &[b"\x01\x01", PROFILE], &[b"\x01\x02", SPEC]];
    let after: [&[&[u8]]; 3] =
        [&[b"\x01\x03", CHUNK], &[b"\x01\x03\x01\x00\x01\x09\x00"], &[b"\x01\x04"]];
    let (mut golden, mut checksum) = ([&b"raftstore backup"[..], &[version]].concat(), 0);
    for body in before.iter().chain(added).chain(&after).map(|parts| parts.concat()) {
        checksum = xxhash_rust::xxh3::xxh3_64_with_seed(&body, checksum);
        golden
            .extend([&(body.len() as u32).to_le_bytes(), &*body, &checksum.to_le_bytes()].concat());
    }
    golden
}

#[test]
fn the_file_is_pinned() {
    let golden = golden_file(2, &[&[b"\x01\x05\x06"], &[b"\x01\x07\x00"], &[b"\x01\x06", GRANT]]);
    let mut frames = frames();
    frames.splice(4..4, [Frame::SplitBytes(SplitBytes(0)), Frame::Grant(grant())]);
    assert_eq!(file_of(&frames), golden);
    assert_eq!(read(&golden).unwrap(), frames);
}

#[test]
fn retracted_frames_do_not_count_and_are_still_checked() {
    let (mut bytes, frames) = (Vec::new(), frames());
    let mut writer = Writer::new(&mut bytes).unwrap();
    let mut write = |range: std::ops::Range<usize>, retracts: Option<Mark>| {
        let mark = writer.mark();
        frames[range].iter().for_each(|frame| writer.write(frame).unwrap());
        retracts.into_iter().for_each(|mark| writer.retract(mark).unwrap());
        (mark, writer.mark())
    };
    // A partition is read again twice, and then its whole volume, and then the partition once more.
    let (_, volume) = write(0..2, None);
    let (_, partition) = write(2..4, None);
    (0..2).for_each(|_| _ = write(4..5, Some(partition)));
    write(4..6, Some(volume));
    let (_, partition) = write(2..4, None);
    write(4..5, Some(partition));
    write(4..7, None);
    assert_eq!(read(&bytes).unwrap(), frames);
    bytes[volume.offset as usize + 9] ^= 1;
    assert!(refusal(&bytes).contains("checksum"));
}

#[test]
fn a_file_of_version_1_is_read_and_has_no_ceilings_or_grants() {
    let mut frames = frames();
    frames.retain(|frame| !matches!(frame, Frame::Ceiling(_)));
    assert_eq!(read(&golden_file(1, &[])).unwrap(), frames);
    assert!(refusal(&golden_file(1, &[&[b"\x01\x06", GRANT]])).ends_with("out of place"));
    assert!(refusal(&golden_file(2, &[])).ends_with("has no ceiling"));
}

#[test]
fn the_protocol_is_pinned() {
    const CURSOR: &[u8] = b"\x04\x01\x07\x100123456789abcdef\x03\x02";
    let (backup, volume) = (ID, VolumeId(4));
    let export = TransactionId { age: Age { began: Timestamp(7), random: ID.0 }, attempt: 3 };
    let bookmark = Bookmark { export, chunk: ChunkNumber(2) };
    let cursor = Cursor { volume, slot: 1, bookmark };
    let past = UsedNumbers { highest: NumberBound(6), time: Timestamp(7) };
    let requests: [(Request, &[&[u8]]); 10] = [
        (Request::Catalog, &[]),
        (Request::Read(cursor, vec![PartitionId(5)]), &[CURSOR, b"\x01\x05"]),
        (
            Request::Begin {
                backup,
                spec: Box::new(spec()),
                owner: profile(),
                past,
                split_bytes: SplitBytes(8),
            },
            &[UUID, SPEC, PROFILE, b"\x06\x07\x08"],
        ),
        (Request::Load { backup, volume, chunks: vec![full_chunk()] }, &[UUID, b"\x04\x01", CHUNK]),
        (Request::AddUsers(vec![profile()]), &[b"\x01", PROFILE]),
        (Request::Finish(vec![volume]), &[b"\x01\x04"]),
        (Request::AddGrants { backup, volume, grants: vec![grant()] }, &[UUID, b"\x04\x01", GRANT]),
        (Request::Capture(volume), &[b"\x04"]),
        (Request::Renew(volume, export), &[b"\x04\x07", UUID, b"\x03"]),
        (Request::Release(volume, export), &[b"\x04\x07", UUID, b"\x03"]),
    ];
    for ((request, fields), variant) in requests.into_iter().zip(0..) {
        assert_pinned(request, &[&[2, variant], &fields.concat()[..]].concat());
    }
    let listing = Listing {
        id: volume,
        spec: spec(),
        awaits: None,
        ceiling: NumberBound(6),
        grants: vec![grant()],
        split_bytes: SplitBytes(8),
    };
    let catalog = Catalog {
        cluster_name: "c".into(),
        time: Timestamp(8),
        users: vec![User { profile: profile(), created: Timestamp(7) }],
        volumes: vec![listing],
    };
    let answers: [(Answer, &[&[u8]]); 7] = [
        (
            Answer::Catalog(catalog),
            &[b"\x01c\x08\x01", PROFILE, b"\x07\x01\x04", SPEC, b"\x00\x06\x01", GRANT, b"\x08"],
        ),
        (Answer::Chunks(vec![full_chunk()], cursor), &[b"\x01", CHUNK, CURSOR]),
        (Answer::ExportLost, &[]),
        (Answer::VolumeDeleted, &[]),
        (Answer::Begun { volume, replicas: 3 }, &[b"\x04\x03"]),
        (Answer::Done, &[]),
        (
            Answer::Captured(cursor, spec().into(), vec![PartitionId(5)]),
            &[CURSOR, SPEC, b"\x01\x05"],
        ),
    ];
    for ((answer, fields), variant) in answers.into_iter().zip(0..) {
        assert_pinned(answer, &[&[2, variant], &fields.concat()[..]].concat());
    }
}

#[test]
fn any_flipped_bit_cut_or_addition_is_refused() {
    let whole = file_of(&frames());
    for (at, bit) in (0..whole.len()).cartesian_product(0..8) {
        let mut damaged = whole.clone();
        damaged[at] ^= 1 << bit;
        assert!(read(&damaged).is_err() && read(&whole[..at]).is_err(), "byte {at}");
    }
    assert!(refusal(&[&whole[..], &[0]].concat()).ends_with("bytes follow the end"));
    assert_eq!(refusal(b"{}"), "it is not a backup");
    assert_eq!(
        refusal(b"raftstore backup\x03"),
        "the backup has format version 3, and this release reads versions 1 to 2"
    );
}

#[test]
fn intact_frames_that_make_no_whole_backup_are_refused() {
    for at in 0..frames().len() {
        let (mut fewer, mut more) = (frames(), frames());
        more.insert(at, fewer.remove(at));
        assert!(read(&file_of(&fewer)).is_err() && read(&file_of(&more)).is_err(), "frame {at}");
    }
    let key = |version, bytes| Content::Key(Version(version), vec![0; bytes]);
    for (record, cause) in [
        (("z", key(1, 0)), "another partition"),
        (("", key(1, 0)), "outside its limits"),
        (("a", key(1, (4 << 20) + 1)), "outside its limits"),
        (("a", key(1 << 53, 0)), "2^53"),
    ] {
        let mut frames = frames();
        frames[4] = Frame::PartitionChunk(part(0, [record]));
        assert!(refusal(&file_of(&frames)).contains(cause), "{cause}");
    }
}

/// Corrects the checksums of as many frames as the lengths mark out, so that fuzzed bodies get decoded.
fn with_true_checksums(input: &[u8]) -> Vec<u8> {
    let (start, mut rest) = input.split_at(input.len().min(MAGIC.len() + 1));
    let mut mended = Vec::new();
    let mut writer = Writer::new(&mut mended).unwrap();
    while let Some((length, after)) = rest.split_first_chunk()
        && let Some((body, after)) = after.split_at_checked(u32::from_le_bytes(*length) as usize)
        && let Some(after) = after.get(size_of::<u64>()..)
    {
        writer.write_body(body).unwrap();
        rest = after;
    }
    [start, &mended[MAGIC.len() + 1..], rest].concat()
}

#[test]
fn fuzz_the_backup_file() {
    fuzz::Fuzzer::new("the backup file", [file_of(&frames())]).run(|input| {
        read(&with_true_checksums(input)).map(drop).map_err(|error| error.root_cause().to_string())
    });
}
