//! The route that `master backup` and `master restore` call. Only they speak its
//! [protocol](crate::service::backup), so it is not in the OpenAPI description.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::Method;
use axum::routing::post;
use raftstore_api::{Code, ErrorKind};

use super::contract::Contract;
use super::gate::RequestContext;
use super::{ApiError, App, body};
use crate::base::deadline::Deadline;
use crate::base::format;
use crate::service::Services;
use crate::service::backup::{MAX_REQUEST_BYTES, ROUTE};

/// How long a request's body may take to arrive.
const UPLOAD_TIME: Duration = Duration::from_secs(600);

pub(super) fn routes() -> Router<Arc<Services>> {
    Router::new().route(ROUTE, post(exchange))
}

/// The route's contract, which is written by hand since there is no description to derive it from.
pub(super) fn contract() -> (Method, &'static str, Contract) {
    (Method::POST, ROUTE, Contract::with_body())
}

async fn exchange(State(app): App, request: Request) -> Result<Vec<u8>, ApiError> {
    let (mut head, body) = request.into_parts();
    let (bodies, deadline) = (RequestContext::take(&mut head).bodies, Deadline::after(UPLOAD_TIME));
    let body =
        body::read(&head.headers, body, "request", MAX_REQUEST_BYTES, &bodies, deadline).await?;
    let request = format::decode(body.bytes()).map_err(ApiError::bad_request)?;
    let answer = app.backups.serve(request).await.map_err(|failure| {
        let kind = match failure.code {
            Code::NoLeader => ErrorKind::NoLeader,
            Code::OutcomeUnknown => ErrorKind::OutcomeUnknown,
            _ => ErrorKind::BadRequest,
        };
        ApiError::new(kind, failure.message)
    })?;
    Ok(format::encode(&answer))
}
