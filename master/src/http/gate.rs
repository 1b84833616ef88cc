//! The middleware that every request passes before its handler.
//!
//! In order, it applies the browser guard, the cap on requests in flight, the access check, the
//! route's contract and the route's rate limit. The probes and the status page's files get only the
//! guard and their contracts. A message from another node gets the guard and a cap of its own, and
//! its handler checks its signature.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody, to_bytes};
use axum::extract::{MatchedPath, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode, Version, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use raftstore_api::ErrorKind;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::access::{AuthenticatedUser, Pass};
use super::body::Budget;
use super::catalogue::Route;
use super::contract::Contract;
use super::parameters::Parameters;
use super::{ApiError, HttpPolicy, data, page};
use crate::base::deadline::Deadline;
use crate::service::Services;
use crate::service::keys::{Answers, SMALL_ANSWER_BYTES};

const PROBES: [&str; 2] = ["/healthz", "/readyz"];
/// How many messages under `/peer/` may be in flight. A message is held whole before its signature
/// can be checked, so anyone can make the node hold one. This cap is separate from
/// `--max-requests`, so such messages cannot crowd out clients.
const MAX_PEER_MESSAGES: usize = 64;
/// The most bytes of request bodies that the node holds.
const BODY_BYTES: usize = 256 << 20;
/// The most bytes of large bodies that are read at once.
const LARGE_BODY_BYTES: usize = 32 << 20;

/// An HTTP/2 connection can leave hundreds of answers unread. So an answer longer than this keeps its
/// request in flight until it has been sent.
const SHORT_HTTP2_ANSWER_BYTES: usize = 512;

/// The state that all requests through one router share.
pub(super) struct Gate {
    policy: HttpPolicy,
    /// The node's services, or `None` while the node is in no cluster.
    services: Option<Arc<Services>>,
    /// A permit for each request that may be in flight.
    requests: Arc<Semaphore>,
    peer_messages: Arc<Semaphore>,
    bodies: Budget,
}

/// What the gate has learnt about a request. The handler gets it as a request extension.
#[derive(Clone)]
pub(super) struct RequestContext {
    pub(super) parameters: Parameters,
    /// The user who sent the request, or `None` if it was let in without a user's keys.
    pub(super) user: Option<AuthenticatedUser>,
    /// Only a request that may last has one.
    pub(super) pass: Option<Box<Pass>>,
    /// Whether the node shows its read-only views to anyone.
    pub(super) has_public_reads: bool,
    /// The deadline that the client chose with `timeout_ms`. Only data routes have one.
    pub(super) deadline: Option<Deadline>,
    /// The budget within which the handler must read the body.
    pub(super) bodies: Budget,
}

impl RequestContext {
    pub(super) fn take(head: &mut Parts) -> Self {
        head.extensions.remove().expect("the gate comes before every handler")
    }
}

/// The middleware itself. It admits or refuses the request, runs the handler, and charges the response.
pub(super) async fn pass(State(gate): State<Arc<Gate>>, request: Request, next: Next) -> Response {
    let (mut head, mut body) = request.into_parts();
    let mut response = match gate.admit(&mut head, &mut body).await {
        Err(refusal) => {
            gate.bodies.discard(&head.headers, body).await;
            refusal
        }
        Ok(place) => {
            // A large answer to a GET may be refused as if nothing had changed. Some admin routes
            // do change state on GET, but their answers are small, and so are never refused.
            let (is_read, version) = (head.method == Method::GET, head.version);
            let response = next.run(Request::from_parts(head, body)).await;
            let response = match &gate.services {
                Some(services) => charge(&services.keys.answers, response, is_read).await,
                None => response,
            };
            if version == Version::HTTP_2 && length(&response) > SHORT_HTTP2_ANSWER_BYTES {
                hold_until_sent(response, place).await
            } else {
                response
            }
        }
    };
    // A browser must never take a stored value for a page of this origin.
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

impl Gate {
    pub(super) fn new(policy: HttpPolicy, services: Option<Arc<Services>>) -> Self {
        Self {
            requests: Semaphore::new(policy.max_requests).into(),
            peer_messages: Semaphore::new(MAX_PEER_MESSAGES).into(),
            bodies: Budget::new(BODY_BYTES, LARGE_BODY_BYTES),
            policy,
            services,
        }
    }

    /// Runs the checks, and attaches an [`RequestContext`] to a client's request that passes them. Returns the
    /// permit that counts the request as in flight. A probe or a static file needs none.
    async fn admit(
        &self,
        head: &mut Parts,
        body: &mut Body,
    ) -> Result<Option<OwnedSemaphorePermit>, Response> {
        let pattern = head.extensions.get::<MatchedPath>().map_or("", MatchedPath::as_str);
        self.policy.hosts.check(&head.headers).map_err(ApiError::into_response)?;
        if pattern.starts_with("/peer/") {
            let reason = "the node has too many messages of other nodes in flight";
            let refuse = |_| ApiError::new(ErrorKind::Overloaded, reason).into_response();
            return Arc::clone(&self.peer_messages).try_acquire_owned().map(Some).map_err(refuse);
        }
        let is_open = PROBES.contains(&pattern) || page::is_file(pattern);
        let place = (!is_open).then(|| Arc::clone(&self.requests).try_acquire_owned());
        let place = place.transpose().map_err(|_| {
            let most = self.policy.max_requests;
            let reason = format!("the node has {most} requests in flight, which is --max-requests");
            ApiError::new(ErrorKind::Overloaded, reason).into_response()
        })?;
        let mut parameters = Parameters::default();
        parameters.extend(head.uri.query().unwrap_or_default().as_bytes());
        let deadline = pattern.starts_with("/v1/volumes/").then(|| data::deadline(&parameters));
        let mut accepted = RequestContext {
            parameters,
            user: None,
            pass: None,
            has_public_reads: self.policy.access.public_reads,
            deadline,
            bodies: self.bodies.clone(),
        };
        if !is_open {
            let metadata = self.services.as_ref().map(|services| &services.node.metadata);
            let user = self.policy.access.check(head, pattern, &accepted, metadata).await;
            accepted.user = user.map_err(ApiError::into_response)?;
            accepted.pass =
                data::may_last(pattern).then(|| self.policy.access.pass(head, &accepted).into());
        }
        if let Some(contract) = Contract::of(&head.method, pattern) {
            contract.accept(head, body, &mut accepted).await?;
        }
        if !is_open {
            self.apply_rate_limit(&head.method, pattern, deadline).await?;
        }
        head.extensions.insert(accepted);
        Ok(place)
    }

    /// Waits until the route's rate limit, if it has one, lets the request through, or else refuses it.
    async fn apply_rate_limit(
        &self,
        method: &Method,
        pattern: &str,
        deadline: Option<Deadline>,
    ) -> Result<(), Response> {
        let limits = self.services.as_ref().map(|it| &it.rate_limits).filter(|it| it.are_set());
        let Some((limits, route)) =
            limits.and_then(|it| Some((it, Route::serving(method, pattern)?)))
        else {
            return Ok(());
        };
        limits.admit(&route.name, deadline).await.map_err(|reason| {
            match route.path.starts_with("/v1/") {
                true => ApiError::new(ErrorKind::RateLimited, reason).into_response(),
                false => (StatusCode::TOO_MANY_REQUESTS, reason).into_response(),
            }
        })
    }
}

/// An answer that holds a share of some budget until its last byte has been sent.
struct Charged<S> {
    bytes: Bytes,
    _share: S,
}

impl<S> AsRef<[u8]> for Charged<S> {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn length(response: &Response) -> usize {
    response.body().size_hint().lower() as usize
}

async fn hold_until_sent(response: Response, share: impl Send + 'static) -> Response {
    let (head, body) = response.into_parts();
    let bytes = to_bytes(body, usize::MAX).await.expect("an answer is whole, in memory");
    Response::from_parts(head, Body::from(Bytes::from_owner(Charged { bytes, _share: share })))
}

/// Charges a large answer to the budget for answers. If the budget has no room, the answer is
/// replaced by a refusal, but only if its request changed nothing.
async fn charge(answers: &Arc<Answers>, response: Response, changed_nothing: bool) -> Response {
    let length = length(&response);
    if length <= SMALL_ANSWER_BYTES {
        return response;
    }
    let mut charge = answers.charge();
    if let Err(refusal) = charge.set(length)
        && changed_nothing
    {
        return ApiError::from(refusal).into_response();
    }
    hold_until_sent(response, charge).await
}
