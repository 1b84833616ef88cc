//! What every request passes before its handler: the browser guard, access, and limits.

use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::catalogue::Route;
use super::data;
use super::throttle::Throttle;
use super::{Access, ApiError, HostPolicy, Kind, Pressure, page};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::deadline::Deadline;
use crate::node::Node;

const PROBES: [&str; 2] = ["/healthz", "/readyz"];
/// A message under `/peer/` is held whole before its seal can be checked, so anyone can have the
/// node hold one. They take none of the clients' places.
static PEER_PLACES: Semaphore = Semaphore::const_new(64);

pub(super) struct Gate {
    pub(super) hosts: HostPolicy,
    pub(super) access: Access,
    /// `None` in the lobby.
    pub(super) node: Option<Arc<Node>>,
    pub(super) throttle: Throttle,
    pub(super) pressure: Pressure,
}

pub(super) async fn pass(State(gate): State<Arc<Gate>>, request: Request, next: Next) -> Response {
    let (mut head, body) = request.into_parts();
    let mut response = match gate.admit(&mut head).await {
        Err(refusal) => {
            super::body::discard(&head.headers, body).await;
            refusal
        }
        Ok(_place) => {
            // The admin routes that change something on GET have small answers.
            let is_read = head.method == Method::GET;
            gate.pressure.charge(next.run(Request::from_parts(head, body)).await, is_read).await
        }
    };
    // A stored value must never be taken for a page of this origin.
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

impl Gate {
    /// Gives the request's place among those in flight. A probe or a static file needs none.
    async fn admit(&self, head: &mut Parts) -> Result<Option<SemaphorePermit<'_>>, Response> {
        let pattern = head.extensions.get::<MatchedPath>().map_or("", MatchedPath::as_str);
        self.hosts.check(&head.headers).map_err(ApiError::into_response)?;
        if PROBES.contains(&pattern) || page::is_file(pattern) {
            return Ok(None);
        }
        if pattern.starts_with("/peer/") {
            let reason = "the node has too many messages of other nodes in flight";
            let refuse = |_| ApiError::new(Kind::Overloaded, reason).into_response();
            return PEER_PLACES.try_acquire().map(Some).map_err(refuse);
        }
        let place = self.pressure.admit().map_err(ApiError::into_response)?;
        let deadline = pattern.starts_with("/v1/volumes/").then(|| data::deadline(&head.uri));
        let allowed = self.access.check(head, pattern, self.node.as_deref(), deadline).await;
        let allowed = allowed
            .map_err(|error| ([(header::WWW_AUTHENTICATE, "Bearer")], error).into_response())?;
        if let Some(refusal) = self.wait_for_turn(&head.method, pattern, deadline).await {
            return Err(refusal);
        }
        if let Some(only_volume) = allowed {
            head.extensions.insert(only_volume);
        }
        if let Some(deadline) = deadline {
            head.extensions.insert(deadline);
        }
        Ok(Some(place))
    }

    /// Gives the refusal, if the route has a rate limit and the wait would be too long.
    async fn wait_for_turn(
        &self,
        method: &Method,
        pattern: &str,
        deadline: Option<Deadline>,
    ) -> Option<Response> {
        let view = Some(self.node.as_ref()?.metadata.view())
            .filter(|view| !view.rate_limits.is_empty())?;
        let route = Route::serving(method, pattern)?;
        self.throttle.admit(route, view.rate_limits.get(&route.name)?, deadline).await
    }
}
