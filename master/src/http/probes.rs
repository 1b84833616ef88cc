//! `/healthz`, `/readyz` and `/metrics`. They ask no other node, so they answer without a quorum.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use metrics::gauge;
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};

use crate::node::Node;

const BUCKET_SECONDS: [f64; 14] =
    [0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0];
/// Histograms keep every sample until an upkeep or a scrape.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

/// The process's metrics.
#[derive(Clone)]
pub(crate) struct Exporter(PrometheusHandle);

impl Exporter {
    /// It must come before the server starts, since the library takes its handles then.
    pub(crate) fn install() -> Result<Self, BuildError> {
        let handle = PrometheusBuilder::new().set_buckets(&BUCKET_SECONDS)?.install_recorder()?;
        let exporter = Self(handle.clone());
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP_INTERVAL).await;
                handle.run_upkeep();
            }
        });
        Ok(exporter)
    }

    fn render(&self, node: &Node) -> impl IntoResponse + use<> {
        let view = node.metadata.view();
        gauge!("master_ready").set(u8::from(node.obstacle().is_none()));
        gauge!("master_volumes").set(view.volumes.len() as f64);
        gauge!("master_nodes").set(view.nodes.len() as f64);
        gauge!("master_live_nodes").set(node.live_nodes().len() as f64);
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], self.0.render())
    }
}

pub(super) fn routes(exporter: Exporter) -> Router<Arc<Node>> {
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(async move |State(node): State<Arc<Node>>| exporter.render(&node)))
}

async fn ready(State(node): State<Arc<Node>>) -> (StatusCode, String) {
    match node.obstacle() {
        None => (StatusCode::OK, "ready\n".to_owned()),
        Some(obstacle) => (StatusCode::SERVICE_UNAVAILABLE, obstacle + "\n"),
    }
}
