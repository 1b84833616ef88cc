//! What all data routes take from a request: its volume, its terms, its name and its body.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use axum::extract::{FromRequestParts, RawPathParams, Request};
use axum::http::{HeaderMap, HeaderValue};
use metrics::Histogram;
use utoipa::IntoParams;

use super::MAX_JSON_BYTES;
use crate::deadline::Deadline;
use crate::http::ApiError;
use crate::http::access::Admitted;
use crate::http::body::{self, Buffered};
use crate::http::parameters::{BadParameter, Parameters};
use crate::kv::{MAX_KEY_BYTES, MAX_VALUE_BYTES};
use crate::metadata::{Permission, VolumeName};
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
    /// `None` for an operator.
    user: Option<Admitted>,
    /// What a user must be allowed. It follows from the method, unless the handler lowers it.
    pub(super) needs: Permission,
    terms: Terms,
    route: Route,
    started: Instant,
}

impl DataRequest {
    pub(super) async fn read(request: Request, route: Route) -> Result<Self, ApiError> {
        let started = Instant::now();
        let (mut head, body) = request.into_parts();
        let Ok(parameters) = Parameters::from_request_parts(&mut head, &()).await;
        let deadline = head.extensions.get().copied().unwrap_or_else(|| deadline(&parameters));
        // The body comes first, so that no refusal cuts off a client that is still sending.
        let (what, limit) = route.body_limit();
        let body = body::read(&head.headers, body, what, limit, &body::BUDGET, deadline).await?;
        timeout_ms(&parameters)?;

        let path = RawPathParams::from_request_parts(&mut head, &()).await;
        let path = path.map_err(|_| ApiError::bad_request("the path is not UTF-8 once decoded"))?;
        let volume = path.iter().next().map_or("", |(_, volume)| volume);
        let volume = volume.parse().map_err(ApiError::bad_request)?;
        let (consistency, idempotency) = (consistency(&parameters)?, idempotency(&head.headers)?);
        let terms = Terms { deadline, consistency, idempotency };
        let user = head.extensions.remove();
        let needs = if head.method.is_safe() { Permission::Read } else { Permission::Write };
        Ok(Self {
            headers: head.headers,
            parameters,
            body,
            path,
            volume,
            user,
            needs,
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
        if let Some(user) = &self.user {
            if user.volume != call.volume().id {
                return Err(RouteError::NoVolume.into());
            }
            user.require(node, self.needs, self.terms.deadline).await?;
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
pub(in crate::http) fn deadline(parameters: &Parameters) -> Deadline {
    let timeout_ms = timeout_ms(parameters).ok().flatten();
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

fn consistency(parameters: &Parameters) -> Result<Consistency, BadParameter> {
    match parameters.text("consistency") {
        None | Some("linearizable") => Ok(Consistency::Linearizable),
        Some("stale") => Ok(Consistency::Stale),
        Some(_) => Err(BadParameter::new("consistency", "it must be linearizable or stale")),
    }
}

fn idempotency(headers: &HeaderMap) -> Result<Option<IdempotencyKey>, ApiError> {
    match headers.get("idempotency-key").map(HeaderValue::as_bytes) {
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
pub(super) struct CommonParameters {
    /// The request is answered within this time
    #[param(default = 5000, minimum = 1, maximum = 600_000)]
    timeout_ms: Option<u64>,
    /// `stale` reads this node's replica, which may be behind. Writes are always linearizable
    #[param(default = "linearizable", pattern = "^(linearizable|stale)$")]
    consistency: Option<String>,
}

/// Every data route takes these too. A read is safe to repeat anyway.
#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "it only describes the parameters")]
pub(super) struct CommonHeaders {
    /// A write that is repeated with this key gets the first answer, and is not applied again
    #[param(rename = "Idempotency-Key", min_length = 1, max_length = 256)]
    idempotency_key: Option<String>,
}
