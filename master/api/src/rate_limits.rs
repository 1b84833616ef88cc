//! The admin routes that set and show rate limits.
#![allow(missing_docs, reason = "a field is documented where its name does not say what it holds")]

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::NoParameters;
use crate::parameters::{optional, within};
use crate::route::routes;

routes! {
    /// The name by which each route is limited
    NAMES: Read Get "/admin/getMasterApiList" as "adminGetMasterApiList", NoParameters => BTreeMap<String, String>;
    /// The rate limits
    LIST: Read Get "/admin/getApiQpsLimit" as "adminGetApiQpsLimit", NoParameters => BTreeMap<String, RateLimitInfo>;
    /// Limit how often each node serves a route
    SET: Change GetOrPost "/admin/setApiQpsLimit" as "adminSetApiQpsLimit", SetRateLimit => String;
    /// Lift a route's rate limit
    REMOVE: Change GetOrPost "/admin/rmApiQpsLimit" as "adminRemoveApiQpsLimit", WhichRoute => String;
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct WhichRoute {
    pub name: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct SetRateLimit {
    pub name: String,
    /// Requests a second. 0, the default, refuses all
    #[serde(default, deserialize_with = "optional::<_, _, 0, 10_000_000>")]
    pub limit: Option<u32>,
    /// How many seconds a request may wait for its turn
    #[serde(deserialize_with = "within::<_, _, 1, 60>")]
    pub timeout: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RateLimitInfo {
    pub api_name: String,
    pub query_path: String,
    pub limit: u32,
    pub limiter_timeout: u64,
}
