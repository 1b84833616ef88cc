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

/// Where a block lies in the journal.
#[derive(Clone, Copy)]
struct Place {
    /// A position in the list of files.
    file: usize,
    offset: u64,
}

/// A frame with a good header.
struct Found {
    place: Place,
    /// The frame's records, or `None` if they are torn or damaged.
    records: Option<Bytes>,
}

/// What the blocks of all journal files hold, before the frames are put in order.
#[derive(Default)]
struct Scan {
    found: BTreeMap<Sequence, Found>,
    /// Blocks that may be damaged headers, which serve only to say where damage is. A block with the
    /// right salt and a bad checksum has no sequence number here. One with the wrong salt has the
    /// number it claims.
    suspects: Vec<(Place, Option<Sequence>)>,
}

/// The journal as recovery found it.
pub(crate) struct Replay {
    pub(crate) files: Vec<JournalFile>,
    /// The records of each frame after the checkpoint.
    pub(crate) frames: Vec<Bytes>,
    pub(crate) end: Sequence,
    /// Where the last good frame is.
    last: Option<Place>,
    /// Where the frame after `last` is, if it has a good header and bad records.
    torn: Option<Place>,
}

impl Replay {
    /// Reads the frames after the checkpoint, and fails if one that was synced is bad or missing.
    /// `was_aborted` says that the log was not closed cleanly. This changes nothing on disk.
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

    /// Picks the place to name in an error: where the missing frame is, or else the nearest frame to
    /// it.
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
        // The last frame's sync may have failed. Its pages then look clean and another sync would skip
        // them, so the frame is written again.
        if let (Some(place), Some(records)) = (self.last, self.frames.last()) {
            let file = &self.files[place.file].file;
            file.write(place.offset, &file.read(place.offset, frame::size(records.len()))?)?;
        }
        // The next frame reuses the torn frame's sequence number. The torn header is erased, so that a
        // later replay does not find two frames with that number.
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
