//! The control file: one sector that says which other files, and how much of each, are the log.
//!
//! A checkpoint is *published* by rewriting this file in place. That write is atomic because it is one
//! sector, and it works on a full disk.

use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use crate::Error;
use crate::codec::{Decoder, Encode};
use crate::fs::{NamedFile, NamedFolder};
use crate::ids::Sequence;
use crate::journal::frame::BLOCK_BYTES;

pub(crate) const NAME: &str = "control";
const TEMPORARY_NAME: &str = "control.new";
const MAGIC: &[u8; 8] = b"RSWALCTL";
const SECTOR_BYTES: usize = 512;
const CHECKED_BYTES: usize = SECTOR_BYTES - 4;

/// What the control file says.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Manifest {
    /// A random number that every frame's header repeats, so that no entry's content can pass for a
    /// frame.
    pub(crate) salt: u64,
    /// The first frame that the checkpoint does not cover.
    pub(crate) replay_from: Sequence,
    /// Every frame before this one was synced, so a bad one is damage and not a torn write.
    pub(crate) synced_before: Sequence,
    pub(crate) table: TableExtent,
    /// The next serial number for a segment. It is above that of every segment that a checkpoint has
    /// named.
    pub(crate) next_segment: u64,
    pub(crate) journal: Vec<JournalExtent>,
}

/// Names the current checkpoint file, and says how many of its bytes are published. A size of 0 means
/// that there is no such file yet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct TableExtent {
    pub(crate) generation: u64,
    pub(crate) size: u64,
}

/// A journal file that has been written out in full.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct JournalExtent {
    pub(crate) number: u64,
    pub(crate) size: u64,
}

impl Manifest {
    pub(crate) fn new(salt: u64) -> Self {
        Self { salt, replay_from: Sequence(1), synced_before: Sequence(1), ..Self::default() }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut sector = Vec::with_capacity(SECTOR_BYTES);
        sector.put_stamp(MAGIC);
        sector.extend_from_slice(&self.salt.to_le_bytes());
        sector.put_number(self.replay_from.0);
        sector.put_number(self.synced_before.0);
        sector.put_number(self.table.generation);
        sector.put_number(self.table.size);
        sector.put_number(self.next_segment);
        sector.put_number(self.journal.len() as u64);
        for file in &self.journal {
            sector.put_number(file.number);
            sector.put_number(file.size);
        }
        assert!(sector.len() <= CHECKED_BYTES, "journal files double in size, so they are few");
        sector.resize(CHECKED_BYTES, 0);
        sector.extend(crc32fast::hash(&sector).to_le_bytes());
        sector
    }

    /// Whether each journal file has a whole number of blocks, and is listed only once.
    fn lists_a_sound_journal(&self) -> bool {
        let mut numbers = FxHashSet::default();
        (self.journal.iter())
            .all(|file| file.size.is_multiple_of(BLOCK_BYTES as u64) && numbers.insert(file.number))
    }

    fn decode(mut fields: Decoder<'_>) -> Option<Self> {
        Some(Self {
            salt: fields.fixed_u64()?,
            replay_from: Sequence(fields.counter()?),
            synced_before: Sequence(fields.counter()?),
            table: TableExtent { generation: fields.counter()?, size: fields.number()? },
            next_segment: fields.counter()?,
            journal: (0..fields.number()?)
                .map(|_| Some(JournalExtent { number: fields.counter()?, size: fields.number()? }))
                .collect::<Option<_>>()?,
        })
    }
}

/// The open control file, with the manifest that was last published in it.
pub(crate) struct Control {
    file: NamedFile,
    manifest: Mutex<Manifest>,
}

impl Control {
    /// Gives a new log its control file. The caller syncs the folder.
    pub(crate) fn create(folder: &NamedFolder, manifest: &Manifest) -> Result<(), Error> {
        let temporary = folder.create(TEMPORARY_NAME)?;
        temporary.write(0, &manifest.encode())?;
        temporary.sync()?;
        folder.rename(TEMPORARY_NAME, NAME)
    }

    pub(crate) fn open(folder: &NamedFolder) -> Result<Self, Error> {
        let file = folder.open(NAME, SECTOR_BYTES as u64)?;
        let sector = file.read(0, SECTOR_BYTES)?;
        let (checked, checksum) = sector.split_at(CHECKED_BYTES);
        let mut fields = Decoder(checked);
        fields.stamp(MAGIC, file.path())?;
        let manifest = Manifest::decode(fields)
            .filter(|_| checksum == crc32fast::hash(checked).to_le_bytes())
            .ok_or_else(|| {
                Error::damaged(
                    file.path(),
                    0,
                    "the checksum does not match, or a number is out of range",
                )
            })?;
        if !manifest.lists_a_sound_journal() {
            return Err(Error::damaged(file.path(), 0, "its list of journal files cannot be"));
        }
        Ok(Self { file, manifest: Mutex::new(manifest) })
    }

    pub(crate) fn manifest(&self) -> Manifest {
        self.manifest.lock().clone()
    }

    /// Changes the manifest durably. After a failure, either version may be on disk.
    pub(crate) fn publish(&self, change: impl FnOnce(&mut Manifest)) -> Result<(), Error> {
        let mut manifest = self.manifest.lock();
        let mut changed = manifest.clone();
        change(&mut changed);
        self.file.overwrite_durably(0, &changed.encode())?;
        *manifest = changed;
        Ok(())
    }
}
