//! `GET` of a volume itself: its capacity, its usage, and the routes by which a client finds its leaders.

use std::time::Duration;

use axum::Json;
use axum::extract::{Request, State};
use raftstore_api::data::{Route, VolumeSummary};

use super::request::{DataRequest, DataRoute};
use crate::base::deadline::Deadline;
use crate::http::admin::layout;
use crate::http::{ApiError, App};
use crate::state::kv::Description;

/// What is not known within this time is left out.
const PATIENCE: Duration = Duration::from_millis(500);

/// Show a volume's capacity, usage and routes
#[utoipa::path(
    get,
    path = "/v1/volumes/{vol}",
    operation_id = "showVolume",
    responses((status = 200, description = "The volume", body = VolumeSummary)),
)]
pub(super) async fn show(
    State(app): App,
    request: Request,
) -> Result<Json<VolumeSummary>, ApiError> {
    let mut request = DataRequest::read(&app, request, DataRoute::Scan).await?;
    request.leave_untimed();
    let (call, node) = (request.call().await?, &app.node);
    let (volume, view) = (call.volume(), node.metadata.view());
    let patience = PATIENCE.min(request.options.deadline.leader_wait());
    let (leaders, weights) = tokio::join!(
        node.locator.survey(&view, volume, patience),
        node.metadata.weights(Some(volume.id), Deadline::after(patience)),
    );
    let route = |(slot, found): (u32, Option<Description>)| Route {
        partition: volume.partition(slot).0,
        start: volume.layout().start(slot, volume.partitions()),
        leader: found.and_then(|it| view.member(it.leader)).map(|node| node.address.clone()),
    };
    Ok(Json(VolumeSummary {
        name: volume.settings.name.clone(),
        cluster: view.cluster.as_ref().map(|cluster| cluster.uuid).unwrap_or_default().to_string(),
        capacity_bytes: volume.limits.capacity_bytes(),
        used_bytes: weights.ok().map(|all| all.iter().map(|(_, weight)| weight.bytes).sum()),
        layout: layout(volume),
        routes: (0..).zip(leaders).map(route).collect(),
        nodes: view.members().map(|node| node.address.clone()).collect(),
    }))
}

/// Show a volume's capacity, usage and routes
#[utoipa::path(
    get,
    path = "/v1/volumes/{vol}/",
    operation_id = "showVolumeWithSlash",
    responses((status = 200, description = "The volume", body = VolumeSummary)),
)]
pub(super) async fn show_with_slash(
    app: App,
    request: Request,
) -> Result<Json<VolumeSummary>, ApiError> {
    show(app, request).await
}
