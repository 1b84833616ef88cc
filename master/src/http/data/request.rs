//! What all data routes take from a request: its volume, its terms, its name and its body.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use axum::extract::{FromRequestParts, RawPathParams, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Uri};
use metrics::Histogram;
use percent_encoding::percent_decode_str;
use utoipa::IntoParams;

use super::MAX_JSON_BYTES;
use crate::deadline::Deadline;
use crate::http::ApiError;
use crate::http::body::{self, Buffered};
use crate::http::parameters::{BadParameter, Parameters};
use crate::kv::{MAX_KEY_BYTES, MAX_VALUE_BYTES};
use crate::metadata::{VolumeId, VolumeName};
use crate::node::Node;
use crate::router::{Call, Consistency, IdempotencyKey, RouteError, Terms};

const DEFAULT_TIMEOUT_MS: u64 = 5_000;
const MAX_TIMEOUT_MS: u64 = 600_000;
const MAX_IDEMPOTENCY_KEY_BYTES: usize = 256;
const MAX_SMALL_BODY_BYTES: usize = 64 << 10;

/// Which route a request is for.
#[derive(Clone, Copy)]
pub(super) enum Route {
    Get,
    Put,
    Delete,
    Scan,
    Batch,
    Lock,
    Sequence,
}

static LATENCY: LazyLock<[Histogram; 7]> = LazyLock::new(|| {
    ["get", "put", "delete", "scan", "batch", "lock", "sequence"]
        .map(|route| metrics::histogram!("master_key_request_seconds", "operation" => route))
});

pub(in crate::http) fn register_latencies() {
    LazyLock::force(&LATENCY);
}

impl Route {
    /// What its body is called, and the most that it may hold.
    fn body_limit(self) -> (&'static str, usize) {
        match self {
            Self::Put => ("value", MAX_VALUE_BYTES),
            Self::Batch => ("batch", MAX_JSON_BYTES),
            _ => ("body", MAX_SMALL_BODY_BYTES),
        }
    }
}

/// Its time is recorded when it is dropped.
pub(super) struct DataRequest {
    pub(super) headers: HeaderMap,
    pub(super) parameters: Parameters,
    pub(super) body: Buffered<'static>,
    path: RawPathParams,
    volume: VolumeName,
    /// The one that a user's keys have opened.
    only_volume: Option<VolumeId>,
    terms: Terms,
    route: Route,
    started: Instant,
}

impl DataRequest {
    pub(super) async fn read(request: Request, route: Route) -> Result<Self, ApiError> {
        let started = Instant::now();
        let (mut head, body) = request.into_parts();
        let Ok(parameters) = Parameters::from_request_parts(&mut head, &()).await;
        let deadline = head.extensions.get().copied().unwrap_or_else(|| deadline(&head.uri));
        // The body comes first, so that no refusal cuts off a client that is still sending.
        let (what, limit) = route.body_limit();
        let body = body::read(&head.headers, body, what, limit, &body::BUDGET, deadline).await?;
        timeout_ms(&parameters)?;

        let path = decode_target(&mut head).await?;
        let volume = path.iter().next().map_or("", |(_, volume)| volume);
        let volume = volume.parse().map_err(ApiError::bad_request)?;
        let (consistency, idempotency) = (consistency(&parameters)?, idempotency(&head.headers)?);
        let terms = Terms { deadline, consistency, idempotency };
        let only_volume = head.extensions.get().copied();
        Ok(Self {
            headers: head.headers,
            parameters,
            body,
            path,
            volume,
            only_volume,
            terms,
            route,
            started,
        })
    }

    /// The key or the name that the path ends in.
    pub(super) fn name(&self) -> Result<&str, ApiError> {
        let (what, name) = self.path.iter().nth(1).unwrap_or_default();
        check_name(what, name).map(|()| name)
    }

    pub(super) async fn call<'a>(&self, node: &'a Node) -> Result<Call<'a>, ApiError> {
        let call = Call::on(node, &self.volume, self.terms).await?;
        if self.only_volume.is_some_and(|id| id != call.volume().id) {
            return Err(RouteError::NoVolume.into());
        }
        Ok(call)
    }
}

