//! Decodes what all data routes take from a request: the volume, the key or name, the body, and the
//! call's options (deadline, consistency and idempotency key).

use std::ops::RangeInclusive;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use axum::extract::{FromRequestParts, RawPathParams, Request};
use axum::http::{HeaderMap, HeaderValue};
use metrics::Histogram;
use raftstore_api::VolumeName;
use raftstore_api::data::{CommonParameters, Consistency};
use raftstore_api::limits::{
    MAX_IDEMPOTENCY_KEY_BYTES, MAX_JSON_BYTES, MAX_KEY_BYTES, MAX_VALUE_BYTES, TTL_MS,
};
use raftstore_api::users::Permission;
use serde::de::DeserializeOwned;

use crate::base::deadline::Deadline;
use crate::http::ApiError;
use crate::http::access::{AuthenticatedUser, Pass};
use crate::http::body::{self, Buffered};
use crate::http::gate::RequestContext;
use crate::http::parameters::Parameters;
use crate::service::Services;
use crate::service::keys::{Call, CallOptions, IdempotencyKey, RouteError};

const DEFAULT_TIMEOUT_MS: u64 = 5_000;
/// The JSON parser's error message can quote the body, so it is cut to this length.
const MAX_COMPLAINT_BYTES: usize = 300;
const MAX_SMALL_BODY_BYTES: usize = 64 << 10;

/// Which route a request is for. It chooses the limit on the body, and the latency histogram.
#[derive(Clone, Copy)]
pub(super) enum DataRoute {
    Get,
    Put,
    Delete,
    Scan,
    Batch,
    Lock,
    Sequence,
}

/// A latency histogram for each [`DataRoute`], in the order of its variants.
static LATENCY: LazyLock<[Histogram; 7]> = LazyLock::new(|| {
    ["get", "put", "delete", "scan", "batch", "lock", "sequence"]
        .map(|route| metrics::histogram!("master_key_request_seconds", "operation" => route))
});

pub(in crate::http) fn register_latencies() {
    LazyLock::force(&LATENCY);
}

impl DataRoute {
    /// Returns what an error calls the route's body, and the most bytes that the body may have.
    fn body_limit(self) -> (&'static str, usize) {
        match self {
            Self::Put => ("value", MAX_VALUE_BYTES),
            Self::Batch => ("batch", MAX_JSON_BYTES),
            _ => ("body", MAX_SMALL_BODY_BYTES),
        }
    }
}

/// A request to a data route, with its body read. Dropping it records the request's latency.
pub(super) struct DataRequest<'a> {
    app: &'a Services,
    pub(super) headers: HeaderMap,
    pub(super) parameters: Parameters,
    pub(super) body: Buffered,
    path: RawPathParams,
    volume: VolumeName,
    /// The user who sent the request, or `None` for an operator.
    user: Option<AuthenticatedUser>,
    /// The permission that a user needs. It follows from the method, but a handler may lower it, as
    /// for a batch that only reads.
    pub(super) needs: Permission,
    pub(super) options: CallOptions,
    pass: Option<Box<Pass>>,
    route: DataRoute,
    /// `None` for a request whose time says nothing of the node's speed.
    started: Option<Instant>,
}

impl<'a> DataRequest<'a> {
    /// Reads the body, and decodes the parts that all data routes share.
    pub(super) async fn read(
        app: &'a Services,
        request: Request,
        route: DataRoute,
    ) -> Result<Self, ApiError> {
        let started = Some(Instant::now());
        let (mut head, body) = request.into_parts();
        let RequestContext { parameters, user, pass, deadline, bodies, .. } =
            RequestContext::take(&mut head);
        let deadline = deadline.expect("the gate gives one to every data route");
        // The body is read before the other checks, so that no refusal cuts off a client that is
        // still sending.
        let (what, limit) = route.body_limit();
        let body = body::read(&head.headers, body, what, limit, &bodies, deadline).await?;
        let CommonParameters { consistency, .. } = parameters.parse()?;

        let path = RawPathParams::from_request_parts(&mut head, &()).await;
        let path = path.map_err(|_| ApiError::bad_request("the path is not UTF-8 once decoded"))?;
        let volume = path.iter().next().map_or("", |(_, volume)| volume);
        let volume = volume.parse().map_err(ApiError::bad_request)?;
        let consistency = consistency.unwrap_or(Consistency::Linearizable);
        let options =
            CallOptions { deadline, consistency, idempotency: idempotency(&head.headers)? };
        let needs = if head.method.is_safe() { Permission::Read } else { Permission::Write };
        Ok(Self {
            app,
            headers: head.headers,
            parameters,
            body,
            path,
            volume,
            user,
            needs,
            options,
            pass,
            route,
            started,
        })
    }

    pub(super) fn leave_untimed(&mut self) {
        self.started = None;
    }

    /// Makes this a request that lasts, and returns its credentials to be checked again meanwhile.
    pub(super) fn linger(&mut self) -> Pass {
        self.leave_untimed();
        *self.pass.take().expect("the gate gives one to every route that may last")
    }

    /// Returns the key, or the name of the lock or sequence, that ends the path.
    pub(super) fn name(&self) -> Result<&str, ApiError> {
        let (what, name) = self.path.iter().nth(1).unwrap_or_default();
        check_name(what, name).map(|()| name)
    }

    /// Parses the body as JSON. It asks for no `Content-Type`, so that `curl -d` will do.
    pub(super) fn json<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        serde_json::from_slice(self.body.bytes()).map_err(|error| {
            let mut complaint = error.to_string();
            complaint.truncate(complaint.floor_char_boundary(MAX_COMPLAINT_BYTES));
            ApiError::bad_request(format!("the body is not the JSON expected: {complaint}"))
        })
    }

    /// Finds the volume, checks that a user has the permission in `needs`, and returns the handle
    /// through which the operation is carried out.
    pub(super) async fn call(&self) -> Result<Call<'a>, ApiError> {
        let call = self.app.keys.call(&self.volume, self.options).await?;
        if let Some(user) = &self.user {
            if user.volume != call.volume().id {
                return Err(RouteError::NoVolume.into());
            }
            user.require(&self.app.node.metadata, self.needs, self.options.deadline).await?;
        }
        Ok(call)
    }
}

impl Drop for DataRequest<'_> {
    fn drop(&mut self) {
        self.started
            .iter()
            .for_each(|started| LATENCY[self.route as usize].record(started.elapsed()));
    }
}

/// Starts the deadline of a request whose head has just arrived. A bad `timeout_ms` gets the
/// default here, and is refused later.
pub(in crate::http) fn deadline(parameters: &Parameters) -> Deadline {
    let timeout_ms = parameters.parse().ok().and_then(|it: CommonParameters| it.timeout_ms);
    Deadline::after(Duration::from_millis(timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS)))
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

/// Checks a time in milliseconds against its limits.
pub(super) fn check_time(
    name: &str,
    time_ms: u64,
    limits: RangeInclusive<u64>,
) -> Result<Duration, ApiError> {
    let refuse = || {
        ApiError::bad_request(format!("{name} must be from {} to {}", limits.start(), limits.end()))
    };
    limits.contains(&time_ms).then(|| Duration::from_millis(time_ms)).ok_or_else(refuse)
}

/// Checks the time after which a key is to expire, if one is given.
pub(super) fn check_ttl(ttl_ms: Option<u64>) -> Result<Option<Duration>, ApiError> {
    ttl_ms.map(|ttl_ms| check_time("ttl_ms", ttl_ms, TTL_MS)).transpose()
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
