//! What the JSON bodies of the data routes have in common.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::ToSchema;

use crate::http::ApiError;

/// The parser's complaint can quote the body.
const MAX_COMPLAINT_BYTES: usize = 300;

/// A value, in standard base64.
#[derive(ToSchema)]
#[schema(value_type = String, format = Byte)]
pub(super) struct Base64(pub(super) Vec<u8>);

impl Serialize for Base64 {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Base64 {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let value = BASE64_STANDARD.decode(String::deserialize(input)?);
        value.map(Self).map_err(|_| D::Error::custom("a value is not standard base64"))
    }
}

/// It asks for no `Content-Type`, so that `curl -d` will do.
pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    serde_json::from_slice(body).map_err(|error| {
        let mut complaint = error.to_string();
        complaint.truncate(complaint.floor_char_boundary(MAX_COMPLAINT_BYTES));
        ApiError::bad_request(format!("the body is not the JSON expected: {complaint}"))
    })
}
