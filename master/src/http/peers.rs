//! The routes through which nodes [enrol](crate::enrolment), and all that a node serves until it has.

use std::sync::Arc;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{ApiError, Kind};
use crate::admin::deadline;
use crate::enrolment::{Application, GREET_ROUTE, JOIN_ROUTE, Lobby};
use crate::format::{self, Format};
use crate::node::Node;

/// Room for a directory of the most nodes with the longest addresses.
const MAX_MESSAGE_BYTES: usize = 512 << 10;

pub(super) fn routes() -> Router<Arc<Node>> {
    Router::new().route(JOIN_ROUTE, post(join)).route(GREET_ROUTE, post(greet))
}

async fn read<T: Format + DeserializeOwned>(body: Body) -> Result<T, ApiError> {
    let bytes = deadline().limit(to_bytes(body, MAX_MESSAGE_BYTES)).await.and_then(Result::ok);
    let unread = || format!("the {} is late, cut short or over {MAX_MESSAGE_BYTES} bytes", T::NAME);
    let bytes = bytes.ok_or_else(|| ApiError::new(Kind::BadRequest, unread()))?;
    format::decode(&bytes).map_err(|error| ApiError::new(Kind::BadRequest, error))
}

async fn join(State(node): State<Arc<Node>>, body: Body) -> Result<Vec<u8>, ApiError> {
    Ok(format::encode(&node.admit(&read(body).await?).await))
}

async fn greet(State(node): State<Arc<Node>>, body: Body) -> Result<Vec<u8>, ApiError> {
    node.book.hear(read(body).await?);
    Ok(format::encode(&node.book.greeting()))
}

pub(super) fn lobby(lobby: watch::Sender<Lobby>) -> Router {
    type Shared = State<watch::Sender<Lobby>>;
    let unready = async |State(lobby): Shared| {
        (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", lobby.borrow().reason))
    };
    let verdict = async |State(lobby): Shared, body: Body| {
        read::<Application>(body).await.map(|_| format::encode(&lobby.borrow().verdict()))
    };
    let visit = async |State(lobby): Shared, body: Body| {
        let greeting = read(body).await?;
        lobby.send_modify(|lobby| lobby.hear(greeting));
        Ok::<_, ApiError>(StatusCode::NO_CONTENT)
    };
    let refuse = async |State(lobby): Shared| ApiError::new(Kind::NoLeader, &lobby.borrow().reason);
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(unready))
        .route(JOIN_ROUTE, post(verdict))
        .route(GREET_ROUTE, post(visit))
        .fallback(refuse)
        .with_state(lobby)
}
