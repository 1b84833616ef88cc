//! `POST /batch`: many operations in one request.

use axum::Json;
use axum::extract::{Request, State};
use raftstore_api::data::{
    Base64, BatchOperation, BatchParameters, BatchRequest, BatchResult, BatchResults, Verb,
};
use raftstore_api::limits::{MAX_CHECKED_RANGES, MAX_ITEMS, MAX_KEY_BYTES, MAX_VALUE_BYTES};
use raftstore_api::users::Permission;
use raftstore_api::{ErrorBody, ErrorKind};

use super::outcome::{Success, into_success};
use super::request::{DataRequest, DataRoute, check_length, check_name, check_ttl};
use crate::http::{ApiError, App};
use crate::service::keys::{BatchError, RouteError};
use crate::state::kv::{Condition, MAX_RANGE_KEYS, Operation, Outcome, Span, Version};

/// Read, check and change many keys
#[utoipa::path(
    post,
    path = "/v1/volumes/{vol}/batch",
    operation_id = "batch",
    params(BatchParameters),
    request_body = BatchRequest,
    responses((status = 200, description = "What came of each operation", body = BatchResults)),
)]
pub(super) async fn batch(
    State(app): App,
    request: Request,
) -> Result<Json<BatchResults>, ApiError> {
    let mut request = DataRequest::read(&app, request, DataRoute::Batch).await?;
    let BatchParameters { unique_key } = request.parameters.parse()?;
    request.options.idempotency.iter_mut().for_each(|key| key.is_unique = unique_key == Some(true));
    let BatchRequest { atomic, ops } = request.json()?;
    if ops.len() > MAX_ITEMS as usize {
        let message = format!("the batch is over the limit of {MAX_ITEMS} operations");
        return Err(ApiError::new(ErrorKind::TooLarge, message));
    }
    if ops.iter().filter(|op| op.prefix.is_some()).count() > MAX_CHECKED_RANGES {
        let message = format!("the batch is over the limit of {MAX_CHECKED_RANGES} prefixes");
        return Err(ApiError::new(ErrorKind::TooLarge, message));
    }
    let operations =
        ops.iter().enumerate().map(|(at, op)| operation(op).map_err(|it| at_operation(at, it)));
    let operations: Vec<_> = operations.collect::<Result<_, _>>()?;
    if operations.iter().all(Operation::is_read) {
        request.needs = Permission::Read;
    }
    let results = request.call().await?.batch(&operations, atomic).await?;
    Ok(Json(BatchResults { results: results.into_iter().map(result).collect() }))
}

/// Prefixes an error with the index of the operation that caused it.
fn at_operation(place: usize, error: ApiError) -> ApiError {
    error.about(format_args!("ops[{place}]"))
}

/// Decodes one operation, and refuses any field that its verb does not take.
fn operation(op: &BatchOperation) -> Result<Operation<'_>, ApiError> {
    let (is_range, is_lock) = (op.op == Verb::DeleteRange, op.op == Verb::CheckLock);
    let is_prefix = op.op == Verb::Check && op.prefix.is_some();
    let has_key = !(is_range || is_lock || is_prefix);
    let fields = [
        ("key", op.key.is_some(), has_key),
        ("value", op.value.is_some(), op.op == Verb::Put),
        ("start", op.start.is_some(), is_range),
        ("end", op.end.is_some(), is_range),
        ("prefix", op.prefix.is_some(), is_prefix),
        ("name", op.name.is_some(), is_lock),
        ("token", op.token.is_some(), is_lock),
        ("by", op.by.is_some(), op.op == Verb::Increment),
        ("ttl_ms", op.ttl_ms.is_some(), matches!(op.op, Verb::Put | Verb::Touch)),
        ("if_version", op.if_version.is_some(), has_key),
        ("if_absent", op.if_absent == Some(true), has_key || is_prefix),
    ];
    if let Some((name, ..)) = fields.iter().find(|(_, is_given, fits)| *is_given && !fits) {
        return Err(ApiError::bad_request(format!("this operation takes no {name}")));
    }
    Ok(match op.op {
        Verb::Get => Operation::Get(key(op)?, condition(op)?),
        Verb::Put => Operation::put(key(op)?, condition(op)?, value(op)?, check_ttl(op.ttl_ms)?),
        Verb::Touch => {
            let ttl =
                check_ttl(op.ttl_ms)?.ok_or_else(|| ApiError::bad_request("it needs ttl_ms"))?;
            Operation::Touch(key(op)?, condition(op)?, ttl)
        }
        Verb::Delete => Operation::Delete(key(op)?, condition(op)?),
        Verb::DeleteRange => Operation::DeleteRange(span(op)?),
        Verb::Check => check(op)?,
        Verb::CheckLock => {
            let missing = || ApiError::bad_request("it needs a name and a token");
            let (name, token) = op.name.as_deref().zip(op.token).ok_or_else(missing)?;
            check_name("name", name)?;
            Operation::CheckLock(name, Version(token))
        }
        Verb::Increment => Operation::Increment(key(op)?, condition(op)?, op.by.unwrap_or(1)),
    })
}

