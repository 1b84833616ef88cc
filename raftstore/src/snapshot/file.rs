//! Writes and reads snapshot files, in constant memory. Everything here blocks.
//!
//! A file appears under its name only once it is whole and durable. Until then it is a sibling
//! whose name ends in `.partial`, which only a crash leaves behind. A reader hands out no byte
//! whose checksum it has not verified.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::layout::{Chain, Checker, Damage, Kind, MAX_PAYLOAD_BYTES};

/// A file is synced each time it has grown by this much. One sync of a whole large file would hold up
/// the journal's syncs on the same disk.
const SYNC_EVERY_BYTES: usize = 8 << 20;

/// A temporary file that [`publish`](Self::publish) renames to `path`. If it is dropped before that, it
/// is deleted.
#[derive(Debug)]
pub(crate) struct PartialFile {
    path: PathBuf,
    folder: PathBuf,
    file: BufWriter<NamedTempFile>,
    unsynced_bytes: usize,
    /// Set by a failed write or sync, and makes every later step fail. Nothing is known about the
    /// contents after such a failure, even if a retry would succeed.
    failed: bool,
}

impl PartialFile {
    pub(crate) fn create(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let folder = path.parent().unwrap_or(&path).to_owned();
        let file = tempfile::Builder::new()
            .suffix(".partial")
            .tempfile_in(&folder)
            .map_err(|error| naming(&path, error))?;
        Ok(Self { path, folder, file: BufWriter::new(file), unsynced_bytes: 0, failed: false })
    }

    pub(crate) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.attempt(|file| file.write_all(bytes))?;
        self.unsynced_bytes += bytes.len();
        if self.unsynced_bytes >= SYNC_EVERY_BYTES {
            self.sync()?;
        }
        Ok(())
    }

    /// Makes the file durable under its name, in place of any file of that name.
    pub(crate) fn publish(mut self) -> io::Result<()> {
        self.sync()?;
        let (file, _flushed) = self.file.into_parts();
        file.persist(&self.path).map_err(|failure| naming(&self.path, failure.error))?;
        File::open(&self.folder)
            .and_then(|folder| folder.sync_all())
            .map_err(|error| naming(&self.path, error))
    }

    fn sync(&mut self) -> io::Result<()> {
        self.unsynced_bytes = 0;
        self.attempt(|file| {
            file.flush()?;
            file.get_ref().as_file().sync_data()
        })
    }

    fn attempt(
        &mut self,
        step: impl FnOnce(&mut BufWriter<NamedTempFile>) -> io::Result<()>,
    ) -> io::Result<()> {
        let result = if self.failed {
            Err(io::Error::other("an earlier write failed"))
        } else {
            step(&mut self.file)
        };
        self.failed = result.is_err();
        result.map_err(|error| naming(&self.path, error))
    }
}

/// Writes a snapshot file. If it is dropped before `finish`, it leaves nothing behind.
#[derive(Debug)]
pub(crate) struct SnapshotWriter {
    partial: PartialFile,
    chain: Chain,
    /// The payload of the next chunk.
    pending: Vec<u8>,
    data_bytes: u64,
}

impl SnapshotWriter {
    /// Starts a snapshot file, and writes `meta` as its first chunk. `meta` may be at most 1 MiB.
    pub(crate) fn create(path: impl AsRef<Path>, meta: &[u8]) -> io::Result<Self> {
        if meta.len() > MAX_PAYLOAD_BYTES {
            let length = meta.len();
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("snapshot metadata of {length} bytes is over {MAX_PAYLOAD_BYTES}"),
            ));
        }
        let mut writer = Self {
            partial: PartialFile::create(path.as_ref())?,
            chain: Chain::new(),
            pending: meta.to_vec(),
            data_bytes: 0,
        };
        writer.partial.append(&Chain::preamble())?;
        writer.write_pending(Kind::Meta)?;
        Ok(writer)
    }

    /// Makes the snapshot durable under its name.
    pub(crate) fn finish(mut self) -> io::Result<()> {
        if !self.pending.is_empty() {
            self.write_pending(Kind::Data)?;
        }
        self.pending.extend(self.data_bytes.to_le_bytes());
        self.write_pending(Kind::End)?;
        self.partial.publish()
    }

    fn write_pending(&mut self, kind: Kind) -> io::Result<()> {
        let (head, checksum) = self.chain.seal(kind, &self.pending);
        for part in [&head[..], &self.pending, &checksum] {
            self.partial.append(part)?;
        }
        self.pending.clear();
        Ok(())
    }
}

impl Write for SnapshotWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.pending.len() == MAX_PAYLOAD_BYTES {
            self.write_pending(Kind::Data)?;
        }
        let taken = bytes.len().min(MAX_PAYLOAD_BYTES - self.pending.len());
        self.pending.extend_from_slice(&bytes[..taken]);
        self.data_bytes += taken as u64;
        Ok(taken)
    }

    /// Nobody can read the file before `finish`, so there is nothing to do.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads a snapshot's data. Damage is an `InvalidData` error that names the file, never an end of
/// file, and every read after an error fails too.
#[derive(Debug)]
pub(crate) struct SnapshotReader {
    path: PathBuf,
    file: File,
    checker: Checker,
    meta: Vec<u8>,
    piece: Vec<u8>,
    /// The part of `piece` that is verified and not yet handed out.
    unread: Range<usize>,
    failure: Option<(io::ErrorKind, String)>,
}

