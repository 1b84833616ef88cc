//! Memory mappings: the only unsafe code in the crate.
//!
//! Bytes are copied in and out, so no reference into a mapping leaves this file.

#![allow(unsafe_code)]

use std::{fs, io};

use memmap2::{Advice, MmapMut, MmapOptions};
use parking_lot::RwLock;

use super::Mapping;

/// A mapping of a whole file. Without `may_write` it is a private copy, which cannot change the file.
pub(super) struct OsMapping(RwLock<MmapMut>);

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
        Ok(Self(RwLock::new(mapping)))
    }
}

impl Mapping for OsMapping {
    fn read(&self, offset: usize, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.0.read()[offset..][..buffer.len()]);
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        self.0.write()[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn prefetch(&self, offset: usize, length: usize) {
        // If the hint fails, reads are only slower.
        let _ = self.0.read().advise_range(Advice::WillNeed, offset, length);
    }
}
