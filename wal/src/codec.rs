//! The pieces that every format is made of: LEB128 numbers, blobs with a length, and the stamp
//! that opens a file. Decoding returns `None` on bad input, and never allocates.

use std::path::Path;

use crate::Error;

/// The version of the files that open with a stamp.
pub(crate) const VERSION: u32 = 1;

/// The size of the *stamp* that opens a file: an eight-byte magic number for its kind, then the
/// version.
pub(crate) const STAMP_BYTES: usize = 12;

/// The size of `number` when it is encoded.
#[inline]
pub(crate) fn number_bytes(number: u64) -> usize {
    (number | 1).ilog2() as usize / 7 + 1
}

/// Appends numbers, blobs and stamps to a buffer. [`Decoder`] reads them back.
pub(crate) trait Encode {
    fn put_number(&mut self, number: u64);
    fn put_blob(&mut self, blob: &[u8]);
    fn put_stamp(&mut self, magic: &[u8; 8]);
}

impl Encode for Vec<u8> {
    #[inline]
    fn put_number(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.push(number as u8);
    }

    #[inline]
    fn put_blob(&mut self, blob: &[u8]) {
        self.put_number(blob.len() as u64);
        self.extend_from_slice(blob);
    }

    fn put_stamp(&mut self, magic: &[u8; 8]) {
        self.extend_from_slice(magic);
        self.extend_from_slice(&VERSION.to_le_bytes());
    }
}

/// The bytes that are still to be decoded.
pub(crate) struct Decoder<'a>(pub(crate) &'a [u8]);

impl<'a> Decoder<'a> {
    pub(crate) fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub(crate) fn bytes(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    pub(crate) fn fixed_u32(&mut self) -> Option<u32> {
        self.bytes(4)?.try_into().ok().map(u32::from_le_bytes)
    }

    pub(crate) fn fixed_u64(&mut self) -> Option<u64> {
        self.bytes(8)?.try_into().ok().map(u64::from_le_bytes)
    }

    #[inline]
    pub(crate) fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        for position in 0..10 {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << (7 * position);
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    /// Decodes a number that the log will go on incrementing, and refuses one that is near overflow.
    pub(crate) fn counter(&mut self) -> Option<u64> {
        self.number().filter(|&number| number <= u64::MAX / 2)
    }

    pub(crate) fn size(&mut self) -> Option<usize> {
        self.number()?.try_into().ok()
    }

    #[inline]
    pub(crate) fn blob(&mut self) -> Option<&'a [u8]> {
        let length = self.size()?;
        self.bytes(length)
    }

    /// Reads a file's stamp, and checks its magic number and version. `path` names the file in errors.
    pub(crate) fn stamp(&mut self, magic: &[u8; 8], path: &Path) -> Result<(), Error> {
        match (self.bytes(8), self.fixed_u32()) {
            (Some(found), Some(VERSION)) if found == magic => Ok(()),
            (Some(found), Some(version)) if found == magic => {
                Err(Error::UnknownVersion { path: path.to_owned(), version })
            }
            _ => Err(Error::damaged(path, 0, "the file does not start with its magic number")),
        }
    }
}
