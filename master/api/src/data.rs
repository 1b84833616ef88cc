//! The requests and replies of the data routes, which are under `/v1/volumes/{vol}`.
#![allow(missing_docs, reason = "a field is documented where its name does not say what it holds")]

mod coordination;

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{Error, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::{IntoParams, ToSchema};

use crate::limits::{MAX_ITEMS, MAX_TIMEOUT_MS};
use crate::parameters::{choice, optional};
use crate::volumes::Layout;
use crate::{Address, ErrorKind, VolumeName};
pub use coordination::*;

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
    /// The time until the key expires, if it does
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_ms: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PutParameters {
    /// The key is deleted after this time. Without it, the key never expires
    #[param(minimum = 100)]
    pub ttl_ms: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct WatchRequest {
    /// Only keys that start so
    pub prefix: Option<String>,
    /// Only this key and later ones
    pub start: Option<String>,
    /// Only keys before this one
    pub end: Option<String>,
    /// First send the keys that exist, as puts. It has no effect with a cursor
    pub initial: Option<bool>,
    /// The `id` of an event. The changes after it are sent
    pub cursor: Option<String>,
}

/// The data of a watch's event `put` or `delete`
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct KeyEvent {
    pub key: String,
    /// Only a put has one
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<Base64>,
    pub version: u64,
}

/// A volume, as its users may see it
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct VolumeSummary {
    pub name: VolumeName,
    /// The same on every node of the cluster, and different in any other cluster
    pub cluster: String,
    pub capacity_bytes: u64,
    pub used_bytes: Option<u64>,
    pub layout: Layout,
    /// The partitions, in order
    pub routes: Vec<Route>,
    pub nodes: Vec<Address>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Route {
    pub partition: u64,
    /// The partition's first key, or in a hash volume its first hash as 16 hex digits. The first partition's is empty
    pub start: String,
    pub leader: Option<Address>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct BatchParameters {
    /// The `Idempotency-Key` is random, and so need not be checked for reuse. That saves a write
    pub unique_key: Option<bool>,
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
    Touch,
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
    /// For a `put` or a `touch`: the key is deleted after this time
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_ms: Option<u64>,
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
    /// The time until the key of a `get` expires, if it does
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_ms: Option<u64>,
    /// How many keys a `delete_range` deleted
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deleted: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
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
