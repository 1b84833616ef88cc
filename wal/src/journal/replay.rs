//! Reads the journal back, and tells a torn write from damage.
//!
//! Every block of every file is tried as a header, so damage cannot hide the frames behind it.
//! The frames must run unbroken from the checkpoint. The first one missing counts as torn only if
//! the log was not closed, and nothing shows that it had been synced.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::frame::{self, BLOCK_BYTES, HEADER_BYTES, Header, KNOWN_VERSIONS};
use super::{JournalFile, file_name};
use crate::Error;
use crate::batch::Change;

use crate::control::{self, Manifest};
use crate::fs::NamedFolder;
use crate::ids::Sequence;

#[derive(Clone, Copy)]
struct Place {
    /// A position in the list of files.
    file: usize,
    offset: u64,
}

/// A frame with a good header.
struct Found {
    place: Place,
    /// `None` if they are torn or damaged.
    records: Option<Bytes>,
}

#[derive(Default)]
struct Scan {
    found: BTreeMap<Sequence, Found>,
    /// Blocks that may be a header gone bad: the sequence number, if the salt is wrong.
    suspects: Vec<(Place, Option<Sequence>)>,
}

pub(crate) struct Replay {
    pub(crate) files: Vec<JournalFile>,
    /// The records of each frame after the checkpoint.
    pub(crate) frames: Vec<Bytes>,
    pub(crate) end: Sequence,
    last: Option<Place>,
    torn: Option<Place>,
}

impl Replay {
    /// Changes nothing on disk.
    pub(crate) fn read(
        folder: &NamedFolder,
        manifest: &Manifest,
        was_aborted: bool,
    ) -> Result<Self, Error> {
        let mut replay = Self {
            files: Vec::new(),
            frames: Vec::new(),
            end: manifest.replay_from,
            last: None,
            torn: None,
        };
        let mut scan = Scan::default();
        for &extent in &manifest.journal {
            let file = JournalFile::new(extent, folder.open(&file_name(extent), extent.size)?);
            scan.read_file(&file, replay.files.len(), manifest)?;
            replay.files.push(file);
        }

        while let Some(Found { place, records: Some(records) }) = scan.found.get(&replay.end) {
            replay.end = replay.end.plus(1);
            let file = &mut replay.files[place.file];
            file.offset = place.offset + frame::size(records.len()) as u64;
            file.end = replay.end;
            replay.frames.push(records.clone());
            replay.last = Some(*place);
        }

        replay.torn = scan.found.get(&replay.end).map(|found| found.place);
        let has_later = scan.found.last_key_value().is_some_and(|(&last, _)| last > replay.end);
        if has_later
            || replay.end < manifest.synced_before
            || (replay.torn.is_some() && !was_aborted)
        {
            let problem = "a journal frame that was synced is now bad or missing";
            return Err(match replay.blame(&scan) {
                Some(place) => {
                    Error::damaged(replay.files[place.file].file.path(), place.offset, problem)
                }
                None => Error::damaged(&folder.path_of(control::NAME), 0, problem),
            });
        }
        Ok(replay)
    }

    /// Where the missing frame is, or failing that, the nearest frame to it.
    fn blame(&self, scan: &Scan) -> Option<Place> {
        let suspect = scan
            .suspects
            .iter()
            .find(|(_, sequence)| sequence.is_none_or(|sequence| sequence == self.end));
        let after_last =
            self.last.map(|last| Place { offset: self.files[last.file].offset, ..last });
        let next = scan.found.range(self.end..).next().map(|(_, found)| found.place);
        self.torn.or(suspect.map(|(place, _)| *place)).or(after_last).or(next)
    }

    /// Makes the disk agree with what was read, which may have come from the page cache alone,
    /// and readies the files for the writer.
    pub(crate) fn make_durable(&self) -> Result<(), Error> {
        // After a failed sync the pages look clean, so syncing is not enough: write them again.
        if let (Some(place), Some(records)) = (self.last, self.frames.last()) {
            let file = &self.files[place.file].file;
            file.write(place.offset, &file.read(place.offset, frame::size(records.len()))?)?;
        }
        // The next frame takes the torn one's number, and must be the only one that has it.
        if let Some(place) = self.torn {
            self.files[place.file].file.write(place.offset, &[0; BLOCK_BYTES])?;
        }
        for journal in &self.files {
            journal.file.sync()?;
            journal.file.bypass_cache();
        }
        Ok(())
    }
}

impl Scan {
    fn read_file(
        &mut self,
        journal: &JournalFile,
        position: usize,
        manifest: &Manifest,
    ) -> Result<(), Error> {
        let content = journal.file.read(0, journal.extent.size as usize)?;
        for offset in (0..content.len()).step_by(BLOCK_BYTES) {
            let place = Place { file: position, offset: offset as u64 };
            let Some(header) = Header::decode(&content[offset..]) else {
                break;
            };
            let is_salted = header.salt == manifest.salt;
            let is_needed = header.sequence >= manifest.replay_from;
            if is_salted && !header.is_intact {
                self.suspects.push((place, None));
            } else if !is_salted && is_needed && KNOWN_VERSIONS.contains(&header.version) {
                self.suspects.push((place, Some(header.sequence)));
            } else if is_salted && is_needed {
                if !KNOWN_VERSIONS.contains(&header.version) {
                    let path = journal.file.path().to_owned();
                    return Err(Error::UnknownVersion { path, version: header.version });
                }
                let records = content[offset + HEADER_BYTES..]
                    .get(..header.record_bytes)
                    .filter(|records| crc32fast::hash(records) == header.checksum)
                    .filter(|records| Change::all_decode(records))
                    .map(Bytes::copy_from_slice);
                self.found.insert(header.sequence, Found { place, records });
            }
        }
        Ok(())
    }
}
