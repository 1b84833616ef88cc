//! The routes that set and show rate limits.

use std::collections::BTreeMap;
use std::time::Duration;

use raftstore_api::NoParameters;
use raftstore_api::rate_limits::*;

use super::{Answer, Context, Routes, parameters};
use crate::base::deadline::Deadline;
use crate::http::catalogue::{ROUTES, Route};
use crate::http::parameters::BadParameter;
use crate::service::admin::commit;
use crate::state::metadata::{Change, RateLimit};

/// The routes that cannot be limited. A limit on them could lock an operator out, or get a healthy
/// node restarted.
const UNLIMITED: [&str; 4] = [SET.path, REMOVE.path, "/healthz", "/readyz"];

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(parameters(NAMES, names))
        .routes(parameters(LIST, list))
        .routes(parameters(SET, set))
        .routes(parameters(REMOVE, remove))
}

fn named_route(name: &str) -> Result<&'static Route, BadParameter> {
    let unknown =
        || BadParameter::new("name", format!("no route has it: {} lists the names", NAMES.path));
    Route::named(name).ok_or_else(unknown)
}

async fn names(_: Context, _: NoParameters) -> Answer<BTreeMap<String, String>> {
    Ok(ROUTES.iter().map(|route| (route.name.clone(), route.path.clone())).collect())
}

async fn list(app: Context, _: NoParameters) -> Answer<BTreeMap<String, RateLimitInfo>> {
    let view = app.node.metadata.current_view(Deadline::standard()).await?;
    let limits = view.rate_limits.values().filter_map(|limit| {
        let route = Route::named(&limit.route)?;
        let shown = RateLimitInfo {
            api_name: route.name.clone(),
            query_path: route.path.clone(),
            limit: limit.per_second,
            limiter_timeout: limit.patience.as_secs(),
        };
        Some((route.label(), shown))
    });
    Ok(limits.collect())
}

async fn set(app: Context, SetRateLimit { name, limit, timeout }: SetRateLimit) -> Answer<String> {
    let route = named_route(&name)?;
    if UNLIMITED.contains(&route.path.as_str()) {
        return Err(BadParameter::new("name", "that route cannot be limited").into());
    }
    let (per_second, patience) = (limit.unwrap_or(0), Duration::from_secs(timeout));
    let limit = RateLimit { route: route.name.clone(), per_second, patience };
    commit(&app.node.metadata, Change::SetRateLimit(limit)).await?;
    Ok(format!("limited {} to {per_second} a second on each node", route.name))
}

async fn remove(app: Context, WhichRoute { name }: WhichRoute) -> Answer<String> {
    let route = &named_route(&name)?.name;
    commit(&app.node.metadata, Change::RemoveRateLimit { route: route.clone() }).await?;
    Ok(format!("{route} is not limited"))
}
