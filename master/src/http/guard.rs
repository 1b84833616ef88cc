//! Keeps web pages from using a visitor's browser against the node.
//!
//! CubeFS's routes change state on GET, so a link or an image on any site could delete a volume.
//! Cross-site requests are therefore refused. A site can also point its own name at 127.0.0.1 to
//! become same-origin (DNS rebinding), and only the `Host` header reveals that.

use std::net::{IpAddr, SocketAddr};

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, header};
use raftstore_api::ErrorKind;

use super::ApiError;

/// Which hosts a request's `Host` header may name.
#[derive(Clone)]
pub(crate) enum HostPolicy {
    /// Only loopback addresses, and these names.
    Loopback(Vec<String>),
    /// Any host. The node either has a token, or listens off loopback and so cannot know all the
    /// names that lead to it.
    Any,
}

impl HostPolicy {
    /// Chooses the policy for a node that is bound to `bound`. `own` are the addresses that the
    /// operator gave the node. A node that asks for a token need not check hosts, since a page has
    /// no token to show.
    pub(crate) fn new(bound: SocketAddr, own: [&str; 2], has_token: bool) -> Self {
        if has_token || !bound.ip().is_loopback() {
            return Self::Any;
        }
        let host = |address: &str| Some(address.parse::<Authority>().ok()?.host().to_owned());
        Self::Loopback(own.into_iter().chain(["localhost"]).filter_map(host).collect())
    }

    pub(super) fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let problem = if headers.get(header::HOST).is_some_and(|host| !self.allows(host)) {
            "the Host header names another host, and this node serves only loopback"
        } else if is_cross_site(headers) {
            "cross-site requests from a browser are refused"
        } else {
            return Ok(());
        };
        Err(ApiError::new(ErrorKind::BadRequest, problem))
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

/// Whether the headers that a browser adds show that the request comes from another site.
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