impl Drop for DataRequest {
    fn drop(&mut self) {
        LATENCY[self.route as usize].record(self.started.elapsed());
    }
}

/// The deadline of a request whose head has just come. A bad `timeout_ms` is refused later.
pub(in crate::http) fn deadline(uri: &Uri) -> Deadline {
    let timeout_ms = timeout_ms(&Parameters::of(uri)).ok().flatten();
    Deadline::after(Duration::from_millis(timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS)))
}

fn timeout_ms(parameters: &Parameters) -> Result<Option<u64>, BadParameter> {
    parameters.number("timeout_ms", 1..=MAX_TIMEOUT_MS)
}

/// Checks a key, or the name of a lock or a sequence.
pub(super) fn check_name(what: &str, name: &str) -> Result<(), ApiError> {
    check_length(what, name.len(), MAX_KEY_BYTES)?;
    match name {
        "" => Err(ApiError::bad_request(format!("the {what} is empty"))),
        "." | ".." => Err(ApiError::bad_request(format!(
            "the {what} cannot be `.` or `..`, since clients drop those from a path"
        ))),
        _ => Ok(()),
    }
}

pub(super) fn check_length(what: &str, bytes: usize, limit: usize) -> Result<(), ApiError> {
    if bytes <= limit { Ok(()) } else { Err(ApiError::too_large(what, limit)) }
}

/// The value of a header that may be given once.
pub(super) fn single_header<'a>(
    headers: &'a HeaderMap,
    name: &'static str,
) -> Result<Option<&'a [u8]>, ApiError> {
    let mut values = headers.get_all(name).into_iter();
    match (values.next(), values.next()) {
        (value, None) => Ok(value.map(|value| value.as_bytes())),
        _ => Err(ApiError::bad_request(format!("the header {name} is given more than once"))),
    }
}

async fn decode_target(head: &mut Parts) -> Result<RawPathParams, ApiError> {
    let not_text = |what| ApiError::bad_request(format!("the {what} is not UTF-8 once decoded"));
    // The parameters were decoded with replacement, which would name another key.
    let query = percent_decode_str(head.uri.query().unwrap_or_default());
    query.decode_utf8().map_err(|_| not_text("query"))?;
    RawPathParams::from_request_parts(head, &()).await.map_err(|_| not_text("path"))
}

fn consistency(parameters: &Parameters) -> Result<Consistency, BadParameter> {
    match parameters.text("consistency") {
        None | Some("linearizable") => Ok(Consistency::Linearizable),
        Some("stale") => Ok(Consistency::Stale),
        Some(_) => Err(BadParameter::new("consistency", "it must be linearizable or stale")),
    }
}

fn idempotency(headers: &HeaderMap) -> Result<Option<IdempotencyKey>, ApiError> {
    match single_header(headers, "idempotency-key")? {
        None => Ok(None),
        Some(key) if (1..=MAX_IDEMPOTENCY_KEY_BYTES).contains(&key.len()) => {
            Ok(Some(IdempotencyKey::new(key)))
        }
        Some(_) => Err(ApiError::bad_request(format!(
            "Idempotency-Key must have 1 to {MAX_IDEMPOTENCY_KEY_BYTES} bytes"
        ))),
    }
}

/// What every data route takes.
#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes the parameters")]
pub(super) struct Timed {
    /// The request is answered within this time
    #[param(default = 5000, minimum = 1, maximum = 600_000)]
    timeout_ms: Option<u64>,
}

/// What the routes that read take.
#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes the parameters")]
pub(super) struct Reading {
    /// `stale` reads this node's replica, which may be behind
    #[param(default = "linearizable", pattern = "^(linearizable|stale)$")]
    consistency: Option<String>,
}

/// What the routes that write take.
#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "it only describes the parameters")]
pub(super) struct Writing {
    /// A repeat with this key gets the first answer, and is not applied again
    #[param(rename = "Idempotency-Key", min_length = 1, max_length = 256)]
    idempotency_key: Option<String>,
}
