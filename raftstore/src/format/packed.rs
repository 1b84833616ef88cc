//! Turns serde types into versioned bytes and back, by postcard.
//!
//! This is for the few formats whose size matters more than reading them in place: what every idle
//! replica keeps in memory, and what a lane sends for each run. The length and the version follow the
//! value, as they follow an [archive](super::archive).

use serde::{Deserialize, Serialize};

use super::archive::{self, Format, FormatError};

pub(super) fn encode<T: Format + Serialize>(value: &T, capacity: usize) -> Vec<u8> {
    let bytes = postcard::to_extend(value, Vec::with_capacity(capacity));
    archive::seal::<T>(bytes.expect("a value of bounded size serializes into memory"))
}

pub(super) fn decode<'a, T: Format + Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, FormatError> {
    match postcard::take_from_bytes(archive::unseal::<T>(bytes)?) {
        Ok((value, [])) => Ok(value),
        Ok(_) => Err(FormatError::malformed::<T>("bytes are left over")),
        Err(error) => Err(FormatError::malformed::<T>(error)),
    }
}
