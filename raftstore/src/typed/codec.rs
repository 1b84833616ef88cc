//! The bytes of typed values, which are CBOR (RFC 8949).
//!
//! CBOR names its fields and variants. So a log stays readable when they are added or reordered, and a
//! change that does not fit fails to decode, where a positional encoding would decode to other values.

use bytes::Bytes;
use ciborium::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::{BoxError, Error};

/// CBOR's own mark of a CBOR item, which starts every typed command, query and reply. It tells them from
/// bytes that were meant for another machine.
const MARK: &[u8] = b"\xd9\xd9\xf7";

/// The byte of CBOR's `null`.
const NULL: u8 = 0xf6;

fn encode(value: &impl Serialize) -> Result<Vec<u8>, BoxError> {
    let mut bytes = MARK.to_vec();
    ciborium::into_writer(value, &mut bytes)?;
    Ok(bytes)
}

/// Returns `None` if the bytes are not a typed value at all.
pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<Result<T, BoxError>> {
    bytes.strip_prefix(MARK).map(|item| Ok(ciborium::from_reader(item)?))
}

/// Encodes a command, and checks that it decodes again. One that did not would stop every replica.
pub(super) fn encode_command<T: Serialize + DeserializeOwned>(command: &T) -> Result<Bytes, Error> {
    let checked = |bytes: Vec<u8>| check(command, &bytes[MARK.len()..]).map(|()| bytes.into());
    encode(command).and_then(checked).map_err(|cause| Error::BadValue(cause.to_string()))
}

/// Encodes a reply. It is checked only if it could decode to another value, since its caller notices one
/// that does not decode at all.
pub(super) fn encode_reply<T: Serialize + DeserializeOwned>(reply: &T) -> Result<Bytes, BoxError> {
    let bytes = encode(reply)?;
    if bytes.contains(&NULL) {
        check(reply, &bytes[MARK.len()..])?;
    }
    Ok(bytes.into())
}

/// Bytes that no type decodes from, which stand for a reply that could not be encoded.
pub(super) fn no_reply() -> Bytes {
    MARK.into()
}

/// Encodes a machine's state, and checks that it decodes again. The log is dropped in favour of it.
pub(super) fn encode_state<T: Serialize + DeserializeOwned>(state: &T) -> Result<Bytes, BoxError> {
    let mut bytes = Vec::new();
    ciborium::into_writer(state, &mut bytes)?;
    check(state, &bytes).map(|()| bytes.into())
}

/// Fails unless `item` decodes to a value like `original`.
fn check<T: Serialize + DeserializeOwned>(original: &T, item: &[u8]) -> Result<(), BoxError> {
    let decoded: T = ciborium::from_reader(item)?;
    // CBOR has one `null` for `None`, `Some(None)` and `Some(())`, which postcard tells apart. Its bytes
    // are summed, so that the order of a hash map does not count.
    let sum = |bytes: Vec<u8>| bytes.into_iter().map(u64::from).sum::<u64>();
    let outline = |value: &T| postcard::to_stdvec(value).ok().map(sum);
    if item.contains(&NULL) && outline(original) != outline(&decoded) {
        return Err("`Some(None)` and `Some(())` would be read as `None`: use an enum".into());
    }
    Ok(())
}

/// Encodes a value with the entries of each map in order, so that a hash map's order does not show.
pub(super) fn encode_canonically(value: &impl Serialize) -> Result<Bytes, BoxError> {
    fn sort(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(sort),
            Value::Tag(_, inner) => sort(inner),
            Value::Map(entries) => {
                entries.iter_mut().flat_map(|(key, value)| [key, value]).for_each(sort);
                entries.sort_by_cached_key(|(key, _)| encode(key).ok());
            }
            _ => {}
        }
    }
    let mut value = Value::serialized(value)?;
    sort(&mut value);
    Ok(encode(&value)?.into())
}
