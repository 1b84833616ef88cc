//! A scan's cursor: text that says where the next page starts, and that any node can continue from.
//!
//! The text is URL-safe base64. It holds the cursor's bytes in the usual [format](mod@format), and
//! then their XXH3-64, seeded by the volume's id and little-endian. The hash only catches
//! accidents. It need not stop forgery, since whoever may scan the volume may name any span.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::base::format::{self, versioned};
use crate::state::kv::Span;
use crate::state::metadata::VolumeId;
use crate::store::Direction;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Cursor {
    /// The span that the scan's first request named.
    pub(super) whole: Span,
    pub(super) direction: Direction,
    /// The key that the next page starts from.
    pub(super) next: String,
}

versioned!(Cursor, "cursor", 1);

impl Cursor {
    pub(super) fn to_text(&self, volume: VolumeId) -> String {
        let mut bytes = format::encode(self);
        bytes.extend(checksum(&bytes, volume));
        BASE64_URL_SAFE_NO_PAD.encode(bytes)
    }

    /// Decodes a cursor. Returns `None` if the text is damaged, or was made for another volume.
    pub(super) fn from_text(text: &str, volume: VolumeId) -> Option<Self> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).ok()?;
        let (bytes, sum) = bytes.split_last_chunk()?;
        (*sum == checksum(bytes, volume)).then(|| format::decode(bytes).ok())?
    }
}

fn checksum(bytes: &[u8], volume: VolumeId) -> [u8; 8] {
    xxh3_64_with_seed(bytes, volume.0).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cursor() -> Cursor {
        Cursor { whole: Span::of_prefix("a"), direction: Direction::Reverse, next: "ab".into() }
    }

    #[test]
    fn the_bytes_are_pinned() {
        format::assert_pinned(cursor(), b"\x01\x01a\x02a\xff\x01\x02ab");
        assert_eq!(cursor().to_text(VolumeId(7)), "AQFhAmH_AQJhYuYfur5O0e52");
    }

    #[test]
    fn a_cursor_that_is_changed_cut_or_of_another_volume_is_refused() {
        let text = cursor().to_text(VolumeId(7));
        assert_eq!(Cursor::from_text(&text, VolumeId(7)), Some(cursor()));
        assert_eq!(Cursor::from_text(&text, VolumeId(8)), None);
        for at in 0..text.len() {
            let other = if &text[at..=at] == "A" { "B" } else { "A" };
            for damaged in [&text[..at], &[&text[..at], other, &text[at + 1..]].concat()] {
                assert_eq!(Cursor::from_text(damaged, VolumeId(7)), None, "{damaged}");
            }
        }
    }

    #[test]
    fn fuzz_a_cursor() {
        let volume = VolumeId(7);
        fuzz::Fuzzer::new("a cursor", [format::encode(&cursor())]).run(|bytes| {
            let text = BASE64_URL_SAFE_NO_PAD.encode([bytes, &checksum(bytes, volume)].concat());
            assert_eq!(Cursor::from_text(&String::from_utf8_lossy(bytes), volume), None);
            let cursor = Cursor::from_text(&text, volume).ok_or("it is refused")?;
            assert_eq!(Cursor::from_text(&cursor.to_text(volume), volume), Some(cursor));
            Ok::<_, &str>(())
        });
    }
}
