//! Sequences: ids that are never given out twice.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use serde::Serialize;
use utoipa::ToSchema;

use super::outcome::exhausted;
use super::request::{CommonHeaders, CommonParameters, DataRequest, Route};
use crate::http::ApiError;
use crate::http::error::ErrorBody;
use crate::kv::{Action, Reply};
use crate::node::Node;
use crate::router::RouteError;

const MAX_COUNT: u32 = 1_000_000;

/// The ids from `first` up to, and not including, `first + count`.
#[derive(Serialize, ToSchema)]
pub(super) struct Ids {
    first: u64,
    count: u32,
}

/// Take ids from a sequence
#[utoipa::path(
    post,
    path = "/v1/volumes/{vol}/sequences/{*name}",
    operation_id = "advanceSequence",
    tag = "data",
    params(
        ("vol" = String, Path),
        ("name" = String, Path),
        ("count" = Option<u32>, Query, minimum = 1, maximum = 1000000, description = "1 by default"),
        CommonParameters,
        CommonHeaders,
    ),
    responses(
        (status = 200, description = "Ids that were never given out before", body = Ids),
        (status = "default", description = "An error", body = ErrorBody),
    ),
)]
pub(super) async fn advance(
    State(node): State<Arc<Node>>,
    request: Request,
) -> Result<Json<Ids>, ApiError> {
    let request = DataRequest::read(request, Route::Sequence).await?;
    let (name, count) = (request.name()?, request.parameters.number("count", 1..=MAX_COUNT)?);
    let count = count.unwrap_or(1);
    match request.call(&node).await?.act(name, Action::Advance { name, count }).await? {
        Reply::Advanced(first) => Ok(Json(Ids { first, count })),
        Reply::Exhausted => Err(exhausted()),
        _ => Err(RouteError::OutcomeUnknown.into()),
    }
}
