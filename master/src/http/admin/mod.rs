//! The admin routes, with CubeFS's paths, parameters, envelope and key names.
//!
//! A figure that this release does not measure is left out of a reply, never given as zero.

mod cluster;
mod envelope;
mod partitions;
mod shape;
mod volumes;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Router;
use axum::handler::Handler;
use axum::http::header;
use axum::routing::{MethodRouter, get};

use super::{ApiError, Kind};
use crate::deadline::Deadline;
use crate::metadata::{Timestamp, View};
use crate::node::Node;
pub(crate) use envelope::Code;

/// How long a request waits for the metadata group.
const METADATA_TIME: Duration = Duration::from_secs(5);
/// How long it waits if it can do without.
const BRIEF_TIME: Duration = Duration::from_secs(1);

pub(super) fn routes() -> Router<Arc<Node>> {
    Router::new()
        .route("/admin/createVol", changing(volumes::create))
        .route("/admin/getVol", get(volumes::get))
        .route("/vol/list", get(volumes::list))
        .route("/vol/delete", changing(volumes::delete))
        .route("/client/partitions", get(partitions::list))
        .route("/admin/getCluster", get(cluster::get))
        .route("/get/raftStatus", get(cluster::raft_status).post(cluster::raft_status))
}

/// A route that changes state, on GET or POST. Left alone, axum would run it for HEAD too.
fn changing<T: 'static>(handler: impl Handler<T, Arc<Node>>) -> MethodRouter<Arc<Node>> {
    let refuse = async || {
        let error = ApiError::new(Kind::BadMethod, "the route takes only GET and POST");
        ([(header::ALLOW, "GET,POST")], error)
    };
    get(handler.clone()).post(handler).head(refuse).fallback(refuse)
}

fn deadline() -> Deadline {
    Deadline::after(METADATA_TIME)
}

/// The current view if it can be had soon, or else this node's own: for the routes that are needed
/// most when the metadata group is down.
async fn best_view(node: &Node) -> Arc<View> {
    node.metadata
        .current_view(Deadline::after(BRIEF_TIME))
        .await
        .unwrap_or_else(|_| node.metadata.view())
}

/// CubeFS's `YYYY-MM-DD hh:mm:ss`, in UTC.
fn date_and_time(time: Timestamp) -> String {
    let rfc3339 =
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + time.since_1970()).to_string();
    rfc3339.trim_end_matches('Z').replace('T', " ")
}
