//! The cursors of scans and of watches: text that says where to go on, and that any node can continue from.
//!
//! The text is URL-safe base64. It holds the cursor's bytes in the usual [format](mod@format), and
//! then their XXH3-64, seeded by the volume's id and little-endian. The hash only catches
//! accidents. It need not stop forgery, since whoever may scan the volume may name any span.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::base::format::{self, Format, versioned};
use crate::state::kv::{PackedFrontier, Span};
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

/// How far a watch has come.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct WatchCursor {
    /// It is not the seed of the hash, so that the cursor of a deleted volume is told from a damaged one.
    pub(super) volume: VolumeId,
    pub(super) span: Span,
    pub(super) position: PackedFrontier,
}

versioned!(WatchCursor, "cursor of a watch", 1);

impl WatchCursor {
    /// No volume has this id.
    pub(super) const SEED: VolumeId = VolumeId(u64::MAX);
}

pub(super) fn to_text(cursor: &(impl Format + Serialize), volume: VolumeId) -> String {
    let mut bytes = format::encode(cursor);
    bytes.extend(checksum(&bytes, volume));
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

/// Decodes a cursor. Returns `None` if the text is damaged, or was made for another volume.
pub(super) fn from_text<T: Format + DeserializeOwned>(text: &str, volume: VolumeId) -> Option<T> {
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).ok()?;
    let (bytes, sum) = bytes.split_last_chunk()?;
    (*sum == checksum(bytes, volume)).then(|| format::decode(bytes).ok())?
}

fn checksum(bytes: &[u8], volume: VolumeId) -> [u8; 8] {
    xxh3_64_with_seed(bytes, volume.0).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::kv::{Frontier, Region, Version};

    fn cursor() -> Cursor {
        Cursor { whole: Span::of_prefix("a"), direction: Direction::Reverse, next: "ab".into() }
    }

    #[test]
    fn the_bytes_are_pinned() {
        format::assert_pinned(cursor(), b"\x01\x01a\x02a\xff\x01\x02ab");
        assert_eq!(to_text(&cursor(), VolumeId(7)), "AQFhAmH_AQJhYuYfur5O0e52");
        let mut position = Frontier::default();
        position.raise(&Region::new("ab", Some("ac")), Version(9));
        let watch = WatchCursor {
            volume: VolumeId(7),
            span: Span::of_prefix("a"),
            position: position.pack(),
        };
        format::assert_pinned(watch, b"\x01\x07\x01a\x02a\xff\x02\x00\x02ab\x09\x01\x01c\x00");
    }

    #[test]
    fn a_cursor_that_is_changed_cut_or_of_another_volume_is_refused() {
        let text = to_text(&cursor(), VolumeId(7));
        assert_eq!(from_text::<Cursor>(&text, VolumeId(7)), Some(cursor()));
        assert_eq!(from_text::<Cursor>(&text, VolumeId(8)), None);
        for at in 0..text.len() {
            let other = if &text[at..=at] == "A" { "B" } else { "A" };
            for damaged in [&text[..at], &[&text[..at], other, &text[at + 1..]].concat()] {
                assert_eq!(from_text::<Cursor>(damaged, VolumeId(7)), None, "{damaged}");
            }
        }
    }

    #[test]
    fn fuzz_a_cursor() {
        let volume = VolumeId(7);
        fuzz::Fuzzer::new("a cursor", [format::encode(&cursor())]).run(|bytes| {
            let text = BASE64_URL_SAFE_NO_PAD.encode([bytes, &checksum(bytes, volume)].concat());
            assert_eq!(from_text::<Cursor>(&String::from_utf8_lossy(bytes), volume), None);
            let cursor = from_text::<Cursor>(&text, volume).ok_or("it is refused")?;
            assert_eq!(from_text::<Cursor>(&to_text(&cursor, volume), volume), Some(cursor));
            Ok::<_, &str>(())
        });
    }
}
