//! Turns serde types into versioned bytes and back, by postcard.
//!
//! This encoding is for the few formats whose size matters more than reading them in place: what every
//! idle replica keeps in memory, and what a lane sends for each run. Postcard finds the end of a value
//! by itself, so no length is stored, and only the version byte follows the value.

use serde::{Deserialize, Serialize};

use super::archive::{self, Format, FormatError};

pub(super) fn encode<T: Format + Serialize>(value: &T, capacity: usize) -> Vec<u8> {
    let bytes = postcard::to_extend(value, Vec::with_capacity(capacity));
    let mut bytes = bytes.expect("a value of bounded size serializes into memory");
    bytes.push(T::VERSION);
    bytes
}

pub(super) fn decode<'a, T: Format + Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, FormatError> {
    let (&version, value) =
        bytes.split_last().ok_or(FormatError::WrongLength { format: T::NAME, length: 0 })?;
    archive::check_version::<T>(version)?;
    match postcard::take_from_bytes(value) {
        Ok((value, [])) => Ok(value),
        Ok(_) => Err(FormatError::malformed::<T>("bytes are left over")),
        Err(error) => Err(FormatError::malformed::<T>(error)),
    }
}
