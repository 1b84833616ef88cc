//! The HTTP server: it decodes requests, calls the services, and encodes their replies. Any node
//! answers any request.
//!
//! # The path of one request
//!
//! Take `PUT /v1/volumes/demo/keys/greeting`:
//!
//! 1. `listener.rs` accepts the connection if the node is under its cap, does the TLS handshake if
//!    HTTPS is on. `connection.rs` then gives each request to the node's current router.
//! 2. The router matches the path. [`HttpPolicy`] builds two routers: a small one for a node that
//!    is in no cluster, and the full one, which `master serve` swaps in once the node has started.
//! 3. `gate.rs` is the middleware around every route. It refuses cross-site requests (`guard.rs`), caps
//!    the requests in flight, decodes the query (`parameters.rs`), checks the credentials (`access.rs`),
//!    refuses what the route does not declare (`contract.rs`, `headers.rs`), and applies the route's
//!    rate limit. It attaches its findings to the request as a [`gate::RequestContext`].
//! 4. The handler, here `put` in `data/keys.rs`, makes a `DataRequest` (`data/request.rs`), which
//!    reads the body within the node's memory budget (`body.rs`), finds the volume, and checks that
//!    a user may write to it.
//! 5. The handler passes the operation to a service. Every handler has the [`Services`], and this
//!    one calls `keys`, which routes the operation to its partition and waits for the outcome.
//! 6. The handler encodes the outcome as a response, or as an [`ApiError`] (`error.rs`). On the way
//!    out, the gate charges a large response to the node's budget for answers.
//!
//! # The routes
//!
//! | where | what it serves |
//! |---|---|
//! | `data/` | Keys, scans, batches, watches, locks and sequences |
//! | `admin/` | CubeFS's admin API. Its header says how to add a route |
//! | `probes.rs` | `/healthz`, `/readyz`, `/metrics` and `/openapi.json` |
//! | `page/` | The status page |
//! | `backup.rs` | The private protocol of `master backup` and `master restore` |
//! | `peers.rs` | Signed messages from other nodes |
//!
//! `catalogue.rs` collects the OpenAPI description of the first three. Their contracts and the
//! names of their rate limits come from it.
//!
//! This folder does network I/O and reads clocks, on the tokio runtime. Apart from the services, it
//! reads the metadata through `node`, uses the types of `state`, and shows the [`JoinStatus`] of
//! `control`.

mod access;
mod admin;
mod backup;
mod body;
mod catalogue;
mod connection;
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

/// Registers the HTTP metrics at zero. If a series first appeared with its first event, a
/// Prometheus rate would miss that event.
pub(crate) fn register_metrics() {
    error::register_counters();
    data::register_latencies();
}

/// The rules for letting requests in. They are the same while the node joins and once it serves.
#[derive(Clone)]
pub(crate) struct HttpPolicy {
    pub(crate) hosts: HostPolicy,
    pub(crate) access: Access,
    /// Verifies the messages of other nodes, and signs the answers to them.
    pub(crate) signer: Signer,
    /// How many client requests may be in flight: `--max-requests`.
    pub(crate) max_requests: usize,
}

impl HttpPolicy {
    /// Builds the router of a node that is in no cluster. It serves the probes, the status page's files,
    /// and join requests and greetings, and refuses all else with the reason in `join_status`.
    pub(crate) fn routes_while_joining(&self, join_status: watch::Sender<JoinStatus>) -> Router {
        self.guard(peers::join_status(&self.signer, join_status).merge(page::files()), None)
    }

    /// Builds the router of a running node, which has every route.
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

    /// Puts the gate in front of `routes`.
    fn guard(&self, routes: Router, services: Option<Arc<Services>>) -> Router {
        let gate = Gate::new(self.clone(), services);
        routes.layer(middleware::from_fn_with_state(Arc::new(gate), gate::pass))
    }
}

/// The routes that the OpenAPI description covers, which are those meant for users.
fn described() -> Routes {
    admin::routes().merge(data::routes()).merge(probes::routes())
}
