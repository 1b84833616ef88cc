//! No content of any file makes the log panic, hang or allocate wildly, even with good checksums.
//!
//! Each input replaces part of a small log, which is then opened, read, written and checkpointed.
//! Opening alone would not do, because a wrong number that decodes well does its harm later.

use std::collections::BTreeMap;

use fuzz::Fuzzer;

use super::*;
use crate::codec::STAMP_BYTES;
use crate::control::{self, JournalExtent, Manifest};
use crate::journal::frame;
use crate::{ReadError, checkpoint, journal, segment};

const TAILED: GroupId = GroupId(3);
const SEALED: GroupId = GroupId(4);
const REMOVED: GroupId = GroupId(5);
const JOURNAL: JournalExtent = JournalExtent { number: 0, size: 16 << 10 };
/// The capacity of the simulated disk. It keeps more than one copy of each file in memory, so the
/// fuzzer's allowance is a multiple of this.
const DISK_BYTES: usize = 1 << 20;
const ALLOWANCE: usize = 4 * DISK_BYTES;

/// The files of a log with segments, a tail, a tombstone, and one frame to replay.
#[derive(Clone)]
struct Folder {
    manifest: Manifest,
    files: BTreeMap<PathBuf, Vec<u8>>,
}

fn path(name: &str) -> PathBuf {
    Path::new(FOLDER).join(name)
}

/// A change of each kind.
fn changes() -> Vec<Batch> {
    vec![
        batch(|batch| append(batch, ONE, 401..=402, 3)),
        batch(|batch| batch.set_snapshot(TAILED, b"snapshot")),
        batch(|batch| batch.truncate(ONE, Index(300))),
        batch(|batch| batch.compact(TAILED, Index(2))),
        batch(|batch| batch.remove(SEALED, b"gone")),
        batch(|batch| {
            batch.reset(ONE, Index(500));
            append(batch, ONE, 501..=501, 3);
        }),
    ]
}

impl Folder {
    fn new() -> Self {
        let disk = MemoryDisk::new(0);
        let wal = open(&disk);
        commit(&wal, |batch| {
            append(batch, ONE, 1..=400, 3);
            append(batch, TAILED, 1..=3, 3);
            append(batch, SEALED, 1..=10, 1000);
            batch.set_snapshot(SEALED, b"snapshot");
            batch.remove(REMOVED, b"gone");
        });
        wal.checkpoint().unwrap();
        commit(&wal, |batch| {
            batch.truncate(SEALED, Index(9));
            append(batch, SEALED, 10..=15, 1000);
        });
        wal.checkpoint().unwrap();
        wal.close().unwrap();

        let folder = NamedFolder::new(&disk.file_system(), Path::new(FOLDER)).unwrap();
        let manifest = Control::open(&folder).unwrap().manifest();
        let manifest = Manifest { salt: 7, journal: vec![JOURNAL], ..manifest };
        let kept = [files_named(&disk, ".segment"), files_named(&disk, "checkpoint-")].concat();
        let files = kept.into_iter().map(|path| (path.clone(), disk.content(&path).unwrap()));
        let mut folder = Self { manifest, files: files.collect() };
        folder.set_journal(&folder.frame(&changes()[0]));
        folder.publish();
        folder
    }

    /// Encodes `batch` as the first frame to replay, without its padding.
    fn frame(&self, batch: &Batch) -> Vec<u8> {
        let Manifest { salt, replay_from, .. } = self.manifest;
        let mut memory =
            bytes::BytesMut::with_capacity(frame::size(batch.len()) + frame::BLOCK_BYTES);
        let frame = frame::encode(&mut memory, salt, replay_from, batch.parts());
        frame[..frame::HEADER_BYTES + batch.len()].to_vec()
    }

    fn publish(&mut self) {
        self.files.insert(path(control::NAME), self.manifest.encode());
    }

    fn set_journal(&mut self, frame: &[u8]) {
        let mut file = frame.to_vec();
        file.resize(JOURNAL.size as usize, 0);
        let length = u32::from_le_bytes(file[20..24].try_into().unwrap()) as usize;
        let checksum = file[frame::HEADER_BYTES..].get(..length).map_or(0, crc32fast::hash);
        file[24..28].copy_from_slice(&checksum.to_le_bytes());
        seal(&mut file[..frame::HEADER_BYTES]);
        self.files.insert(path(&journal::file_name(JOURNAL)), file);
    }

    fn set_control(&mut self, fields: &[u8]) {
        let sector = self.files.get_mut(&path(control::NAME)).unwrap();
        *sector = [fields, &[0; 512]].concat()[..512].to_vec();
        seal(sector);
    }

    fn table(&mut self) -> &mut Vec<u8> {
        self.files.get_mut(&path(&checkpoint::table::file_name(self.manifest.table))).unwrap()
    }

