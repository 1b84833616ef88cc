//! `GET /watch`: the changes to a span of keys, as server-sent events.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use raftstore_api::data::{Consistency, KeyEvent, WatchRequest};
use raftstore_api::users::Permission;

use super::cursor::{self, WatchCursor};
use super::events::Events;
use super::request::{DataRequest, DataRoute};
use super::scan::named_span;
use crate::http::parameters::BadParameter;
use crate::http::{ApiError, App};
use crate::service::keys::RouteError;
use crate::service::watch::{Start, WatchError};
use crate::state::kv::{Frontier, Span};
use crate::state::metadata::VolumeId;

/// Follow the changes to keys
#[utoipa::path(
    get,
    path = "/v1/volumes/{vol}/watch",
    operation_id = "watchKeys",
    params(
        WatchRequest,
        ("Last-Event-ID" = Option<String>, Header, description = "A cursor, which counts in place of the parameter"),
    ),
    responses((status = 200, description = "The events `put`, `delete` and `synced`", content_type = "text/event-stream", body = KeyEvent)),
)]
pub(super) async fn watch(State(app): App, request: Request) -> Result<Response, ApiError> {
    let mut request = DataRequest::read(&app, request, DataRoute::Scan).await?;
    if request.options.consistency == Consistency::Stale {
        return Err(BadParameter::new("consistency", "a watch cannot be stale").into());
    }
    let (pass, mut asked) = (request.linger(), request.parameters.parse::<WatchRequest>()?);
    // A browser that reconnects repeats its first URL, and adds this header.
    let header = request.headers.get("last-event-id").filter(|it| !it.is_empty());
    asked.cursor = header.map(|it| String::from_utf8_lossy(it.as_bytes()).into()).or(asked.cursor);
    let call = request.call().await?;
    let volume = call.volume().id;
    let (span, start) = beginning(&asked, volume)?;
    let opening = request.options.deadline.limit(app.watches.open(&call, span.clone(), start));
    let watcher = opening.await.ok_or(RouteError::NotTried)??;

    let services = Arc::clone(&app);
    let is_allowed = Box::new(move || pass.allows(&services.node.metadata, Permission::Read));
    let body = Events::new(watcher, (volume, span), is_allowed)?.into_body();
    let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-store")];
    // Nginx would otherwise hold events back.
    Ok((headers, [("x-accel-buffering", "no")], body).into_response())
}

/// Returns the watch's span, and where it begins. A cursor holds the span, so any parameters that come with a
/// cursor must agree with it.
fn beginning(asked: &WatchRequest, volume: VolumeId) -> Result<(Span, Start), ApiError> {
    let span = named_span([&asked.prefix, &asked.start, &asked.end])?;
    if span.as_ref().is_some_and(Span::is_empty) {
        return Err(ApiError::bad_request("no key can satisfy prefix, start and end together"));
    }
    let Some(text) = &asked.cursor else {
        let start = if asked.initial == Some(true) { Start::WithKeys } else { Start::Now };
        return Ok((span.unwrap_or_else(|| Span::new(None, None)), start));
    };
    let damaged = || BadParameter::new("cursor", "it is damaged, or is not of a watch");
    let cursor: WatchCursor = cursor::from_text(text, WatchCursor::SEED).ok_or_else(damaged)?;
    if span.is_some_and(|span| span != cursor.span) {
        return Err(BadParameter::new(
            "cursor",
            "it is of a watch with another prefix, start or end",
        )
        .into());
    } else if cursor.volume != volume {
        return Err(WatchError::Expired.into());
    }
    Ok((cursor.span, Start::After(Frontier::unpack(cursor.position).ok_or_else(damaged)?)))
}
