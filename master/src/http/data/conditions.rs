//! Decodes `If-Match` and `If-None-Match` on a request for one key. A key's `ETag` is its version.

use axum::http::header::{IF_MATCH, IF_NONE_MATCH};
use axum::http::{HeaderMap, HeaderValue};

use crate::http::ApiError;
use crate::state::kv::{Condition, Version};

/// The versions that a read's `If-None-Match` names. The reader has their values already, so it
/// gets a 304 if the key is at one of them.
pub(super) enum IfNoneMatch {
    All,
    These(Vec<Version>),
}

impl IfNoneMatch {
    pub(super) fn of(headers: &HeaderMap) -> Result<Self, ApiError> {
        // A proxy that compresses an answer marks its tag as weak, with `W/`.
        let parse = |tag: &str| version(tag.trim().trim_start_matches("W/"));
        let unwanted = match headers.get(IF_NONE_MATCH).map(HeaderValue::to_str) {
            None => Some(Self::These(Vec::new())),
            Some(Ok("*")) => Some(Self::All),
            Some(Ok(tags)) => tags.split(',').map(parse).collect::<Option<_>>().map(Self::These),
            Some(Err(_)) => None,
        };
        unwanted.ok_or_else(|| {
            ApiError::bad_request("If-None-Match must be * or versions, such as \"7\"")
        })
    }

    pub(super) fn includes(&self, version: Version) -> bool {
        match self {
            Self::All => true,
            Self::These(versions) => versions.contains(&version),
        }
    }
}

/// Decodes the condition of a read, which comes from `If-Match` alone.
pub(super) fn of_read(headers: &HeaderMap) -> Result<Condition, ApiError> {
    let condition = match headers.get(IF_MATCH).map(HeaderValue::to_str) {
        None => Some(Condition::Always),
        Some(Ok("*")) => Some(Condition::Present),
        Some(tag) => tag.ok().and_then(version).map(Condition::At),
    };
    condition
        .ok_or_else(|| ApiError::bad_request("If-Match must be * or one version, such as \"7\""))
}

/// Decodes the condition of a write: `If-Match`, or `If-None-Match: *` for a key that must not exist.
pub(super) fn of_write(headers: &HeaderMap) -> Result<Condition, ApiError> {
    match (of_read(headers)?, headers.get(IF_NONE_MATCH)) {
        (condition, None) => Ok(condition),
        (Condition::Always, Some(tag)) if tag == "*" => Ok(Condition::Absent),
        (Condition::Always, Some(_)) => Err(ApiError::bad_request("If-None-Match must be *")),
        _ => Err(ApiError::bad_request("give If-Match or If-None-Match, not both")),
    }
}

fn version(tag: &str) -> Option<Version> {
    let unquoted = tag.strip_prefix('"').and_then(|tag| tag.strip_suffix('"'));
    unquoted.unwrap_or(tag).parse().ok().map(Version)
}