    /// Appends a record to the checkpoint file with a good checksum. It replaces its group's earlier
    /// records.
    fn add_to_table(&mut self, record: &[u8]) {
        let (table, mut record) = (self.table(), record.to_vec());
        if let Some((prefix, body)) = record.split_first_chunk_mut::<8>() {
            prefix[4..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
        }
        table.extend(record);
        self.manifest.table.size = table.len() as u64;
        self.publish();
    }

    /// The bytes of the segment file of group `ONE`.
    fn segment(&mut self) -> &mut Vec<u8> {
        let prefix = format!("/{ONE}-");
        self.files.iter_mut().find(|(path, _)| path.to_string_lossy().contains(&prefix)).unwrap().1
    }

    fn set_segment(&mut self, start: &[u8]) {
        let file = self.segment();
        let mut sealed = start[..start.len().min(segment::HEADER_BYTES)].to_vec();
        for (index, record) in (1..).zip(records(&start[sealed.len()..])) {
            segment::encode_record(&mut sealed, ONE, Index(index), &[&record[8..], &[]]);
        }
        sealed.extend(&start[sealed.len()..]);
        sealed.resize(file.len(), 0);
        *file = sealed;
    }

    /// Applies `change` to a copy of the files, and then opens and uses the log that they make.
    fn try_with(&self, change: impl FnOnce(&mut Self)) -> Result<(), Error> {
        let (mut folder, disk) = (self.clone(), MemoryDisk::new(0));
        change(&mut folder);
        let file_system = disk.file_system();
        file_system.create_folder(&path("segments")).unwrap();
        for (path, content) in &folder.files {
            file_system.create(path).unwrap().write_at(0, content).unwrap();
        }
        disk.set_capacity(Some(DISK_BYTES as u64));

        let wal = open_with(options(&disk).journal_bytes(64 << 10))?;
        let (used, closed) = (exercise(&wal), wal.close());
        assert!(!matches!(closed, Err(Error::Panicked(_))), "{closed:?}");
        used.and(closed)
    }
}

/// Reads every group, appends to each, checkpoints, and reads again.
fn exercise(wal: &Wal) -> Result<(), Error> {
    let groups = || wal.groups().into_iter().map(|id| (id, wal.group(id).unwrap()));
    let read_all = || {
        groups().try_for_each(|(id, info)| {
            match wal.read(id, Index(info.compacted.0.saturating_add(1)), info.last, usize::MAX) {
                Ok(entries) => assert_eq!(entries.len() as u64, info.last.0 - info.compacted.0),
                Err(ReadError::Unavailable) => assert_eq!(info.last, info.compacted),
                Err(ReadError::Damaged(error)) => return Err(error),
            }
            Ok(())
        })
    };
    let first_reading = read_all();
    let more = batch(|batch| {
        for (id, info) in groups() {
            batch.append(id, Index(info.last.0.saturating_add(1)), &[&[0; 1500]]);
        }
        append(batch, GroupId(99), 1..=1, 5000);
    });
    _ = submit(wal, more).recv();
    wal.checkpoint().and(first_reading).and_then(|()| read_all())
}

/// Ends `bytes` with the checksum of the rest.
fn seal(bytes: &mut [u8]) {
    let (checked, checksum) = bytes.split_last_chunk_mut().unwrap();
    *checksum = crc32fast::hash(checked).to_le_bytes();
}

/// The whole records at the start of `bytes`, each a length, a checksum and a body.
fn records(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = u32::from_le_bytes(*bytes.first_chunk()?) as usize;
        bytes.split_off(..8 + length)
    })
}

/// Sets the length at `AT` to that of all that follows a header.
fn mend_length<const AT: usize, const HEADER: usize>(input: &mut [u8]) {
    if let Some((header, body)) = input.split_at_mut_checked(HEADER) {
        header[AT..][..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
    }
}

fn without_padding(bytes: &[u8]) -> Vec<u8> {
    bytes[..=bytes.iter().rposition(|&byte| byte != 0).unwrap()].to_vec()
}

#[test]
fn a_control_file_with_a_good_checksum_and_impossible_numbers_is_damage() {
    let folder = Folder::new();
    let changes: [fn(&mut Manifest); 5] = [
        |manifest| manifest.replay_from.0 = u64::MAX,
        |manifest| manifest.table.generation = u64::MAX,
        |manifest| manifest.next_segment = u64::MAX,
        |manifest| manifest.journal[0].size = 128,
        |manifest| manifest.journal.push(JOURNAL),
    ];
    for change in changes {
        let result = folder.try_with(|folder| {
            change(&mut folder.manifest);
            folder.publish();
        });
        let error = result.unwrap_err().to_string();
        assert!(error.contains("control is damaged"), "{error}");
    }
}

#[test]
fn a_group_at_the_highest_index_takes_no_more_entries() {
    let folder = Folder::new();
    let frame = folder.frame(&batch(|batch| batch.reset(ONE, Index(u64::MAX))));
    let result = folder.try_with(|folder| folder.set_journal(&frame));
    assert!(matches!(result, Err(Error::OutOfOrder { group: ONE, .. })), "{result:?}");
}

#[test]
fn fuzz_the_journal() {
    let folder = Folder::new();
    Fuzzer::new("the journal", changes().iter().map(|batch| folder.frame(batch)))
        .mending(mend_length::<20, { frame::HEADER_BYTES }>)
        .allowing(ALLOWANCE)
        .run(|frame| folder.try_with(|folder| folder.set_journal(frame)));
}

#[test]
fn fuzz_the_control_file() {
    let folder = Folder::new();
    Fuzzer::new("the control file", [without_padding(&folder.manifest.encode()[..508])])
        .allowing(ALLOWANCE)
        .run(|fields| folder.try_with(|folder| folder.set_control(fields)));
}

#[test]
fn fuzz_the_checkpoint() {
    let mut folder = Folder::new();
    Fuzzer::new("the checkpoint", records(&folder.table()[STAMP_BYTES..]))
        .mending(mend_length::<0, 8>)
        .allowing(ALLOWANCE)
        .run(|record| folder.try_with(|folder| folder.add_to_table(record)));
}

#[test]
fn fuzz_a_segment() {
    let mut folder = Folder::new();
    Fuzzer::new("a segment", [without_padding(folder.segment())])
        .allowing(ALLOWANCE)
        .run(|start| folder.try_with(|folder| folder.set_segment(start)));
}
