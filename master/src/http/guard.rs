//! Keeps web pages from using a visitor's browser against the node.
//!
//! CubeFS's routes change state on GET, so a link or an image on any site could delete a volume.
//! And a site can point its own name at 127.0.0.1 to become same-origin, which only `Host` reveals.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, header};
use axum::middleware::Next;
use axum::response::Response;

use super::{ApiError, Kind};
use crate::node::Node;

/// Which hosts a request may name.
pub(crate) enum HostPolicy {
    /// Loopback addresses, and these names.
    Loopback(Vec<String>),
    /// The node cannot know all the names that lead to it.
    Any,
}

impl HostPolicy {
    /// The names that the operator gave the node, in `--listen` and `--peers`, are its own.
    pub(crate) fn new(address: SocketAddr, listen: &str, node: &Node) -> Self {
        if !address.ip().is_loopback() {
            return Self::Any;
        }
        let own = node.founders.nodes().iter().filter(|founder| founder.id == node.id());
        let addresses = own.map(|founder| founder.address.as_str()).chain([listen, "localhost"]);
        Self::Loopback(
            addresses
                .filter_map(|address| Some(address.parse::<Authority>().ok()?.host().to_owned()))
                .collect(),
        )
    }

    fn allows(&self, host: &HeaderValue) -> bool {
        let Self::Loopback(names) = self else {
            return true;
        };
        Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
            let host = authority.host();
            host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
                || names.iter().any(|name| name.eq_ignore_ascii_case(host))
        })
    }
}

pub(super) async fn check(
    State(hosts): State<Arc<HostPolicy>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let headers = request.headers();
    if headers.get(header::HOST).is_some_and(|host| !hosts.allows(host)) {
        return Err(ApiError::new(
            Kind::BadRequest,
            "the Host header names another host, and this node serves only loopback",
        ));
    }
    if is_cross_site(headers) {
        return Err(ApiError::new(
            Kind::BadRequest,
            "cross-site requests from a browser are refused",
        ));
    }
    let mut response = next.run(request).await;
    // A stored value must never be taken for a page of this origin.
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(response)
}

fn is_cross_site(headers: &HeaderMap) -> bool {
    let is_own = |origin: &HeaderValue| {
        let authority = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
        authority
            .zip(headers.get(header::HOST))
            .is_some_and(|((_, authority), host)| host == authority)
    };
    headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none")
        || headers.get(header::ORIGIN).is_some_and(|origin| !is_own(origin))
}
