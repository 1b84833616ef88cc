//! The requests and replies of the routes for locks and sequences.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::limits::{MAX_ITEMS, MAX_SEQUENCE_COUNT};
use crate::parameters::optional;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LockRequest {
    /// Who asks. The same owner renews the lock
    #[schema(min_length = 1, max_length = 256)]
    pub owner: String,
    /// How long the lease lasts from now
    #[schema(minimum = 100, maximum = 86_400_000)]
    pub ttl_ms: u64,
    /// How long to wait for the lock, on top of `timeout_ms`. Waiters get it in turn
    #[schema(maximum = 86_400_000)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait_ms: Option<u64>,
    /// Only renew the lock, and only if it is held with this token
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ReleaseRequest {
    pub owner: String,
    /// The lock must be held with this token
    pub token: Option<u64>,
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

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LastId {
    /// The last id that the sequence has given out
    pub last: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ListLocks {
    /// Only names that start so
    pub prefix: Option<String>,
    /// 1000 by default
    #[serde(default, deserialize_with = "optional::<_, _, 1, { MAX_ITEMS as u64 }>")]
    #[param(minimum = 1, maximum = 10000)]
    pub limit: Option<u32>,
    /// That of the page before
    pub cursor: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LockPage {
    pub items: Vec<NamedLock>,
    /// Gives the next page. Only null ends the list
    pub cursor: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NamedLock {
    pub name: String,
    pub token: u64,
    pub owner: String,
    /// What is left of the lease
    pub ttl_ms: u64,
}
