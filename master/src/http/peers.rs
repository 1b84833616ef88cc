//! The routes through which nodes [enrol](crate::enrolment) and take a [census](crate::census), and
//! what a node serves until it has enrolled.
//!
//! They take no bearer token: each message is [sealed](Seal).

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::body::to_bytes;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::StatusCode;
use axum::routing::{MethodRouter, get};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tracing::warn;

use super::admin::group_status;
use super::{ApiError, Kind};
use crate::admin::deadline;
use crate::census::{Inquiry, Question, ReplicaQuestion, TallyQuestion};
use crate::enrolment::{
    Application, Challenge, GREET_ROUTE, Greeting, GroupStatus, JOIN_ROUTE, Lobby,
    MAX_MESSAGE_BYTES, STATUS_ROUTE, Seal,
};
use crate::format::{self, Format};
use crate::node::Node;

type Client = ConnectInfo<SocketAddr>;

/// A refused node keeps asking, and anyone can ask.
static WARNINGS: LazyLock<DefaultDirectRateLimiter> = LazyLock::new(|| {
    RateLimiter::direct(Quota::per_minute(NonZeroU32::new(6).expect("it is not 0")))
});

/// A route whose GET gives a challenge. Its POST opens a message that answers the challenge, and seals
/// what `answer` makes of it.
fn exchange<S, Q, A, F>(seal: &Seal, answer: fn(S, Q) -> F) -> MethodRouter<S>
where
    S: Clone + Send + Sync + 'static,
    Q: Format + DeserializeOwned + Send + 'static,
    A: Format + Serialize,
    F: Future<Output = Result<A, ApiError>> + Send + 'static,
{
    let (issuer, seal) = (seal.clone(), seal.clone());
    let route = get(async move || issuer.challenge().to_string());
    route.post(move |State(state), ConnectInfo(from): Client, request: Request| async move {
        let challenge = request.headers().get(Challenge::HEADER);
        let challenge = challenge.and_then(|text| Challenge::parse(text.as_bytes()));
        let body = request.into_body();
        let Some(Ok(request)) = deadline().limit(to_bytes(body, MAX_MESSAGE_BYTES)).await else {
            let reason =
                format!("the {} is late, cut short or over {MAX_MESSAGE_BYTES} bytes", Q::NAME);
            return Err(ApiError::bad_request(reason));
        };
        let message = seal.open_request(challenge, &request).map_err(|refusal| {
            if WARNINGS.check().is_ok() {
                warn!(from = %from.ip(), "another node's {} is refused: {refusal}", Q::NAME);
            }
            ApiError::new(Kind::Unauthorized, refusal)
        })?;
        let question = format::decode(message).map_err(ApiError::bad_request)?;
        Ok(seal.close(&request, &format::encode(&answer(state, question).await?)))
    })
}

pub(super) fn routes(seal: &Seal) -> Router<Arc<Node>> {
    let join = |node: Arc<Node>, application| async move { Ok(node.admit(&application).await) };
    let greet = |node: Arc<Node>, greeting| async move {
        node.book.hear(greeting);
        Ok(node.book.greeting())
    };
    let status = |node: Arc<Node>, _: GroupStatus| async move {
        let status =
            group_status(&node).await.map_err(|error| ApiError::new(Kind::NoLeader, error))?;
        Ok(GroupStatus(status.to_string()))
    };
    let tally = |node: Arc<Node>, it: TallyQuestion| async move { Ok(it.answer(&node).await) };
    let replica = |node: Arc<Node>, it: ReplicaQuestion| async move { Ok(it.answer(&node).await) };
    let testify =
        |node: Arc<Node>, inquiry: Inquiry| async move { Ok(node.testify(&inquiry).await) };
    Router::new()
        .route(Inquiry::ROUTE, exchange(seal, testify))
        .route(JOIN_ROUTE, exchange(seal, join))
        .route(GREET_ROUTE, exchange(seal, greet))
        .route(STATUS_ROUTE, exchange(seal, status))
        .route(TallyQuestion::ROUTE, exchange(seal, tally))
        .route(ReplicaQuestion::ROUTE, exchange(seal, replica))
}

pub(super) fn lobby(seal: &Seal, lobby: watch::Sender<Lobby>) -> Router {
    type Shared = watch::Sender<Lobby>;
    let unready = async |State(lobby): State<Shared>| {
        (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", lobby.borrow().reason))
    };
    let join = |lobby: Shared, _: Application| async move { Ok(lobby.borrow().verdict()) };
    let greet = |lobby: Shared, greeting| async move {
        lobby.send_modify(|lobby| lobby.hear(greeting));
        Err::<Greeting, _>(ApiError::new(Kind::NoLeader, "the node is in no cluster"))
    };
    let refuse =
        async |State(lobby): State<Shared>| ApiError::new(Kind::NoLeader, &lobby.borrow().reason);
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(unready))
        .route(JOIN_ROUTE, exchange(seal, join))
        .route(GREET_ROUTE, exchange(seal, greet))
        .fallback(refuse)
        .with_state(lobby)
}
