//! The routes for health probes, metrics and the OpenAPI description. They answer without a quorum.

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use tokio::task::block_in_place;
use utoipa_axum::routes;

use super::{App, Routes, catalogue};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(alive))
        .routes(routes!(ready))
        .routes(routes!(metrics))
        .routes(routes!(description))
}

/// Whether the process is alive and its workers run. It needs no quorum
#[utoipa::path(get, path = "/healthz", tag = "probes", responses(
    (status = 200, description = "They do"),
    (status = 503, description = "Why the process needs a restart"),
))]
async fn alive(State(app): App) -> (StatusCode, String) {
    match app.status.local.restart_reason() {
        None => (StatusCode::OK, "ok\n".to_owned()),
        Some(restart_reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{restart_reason}\n")),
    }
}

/// Whether the node has reopened its replicas, and reaches the metadata group or most partitions
#[utoipa::path(get, path = "/readyz", tag = "probes", responses(
    (status = 200, description = "It can serve"),
    (status = 503, description = "Why it cannot"),
))]
async fn ready(State(app): App) -> (StatusCode, String) {
    match app.status.local.obstacle() {
        None => (StatusCode::OK, "ready\n".to_owned()),
        Some(obstacle) => (StatusCode::SERVICE_UNAVAILABLE, obstacle + "\n"),
    }
}

/// The node's metrics
#[utoipa::path(get, path = "/metrics", tag = "views", responses((status = 200, description = "Prometheus text")))]
async fn metrics(State(app): App) -> impl IntoResponse {
    let text = block_in_place(|| app.gauges.scrape());
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

/// This description
#[utoipa::path(get, path = "/openapi.json", tag = "views", responses((status = 200, description = "OpenAPI 3.1")))]
async fn description() -> impl IntoResponse {
    Json(catalogue::document())
}
