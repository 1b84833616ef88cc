//! `PUT`, `GET` and `DELETE` of one key.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::{IntoResponse, Response};
use utoipa::IntoParams;

use super::outcome::{Success, judge};
use super::request::{DataRequest, Reading, Route, Timed, Writing, single_header};
use crate::http::ApiError;
use crate::http::error::ErrorBody;
use crate::kv::{Condition, Operation, Version};
use crate::node::Node;

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "it only describes the parameters")]
struct Conditions {
    /// The key must have this version, in quotes as its `ETag` was, or with `*` any
    #[param(rename = "If-Match")]
    if_match: Option<String>,
    /// With `*`, the key must not exist
    #[param(rename = "If-None-Match")]
    if_none_match: Option<String>,
}

/// Read a key
#[utoipa::path(
    get,
    path = "/v1/volumes/{vol}/keys/{*key}",
    operation_id = "getKey",
    tag = "data",
    params(("vol" = String, Path), ("key" = String, Path), Timed, Reading),
    responses(
        (status = 200, description = "The value", content_type = "application/octet-stream",
            headers(("ETag" = String, description = "The key's version, in quotes"))),
        (status = "default", description = "An error", body = ErrorBody),
    ),
)]
pub(super) async fn get(
    State(node): State<Arc<Node>>,
    request: Request,
) -> Result<Response, ApiError> {
    let request = DataRequest::read(request, Route::Get).await?;
    let condition = if_match(&request.headers)?.unwrap_or(Condition::Always);
    carry_out(&node, &request, Operation::Get(request.name()?, condition)).await
}

/// Write a key
#[utoipa::path(
    put,
    path = "/v1/volumes/{vol}/keys/{*key}",
    operation_id = "putKey",
    tag = "data",
    params(("vol" = String, Path), ("key" = String, Path), Conditions, Timed, Writing),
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
    let put = Operation::Put(request.name()?, condition(&request.headers)?, request.body.bytes());
    carry_out(&node, &request, put).await
}

/// Delete a key
#[utoipa::path(
    delete,
    path = "/v1/volumes/{vol}/keys/{*key}",
    operation_id = "deleteKey",
    tag = "data",
    params(("vol" = String, Path), ("key" = String, Path), Conditions, Timed, Writing),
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
    let delete = Operation::Delete(request.name()?, condition(&request.headers)?);
    carry_out(&node, &request, delete).await
}

async fn carry_out(
    node: &Node,
    request: &DataRequest,
    operation: Operation<'_>,
) -> Result<Response, ApiError> {
    let Success { version, value, .. } =
        judge(request.call(node).await?.operate(operation).await?)?;
    let mut response = value.map_or_else(Response::default, IntoResponse::into_response);
    if let Some(version) = version {
        let tag = HeaderValue::try_from(format!("\"{version}\"")).expect("it is digits in quotes");
        response.headers_mut().insert(header::ETAG, tag);
    }
    Ok(response)
}

/// A header that is not understood is refused, since its sender relies on it.
fn condition(headers: &HeaderMap) -> Result<Condition, ApiError> {
    match (if_match(headers)?, single_header(headers, "if-none-match")?) {
        (condition, None) => Ok(condition.unwrap_or(Condition::Always)),
        (None, Some(b"*")) => Ok(Condition::Absent),
        (None, Some(_)) => Err(ApiError::bad_request("If-None-Match must be *")),
        (Some(_), Some(_)) => {
            Err(ApiError::bad_request("give If-Match or If-None-Match, not both"))
        }
    }
}

fn if_match(headers: &HeaderMap) -> Result<Option<Condition>, ApiError> {
    let parse = |tag: &[u8]| match str::from_utf8(tag).ok()? {
        "*" => Some(Condition::Present),
        tag => {
            let unquoted = tag.strip_prefix('"').and_then(|tag| tag.strip_suffix('"'));
            unquoted.unwrap_or(tag).parse().ok().map(Version).map(Condition::At)
        }
    };
    let refuse = || ApiError::bad_request("If-Match must be * or one version, such as \"7\"");
    single_header(headers, "if-match")?.map(|tag| parse(tag).ok_or_else(refuse)).transpose()
}
