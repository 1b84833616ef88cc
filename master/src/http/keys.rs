//! `PUT`, `GET` and `DELETE` of one key.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, Method, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use metrics::Histogram;
use raftstore::Bytes;

use super::parameters::{BadParameter, Parameters};
use super::{ApiError, Kind, body};
use crate::deadline::Deadline;
use crate::format;
use crate::kv::{Reply, Version};
use crate::metadata::VolumeName;
use crate::node::Node;
use crate::router::Operation;

const MAX_KEY_BYTES: usize = 4 << 10;
const MAX_VALUE_BYTES: usize = 4 << 20;
const DEFAULT_TIMEOUT_MS: u64 = 5_000;
const MAX_TIMEOUT_MS: u64 = 600_000;
/// A write that ignored one of these would break the promise that its sender relies on.
const UNSUPPORTED_HEADERS: [&str; 3] = ["If-Match", "If-None-Match", "Idempotency-Key"];

static LATENCY: LazyLock<[Histogram; 3]> = LazyLock::new(|| {
    ["get", "put", "delete"].map(
        |operation| metrics::histogram!("master_key_request_seconds", "operation" => operation),
    )
});

pub(super) fn routes() -> Router<Arc<Node>> {
    let refuse =
        |message: &'static str| any(async move || ApiError::new(Kind::BadRequest, message));
    Router::new()
        .route("/v1/volumes/{volume}/keys/{*key}", get(handle).put(handle).delete(handle))
        .route("/v1/volumes/{volume}/keys/", refuse("the key is empty"))
        .route("/v1/volumes/{volume}/keys", refuse("name a key: this release has no scans"))
}

async fn handle(
    State(node): State<Arc<Node>>,
    path: Result<Path<(String, String)>, PathRejection>,
    parameters: Parameters,
    request: Request,
) -> Result<Response, ApiError> {
    let started = Instant::now();
    let (request, body) = request.into_parts();
    let timeout = parameters.number("timeout_ms", 1..=MAX_TIMEOUT_MS);
    let timeout_ms = timeout.as_ref().ok().copied().flatten().unwrap_or(DEFAULT_TIMEOUT_MS);
    let deadline = Deadline::after(Duration::from_millis(timeout_ms));
    // The body comes first, so that no refusal cuts off a client that is still sending.
    let value =
        body::read(&request.headers, body, "value", MAX_VALUE_BYTES, &body::BUDGET, deadline)
            .await?;
    timeout?;

    let Path((volume, key)) =
        path.map_err(|_| ApiError::new(Kind::BadRequest, "the path is not UTF-8 once decoded"))?;
    let volume: VolumeName =
        volume.parse().map_err(|error| ApiError::new(Kind::BadRequest, error))?;
    check_key(&key)?;
    let [get, put, delete] = &*LATENCY;
    let (operation, latency) = match request.method {
        Method::PUT => (Operation::Put(value.bytes()), put),
        Method::DELETE => (Operation::Delete, delete),
        _ => (read_operation(&parameters)?, get),
    };
    if !request.method.is_safe() {
        check_unconditional(&request.headers)?;
    }
    let reply = node.execute(&volume, &key, operation, deadline).await;
    latency.record(started.elapsed());
    respond(&reply?, &request.method)
}

fn check_key(key: &str) -> Result<(), ApiError> {
    if key.len() > MAX_KEY_BYTES {
        return Err(ApiError::new(
            Kind::TooLarge,
            format!("the key is over the limit of {MAX_KEY_BYTES} bytes"),
        ));
    }
    if matches!(key, "." | "..") {
        return Err(ApiError::new(
            Kind::BadRequest,
            "`.` and `..` cannot be keys, since clients drop them from a path",
        ));
    }
    Ok(())
}

fn check_unconditional(headers: &HeaderMap) -> Result<(), ApiError> {
    match UNSUPPORTED_HEADERS.into_iter().find(|&name| headers.contains_key(name)) {
        Some(name) => {
            Err(ApiError::new(Kind::BadRequest, format!("this release does not support {name}")))
        }
        None => Ok(()),
    }
}

fn read_operation(parameters: &Parameters) -> Result<Operation<'static>, BadParameter> {
    match parameters.text("consistency") {
        None | Some("linearizable") => Ok(Operation::Get),
        Some("stale") => Ok(Operation::StaleGet),
        Some(_) => Err(BadParameter::new("consistency", "it must be linearizable or stale")),
    }
}

fn respond(reply: &Bytes, method: &Method) -> Result<Response, ApiError> {
    let etag = |version: Version| [(header::ETAG, format!("\"{version}\""))];
    match format::decode(reply) {
        Ok(Reply::Written(version)) => Ok(etag(version).into_response()),
        Ok(Reply::Found(version, value)) => {
            Ok((etag(version), reply.slice_ref(value)).into_response())
        }
        Ok(Reply::Deleted) => Ok(().into_response()),
        Ok(Reply::NoKey) => Err(ApiError::new(Kind::NoKey, "there is no such key")),
        Ok(Reply::OutOfVersions) => {
            Err(ApiError::new(Kind::VolumeFull, "the key's partition has used up its versions"))
        }
        Ok(Reply::WrongRoute | Reply::Described(_)) | Err(_) => {
            let kind = if method.is_safe() { Kind::NoLeader } else { Kind::OutcomeUnknown };
            Err(ApiError::new(
                kind,
                "the leader's reply cannot be read: it may run a later release",
            ))
        }
    }
}