impl SnapshotReader {
    pub(crate) fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        let mut reader = Self {
            path: path.to_owned(),
            file: File::open(path).map_err(|error| naming(path, error))?,
            checker: Checker::new(),
            meta: Vec::new(),
            piece: Vec::new(),
            unread: 0..0,
            failure: None,
        };
        reader.next_payload()?;
        reader.meta = reader.piece[std::mem::take(&mut reader.unread)].to_vec();
        Ok(reader)
    }

    pub(crate) fn meta(&self) -> &[u8] {
        &self.meta
    }

    /// Reads and verifies the next payload, and points `unread` at it. Returns false at the file's
    /// verified end.
    fn next_payload(&mut self) -> io::Result<bool> {
        self.unread = 0..0;
        while let Some(wanted) = self.checker.wanted() {
            self.piece.clear();
            self.piece.reserve_exact(wanted);
            (&self.file)
                .take(wanted as u64)
                .read_to_end(&mut self.piece)
                .map_err(|error| naming(&self.path, error))?;
            let verified = self.checker.check(&self.piece);
            if let Some(length) = verified.map_err(|damage| damaged(&self.path, damage))? {
                self.unread = 0..length;
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Read for SnapshotReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some((kind, message)) = &self.failure {
            return Err(io::Error::new(*kind, message.clone()));
        }
        while self.unread.is_empty() {
            let more = self.next_payload().inspect_err(|error| {
                self.failure = Some((error.kind(), error.to_string()));
            })?;
            if !more {
                return Ok(0);
            }
        }
        let copied = (&self.piece[self.unread.clone()]).read(buffer)?;
        self.unread.start += copied;
        Ok(copied)
    }
}

/// Adds the snapshot's path to an error's message.
fn naming(path: &Path, error: io::Error) -> io::Error {
    let message = format!("snapshot {}: {error}", path.display());
    io::Error::new(error.kind(), message)
}

pub(crate) fn damaged(path: &Path, damage: Damage) -> io::Error {
    let message = format!("snapshot {} {damage}", path.display());
    io::Error::new(io::ErrorKind::InvalidData, message)
}

#[cfg(test)]
pub(crate) mod tests {
    use std::fs;

    use super::*;

    pub(crate) fn write_snapshot(path: &Path, data_bytes: usize) -> Vec<u8> {
        let data: Vec<u8> = (0..=250).collect();
        let data = data.repeat(data_bytes / 251 + 1)[..data_bytes].to_vec();
        let mut writer = SnapshotWriter::create(path, b"meta").unwrap();
        writer.write_all(&data).unwrap();
        writer.finish().unwrap();
        data
    }

    /// Checks that `bytes` are refused by name, and that what came before the refusal was good.
    fn refusal(path: &Path, bytes: &[u8], data: &[u8]) -> String {
        fs::write(path, bytes).unwrap();
        let error = SnapshotReader::open(path).map_or_else(
            |error| error,
            |mut reader| {
                let mut read = Vec::new();
                let error = reader.read_to_end(&mut read).unwrap_err();
                assert_eq!(reader.meta(), b"meta");
                assert!(data.starts_with(&read));
                assert!(reader.read(&mut [0]).is_err());
                error
            },
        );
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
        assert!(error.to_string().contains(path.to_str().unwrap()));
        error.to_string()
    }

    #[test]
    fn data_of_any_length_comes_back() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("snapshot");
        let chunk = MAX_PAYLOAD_BYTES;
        for length in [0, 1, chunk - 1, chunk, chunk + 1, SYNC_EVERY_BYTES + 7] {
            let data = write_snapshot(&path, length);
            let mut reader = SnapshotReader::open(&path).unwrap();
            let mut read = Vec::new();
            reader.read_to_end(&mut read).unwrap();
            assert_eq!(reader.meta(), b"meta");
            assert!(read == data, "{length} bytes");
        }
    }

    #[test]
    fn a_file_damaged_or_cut_at_any_offset_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("snapshot");
        let data = write_snapshot(&path, 40);
        let good = fs::read(&path).unwrap();
        for offset in 0..good.len() {
            assert!(refusal(&path, &good[..offset], &data).contains("cut short"));
            for bit in 0..8 {
                let mut flipped = good.clone();
                flipped[offset] ^= 1 << bit;
                refusal(&path, &flipped, &data);
            }
        }
        assert!(refusal(&path, &[&good[..], &[0]].concat(), &data).contains("past its end"));
        assert!(refusal(&path, b"RAFTSNAP\x09", &data).contains("format version 9"));
    }

    #[test]
    fn whole_chunks_out_of_place_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("snapshot");
        let data = write_snapshot(&path, 2 * MAX_PAYLOAD_BYTES);
        let mut bytes = fs::read(&path).unwrap();
        let chunk = MAX_PAYLOAD_BYTES + 9;
        bytes[22..][..2 * chunk].rotate_left(chunk);
        assert!(refusal(&path, &bytes, &data).contains("offset 22"));
    }

    #[test]
    fn an_unfinished_snapshot_leaves_the_folder_as_it_was() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("snapshot");
        write_snapshot(&path, 3);
        let before = fs::read(&path).unwrap();
        let mut writer = SnapshotWriter::create(&path, b"newer").unwrap();
        writer.write_all(&vec![1; 2 * MAX_PAYLOAD_BYTES]).unwrap();
        drop(writer);
        assert!(SnapshotWriter::create(&path, &vec![0; MAX_PAYLOAD_BYTES + 1]).is_err());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        assert_eq!(fs::read(&path).unwrap(), before);
    }

    #[test]
    fn the_bytes_are_pinned() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("snapshot");
        write_snapshot(&path, 3);
        let golden = b"RAFTSNAP\x01\
            \x01\x04\0\0\0meta\xf0\xa4\xde\xcd\
            \x02\x03\0\0\0\0\x01\x02\x34\x01\x58\x27\
            \x03\x08\0\0\0\x03\0\0\0\0\0\0\0\xc7\x8c\x70\x47";
        assert_eq!(fs::read(&path).unwrap(), golden);
    }
}
