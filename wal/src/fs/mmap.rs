//! Memory mappings: the only unsafe code in the crate.
//!
//! Bytes are copied in and out, so no reference into a mapping leaves this file.

#![allow(unsafe_code)]

use std::{fs, io};

use memmap2::{Advice, MmapMut, MmapOptions, UncheckedAdvice};
use parking_lot::RwLock;

use super::Mapping;

/// The pages of a write of this size leave the process at once, and stay in the system's cache. Most are never read,
/// and they would count as resident for as long as their segment lives.
const RELEASED_BYTES: usize = 256 << 10;

/// A mapping of a whole file.
pub(super) struct OsMapping {
    memory: RwLock<MmapMut>,
    /// If not, the mapping is a private copy, which cannot change the file.
    may_write: bool,
}

impl OsMapping {
    pub(super) fn new(file: &fs::File, may_write: bool) -> io::Result<Self> {
        // SAFETY: the file must not shrink, and bytes must not change while they are borrowed.
        // The caller's lock on the folder keeps other processes out, and the log never resizes a
        // segment. Where it has two mappings of one file, the one writer stays above the published
        // end and the readers below it.
        let mapping = unsafe {
            if may_write { MmapMut::map_mut(file) } else { MmapOptions::new().map_copy(file) }
        }?;
        // Read-ahead would make large folios, and a small append would write a whole one back.
        mapping.advise(Advice::Random)?;
        Ok(Self { memory: RwLock::new(mapping), may_write })
    }
}

impl Mapping for OsMapping {
    fn read(&self, offset: usize, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.memory.read()[offset..][..buffer.len()]);
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        let mut memory = self.memory.write();
        memory[offset..][..bytes.len()].copy_from_slice(bytes);
        if self.may_write && bytes.len() >= RELEASED_BYTES {
            // SAFETY: the mapping is shared, so its pages keep their contents, and a sync still writes them. Nothing
            // borrows them, since the lock is held. If the call fails, they only stay resident.
            let _ = unsafe {
                memory.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, bytes.len())
            };
        }
    }

    fn prefetch(&self, offset: usize, length: usize) {
        // If the hint fails, reads are only slower.
        let _ = self.memory.read().advise_range(Advice::WillNeed, offset, length);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_write_keeps_its_bytes_and_its_neighbours_and_reaches_only_a_file_that_may_be_written()
     {
        for may_write in [true, false] {
            let file = tempfile::NamedTempFile::new().unwrap();
            let mut expected = vec![0; 2 * RELEASED_BYTES];
            file.as_file().set_len(expected.len() as u64).unwrap();
            let mapping = OsMapping::new(file.as_file(), may_write).unwrap();
            for (byte, offset, length) in [(1, 0, 100), (2, 100, RELEASED_BYTES)] {
                expected[offset..][..length].fill(byte);
                mapping.write(offset, &expected[offset..][..length]);
            }
            let mut read = vec![9; expected.len()];
            mapping.read(0, &mut read);
            assert!(read == expected);
            assert_eq!(fs::read(file.path()).unwrap() == expected, may_write);
        }
    }
}
