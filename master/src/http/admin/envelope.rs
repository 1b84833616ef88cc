//! CubeFS's envelope: `{"code", "msg", "data"}`, with HTTP 200 for a refusal too.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::admin::{Code, Failure};
use crate::http::parameters::BadParameter;

#[derive(Serialize)]
struct Envelope<'a, T> {
    code: u8,
    msg: &'a str,
    data: T,
}

/// The answer of every admin route
#[derive(ToSchema)]
#[schema(as = Envelope)]
#[expect(dead_code, reason = "it only describes")]
pub(super) struct Schema {
    /// 0 for success, and otherwise CubeFS's code of the refusal
    code: u8,
    msg: String,
    /// Null in a refusal
    data: Value,
}

pub(super) type Answer = Result<Response, Failure>;

pub(super) fn success(data: impl Serialize) -> Answer {
    Ok(Json(Envelope { code: 0, msg: "success", data }).into_response())
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        // As in CubeFS, the status sends its SDK on to the next node, which may have a leader.
        let status =
            if self.code == Code::NoLeader { StatusCode::BAD_REQUEST } else { StatusCode::OK };
        (status, Json(Envelope { code: self.code as u8, msg: &self.message, data: () }))
            .into_response()
    }
}

impl From<BadParameter> for Failure {
    fn from(error: BadParameter) -> Self {
        Self::new(Code::BadParameter, error)
    }
}
