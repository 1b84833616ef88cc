//! The HTTP API. Any node answers any request.

mod access;
mod admin;
mod backup;
mod body;
mod catalogue;
mod contract;
mod data;
mod error;
mod gate;
mod gauges;
mod guard;
mod headers;
mod listener;
mod page;
mod parameters;
mod peers;
mod pressure;
mod probes;
mod throttle;

use std::sync::Arc;

use axum::{Router, middleware};
use tokio::sync::watch;
use utoipa_axum::router::OpenApiRouter;

use crate::enrolment::{Lobby, Seal};
use crate::node::Node;
pub(crate) use access::Access;
use error::{ApiError, Kind};
use gate::Gate;
pub(crate) use gauges::register as register_metrics;
pub(crate) use guard::HostPolicy;
pub(crate) use listener::{ConnectionLimits, serve};
use pressure::Pressure;

/// Who is let in, whatever the node is serving.
#[derive(Clone)]
pub(crate) struct Door {
    pub(crate) hosts: HostPolicy,
    pub(crate) access: Access,
    pub(crate) seal: Seal,
    pub(crate) max_requests: usize,
}

impl Door {
    /// The routes of a node that is in no cluster.
    pub(crate) fn to_lobby(&self, lobby: watch::Sender<Lobby>) -> Router {
        self.guard(peers::lobby(&self.seal, lobby).merge(page::files()), None)
    }

    pub(crate) fn to_node(&self, node: &Arc<Node>) -> Router {
        let routes = Router::from(described())
            .merge(backup::routes())
            .merge(peers::routes(&self.seal))
            .merge(page::routes())
            .fallback(async || ApiError::new(Kind::NoRoute, "there is no such route"))
            .method_not_allowed_fallback(async || {
                ApiError::new(Kind::BadMethod, "the route does not take this method")
            });
        self.guard(routes.with_state(Arc::clone(node)), Some(Arc::clone(node)))
    }

    fn guard(&self, routes: Router, node: Option<Arc<Node>>) -> Router {
        let Self { hosts, access, max_requests, .. } = self.clone();
        let gate = Gate {
            hosts,
            access,
            node,
            throttle: Default::default(),
            pressure: Pressure::new(max_requests),
        };
        routes.layer(middleware::from_fn_with_state(Arc::new(gate), gate::pass))
    }
}

/// The routes that are for users.
fn described() -> OpenApiRouter<Arc<Node>> {
    admin::routes().merge(data::routes()).merge(probes::routes())
}
