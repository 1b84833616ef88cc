//! The routes of a sequence, which never gives out an id twice.

use axum::Json;
use axum::extract::{Request, State};
use raftstore_api::ErrorKind;
use raftstore_api::data::{Ids, LastId, SequenceRequest};

use super::outcome::exhausted;
use super::request::{DataRequest, DataRoute};
use crate::http::{ApiError, App};
use crate::service::keys::RouteError;
use crate::state::kv::{Action, Reply};

/// Show the last id that a sequence has given out
#[utoipa::path(
    get,
    path = "/v1/volumes/{vol}/sequences/{*name}",
    operation_id = "showSequence",
    params(("name" = String, Path)),
    responses((status = 200, description = "The sequence has given out ids", body = LastId)),
)]
pub(super) async fn show(State(app): App, request: Request) -> Result<Json<LastId>, ApiError> {
    let request = DataRequest::read(&app, request, DataRoute::Sequence).await?;
    let name = request.name()?;
    match request.call().await?.show_sequence(name).await? {
        Reply::LastId(Some(last)) => Ok(Json(LastId { last })),
        Reply::LastId(None) => {
            Err(ApiError::new(ErrorKind::NoKey, "the sequence has given out no id"))
        }
        _ => Err(RouteError::Unreadable.into()),
    }
}

/// Take ids from a sequence
#[utoipa::path(
    post,
    path = "/v1/volumes/{vol}/sequences/{*name}",
    operation_id = "advanceSequence",
    params(("name" = String, Path), SequenceRequest),
    responses((status = 200, description = "Ids that were never given out before", body = Ids)),
)]
pub(super) async fn advance(State(app): App, request: Request) -> Result<Json<Ids>, ApiError> {
    let request = DataRequest::read(&app, request, DataRoute::Sequence).await?;
    let (name, SequenceRequest { count }) = (request.name()?, request.parameters.parse()?);
    let count = count.unwrap_or(1);
    match request.call().await?.act(name, Action::Advance { name, count }).await? {
        Reply::Advanced(first) => Ok(Json(Ids { first, count })),
        Reply::Exhausted => Err(exhausted()),
        _ => Err(RouteError::OutcomeUnknown.into()),
    }
}
