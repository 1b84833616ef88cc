//! The data routes: keys, scans, batches, locks and sequences.

mod batch;
mod conditions;
mod cursor;
mod json;
mod keys;
mod locks;
mod outcome;
mod request;
mod scan;
mod sequences;

use std::sync::Arc;

use axum::routing::any;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub(super) use self::request::deadline;
use super::ApiError;
use crate::node::Node;
pub(super) use request::register_latencies;

/// The most items in a page or a batch.
const MAX_ITEMS: u32 = 10_000;
/// The most bytes in a page or a batch, as JSON.
const MAX_JSON_BYTES: usize = 16 << 20;

pub(super) fn routes() -> OpenApiRouter<Arc<Node>> {
    let refuse = |what| any(async move || ApiError::bad_request(format!("the {what} is empty")));
    OpenApiRouter::default()
        .routes(routes!(keys::get, keys::put, keys::delete))
        .routes(routes!(scan::scan))
        .routes(routes!(batch::batch))
        .routes(routes!(locks::show, locks::acquire, locks::release))
        .routes(routes!(sequences::advance))
        .route("/v1/volumes/{vol}/keys/", refuse("key"))
        .route("/v1/volumes/{vol}/locks/", refuse("name"))
        .route("/v1/volumes/{vol}/sequences/", refuse("name"))
}
