//! The admin routes, with CubeFS's paths, parameters, envelope and key names.
//!
//! Each topic has a file of handlers. `endpoint.rs` decodes the request and wraps the reply for all
//! of them, and `figures.rs` computes what several replies share. A handler that changes something
//! calls `service::admin`, and the change reaches the metadata's leader through Raft. A handler
//! that only shows something reads the metadata itself. It first waits until this node has applied
//! all that the leader has committed, unless it must work without a leader (see [`best_view`]).
//!
//! A figure that is not known is left out of a reply or is null, and is never given as zero.
//!
//! # Adding a route
//!
//! 1. Define the request and reply types in the topic's module in `master/api/src/`. Both derive
//!    `Serialize` and `Deserialize`. The reply also derives `ToSchema`. The request derives
//!    `IntoParams`, or `ToSchema` if it is a JSON body. A route that takes nothing uses `NoParameters`.
//! 2. Add an entry to that module's `routes!`, which `master/api/src/route.rs` defines:
//!
//!    ```text
//!    /// Lift a route's rate limit
//!    REMOVE: Change GetOrPost "/admin/rmApiQpsLimit" as "adminRemoveApiQpsLimit", WhichRoute => String;
//!    ```
//!
//!    The doc comment must be one line, and becomes the OpenAPI summary. The client sends a `Read`
//!    as a GET, and may send it again, so its input is `Get` or `GetOrPost`. It sends a `Change` as
//!    a POST, so its input is `GetOrPost` or `Json`. The name after `as` must be unique and must
//!    never change, since rate limits are stored under it.
//! 3. Write the handler in the topic's file here, as
//!    `async fn remove(app: Context, request: WhichRoute) -> Answer<String>`. [`Context`] derefs to
//!    the services. Keep the decisions in `service::admin`, and only the conversions here.
//! 4. Register the handler in that file's `routes()`, with `.routes(parameters(REMOVE, remove))`,
//!    or with `json` in place of `parameters` for a `Json` route. Both are in `endpoint.rs`. If the
//!    file is new, merge its routes into `routes()` below.
//! 5. Decide who may call the route. By default only an operator may. If it changes nothing, and
//!    shows no key, value or secret, you may add its path to `PUBLIC_VIEWS` in `http/access.rs`,
//!    which opens it under `--public-reads`.
//! 6. If CubeFS's clients send it parameters that the handler does not read, list those in
//!    `unused.rs`. Otherwise they are refused.
//! 7. Describe the route in docs/operating/http-api.md.
//!
//! The OpenAPI description, the route's contract and the name of its rate limit follow from these
//! steps, and `raftstore_client::Client::call` can call it as it is.

mod cluster;
mod endpoint;
mod figures;
mod volume_clients;

mod nodes;
mod partitions;
mod raft;
mod rate_limits;
mod reshaping;

mod unused;
mod users;
mod volumes;

pub(super) use self::volumes::layout;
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

/// How long a request waits for an answer that it can do without, such as the metadata group's.
const BRIEF_TIME: Duration = Duration::from_secs(1);

pub(super) fn routes() -> Routes {
    cluster::routes()
        .merge(raft::routes())
        .merge(nodes::routes())
        .merge(volumes::routes())
        .merge(volume_clients::routes())
        .merge(partitions::routes())
        .merge(reshaping::routes())
        .merge(users::routes())
        .merge(rate_limits::routes())
        .route_layer(middleware::from_fn(refuse_head))
}

/// Refuses HEAD on the routes that take POST. Many of them also change state on GET, and axum would
/// otherwise run a GET handler for HEAD too.
async fn refuse_head(path: MatchedPath, request: Request, next: Next) -> Response {
    if request.method() == Method::HEAD && Route::serving(&Method::POST, path.as_str()).is_some() {
        let error = ApiError::new(ErrorKind::BadMethod, "the route takes only GET and POST");
        return ([(header::ALLOW, "GET,POST")], error).into_response();
    }
    next.run(request).await
}

/// A deadline that is [`BRIEF_TIME`] from now.
fn brief() -> Deadline {
    Deadline::after(BRIEF_TIME)
}

/// Returns the current view if the metadata group confirms it soon, and otherwise this node's own,
/// which may be behind. It serves the routes that are needed most when that group is down.
async fn best_view(node: &Node) -> Arc<View> {
    node.metadata.current_view(brief()).await.unwrap_or_else(|_| node.metadata.view())
}

/// Returns a view as [`best_view`] does, and the nodes' reports if there is a leader to ask for them.
async fn best_view_and_summary(node: &Node) -> (Arc<View>, Option<Summary>) {
    match node.metadata.current_view(brief()).await {
        Ok(view) => (view, node.metadata.summary(Deadline::after(2 * REPORT_INTERVAL)).await.ok()),
        Err(_) => (node.metadata.view(), None),
    }
}

/// Finds a volume by name in the current view, and returns both.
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
