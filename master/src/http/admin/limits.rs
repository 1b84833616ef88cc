//! The routes that set and show rate limits.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use serde_json::{Map, json};
use utoipa_axum::routes;

use super::Routes;
use super::envelope::{Answer, success};
use crate::admin::deadline;
use crate::http::catalogue::{ROUTES, Route};
use crate::http::parameters::{BadParameter, Parameters};
use crate::metadata::{Change, RateLimit};
use crate::node::Node;

const MAX_PER_SECOND: u32 = 10_000_000;
const MAX_PATIENCE_SECONDS: u64 = 60;
/// Limiting these could lock an operator out, or have a healthy node restarted.
const UNLIMITED: [&str; 4] =
    ["/admin/setApiQpsLimit", "/admin/rmApiQpsLimit", "/healthz", "/readyz"];

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(names))
        .routes(routes!(set))
        .routes(routes!(list))
        .routes(routes!(remove))
}

fn named_route(parameters: &Parameters) -> Result<&'static Route, BadParameter> {
    let route = Route::named(&parameters.required::<String>("name")?);
    route.ok_or_else(|| {
        BadParameter::new("name", "no route has it: /admin/getMasterApiList lists the names")
    })
}

/// The name by which each route is limited
#[utoipa::path(
    get,
    path = "/admin/getMasterApiList",
    operation_id = "adminGetMasterApiList",
    tag = "views"
)]
async fn names() -> Answer {
    success(
        ROUTES.iter().map(|route| (route.name.clone(), json!(route.path))).collect::<Map<_, _>>(),
    )
}

/// Limit how often each node serves a route
#[utoipa::path(method(get, post), path = "/admin/setApiQpsLimit", operation_id = "adminSetApiQpsLimit", tag = "admin", params(
    ("name" = String, Query),
    ("limit" = Option<u32>, Query, description = "Requests a second. 0, the default, refuses all"),
    ("timeout" = u64, Query, description = "How many seconds a request may wait for its turn"),
))]
async fn set(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let route = named_route(&parameters)?;
    if UNLIMITED.contains(&route.path.as_str()) {
        return Err(BadParameter::new("name", "that route cannot be limited").into());
    }
    let per_second = parameters.number("limit", 0..=MAX_PER_SECOND)?.unwrap_or(0);
    let seconds = parameters.number("timeout", 1..=MAX_PATIENCE_SECONDS)?;
    let patience = Duration::from_secs(seconds.ok_or_else(|| BadParameter::missing("timeout"))?);
    node.commit(Change::SetRateLimit(RateLimit {
        route: route.name.clone(),
        per_second,
        patience,
    }))
    .await?;
    success(format!("limited {} to {per_second} a second on each node", route.name))
}

/// The rate limits
#[utoipa::path(
    get,
    path = "/admin/getApiQpsLimit",
    operation_id = "adminGetApiQpsLimit",
    tag = "views"
)]
async fn list(State(node): State<Arc<Node>>) -> Answer {
    let view = node.metadata.current_view(deadline()).await?;
    let limits = view.rate_limits.values().filter_map(|limit| {
        let route = Route::named(&limit.route)?;
        let shown = json!({
            "api_name": route.name,
            "query_path": route.path,
            "limit": limit.per_second,
            "limiter_timeout": limit.patience.as_secs(),
        });
        Some((route.label(), shown))
    });
    success(limits.collect::<Map<_, _>>())
}

/// Lift a route's rate limit
#[utoipa::path(method(get, post), path = "/admin/rmApiQpsLimit", operation_id = "adminRemoveApiQpsLimit", tag = "admin",
    params(("name" = String, Query)))]
async fn remove(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let route = named_route(&parameters)?;
    node.commit(Change::RemoveRateLimit { route: route.name.clone() }).await?;
    success(format!("{} is not limited", route.name))
}
