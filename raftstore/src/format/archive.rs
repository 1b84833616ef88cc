//! Turns rkyv types into versioned bytes and back.
//!
//! The layout is the archive, its length (`u32`, little-endian) and the format's version (`u8`). rkyv
//! validates only structure, and would accept padded input or a type that has gained a field. The
//! length and the version catch those cases. They come after the archive, so that the archive starts at
//! the buffer's aligned start and can be read in place.

use rkyv::api::high::{HighDeserializer, HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor;
use rkyv::ser::allocator::ArenaHandle;
use rkyv::util::AlignedVec;
use rkyv::{Archive, Archived, Deserialize, Serialize};

// Any crate in a user's build can switch these features on, which would change every format.
const _: () = {
    assert!(
        align_of::<Archived<u64>>() == 8,
        "raftstore's formats cannot be built with rkyv's `unaligned` feature"
    );
    assert!(
        size_of::<Archived<usize>>() == 4,
        "raftstore's formats need rkyv's 32-bit pointer width"
    );
    // This is a type error under rkyv's `big_endian` feature.
    let _little_endian: Archived<u32> = rkyv::rend::u32_le::from_native(0);
};

/// A type that is stored or sent. Once released, it changes only together with its version.
pub(crate) trait Format {
    /// The format's name in error messages.
    const NAME: &'static str;
    const VERSION: u8;
}

/// Implements [`Format`] for each type listed, with its name and version.
macro_rules! formats {
    ($($format:ty = $name:literal, version $version:literal;)*) => {
        $(impl $crate::format::archive::Format for $format {
            const NAME: &'static str = $name;
            const VERSION: u8 = $version;
        })*
    };
}
pub(crate) use formats;

/// Why some bytes are not a value of the format that was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum FormatError {
    #[error("the {format} has format version {found}, and this release reads version {known}")]
    UnknownVersion { format: &'static str, found: u8, known: u8 },
    #[error("the {format} is cut short or padded: its {length} bytes are not its recorded length")]
    WrongLength { format: &'static str, length: usize },
    #[error("the {format} is malformed: {reason}")]
    Malformed { format: &'static str, reason: String },
}

impl FormatError {
    pub(crate) fn malformed<T: Format>(reason: impl ToString) -> Self {
        Self::Malformed { format: T::NAME, reason: reason.to_string() }
    }
}

/// Encodes `value`, which the caller has kept below 2 GiB.
pub(crate) fn encode<T>(value: &T) -> Vec<u8>
where
    T: Format + for<'a> Serialize<HighSerializer<Vec<u8>, ArenaHandle<'a>, rancor::Error>>,
{
    encode_in(value, Vec::new())
}

/// Like [`encode`], but writes into an empty `buffer` that the caller has allocated.
pub(crate) fn encode_in<T>(value: &T, buffer: Vec<u8>) -> Vec<u8>
where
    T: Format + for<'a> Serialize<HighSerializer<Vec<u8>, ArenaHandle<'a>, rancor::Error>>,
{
    let bytes = rkyv::api::high::to_bytes_in(value, buffer);
    seal::<T>(bytes.expect("a value of bounded size serializes into memory"))
}

/// Adds the length and the version to an encoded value.
fn seal<T: Format>(mut bytes: Vec<u8>) -> Vec<u8> {
    let length = u32::try_from(bytes.len()).expect("a value of bounded size");
    bytes.extend_from_slice(&length.to_le_bytes());
    bytes.push(T::VERSION);
    bytes
}

/// Validates `bytes`, which must start on a 16-byte boundary, and reads them in place.
pub(crate) fn access<T>(bytes: &[u8]) -> Result<&T::Archived, FormatError>
where
    T: Format + Archive,
    T::Archived: for<'a> CheckBytes<HighValidator<'a, rancor::Error>>,
{
    rkyv::access(unseal::<T>(bytes)?).map_err(FormatError::malformed::<T>)
}

/// Checks the length and the version, and returns the encoded value.
fn unseal<T: Format>(bytes: &[u8]) -> Result<&[u8], FormatError> {
    let wrong_length = || FormatError::WrongLength { format: T::NAME, length: bytes.len() };
    let (archive, &[length @ .., version]) =
        bytes.split_last_chunk::<5>().ok_or_else(wrong_length)?;
    if u32::from_le_bytes(length) as usize != archive.len() {
        return Err(wrong_length());
    }
    check_version::<T>(version).map(|()| archive)
}

pub(super) fn check_version<T: Format>(found: u8) -> Result<(), FormatError> {
    match found == T::VERSION {
        true => Ok(()),
        false => Err(FormatError::UnknownVersion { format: T::NAME, found, known: T::VERSION }),
    }
}

/// Validates and decodes `bytes`, however they are aligned.
pub(crate) fn decode<T>(bytes: &[u8]) -> Result<T, FormatError>
where
    T: Format + Archive,
    T::Archived: for<'a> CheckBytes<HighValidator<'a, rancor::Error>>
        + Deserialize<T, HighDeserializer<rancor::Error>>,
{
    let mut aligned = AlignedVec::<16>::with_capacity(bytes.len());
    aligned.extend_from_slice(bytes);
    rkyv::deserialize(access::<T>(&aligned)?).map_err(FormatError::malformed::<T>)
}

/// Like [`decode`], but also accepts the format's earlier version `Old`, and converts it.
pub(crate) fn decode_since<Old, T>(bytes: &[u8]) -> Result<T, FormatError>
where
    T: Format + Archive + From<Old>,
    T::Archived: for<'a> CheckBytes<HighValidator<'a, rancor::Error>>
        + Deserialize<T, HighDeserializer<rancor::Error>>,
    Old: Format + Archive,
    Old::Archived: for<'a> CheckBytes<HighValidator<'a, rancor::Error>>
        + Deserialize<Old, HighDeserializer<rancor::Error>>,
{
    if bytes.last() == Some(&Old::VERSION) {
        decode::<Old>(bytes).map(T::from)
    } else {
        decode(bytes)
    }
}

/// Corrects the recorded length of an archive that the fuzzer has mutated.
#[cfg(test)]
pub(crate) fn mend(bytes: &mut [u8]) {
    if let Some((archive, [length @ .., _version])) = bytes.split_last_chunk_mut::<5>() {
        *length = (archive.len() as u32).to_le_bytes();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Archive, Serialize, Deserialize)]
    struct Sample {
        number: u64,
        list: Vec<u8>,
    }

    impl Format for Sample {
        const NAME: &'static str = "sample";
        const VERSION: u8 = 3;
    }

    const GOLDEN: &[u8] =
        b"\x07\x08\0\0\0\0\0\0\x02\x01\0\0\0\0\0\0\xf0\xff\xff\xff\x02\0\0\0\x18\0\0\0\x03";

    #[test]
    fn the_bytes_are_pinned_and_decode_at_any_alignment() {
        let sample = Sample { number: 0x0102, list: vec![7, 8] };
        assert_eq!(encode(&sample), GOLDEN);
        for shift in 0..16 {
            let shifted = [&vec![0; shift], GOLDEN].concat();
            assert_eq!(decode(&shifted[shift..]).as_ref(), Ok(&sample));
        }
    }

    #[test]
    fn an_unknown_version_is_refused_by_name() {
        let mut bytes = GOLDEN.to_vec();
        *bytes.last_mut().unwrap() = 4;
        assert_eq!(
            decode::<Sample>(&bytes).unwrap_err().to_string(),
            "the sample has format version 4, and this release reads version 3"
        );
    }

    #[test]
    fn cut_or_padded_bytes_are_refused() {
        let cut = (0..GOLDEN.len()).map(|length| GOLDEN[..length].to_vec());
        let padded = [[GOLDEN, &[0; 8]].concat(), [&[0; 8], GOLDEN].concat()];
        for bytes in cut.chain(padded) {
            assert!(decode::<Sample>(&bytes).is_err(), "{bytes:?}");
        }
    }

    #[test]
    fn a_list_that_overruns_the_archive_is_refused() {
        let mut bytes = GOLDEN.to_vec();
        bytes[20] = 200;
        let error = decode::<Sample>(&bytes).unwrap_err();
        assert!(matches!(error, FormatError::Malformed { .. }), "{error}");
    }
}
