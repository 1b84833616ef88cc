//! The admin routes, with CubeFS's paths, parameters, envelope and key names.
//!
//! A figure that is not known is left out of a reply or is null, and is never given as zero. A change
//! is forwarded to the metadata's leader through Raft, and a read waits until this node has all that
//! the leader has committed.

mod cluster;
mod endpoint;
mod figures;
mod volume_clients;

mod nodes;
mod partitions;
mod raft;
mod rate_limits;

mod unused;
mod users;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{MatchedPath, Request};
use axum::http::{Method, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use raftstore_api::limits::MAX_DESCRIPTION_BYTES;
use raftstore_api::{ErrorKind, VolumeName};

use super::catalogue::Route;
use super::parameters::BadParameter;
use super::{ApiError, Routes};
use crate::base::deadline::Deadline;
use crate::node::Node;
use crate::service::admin::Failure;
use crate::state::metadata::{REPORT_INTERVAL, Refusal, Summary, View, Volume};
use endpoint::{Answer, Context, json, parameters};
pub(super) use raft::group_status;
pub(super) use unused::Unused;

/// How long a request waits for the metadata group if it can do without.
const BRIEF_TIME: Duration = Duration::from_secs(1);

pub(super) fn routes() -> Routes {
    cluster::routes()
        .merge(raft::routes())
        .merge(nodes::routes())
        .merge(volumes::routes())
        .merge(volume_clients::routes())
        .merge(partitions::routes())
        .merge(users::routes())
        .merge(rate_limits::routes())
        .route_layer(middleware::from_fn(refuse_head))
}

/// Routes change state on GET, and left alone axum would run them for HEAD too.
async fn refuse_head(path: MatchedPath, request: Request, next: Next) -> Response {
    if request.method() == Method::HEAD && Route::serving(&Method::POST, path.as_str()).is_some() {
        let error = ApiError::new(ErrorKind::BadMethod, "the route takes only GET and POST");
        return ([(header::ALLOW, "GET,POST")], error).into_response();
    }
    next.run(request).await
}

fn brief() -> Deadline {
    Deadline::after(BRIEF_TIME)
}

/// The current view if it can be had soon, or else this node's own: for the routes that are needed
/// most when the metadata group is down.
async fn best_view(node: &Node) -> Arc<View> {
    node.metadata.current_view(brief()).await.unwrap_or_else(|_| node.metadata.view())
}

/// The same, with the nodes' reports if there is a leader to ask.
async fn best_knowledge(node: &Node) -> (Arc<View>, Option<Summary>) {
    match node.metadata.current_view(brief()).await {
        Ok(view) => (view, node.metadata.summary(Deadline::after(2 * REPORT_INTERVAL)).await.ok()),
        Err(_) => (node.metadata.view(), None),
    }
}

/// A volume in the current view.
async fn named_volume(node: &Node, name: &VolumeName) -> Result<(Arc<View>, Arc<Volume>), Failure> {
    let view = node.metadata.current_view(Deadline::standard()).await?;
    let volume = Arc::clone(view.volumes.get(name).ok_or(Refusal::NoVolume)?);
    Ok((view, volume))
}

/// Checks the length of a volume's or a user's description.
fn description(text: Option<String>) -> Result<Option<String>, BadParameter> {
    if text.as_ref().is_some_and(|text| text.len() > MAX_DESCRIPTION_BYTES) {
        let problem = format!("it is over the limit of {MAX_DESCRIPTION_BYTES} bytes");
        return Err(BadParameter::new("description", problem));
    }
    Ok(text)
}
