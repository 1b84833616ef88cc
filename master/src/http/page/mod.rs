//! The status page: its files, which are built in and open to all, and the two routes that feed it.
//!
//! Those routes are the page's own. They change with it, and so are not in the API's description.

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

/// Nothing inline, nothing from elsewhere, and no way to turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The path, the type and the text of each.
static FILES: [(&str, &str, &str); 10] = [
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
];

pub(super) fn is_file(pattern: &str) -> bool {
    FILES.iter().any(|&(path, ..)| path == pattern)
}

/// Whether it is one of the page's routes, which `--public-reads` opens.
pub(super) fn is_view(pattern: &str) -> bool {
    [MAP_ROUTE, PARTITION_ROUTE].contains(&pattern)
}

/// What each of the page's paths takes.
pub(super) fn contracts() -> impl Iterator<Item = (Method, &'static str, Contract)> {
    let plain = FILES.iter().map(|&(path, ..)| path).chain([MAP_ROUTE]);
    let plain = plain.map(|path| (Method::GET, path, Contract::default()));
    plain.chain([(Method::GET, PARTITION_ROUTE, Contract::with_parameter("id"))])
}

/// A node that is in no cluster serves these too, and the page then shows why.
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
