//! The requests and replies of the data routes, which are under `/v1/volumes/{vol}`.
#![allow(missing_docs, reason = "a field is documented where its name does not say what it holds")]

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{Error, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::{IntoParams, ToSchema};

use crate::ErrorKind;
use crate::limits::{MAX_ITEMS, MAX_SEQUENCE_COUNT, MAX_TIMEOUT_MS};
use crate::parameters::{choice, optional};

/// The parameters that every data route takes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct CommonParameters {
    /// The request is answered within this time
    #[serde(default, deserialize_with = "optional::<_, _, 1, MAX_TIMEOUT_MS>")]
    #[param(default = 5000, minimum = 1, maximum = 600_000)]
    pub timeout_ms: Option<u64>,
    /// `stale` reads this node's replica, which may be behind. Writes are always linearizable
    #[param(inline)]
    pub consistency: Option<Consistency>,
}

choice! {
    Consistency {
        Linearizable = "linearizable",
        Stale = "stale",
    }
}

/// A value, in standard base64
#[derive(Clone, Debug, PartialEq, ToSchema)]
#[schema(value_type = String, format = Byte)]
pub struct Base64(pub Vec<u8>);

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

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ScanRequest {
    /// Only keys that start so
    pub prefix: Option<String>,
    /// Only this key and later ones
    pub start: Option<String>,
    /// Only keys before this one
    pub end: Option<String>,
    /// 1000 by default
    #[serde(default, deserialize_with = "optional::<_, _, 1, { MAX_ITEMS as u64 }>")]
    #[param(minimum = 1, maximum = 10000)]
    pub limit: Option<u32>,
    /// From the last key to the first
    pub reverse: Option<bool>,
    /// With false, values are left out
    pub values: Option<bool>,
    /// That of the page before
    pub cursor: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ScanPage {
    pub items: Vec<ScanItem>,
    /// Gives the next page. Only null ends the scan
    pub cursor: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ScanItem {
    pub key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<Base64>,
    pub version: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BatchRequest {
    /// All or nothing, at one instant
    #[serde(default)]
    pub atomic: bool,
    #[serde(deserialize_with = "one_past_the_limit_at_most")]
    #[schema(max_items = 10000)]
    pub ops: Vec<BatchOperation>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    #[default]
    Get,
    Put,
    Delete,
    DeleteRange,
    Check,
    CheckLock,
    Increment,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BatchOperation {
    #[schema(inline)]
    pub op: Verb,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<Base64>,
    /// The first key of a `delete_range`
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<String>,
    /// The key that a `delete_range` ends before
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<String>,
    /// For a `check`: no key may start so
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefix: Option<String>,
    /// The lock of a `check_lock`
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The token that must hold that lock
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<u64>,
    /// What an `increment` adds, 1 by default
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<i64>,
    /// The key must have this version
    #[serde(skip_serializing_if = "Option::is_none")]
    pub if_version: Option<u64>,
    /// The key must not exist
    #[serde(skip_serializing_if = "Option::is_none")]
    pub if_absent: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BatchResults {
    /// One for each operation, in their order
    pub results: Vec<BatchResult>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct BatchResult {
    /// What the operation alone would have got
    pub status: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<Base64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<u64>,
    /// How many keys a `delete_range` deleted
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deleted: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LockRequest {
    /// Who asks. The same owner renews the lock
    #[schema(min_length = 1, max_length = 256)]
    pub owner: String,
    /// How long the lease lasts from now
    #[schema(minimum = 100, maximum = 86_400_000)]
    pub ttl_ms: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ReleaseRequest {
    pub owner: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Lock {
    /// Grows with each new holder, and stays across a renewal
    pub token: u64,
    pub owner: String,
    /// What is left of the lease
    pub ttl_ms: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct SequenceRequest {
    /// 1 by default
    #[serde(default, deserialize_with = "optional::<_, _, 1, { MAX_SEQUENCE_COUNT as u64 }>")]
    #[param(minimum = 1, maximum = 1_000_000)]
    pub count: Option<u32>,
}

/// The ids from `first` up to, and not including, `first + count`
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Ids {
    pub first: u64,
    pub count: u32,
}

/// A parsed operation is many times the size of its text, so the surplus is skipped.
fn one_past_the_limit_at_most<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Vec<BatchOperation>, D::Error> {
    struct Operations;

    impl<'de> Visitor<'de> for Operations {
        type Value = Vec<BatchOperation>;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("a list of operations")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
            let mut operations = Vec::new();
            while let Some(operation) = list.next_element()? {
                operations.push(operation);
                if operations.len() > MAX_ITEMS as usize {
                    while list.next_element::<IgnoredAny>()?.is_some() {}
                    break;
                }
            }
            Ok(operations)
        }
    }

    input.deserialize_seq(Operations)
}
