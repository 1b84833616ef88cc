//! The routes that other nodes call: to [join and greet](crate::node::peers), and to ask about this
//! node's [status](crate::service::status). It also has the routes of a node that is in no cluster.
//!
//! The routes for other nodes take no bearer token. Each message is [signed](Signer) instead.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::body::to_bytes;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::StatusCode;
use axum::routing::{MethodRouter, get};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use raftstore_api::ErrorKind;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tracing::warn;

use super::ApiError;
use super::admin::group_status;
use crate::base::deadline::Deadline;
use crate::base::format::{self, Format};
use crate::control::join::JoinStatus;
use crate::node::peers::{
    Challenge, GREET_ROUTE, Greeting, GroupStatus, JOIN_ROUTE, JoinRequest, MAX_MESSAGE_BYTES,
    STATUS_ROUTE, Signer,
};
use crate::service::Services;
use crate::service::status::{HealthQuestion, Question, ReplicaQuestion, SummaryQuestion};

type Client = ConnectInfo<SocketAddr>;

/// Limits the warnings about refused messages, since a refused node keeps asking and anyone can ask.
static WARNINGS: LazyLock<DefaultDirectRateLimiter> = LazyLock::new(|| {
    RateLimiter::direct(Quota::per_minute(NonZeroU32::new(6).expect("it is not 0")))
});

/// Makes a route for one kind of signed message. Its GET gives a challenge. Its POST verifies a
/// message that was signed for that challenge, passes it to `answer`, and signs the result.
fn exchange<S, Q, A, F>(signer: &Signer, answer: fn(S, Q) -> F) -> MethodRouter<S>
where
    S: Clone + Send + Sync + 'static,
    Q: Format + DeserializeOwned + Send + 'static,
    A: Format + Serialize,
    F: Future<Output = Result<A, ApiError>> + Send + 'static,
{
    let (issuer, signer) = (signer.clone(), signer.clone());
    let route = get(async move || issuer.challenge().to_string());
    route.post(move |State(state), ConnectInfo(from): Client, request: Request| async move {
        let challenge = request.headers().get(Challenge::HEADER);
        let challenge = challenge.and_then(|text| Challenge::parse(text.as_bytes()));
        let body = request.into_body();
        let Some(Ok(request)) = Deadline::standard().limit(to_bytes(body, MAX_MESSAGE_BYTES)).await
        else {
            let reason =
                format!("the {} is late, cut short or over {MAX_MESSAGE_BYTES} bytes", Q::NAME);
            return Err(ApiError::bad_request(reason));
        };
        let message = signer.verify_request(challenge, &request).map_err(|refusal| {
            if WARNINGS.check().is_ok() {
                warn!(from = %from.ip(), "another node's {} is refused: {refusal}", Q::NAME);
            }
            ApiError::new(ErrorKind::Unauthorized, refusal)
        })?;
        let question = format::decode(message).map_err(ApiError::bad_request)?;
        Ok(signer.sign(&request, &format::encode(&answer(state, question).await?)))
    })
}

/// Makes the route at which other nodes ask this node the status question `Q`.
fn question<Q>(signer: &Signer) -> Router<Arc<Services>>
where
    Q: Question<Answer: Serialize> + DeserializeOwned + 'static,
{
    let answer =
        |app: Arc<Services>, question: Q| async move { Ok(question.answer(&app.status).await) };
    Router::new().route(Q::ROUTE, exchange(signer, answer))
}

/// The routes that a running node serves to other nodes.
pub(super) fn routes(signer: &Signer) -> Router<Arc<Services>> {
    let join = |app: Arc<Services>, request| async move { Ok(app.admission.admit(&request).await) };
    let greet = |app: Arc<Services>, greeting| async move {
        app.node.peers.book.hear(greeting);
        Ok(app.node.peers.book.greeting())
    };
    let status = |app: Arc<Services>, _: GroupStatus| async move {
        let status = group_status(&app.node)
            .await
            .map_err(|error| ApiError::new(ErrorKind::NoLeader, error))?;
        Ok(GroupStatus(serde_json::to_string(&status).expect("it is plain data")))
    };
    Router::new()
        .route(JOIN_ROUTE, exchange(signer, join))
        .route(GREET_ROUTE, exchange(signer, greet))
        .route(STATUS_ROUTE, exchange(signer, status))
        .merge(question::<HealthQuestion>(signer))
        .merge(question::<SummaryQuestion>(signer))
        .merge(question::<ReplicaQuestion>(signer))
}

/// The routes of a node that is in no cluster. It is alive but not ready, tells other founders whether
/// it is founding too, notes who greets it, and refuses all else with the reason in `join_status`.
pub(super) fn join_status(signer: &Signer, join_status: watch::Sender<JoinStatus>) -> Router {
    type Shared = watch::Sender<JoinStatus>;
    let unready = async |State(join_status): State<Shared>| {
        (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", join_status.borrow().reason))
    };
    let join =
        |join_status: Shared, _: JoinRequest| async move { Ok(join_status.borrow().reply()) };
    let greet = |join_status: Shared, greeting| async move {
        join_status.send_modify(|join_status| join_status.hear(greeting));
        Err::<Greeting, _>(ApiError::new(ErrorKind::NoLeader, "the node is in no cluster"))
    };
    let refuse = async |State(join_status): State<Shared>| {
        ApiError::new(ErrorKind::NoLeader, &join_status.borrow().reason)
    };
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(unready))
        .route(JOIN_ROUTE, exchange(signer, join))
        .route(GREET_ROUTE, exchange(signer, greet))
        .fallback(refuse)
        .with_state(join_status)
}
