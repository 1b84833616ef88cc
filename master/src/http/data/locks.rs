//! The routes that show, take, renew and release locks. A lock has a lease and a fencing token.

use std::time::Duration;

use axum::Json;
use axum::extract::{Request, State};
use raftstore_api::ErrorKind;
use raftstore_api::data::{Lock, LockRequest, ReleaseRequest};
use raftstore_api::limits::{LEASE_MS, MAX_OWNER_BYTES};

use super::outcome::exhausted;
use super::request::{DataRequest, DataRoute};
use crate::http::{ApiError, App};
use crate::service::keys::RouteError;
use crate::state::kv::{Action, Holder, Reply};

fn show_holder(Holder { owner, token, left }: Holder) -> Json<Lock> {
    Json(Lock { token: token.0, owner, ttl_ms: left.as_millis() as u64 })
}

/// Show who holds a lock
#[utoipa::path(
    get,
    path = "/v1/volumes/{vol}/locks/{*name}",
    operation_id = "showLock",
    params(("name" = String, Path)),
    responses((status = 200, description = "The lock is held", body = Lock)),
)]
pub(super) async fn show(State(app): App, request: Request) -> Result<Json<Lock>, ApiError> {
    let request = DataRequest::read(&app, request, DataRoute::Lock).await?;
    let name = request.name()?;
    match request.call().await?.show_lock(name).await? {
        Reply::Held(holder) => Ok(show_holder(holder)),
        Reply::NotHeld => Err(not_held()),
        _ => Err(RouteError::Unreadable.into()),
    }
}

/// Take or renew a lock
#[utoipa::path(
    post,
    path = "/v1/volumes/{vol}/locks/{*name}",
    operation_id = "acquireLock",
    params(("name" = String, Path)),
    request_body = LockRequest,
    responses((status = 200, description = "The owner holds the lock", body = Lock)),
)]
pub(super) async fn acquire(State(app): App, request: Request) -> Result<Json<Lock>, ApiError> {
    let request = DataRequest::read(&app, request, DataRoute::Lock).await?;
    let LockRequest { owner, ttl_ms } = request.json()?;
    if !LEASE_MS.contains(&ttl_ms) {
        let (least, most) = LEASE_MS.into_inner();
        return Err(ApiError::bad_request(format!("ttl_ms must be from {least} to {most}")));
    }
    let (name, owner) = (request.name()?, check_owner(&owner)?);
    let action = Action::Acquire { name, owner, lease: Duration::from_millis(ttl_ms) };
    match request.call().await?.act(name, action).await? {
        Reply::Held(holder) if holder.owner == owner => Ok(show_holder(holder)),
        reply => Err(refusal(reply)),
    }
}

/// Release a lock
#[utoipa::path(
    delete,
    path = "/v1/volumes/{vol}/locks/{*name}",
    operation_id = "releaseLock",
    params(("name" = String, Path), ReleaseRequest),
    responses((status = 200, description = "The owner held the lock, and it is free")),
)]
pub(super) async fn release(State(app): App, request: Request) -> Result<(), ApiError> {
    let request = DataRequest::read(&app, request, DataRoute::Lock).await?;
    let ReleaseRequest { owner } = request.parameters.parse()?;
    let (name, owner) = (request.name()?, check_owner(&owner)?);
    match request.call().await?.act(name, Action::Release { name, owner }).await? {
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
    ApiError::new(ErrorKind::NoKey, "nobody holds the lock")
}

fn refusal(reply: Reply) -> ApiError {
    match reply {
        Reply::Held(Holder { owner, left, .. }) => ApiError::lock_held(owner, left),
        Reply::NotHeld => not_held(),
        Reply::Exhausted => exhausted(),
        _ => RouteError::OutcomeUnknown.into(),
    }
}
