//! `POST /batch`: many operations in one request.

use std::fmt;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use serde::de::{IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use super::MAX_ITEMS;
use super::json::{self, Base64};
use super::outcome::{Success, judge};
use super::request::{
    CommonHeaders, CommonParameters, DataRequest, Route, check_length, check_name,
};
use crate::http::error::ErrorBody;
use crate::http::{ApiError, Kind};
use crate::kv::{
    Condition, MAX_KEY_BYTES, MAX_RANGE_KEYS, MAX_VALUE_BYTES, Operation, Outcome, Span, Version,
};
use crate::metadata::Permission;
use crate::node::Node;
use crate::router::{BatchError, RouteError};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct BatchRequest {
    /// All or nothing, within one partition
    #[serde(default)]
    atomic: bool,
    #[serde(deserialize_with = "one_past_the_limit_at_most")]
    #[schema(max_items = 10000)]
    ops: Vec<BatchOperation>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Verb {
    Get,
    Put,
    Delete,
    DeleteRange,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct BatchOperation {
    #[schema(inline)]
    op: Verb,
    key: Option<String>,
    value: Option<Base64>,
    /// The first key of a `delete_range`
    start: Option<String>,
    /// The key that a `delete_range` ends before
    end: Option<String>,
    /// The key must have this version
    if_version: Option<u64>,
    /// The key must not exist
    if_absent: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct BatchResults {
    /// One for each operation, in their order
    results: Vec<BatchResult>,
}

#[derive(Default, Serialize, ToSchema)]
struct BatchResult {
    /// What the operation alone would have got
    status: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Base64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<u64>,
    /// How many keys a `delete_range` deleted
    #[serde(skip_serializing_if = "Option::is_none")]
    deleted: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
}

/// Get, put and delete many keys
#[utoipa::path(
    post,
    path = "/v1/volumes/{vol}/batch",
    operation_id = "batch",
    tag = "data",
    params(("vol" = String, Path), CommonParameters, CommonHeaders),
    request_body = BatchRequest,
    responses(
        (status = 200, description = "What came of each operation", body = BatchResults),
        (status = "default", description = "An error", body = ErrorBody),
    ),
)]
pub(super) async fn batch(
    State(node): State<Arc<Node>>,
    request: Request,
) -> Result<Json<BatchResults>, ApiError> {
    let mut request = DataRequest::read(request, Route::Batch).await?;
    let BatchRequest { atomic, ops } = json::parse(request.body.bytes())?;
    if ops.len() > MAX_ITEMS as usize {
        let message = format!("the batch is over the limit of {MAX_ITEMS} operations");
        return Err(ApiError::new(Kind::TooLarge, message));
    }
    let operations = ops.iter().enumerate().map(|(at, op)| op.check().map_err(|it| blame(at, it)));
    let operations: Vec<_> = operations.collect::<Result<_, _>>()?;
    if operations.iter().all(Operation::is_get) {
        request.needs = Permission::Read;
    }
    let results = request.call(&node).await?.batch(&operations, atomic).await?;
    Ok(Json(BatchResults { results: results.into_iter().map(BatchResult::of).collect() }))
}

fn blame(place: usize, error: ApiError) -> ApiError {
    error.about(format_args!("ops[{place}]"))
}

impl BatchOperation {
    fn check(&self) -> Result<Operation<'_>, ApiError> {
        let is_range = self.op == Verb::DeleteRange;
        let fields = [
            ("key", self.key.is_some(), !is_range),
            ("value", self.value.is_some(), self.op == Verb::Put),
            ("start", self.start.is_some(), is_range),
            ("end", self.end.is_some(), is_range),
            ("if_version", self.if_version.is_some(), !is_range),
            ("if_absent", self.if_absent == Some(true), !is_range),
        ];
        if let Some((name, ..)) = fields.iter().find(|(_, is_given, fits)| *is_given && !fits) {
            return Err(ApiError::bad_request(format!("this operation takes no {name}")));
        }
        Ok(match self.op {
            Verb::Get => Operation::Get(self.key()?, self.condition()?),
            Verb::Put => Operation::Put(self.key()?, self.condition()?, self.value()?),
            Verb::Delete => Operation::Delete(self.key()?, self.condition()?),
            Verb::DeleteRange => Operation::DeleteRange(self.span()?),
        })
    }

    fn key(&self) -> Result<&str, ApiError> {
        let key = self.key.as_deref().ok_or_else(|| ApiError::bad_request("it needs a key"))?;
        check_name("key", key).map(|()| key)
    }

    fn value(&self) -> Result<&[u8], ApiError> {
        let value = self.value.as_ref().ok_or_else(|| ApiError::bad_request("it needs a value"))?;
        check_length("value", value.0.len(), MAX_VALUE_BYTES).map(|()| &value.0[..])
    }

    fn condition(&self) -> Result<Condition, ApiError> {
        match (self.if_version, self.if_absent.unwrap_or_default()) {
            (None, false) => Ok(Condition::Always),
            (None, true) => Ok(Condition::Absent),
            (Some(version), false) => Ok(Condition::At(Version(version))),
            (Some(_), true) => Err(ApiError::bad_request("give if_version or if_absent, not both")),
        }
    }

    /// A forgotten field must not delete the whole volume.
    fn span(&self) -> Result<Span, ApiError> {
        let (start, end) = (self.start.as_deref(), self.end.as_deref());
        if start.or(end).is_none() {
            return Err(ApiError::bad_request(
                "it needs a start or an end: \"start\": \"\" is all",
            ));
        }
        check_length("start", start.map_or(0, str::len), MAX_KEY_BYTES)?;
        check_length("end", end.map_or(0, str::len), MAX_KEY_BYTES)?;
        Ok(Span::new(start, end))
    }
}

impl BatchResult {
    fn of(result: Result<Outcome, RouteError>) -> Self {
        match result.map_err(ApiError::from).and_then(judge) {
            Ok(Success { version, value, deleted }) => Self {
                status: 200,
                value: value.map(Base64),
                version: version.map(|version| version.0),
                deleted,
                ..Self::default()
            },
            Err(error) => {
                let (status, ErrorBody { error, message, .. }) = error.into_parts();
                let (error, message) = (Some(error), Some(message));
                Self { status: status.as_u16(), error, message, ..Self::default() }
            }
        }
    }
}

impl From<BatchError> for ApiError {
    fn from(error: BatchError) -> Self {
        match error {
            BatchError::Scattered(_) => Self::bad_request(error),
            BatchError::TooWide => Self::new(Kind::TooLarge, error),
            BatchError::Route(error) => error.into(),
            // The one success that aborts a batch is a range that was cut short.
            BatchError::Aborted(place, outcome) => {
                let too_long = format!("an atomic batch's ranges may hold {MAX_RANGE_KEYS} keys");
                blame(place, judge(outcome).err().unwrap_or(Self::new(Kind::TooLarge, too_long)))
            }
        }
    }
}

/// A parsed operation is many times the size of its text, so the surplus is skipped.
fn one_past_the_limit_at_most<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Vec<BatchOperation>, D::Error> {
    struct Operations;

    impl<'de> Visitor<'de> for Operations {
        type Value = Vec<BatchOperation>;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("a list of operations")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
            let mut operations = Vec::new();
            while let Some(operation) = list.next_element()? {
                operations.push(operation);
                if operations.len() > MAX_ITEMS as usize {
                    while list.next_element::<IgnoredAny>()?.is_some() {}
                    break;
                }
            }
            Ok(operations)
        }
    }

    input.deserialize_seq(Operations)
}
