//! What every request passes before its handler: the browser guard, access, and rate limits.

use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::catalogue::Route;
use super::throttle::Throttle;
use super::{Access, HostPolicy};
use crate::node::Node;

pub(super) struct Gate {
    pub(super) hosts: HostPolicy,
    pub(super) access: Access,
    /// `None` in the lobby.
    pub(super) node: Option<Arc<Node>>,
    pub(super) throttle: Throttle,
}

pub(super) async fn pass(State(gate): State<Arc<Gate>>, request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    let mut response = match gate.refusal(&head).await {
        Some(refusal) => {
            super::body::discard(&head.headers, body).await;
            refusal
        }
        None => next.run(Request::from_parts(head, body)).await,
    };
    // A stored value must never be taken for a page of this origin.
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

impl Gate {
    async fn refusal(&self, head: &Parts) -> Option<Response> {
        let pattern = head.extensions.get::<MatchedPath>().map_or("", MatchedPath::as_str);
        if let Err(error) = self.hosts.check(&head.headers) {
            return Some(error.into_response());
        }
        if let Err(error) = self.access.check(head, pattern, self.node.as_deref()).await {
            return Some(([(header::WWW_AUTHENTICATE, "Bearer")], error).into_response());
        }
        let view = Some(self.node.as_ref()?.metadata.view())
            .filter(|view| !view.rate_limits.is_empty())?;
        let route = Route::serving(&head.method, pattern)?;
        self.throttle.admit(route, view.rate_limits.get(&route.name)?).await
    }
}
