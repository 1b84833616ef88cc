//! The route through which `master backup` and `master restore` work. Only they speak its
//! [protocol](crate::backup), so it is not in the API's description.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, Method};
use axum::routing::post;

use super::contract::Contract;
use super::{ApiError, Kind, body};
use crate::admin::Code;
use crate::backup::{MAX_REQUEST_BYTES, ROUTE};
use crate::deadline::Deadline;
use crate::format;
use crate::node::Node;

const UPLOAD_TIME: Duration = Duration::from_secs(600);

pub(super) fn routes() -> Router<Arc<Node>> {
    Router::new().route(ROUTE, post(exchange))
}

pub(super) fn contract() -> (Method, &'static str, Contract) {
    (Method::POST, ROUTE, Contract::with_body())
}

async fn exchange(
    State(node): State<Arc<Node>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Vec<u8>, ApiError> {
    let deadline = Deadline::after(UPLOAD_TIME);
    let body =
        body::read(&headers, body, "request", MAX_REQUEST_BYTES, &body::BUDGET, deadline).await?;
    let request = format::decode(body.bytes()).map_err(ApiError::bad_request)?;
    let answer = node.serve_backup(request).await.map_err(|failure| {
        let kind = match failure.code {
            Code::NoLeader => Kind::NoLeader,
            Code::OutcomeUnknown => Kind::OutcomeUnknown,
            _ => Kind::BadRequest,
        };
        ApiError::new(kind, failure.message)
    })?;
    Ok(format::encode(&answer))
}
