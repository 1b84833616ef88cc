//! `PUT`, `GET` and `DELETE` of one key.

use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use raftstore_api::data::PutParameters;

use super::conditions::{self, IfNoneMatch};
use super::outcome::{Success, into_success};
use super::request::{DataRequest, DataRoute, check_ttl};
use crate::http::{ApiError, App};
use crate::state::kv::Operation;

/// Read a key
#[utoipa::path(
    get,
    path = "/v1/volumes/{vol}/keys/{*key}",
    operation_id = "getKey",
    params(
        ("key" = String, Path),
        ("If-Match" = Option<String>, Header, description = "The key must have this version, in quotes as its `ETag` was, or with `*` any"),
        ("If-None-Match" = Option<String>, Header, description = "If the key has one of these versions, or with `*` any, the answer is 304 with no value"),
    ),
    responses(
        (status = 200, description = "The value", content_type = "application/octet-stream",
            headers(("ETag" = String, description = "The key's version, in quotes"),
                ("Expires-In-Ms" = Option<u64>, description = "The time until the key expires, if it does"))),
        (status = 304, description = "The key has a version that If-None-Match names"),
    ),
)]
pub(super) async fn get(State(app): App, request: Request) -> Result<Response, ApiError> {
    let request = DataRequest::read(&app, request, DataRoute::Get).await?;
    let (condition, unwanted) =
        (conditions::of_read(&request.headers)?, IfNoneMatch::of(&request.headers)?);
    let found = carry_out(&request, Operation::Get(request.name()?, condition)).await?;
    if found.version.is_some_and(|version| unwanted.includes(version)) {
        return Ok(
            (StatusCode::NOT_MODIFIED, answer(Success { value: None, ..found })).into_response()
        );
    }
    Ok(answer(found))
}

/// Write a key
#[utoipa::path(
    put,
    path = "/v1/volumes/{vol}/keys/{*key}",
    operation_id = "putKey",
    params(
        ("key" = String, Path),
        ("If-Match" = Option<String>, Header, description = "The key must have this version, in quotes as its `ETag` was, or with `*` any"),
        ("If-None-Match" = Option<String>, Header, description = "With `*`, the key must not exist"),
        PutParameters,
    ),
    request_body(description = "The value, of up to 4 MiB", content(("application/octet-stream"))),
    responses(
        (status = 200, description = "A quorum has the value on disk",
            headers(("ETag" = String, description = "The key's new version, in quotes"))),
    ),
)]
pub(super) async fn put(State(app): App, request: Request) -> Result<Response, ApiError> {
    let request = DataRequest::read(&app, request, DataRoute::Put).await?;
    let PutParameters { ttl_ms } = request.parameters.parse()?;
    let (key, condition) = (request.name()?, conditions::of_write(&request.headers)?);
    let put = Operation::put(key, condition, request.body.bytes(), check_ttl(ttl_ms)?);
    carry_out(&request, put).await.map(answer)
}

/// Delete a key
#[utoipa::path(
    delete,
    path = "/v1/volumes/{vol}/keys/{*key}",
    operation_id = "deleteKey",
    params(
        ("key" = String, Path),
        ("If-Match" = Option<String>, Header, description = "The key must have this version, in quotes as its `ETag` was, or with `*` any"),
        ("If-None-Match" = Option<String>, Header, description = "With `*`, the key must not exist"),
    ),
    responses((status = 200, description = "The key existed, and is deleted")),
)]
pub(super) async fn delete(State(app): App, request: Request) -> Result<Response, ApiError> {
    let request = DataRequest::read(&app, request, DataRoute::Delete).await?;
    let delete = Operation::Delete(request.name()?, conditions::of_write(&request.headers)?);
    carry_out(&request, delete).await.map(answer)
}

async fn carry_out(
    request: &DataRequest<'_>,
    operation: Operation<'_>,
) -> Result<Success, ApiError> {
    into_success(request.call().await?.operate(operation).await?)
}

/// Builds a response with the value, if any, as its body and the version as its `ETag`.
fn answer(Success { version, value, ttl_ms, .. }: Success) -> Response {
    let mut response = value.map_or_else(Response::default, IntoResponse::into_response);
    if let Some(version) = version {
        let tag = HeaderValue::try_from(format!("\"{version}\"")).expect("it is digits in quotes");
        response.headers_mut().insert(header::ETAG, tag);
    }
    if let Some(ttl_ms) = ttl_ms {
        response.headers_mut().insert("expires-in-ms", ttl_ms.into());
    }
    response
}