/// Decodes a `Check`. One with no condition could never fail, so it is refused.
fn check(op: &BatchOperation) -> Result<Operation<'_>, ApiError> {
    if let Some(prefix) = &op.prefix {
        check_length("prefix", prefix.len(), MAX_KEY_BYTES)?;
        return Ok(Operation::CheckEmpty(Span::of_prefix(prefix)));
    }
    match condition(op)? {
        Condition::Always => {
            Err(ApiError::bad_request("it needs if_version, if_absent or a prefix"))
        }
        condition => Ok(Operation::Check(key(op)?, condition)),
    }
}

fn key(op: &BatchOperation) -> Result<&str, ApiError> {
    let key = op.key.as_deref().ok_or_else(|| ApiError::bad_request("it needs a key"))?;
    check_name("key", key).map(|()| key)
}

fn value(op: &BatchOperation) -> Result<&[u8], ApiError> {
    let value = op.value.as_ref().ok_or_else(|| ApiError::bad_request("it needs a value"))?;
    check_length("value", value.0.len(), MAX_VALUE_BYTES).map(|()| &value.0[..])
}

fn condition(op: &BatchOperation) -> Result<Condition, ApiError> {
    match (op.if_version, op.if_absent.unwrap_or_default()) {
        (None, false) => Ok(Condition::Always),
        (None, true) => Ok(Condition::Absent),
        (Some(version), false) => Ok(Condition::At(Version(version))),
        (Some(_), true) => Err(ApiError::bad_request("give if_version or if_absent, not both")),
    }
}

/// Decodes the range of a `DeleteRange`. It must name a start or an end, so that a forgotten field
/// cannot delete the whole volume.
fn span(op: &BatchOperation) -> Result<Span, ApiError> {
    let (start, end) = (op.start.as_deref(), op.end.as_deref());
    if start.or(end).is_none() {
        return Err(ApiError::bad_request("it needs a start or an end: \"start\": \"\" is all"));
    }
    check_length("start", start.map_or(0, str::len), MAX_KEY_BYTES)?;
    check_length("end", end.map_or(0, str::len), MAX_KEY_BYTES)?;
    Ok(Span::new(start, end))
}

fn result(outcome: Result<Outcome, RouteError>) -> BatchResult {
    match outcome.map_err(ApiError::from).and_then(into_success) {
        Ok(Success { version, value, ttl_ms, deleted }) => {
            let (value, version) = (value.map(Base64), version.map(|version| version.0));
            BatchResult { status: 200, value, version, ttl_ms, deleted, ..Default::default() }
        }
        Err(ApiError(ErrorBody { error, message, .. })) => {
            let (status, error, message) = (error.status().as_u16(), Some(error), Some(message));
            BatchResult { status, error, message, ..Default::default() }
        }
    }
}

impl From<BatchError> for ApiError {
    fn from(error: BatchError) -> Self {
        match error {
            BatchError::Scattered(_) | BatchError::TooManyRanges | BatchError::TooWide => {
                Self::new(ErrorKind::TooLarge, error)
            }
            BatchError::Route(error) => error.into(),
            // If the outcome that aborted the batch is no error, it is a range that was cut short.
            BatchError::Aborted(place, outcome) => {
                let too_long = format!(
                    "an atomic batch's ranges may hold {MAX_RANGE_KEYS} keys of a partition"
                );
                at_operation(
                    place,
                    into_success(outcome).err().unwrap_or(Self::new(ErrorKind::TooLarge, too_long)),
                )
            }
        }
    }
}
