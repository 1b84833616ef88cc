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

mod guard;
mod headers;
mod listener;
mod page;
mod parameters;
mod peers;

mod probes;

use std::sync::Arc;

use axum::{Router, middleware};
use raftstore_api::ErrorKind;
use tokio::sync::watch;
use utoipa_axum::router::OpenApiRouter;

use crate::control::join::JoinStatus;
use crate::node::peers::Signer;
use crate::service::Services;
pub(crate) use access::Access;
use error::ApiError;
use gate::Gate;

pub(crate) use guard::HostPolicy;
pub(crate) use listener::{ConnectionLimits, serve};

/// Routes with their OpenAPI description.
type Routes = OpenApiRouter<Arc<Services>>;
/// The state that every handler of a running node gets.
type App = axum::extract::State<Arc<Services>>;

/// Makes the series of what has not happened yet, or a rate would miss the first time.
pub(crate) fn register_metrics() {
    error::register_counters();
    data::register_latencies();
}

/// Who is let in, whatever the node is serving.
#[derive(Clone)]
pub(crate) struct HttpPolicy {
    pub(crate) hosts: HostPolicy,
    pub(crate) access: Access,
    pub(crate) signer: Signer,
    pub(crate) max_requests: usize,
}

impl HttpPolicy {
    /// The routes of a node that is in no cluster.
    pub(crate) fn routes_while_joining(&self, join_status: watch::Sender<JoinStatus>) -> Router {
        self.guard(peers::join_status(&self.signer, join_status).merge(page::files()), None)
    }

    pub(crate) fn routes_of_node(&self, services: &Arc<Services>) -> Router {
        let routes = Router::from(described())
            .merge(backup::routes())
            .merge(peers::routes(&self.signer))
            .merge(page::routes())
            .fallback(async || ApiError::new(ErrorKind::NoRoute, "there is no such route"))
            .method_not_allowed_fallback(async || {
                ApiError::new(ErrorKind::BadMethod, "the route does not take this method")
            });
        self.guard(routes.with_state(Arc::clone(services)), Some(Arc::clone(services)))
    }

    fn guard(&self, routes: Router, services: Option<Arc<Services>>) -> Router {
        let gate = Gate::new(self.clone(), services);
        routes.layer(middleware::from_fn_with_state(Arc::new(gate), gate::pass))
    }
}

/// The routes that are for users.
fn described() -> Routes {
    admin::routes().merge(data::routes()).merge(probes::routes())
}
