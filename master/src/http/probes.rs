//! The probes, the metrics and the API's description. They answer without a quorum.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{catalogue, gauges};
use crate::node::Node;

const BUCKET_SECONDS: [f64; 14] =
    [0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0];
/// Histograms keep every sample until an upkeep or a scrape.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

/// Like the recorder that it reads, it is the process's.
static EXPORTER: OnceLock<PrometheusHandle> = OnceLock::new();

/// It must come before the server starts, since the library takes its handles then.
pub(crate) fn install_exporter() -> Result<(), BuildError> {
    let handle = PrometheusBuilder::new().set_buckets(&BUCKET_SECONDS)?.install_recorder()?;
    let exporter = EXPORTER.get_or_init(|| handle);
    gauges::register();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            exporter.run_upkeep();
        }
    });
    Ok(())
}

pub(crate) fn render_metrics() -> String {
    EXPORTER.get().map(PrometheusHandle::render).unwrap_or_default()
}

pub(super) fn routes() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::default()
        .routes(routes!(alive))
        .routes(routes!(ready))
        .routes(routes!(metrics))
        .routes(routes!(description))
}

/// Whether the process is alive
#[utoipa::path(get, path = "/healthz", tag = "probes", responses((status = 200, description = "It is")))]
async fn alive() -> &'static str {
    "ok\n"
}

/// Whether the node has reopened its replicas and caught up with the metadata group
#[utoipa::path(get, path = "/readyz", tag = "probes", responses(
    (status = 200, description = "It has"),
    (status = 503, description = "Why it has not"),
))]
async fn ready(State(node): State<Arc<Node>>) -> (StatusCode, String) {
    match node.obstacle() {
        None => (StatusCode::OK, "ready\n".to_owned()),
        Some(obstacle) => (StatusCode::SERVICE_UNAVAILABLE, obstacle + "\n"),
    }
}

/// The node's metrics
#[utoipa::path(get, path = "/metrics", tag = "views", responses((status = 200, description = "Prometheus text")))]
async fn metrics(State(node): State<Arc<Node>>) -> impl IntoResponse {
    gauges::refresh(&node);
    let text = render_metrics();
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

/// This description
#[utoipa::path(get, path = "/openapi.json", tag = "views", responses((status = 200, description = "OpenAPI 3.1")))]
async fn description() -> impl IntoResponse {
    Json(catalogue::document())
}
