//! What every request passes before its handler: the browser guard, access, the route's contract,
//! and limits.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{MatchedPath, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::catalogue::Route;
use super::contract::Contract;
use super::data;
use super::parameters::Parameters;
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
    let (mut head, mut body) = request.into_parts();
    let mut response = match gate.admit(&mut head, &mut body).await {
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
    async fn admit(
        &self,
        head: &mut Parts,
        body: &mut Body,
    ) -> Result<Option<SemaphorePermit<'_>>, Response> {
        let pattern = head.extensions.get::<MatchedPath>().map_or("", MatchedPath::as_str);
        self.hosts.check(&head.headers).map_err(ApiError::into_response)?;
        if pattern.starts_with("/peer/") {
            let reason = "the node has too many messages of other nodes in flight";
            let refuse = |_| ApiError::new(Kind::Overloaded, reason).into_response();
            return PEER_PLACES.try_acquire().map(Some).map_err(refuse);
        }
        let is_open = PROBES.contains(&pattern) || page::is_file(pattern);
        let place = (!is_open).then(|| self.pressure.admit()).transpose();
        let place = place.map_err(ApiError::into_response)?;
        let mut parameters = Parameters::default();
        parameters.extend(head.uri.query().unwrap_or_default().as_bytes());
        let deadline = pattern.starts_with("/v1/volumes/").then(|| data::deadline(&parameters));
        let user = match is_open {
            true => Ok(None),
            false => {
                self.access.check(head, &parameters, pattern, self.node.as_deref(), deadline).await
            }
        };
        let user = user.map_err(ApiError::into_response)?;
        if let Some(contract) = Contract::of(&head.method, pattern) {
            contract.accept(head, body, &mut parameters, deadline).await?;
        }
        if !is_open && let Some(refusal) = self.wait_for_turn(&head.method, pattern, deadline).await
        {
            return Err(refusal);
        }
        head.extensions.insert(parameters);
        if let Some(user) = user {
            head.extensions.insert(user);
        }
        if let Some(deadline) = deadline {
            head.extensions.insert(deadline);
        }
        Ok(place)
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
