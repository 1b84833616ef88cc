//! Turns what the master stores or logs into versioned bytes and back.
//!
//! The layout is the format's version (one byte) and then the value in postcard, with nothing
//! after it. Postcard names no fields: a released struct never changes, and a released enum only
//! gains variants at its end.

use std::io;

use postcard::ser_flavors::Size;
use serde::{Deserialize, Serialize};

/// A type that is stored or sent, and so has a versioned encoding.
pub(crate) trait Format {
    /// The name that error messages use for the type.
    const NAME: &'static str;
    const VERSION: u8;
}

/// Implements [`Format`] for a type, given what errors call it and its version.
macro_rules! versioned {
    ($type:ty, $name:literal, $version:literal) => {
        impl $crate::base::format::Format for $type {
            const NAME: &'static str = $name;
            const VERSION: u8 = $version;
        }
    };
}
pub(crate) use versioned;

/// Why some bytes are not a value of the format that was expected.
#[derive(Debug, thiserror::Error)]
pub(crate) enum FormatError {
    #[error("the {format} has format version {found}, and this release reads version {known}")]
    UnknownVersion { format: &'static str, found: u8, known: u8 },
    #[error("the {format} is damaged, or was written by a later release: {reason}")]
    Malformed { format: &'static str, reason: String },
}

impl FormatError {
    pub(crate) fn malformed<T: Format>(reason: impl ToString) -> Self {
        Self::Malformed { format: T::NAME, reason: reason.to_string() }
    }
}

impl From<FormatError> for io::Error {
    fn from(error: FormatError) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

const INFALLIBLE: &str = "our formats serialize into memory";

/// Encodes a value as its version byte followed by its postcard bytes.
pub(crate) fn encode<T: Format + Serialize>(value: &T) -> Vec<u8> {
    // Allocate the exact size. A vector with no spare capacity converts to `Bytes` at no cost, and
    // wastes no memory while it is kept.
    let length = postcard::serialize_with_flavor(value, Size::default()).expect(INFALLIBLE);
    encode_into(value, Vec::with_capacity(1 + length))
}

/// Appends the encoded value to `bytes`.
pub(crate) fn encode_into<T: Format + Serialize>(value: &T, mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.push(T::VERSION);
    postcard::to_io(value, bytes).expect(INFALLIBLE)
}

/// Decodes a value. It fails on another version, on damaged bytes, and on bytes after the value's end.
pub(crate) fn decode<'a, T: Format + Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, FormatError> {
    let (&version, body) =
        bytes.split_first().ok_or_else(|| FormatError::malformed::<T>("it is empty"))?;
    check_version::<T>(version)?;
    match postcard::take_from_bytes(body).map_err(FormatError::malformed::<T>)? {
        (value, []) => Ok(value),
        _ => Err(FormatError::malformed::<T>("bytes follow its end")),
    }
}

pub(crate) fn check_version<T: Format>(found: u8) -> Result<(), FormatError> {
    if found == T::VERSION {
        return Ok(());
    }
    Err(FormatError::UnknownVersion { format: T::NAME, found, known: T::VERSION })
}

/// Checks that `value` and `golden` are each other's encoding, and fuzzes the format from there.
#[cfg(test)]
#[track_caller]
pub(crate) fn assert_pinned<'a, T>(value: T, golden: &'a [u8])
where
    T: Format + Serialize + Deserialize<'a> + PartialEq + std::fmt::Debug,
{
    assert_eq!(encode(&value).escape_ascii().to_string(), golden.escape_ascii().to_string());
    assert_eq!(decode::<T>(golden).unwrap(), value);
    // `T` may borrow from its bytes for all of `'a`.
    let decode = |bytes: &[u8]| decode::<T>(bytes.to_vec().leak()).map(drop);
    fuzz::Fuzzer::new(&format!("the {}", T::NAME), [golden]).run(decode);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Sample(u64, String);

    versioned!(Sample, "sample", 3);

    const GOLDEN: &[u8] = b"\x03\xac\x02\x02hi";

    #[test]
    fn the_version_leads_the_value() {
        assert_pinned(Sample(300, "hi".into()), GOLDEN);
    }

    #[test]
    fn an_unknown_version_is_refused_by_name() {
        assert_eq!(
            decode::<Sample>(b"\x04\xac\x02\x02hi").unwrap_err().to_string(),
            "the sample has format version 4, and this release reads version 3"
        );
    }

    #[test]
    fn cut_or_padded_bytes_are_refused() {
        for length in 0..GOLDEN.len() {
            assert!(decode::<Sample>(&GOLDEN[..length]).is_err());
        }
        assert!(decode::<Sample>(&[GOLDEN, &[0]].concat()).is_err());
    }
}
