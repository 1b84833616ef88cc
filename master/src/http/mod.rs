//! The HTTP API. Any node answers any request.

mod admin;
mod body;
mod data;
mod error;
mod guard;
mod listener;
mod parameters;
mod probes;

use std::sync::Arc;

use axum::{Router, middleware};

use crate::node::Node;
pub(crate) use admin::Code;
use error::{ApiError, Kind};
pub(crate) use guard::HostPolicy;
pub(crate) use listener::{ConnectionLimits, serve};
pub(crate) use probes::Exporter;

pub(crate) fn routes(node: Arc<Node>, exporter: Exporter, hosts: HostPolicy) -> Router {
    Router::new()
        .merge(admin::routes())
        .merge(data::routes())
        .merge(probes::routes(exporter))
        .fallback(async || ApiError::new(Kind::NoRoute, "there is no such route"))
        .method_not_allowed_fallback(async || {
            ApiError::new(Kind::BadMethod, "the route does not take this method")
        })
        .layer(middleware::from_fn_with_state(Arc::new(hosts), guard::check))
        .with_state(node)
}
