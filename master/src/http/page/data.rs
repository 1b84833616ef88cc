//! The two routes that feed the status page.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use raftstore::PartitionId;
use raftstore_api::ErrorKind;
use raftstore_api::partitions::WhichPartition;
use tokio::sync::Mutex;

use crate::http::gate::RequestContext;
use crate::http::{ApiError, App};
use crate::service::status;

/// How long a map is reused. However many pages are open on a node, it asks the other nodes no more
/// often than this.
const FRESH: Duration = Duration::from_secs(1);

/// The latest map as JSON, and when it was finished. Requests that arrive while a map is being made
/// wait on the mutex, and then share that map.
pub(super) type LatestMap = Arc<Mutex<Option<(Instant, Bytes)>>>;

/// Serves the map of all partitions, and each node's traffic.
pub(super) async fn map(
    State(app): App,
    Extension(latest): Extension<LatestMap>,
) -> impl IntoResponse {
    let mut latest = latest.lock().await;
    let body = match &*latest {
        Some((made, body)) if made.elapsed() < FRESH => body.clone(),
        _ => {
            let view = app.node.metadata.view();
            let body = serde_json::to_vec(&status::map(&app.status, &view).await)
                .expect("it is plain data");
            latest.insert((Instant::now(), body.into())).1.clone()
        }
    };
    ([(CONTENT_TYPE, "application/json")], body)
}

/// Serves one partition's members, and how far behind each is.
pub(super) async fn partition(
    State(app): App,
    Extension(accepted): Extension<RequestContext>,
) -> Result<Response, ApiError> {
    let (WhichPartition { id, .. }, view) =
        (accepted.parameters.parse()?, app.node.metadata.view());
    let missing = || ApiError::new(ErrorKind::NoVolume, format!("no volume has a partition {id}"));
    let placed = view.partition(PartitionId(id)).ok_or_else(missing)?;
    Ok(Json(status::partition_details(&app.status, &view, placed).await).into_response())
}
