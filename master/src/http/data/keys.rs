//! `PUT`, `GET` and `DELETE` of one key.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};

use super::conditions::{self, ReadConditions, Unwanted, WriteConditions};
use super::outcome::{Success, judge};
use super::request::{CommonHeaders, CommonParameters, DataRequest, Route};
use crate::http::ApiError;
use crate::http::error::ErrorBody;
use crate::kv::Operation;
use crate::node::Node;

/// Read a key
#[utoipa::path(
    get,
    path = "/v1/volumes/{vol}/keys/{*key}",
    operation_id = "getKey",
    tag = "data",
    params(("vol" = String, Path), ("key" = String, Path), ReadConditions, CommonParameters, CommonHeaders),
    responses(
        (status = 200, description = "The value", content_type = "application/octet-stream",
            headers(("ETag" = String, description = "The key's version, in quotes"))),
        (status = 304, description = "The key has a version that If-None-Match names"),
        (status = "default", description = "An error", body = ErrorBody),
    ),
)]
pub(super) async fn get(
    State(node): State<Arc<Node>>,
    request: Request,
) -> Result<Response, ApiError> {
    let request = DataRequest::read(request, Route::Get).await?;
    let (condition, unwanted) =
        (conditions::of_read(&request.headers)?, Unwanted::of(&request.headers)?);
    let found = carry_out(&node, &request, Operation::Get(request.name()?, condition)).await?;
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
    tag = "data",
    params(("vol" = String, Path), ("key" = String, Path), WriteConditions, CommonParameters, CommonHeaders),
    request_body(description = "The value, of up to 4 MiB", content(("application/octet-stream"))),
    responses(
        (status = 200, description = "A quorum has the value on disk",
            headers(("ETag" = String, description = "The key's new version, in quotes"))),
        (status = "default", description = "An error", body = ErrorBody),
    ),
)]
pub(super) async fn put(
    State(node): State<Arc<Node>>,
    request: Request,
) -> Result<Response, ApiError> {
    let request = DataRequest::read(request, Route::Put).await?;
    let put = Operation::Put(
        request.name()?,
        conditions::of_write(&request.headers)?,
        request.body.bytes(),
    );
    carry_out(&node, &request, put).await.map(answer)
}

/// Delete a key
#[utoipa::path(
    delete,
    path = "/v1/volumes/{vol}/keys/{*key}",
    operation_id = "deleteKey",
    tag = "data",
    params(("vol" = String, Path), ("key" = String, Path), WriteConditions, CommonParameters, CommonHeaders),
    responses(
        (status = 200, description = "The key existed, and is deleted"),
        (status = "default", description = "An error", body = ErrorBody),
    ),
)]
pub(super) async fn delete(
    State(node): State<Arc<Node>>,
    request: Request,
) -> Result<Response, ApiError> {
    let request = DataRequest::read(request, Route::Delete).await?;
    let delete = Operation::Delete(request.name()?, conditions::of_write(&request.headers)?);
    carry_out(&node, &request, delete).await.map(answer)
}

async fn carry_out(
    node: &Node,
    request: &DataRequest,
    operation: Operation<'_>,
) -> Result<Success, ApiError> {
    judge(request.call(node).await?.operate(operation).await?)
}

fn answer(Success { version, value, .. }: Success) -> Response {
    let mut response = value.map_or_else(Response::default, IntoResponse::into_response);
    if let Some(version) = version {
        let tag = HeaderValue::try_from(format!("\"{version}\"")).expect("it is digits in quotes");
        response.headers_mut().insert(header::ETAG, tag);
    }
    response
}
