//! The routes that list, show, take, renew and release locks. A lock has a lease and a fencing token.

use axum::Json;
use axum::extract::{Request, State};
use raftstore_api::ErrorKind;
use raftstore_api::data::{
    ListLocks, Lock, LockPage, LockRequest, NamedLock, ReleaseRequest, ScanRequest,
};
use raftstore_api::limits::{LEASE_MS, MAX_OWNER_BYTES, MAX_WAIT_MS};
use raftstore_api::users::Permission;

use super::outcome::exhausted;
use super::request::{DataRequest, DataRoute, check_time};
use super::scan::read_page;
use crate::http::{ApiError, App};
use crate::service::keys::{RouteError, Wait};
use crate::state::kv::{Action, Holder, Item, Listing, Reply, Version};

fn show_holder(Holder { owner, token, left }: Holder) -> Json<Lock> {
    Json(Lock { token: token.0, owner, ttl_ms: left.as_millis() as u64 })
}

/// List the locks that are held, a page at a time
#[utoipa::path(
    get,
    path = "/v1/volumes/{vol}/locks",
    operation_id = "listLocks",
    params(ListLocks),
    responses((status = 200, description = "A page", body = LockPage)),
)]
pub(super) async fn list(State(app): App, request: Request) -> Result<Json<LockPage>, ApiError> {
    let request = DataRequest::read(&app, request, DataRoute::Scan).await?;
    let ListLocks { prefix, limit, cursor } = request.parameters.parse()?;
    let asked = ScanRequest { prefix, limit, cursor, ..ScanRequest::default() };
    let (items, cursor) = read_page(&request, &asked, Listing::Locks).await?;
    let show = |Item { key, version, value, left }| NamedLock {
        name: key,
        token: version.0,
        owner: String::from_utf8_lossy(&value).into(),
        ttl_ms: left.unwrap_or_default().as_millis() as u64,
    };
    Ok(Json(LockPage { items: items.into_iter().map(show).collect(), cursor }))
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
    let mut request = DataRequest::read(&app, request, DataRoute::Lock).await?;
    let LockRequest { owner, ttl_ms, wait_ms, token } = request.json()?;
    let lease = check_time("ttl_ms", ttl_ms, LEASE_MS)?;
    let time = check_time("wait_ms", wait_ms.unwrap_or(0), 0..=MAX_WAIT_MS)?;
    let pass = (!time.is_zero()).then(|| request.linger());
    let (name, owner) = (request.name()?, check_owner(&owner)?);
    let call = request.call().await?;
    let reply = match (pass, token.map(Version)) {
        (None, None) => call.act(name, Action::Acquire { name, owner, lease }).await?,
        (None, Some(token)) => call.act(name, Action::Renew { name, owner, lease, token }).await?,
        (Some(pass), None) => {
            let is_allowed = &|| pass.allows(&app.node.metadata, Permission::Write);
            app.keys.wait_for_lock(call, Wait { name, owner, lease, time, is_allowed }).await?
        }
        (Some(_), Some(_)) => return Err(ApiError::bad_request("give wait_ms or token, not both")),
    };
    match reply {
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
    let ReleaseRequest { owner, token } = request.parameters.parse()?;
    let (name, owner) = (request.name()?, check_owner(&owner)?);
    let action = match token.map(Version) {
        Some(token) => Action::ReleaseToken { name, owner, token },
        None => Action::Release { name, owner },
    };
    match request.call().await?.act(name, action).await? {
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
        Reply::Held(Holder { owner, left, .. })
        | Reply::Queued(Some(Holder { owner, left, .. })) => ApiError::lock_held(owner, left),
        Reply::Queued(None) => ApiError::new(
            ErrorKind::LockHeld,
            "the lock is about to go to a request that has waited for it",
        ),
        Reply::WrongToken => {
            ApiError::new(ErrorKind::PreconditionFailed, "the lock is not held with this token")
        }
        Reply::NotHeld => not_held(),
        Reply::Exhausted => exhausted(),
        _ => RouteError::OutcomeUnknown.into(),
    }
}
