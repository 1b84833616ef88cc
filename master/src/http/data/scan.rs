//! `GET /keys`: a page of keys in byte order.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use serde::Serialize;
use utoipa::ToSchema;

use super::cursor::Cursor;
use super::json::Base64;
use super::request::{CommonHeaders, CommonParameters, DataRequest, Route, check_length};
use super::{MAX_ITEMS, MAX_JSON_BYTES};
use crate::http::ApiError;
use crate::http::error::ErrorBody;
use crate::http::parameters::{BadParameter, Parameters};
use crate::kv::{Item, MAX_KEY_BYTES, Scan, Span};
use crate::metadata::VolumeId;
use crate::node::Node;
use crate::store::Direction;

const DEFAULT_ITEMS: u32 = 1000;
/// What is left of a page beside its cursor, which holds three keys in base64.
const MAX_WEIGHT: u32 = (MAX_JSON_BYTES - 5 * MAX_KEY_BYTES) as u32;

#[derive(Serialize, ToSchema)]
pub(super) struct ScanPage {
    items: Vec<ScanItem>,
    /// Gives the next page. Only null ends the scan
    cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct ScanItem {
    key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Base64>,
    version: u64,
}

/// List keys in byte order, a page at a time
#[utoipa::path(
    get,
    path = "/v1/volumes/{vol}/keys",
    operation_id = "scanKeys",
    tag = "data",
    params(
        ("vol" = String, Path),
        ("prefix" = Option<String>, Query, description = "Only keys that start so"),
        ("start" = Option<String>, Query, description = "Only this key and later ones"),
        ("end" = Option<String>, Query, description = "Only keys before this one"),
        ("limit" = Option<u32>, Query, minimum = 1, maximum = 10000, description = "1000 by default"),
        ("reverse" = Option<bool>, Query, description = "From the last key to the first"),
        ("values" = Option<bool>, Query, description = "With false, values are left out"),
        ("cursor" = Option<String>, Query, description = "That of the page before"),
        CommonParameters,
        CommonHeaders,
    ),
    responses(
        (status = 200, description = "A page", body = ScanPage),
        (status = "default", description = "An error", body = ErrorBody),
    ),
)]
pub(super) async fn scan(
    State(node): State<Arc<Node>>,
    request: Request,
) -> Result<Json<ScanPage>, ApiError> {
    let request = DataRequest::read(request, Route::Scan).await?;
    let parameters = &request.parameters;
    let max_items = parameters.number("limit", 1..=MAX_ITEMS)?.unwrap_or(DEFAULT_ITEMS);
    let with_values = parameters.optional("values")?.unwrap_or(true);
    let call = request.call(&node).await?;
    let volume = call.volume().id;
    let (whole, direction, next) = position(parameters, volume)?;
    let span = next.map_or_else(|| whole.clone(), |key| whole.onward(&key, direction));
    let scan = Scan { span, direction, with_values, max_items, max_weight: MAX_WEIGHT };

    let (items, next) = call.scan(&scan).await?;
    let show = |Item { key, version, value }| ScanItem {
        key,
        value: with_values.then_some(Base64(value)),
        version: version.0,
    };
    Ok(Json(ScanPage {
        items: items.into_iter().map(show).collect(),
        cursor: next.map(|next| Cursor { whole, direction, next }.to_text(volume)),
    }))
}

/// The scan's whole span, its direction, and the key that it goes on from. A cursor holds all three,
/// so parameters that come with one must agree with it.
fn position(
    parameters: &Parameters,
    volume: VolumeId,
) -> Result<(Span, Direction, Option<String>), ApiError> {
    let span = named_span(parameters)?;
    let direction = parameters
        .optional("reverse")?
        .map(|is_reverse| if is_reverse { Direction::Reverse } else { Direction::Forward });
    let Some(text) = parameters.text("cursor") else {
        let everything = || Span::new(None, None);
        return Ok((
            span.unwrap_or_else(everything),
            direction.unwrap_or(Direction::Forward),
            None,
        ));
    };
    let refuse = |problem| ApiError::from(BadParameter::new("cursor", problem));
    let cursor = Cursor::from_text(text, volume)
        .ok_or_else(|| refuse("it is damaged, or is not of a scan of this volume"))?;
    if span.is_some_and(|span| span != cursor.whole)
        || direction.is_some_and(|direction| direction != cursor.direction)
    {
        return Err(refuse("it is of a scan with another prefix, start, end or direction"));
    }
    Ok((cursor.whole, cursor.direction, Some(cursor.next)))
}

fn named_span(parameters: &Parameters) -> Result<Option<Span>, ApiError> {
    let [prefix, start, end] = ["prefix", "start", "end"].map(|name| {
        let key = parameters.text(name);
        check_length(name, key.map_or(0, str::len), MAX_KEY_BYTES).map(|()| key)
    });
    Ok(match (prefix?, start?, end?) {
        (None, None, None) => None,
        (prefix, start, end) => {
            Some(Span::of_prefix(prefix.unwrap_or_default()).intersection(&Span::new(start, end)))
        }
    })
}
