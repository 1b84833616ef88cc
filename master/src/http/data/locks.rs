//! Locks with leases and fencing tokens.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Request, State};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::json;
use super::outcome::exhausted;
use super::request::{CommonHeaders, CommonParameters, DataRequest, Route};
use crate::http::error::ErrorBody;
use crate::http::parameters::BadParameter;
use crate::http::{ApiError, Kind};
use crate::kv::{Action, Holder, MAX_OWNER_BYTES, Reply};
use crate::node::Node;
use crate::router::RouteError;

const LEASE_MS: RangeInclusive<u64> = 100..=86_400_000;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct LockRequest {
    /// Who asks. The same owner renews the lock
    #[schema(min_length = 1, max_length = 256)]
    owner: String,
    /// How long the lease lasts from now
    #[schema(minimum = 100, maximum = 86_400_000)]
    ttl_ms: u64,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Lock {
    /// Grows with each new holder, and stays across a renewal
    token: u64,
    owner: String,
    /// What is left of the lease
    ttl_ms: u64,
}

impl From<Holder> for Lock {
    fn from(Holder { owner, token, left }: Holder) -> Self {
        Self { token: token.0, owner, ttl_ms: left.as_millis() as u64 }
    }
}

/// Show who holds a lock
#[utoipa::path(
    get,
    path = "/v1/volumes/{vol}/locks/{*name}",
    operation_id = "showLock",
    tag = "data",
    params(("vol" = String, Path), ("name" = String, Path), CommonParameters, CommonHeaders),
    responses(
        (status = 200, description = "The lock is held", body = Lock),
        (status = "default", description = "An error; 404 if nobody holds it", body = ErrorBody),
    ),
)]
pub(super) async fn show(
    State(node): State<Arc<Node>>,
    request: Request,
) -> Result<Json<Lock>, ApiError> {
    let request = DataRequest::read(request, Route::Lock).await?;
    let name = request.name()?;
    match request.call(&node).await?.show_lock(name).await? {
        Reply::Held(holder) => Ok(Json(holder.into())),
        Reply::NotHeld => Err(not_held()),
        _ => Err(RouteError::Unreadable.into()),
    }
}

/// Take or renew a lock
#[utoipa::path(
    post,
    path = "/v1/volumes/{vol}/locks/{*name}",
    operation_id = "acquireLock",
    tag = "data",
    params(("vol" = String, Path), ("name" = String, Path), CommonParameters, CommonHeaders),
    request_body = LockRequest,
    responses(
        (status = 200, description = "The owner holds the lock", body = Lock),
        (status = "default", description = "An error; 409 names the holder", body = ErrorBody),
    ),
)]
pub(super) async fn acquire(
    State(node): State<Arc<Node>>,
    request: Request,
) -> Result<Json<Lock>, ApiError> {
    let request = DataRequest::read(request, Route::Lock).await?;
    let LockRequest { owner, ttl_ms } = json::parse(request.body.bytes())?;
    if !LEASE_MS.contains(&ttl_ms) {
        let (least, most) = LEASE_MS.into_inner();
        return Err(ApiError::bad_request(format!("ttl_ms must be from {least} to {most}")));
    }
    let (name, owner) = (request.name()?, check_owner(&owner)?);
    let action = Action::Acquire { name, owner, lease: Duration::from_millis(ttl_ms) };
    match request.call(&node).await?.act(name, action).await? {
        Reply::Held(holder) if holder.owner == owner => Ok(Json(holder.into())),
        reply => Err(refusal(reply)),
    }
}

/// Release a lock
#[utoipa::path(
    delete,
    path = "/v1/volumes/{vol}/locks/{*name}",
    operation_id = "releaseLock",
    tag = "data",
    params(("vol" = String, Path), ("name" = String, Path), ("owner" = String, Query), CommonParameters, CommonHeaders),
    responses(
        (status = 200, description = "The owner held the lock, and it is free"),
        (status = "default", description = "An error; 409 names the holder", body = ErrorBody),
    ),
)]
pub(super) async fn release(
    State(node): State<Arc<Node>>,
    request: Request,
) -> Result<(), ApiError> {
    let request = DataRequest::read(request, Route::Lock).await?;
    let owner = request.parameters.text("owner").ok_or_else(|| BadParameter::missing("owner"))?;
    let (name, owner) = (request.name()?, check_owner(owner)?);
    match request.call(&node).await?.act(name, Action::Release { name, owner }).await? {
        Reply::Done => Ok(()),
        reply => Err(refusal(reply)),
    }
}

fn check_owner(owner: &str) -> Result<&str, ApiError> {
    if (1..=MAX_OWNER_BYTES).contains(&owner.len()) {
        return Ok(owner);
    }
    Err(ApiError::bad_request(format!("the owner must have 1 to {MAX_OWNER_BYTES} bytes")))
}

fn not_held() -> ApiError {
    ApiError::new(Kind::NoKey, "nobody holds the lock")
}

fn refusal(reply: Reply) -> ApiError {
    match reply {
        Reply::Held(Holder { owner, left, .. }) => ApiError::lock_held(owner, left),
        Reply::NotHeld => not_held(),
        Reply::Exhausted => exhausted(),
        _ => RouteError::OutcomeUnknown.into(),
    }
}
