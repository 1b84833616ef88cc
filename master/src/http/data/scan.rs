//! `GET /keys`: a page of keys in byte order.

use axum::Json;
use axum::extract::{Request, State};
use raftstore_api::data::{Base64, ScanItem, ScanPage, ScanRequest};
use raftstore_api::limits::{MAX_JSON_BYTES, MAX_KEY_BYTES};

use super::cursor::{self, Cursor};
use super::request::{DataRequest, DataRoute, check_length};
use crate::http::parameters::BadParameter;
use crate::http::{ApiError, App};
use crate::state::kv::{Item, Listing, Scan, Span};
use crate::state::metadata::VolumeId;
use crate::store::Direction;

const DEFAULT_ITEMS: u32 = 1000;
/// How much of a page the items may take. The rest is kept for the cursor, which holds three keys
/// in base64.
const MAX_WEIGHT: u32 = (MAX_JSON_BYTES - 5 * MAX_KEY_BYTES) as u32;

/// List keys in byte order, a page at a time
#[utoipa::path(
    get,
    path = "/v1/volumes/{vol}/keys",
    operation_id = "scanKeys",
    params(ScanRequest),
    responses((status = 200, description = "A page", body = ScanPage)),
)]
pub(super) async fn scan(State(app): App, request: Request) -> Result<Json<ScanPage>, ApiError> {
    let request = DataRequest::read(&app, request, DataRoute::Scan).await?;
    let asked: ScanRequest = request.parameters.parse()?;
    let listing = if asked.values == Some(false) { Listing::Keys } else { Listing::KeysAndValues };
    let (items, cursor) = read_page(&request, &asked, listing).await?;
    let show = |Item { key, version, value, left }| ScanItem {
        key,
        value: (listing == Listing::KeysAndValues).then_some(Base64(value)),
        version: version.0,
        ttl_ms: left.map(|left| left.as_millis() as u64),
    };
    Ok(Json(ScanPage { items: items.into_iter().map(show).collect(), cursor }))
}

/// Reads a page of keys or of locks, and returns it with the cursor for the next.
pub(super) async fn read_page(
    request: &DataRequest<'_>,
    asked: &ScanRequest,
    listing: Listing,
) -> Result<(Vec<Item>, Option<String>), ApiError> {
    let call = request.call().await?;
    let (volume, max_items) = (call.volume().id, asked.limit.unwrap_or(DEFAULT_ITEMS));
    let (whole, direction, next) = position(asked, volume)?;
    let span = next.map_or_else(|| whole.clone(), |key| whole.onward(&key, direction));
    // An owner is weighed as base64, but is sent as text, in which a byte can take six.
    let max_weight = if listing == Listing::Locks { MAX_WEIGHT / 5 } else { MAX_WEIGHT };
    let scan = Scan { span, direction, listing, max_items, max_weight, horizon: None };
    let (items, next) = call.scan(&scan).await?;
    Ok((items, next.map(|next| cursor::to_text(&Cursor { whole, direction, next }, volume))))
}

/// Returns the scan's whole span, its direction, and the key that it continues from. A cursor holds
/// all three, so any parameters that come with a cursor must agree with it.
fn position(
    asked: &ScanRequest,
    volume: VolumeId,
) -> Result<(Span, Direction, Option<String>), ApiError> {
    let span = named_span([&asked.prefix, &asked.start, &asked.end])?;
    let direction = asked
        .reverse
        .map(|is_reverse| if is_reverse { Direction::Reverse } else { Direction::Forward });
    let Some(text) = &asked.cursor else {
        let everything = || Span::new(None, None);
        return Ok((
            span.unwrap_or_else(everything),
            direction.unwrap_or(Direction::Forward),
            None,
        ));
    };
    let refuse = |problem| ApiError::from(BadParameter::new("cursor", problem));
    let cursor: Cursor = cursor::from_text(text, volume)
        .ok_or_else(|| refuse("it is damaged, or is not of a scan of this volume"))?;
    if span.is_some_and(|span| span != cursor.whole)
        || direction.is_some_and(|direction| direction != cursor.direction)
    {
        return Err(refuse("it is of a scan with another prefix, start, end or direction"));
    }
    Ok((cursor.whole, cursor.direction, Some(cursor.next)))
}

/// Returns the span that `prefix`, `start` and `end` select together, or `None` if none is given.
pub(super) fn named_span(
    [prefix, start, end]: [&Option<String>; 3],
) -> Result<Option<Span>, ApiError> {
    let [prefix, start, end] =
        [("prefix", prefix), ("start", start), ("end", end)].map(|(name, key)| {
            let key = key.as_deref();
            check_length(name, key.map_or(0, str::len), MAX_KEY_BYTES).map(|()| key)
        });
    Ok(match (prefix?, start?, end?) {
        (None, None, None) => None,
        (prefix, start, end) => {
            Some(Span::of_prefix(prefix.unwrap_or_default()).intersection(&Span::new(start, end)))
        }
    })
}
