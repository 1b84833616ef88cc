//! The status page: its static files, and the two routes that feed it.
//!
//! The files in `files/` are compiled into the binary, and are open to all. The page's scripts call
//! the routes in `data.rs`, which get their figures from `service::status`. Those routes belong to
//! the page and change with it, so they are not in the OpenAPI description.

mod data;

use std::sync::Arc;

use axum::http::Method;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::routing::get;
use axum::{Extension, Router};

use super::contract::Contract;
use crate::service::Services;

const MAP_ROUTE: &str = "/status/map";
const PARTITION_ROUTE: &str = "/status/partition";

/// The page's content security policy. It allows nothing inline, nothing from another origin, and
/// no way to turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The page's files, each as its path, its content type and its text.
static FILES: [(&str, &str, &str); 11] = [
    ("/", "text/html; charset=utf-8", include_str!("files/index.html")),
    ("/status/icon.svg", "image/svg+xml", include_str!("files/icon.svg")),
    ("/status/page.css", "text/css; charset=utf-8", include_str!("files/page.css")),
    ("/status/cluster.js", SCRIPT, include_str!("files/cluster.js")),
    ("/status/dom.js", SCRIPT, include_str!("files/dom.js")),
    ("/status/main.js", SCRIPT, include_str!("files/main.js")),
    ("/status/map.js", SCRIPT, include_str!("files/map.js")),
    ("/status/partition.js", SCRIPT, include_str!("files/partition.js")),
    ("/status/plots.js", SCRIPT, include_str!("files/plots.js")),
    ("/status/traffic.js", SCRIPT, include_str!("files/traffic.js")),
    ("/status/volume.js", SCRIPT, include_str!("files/volume.js")),
];

pub(super) fn is_file(pattern: &str) -> bool {
    FILES.iter().any(|&(path, ..)| path == pattern)
}

/// Whether `pattern` is one of the page's two data routes, which `--public-reads` opens.
pub(super) fn is_view(pattern: &str) -> bool {
    [MAP_ROUTE, PARTITION_ROUTE].contains(&pattern)
}

/// The contract of each of the page's paths.
pub(super) fn contracts() -> impl Iterator<Item = (Method, &'static str, Contract)> {
    let plain = FILES.iter().map(|&(path, ..)| path).chain([MAP_ROUTE]);
    let plain = plain.map(|path| (Method::GET, path, Contract::default()));
    plain.chain([(Method::GET, PARTITION_ROUTE, Contract::with_parameter("id"))])
}

/// The routes of the static files. A node that is in no cluster serves them too, and the page then
/// shows why the node is not serving.
pub(super) fn files() -> Router {
    FILES.iter().fold(Router::new(), |router, &(path, kind, text)| {
        let headers =
            [(CONTENT_TYPE, kind), (CONTENT_SECURITY_POLICY, POLICY), (CACHE_CONTROL, "no-cache")];
        router.route(path, get((headers, text)))
    })
}

pub(super) fn routes() -> Router<Arc<Services>> {
    Router::new()
        .route(MAP_ROUTE, get(data::map).layer(Extension(data::LatestMap::default())))
        .route(PARTITION_ROUTE, get(data::partition))
        .merge(files().with_state(()))
}
