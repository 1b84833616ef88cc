//! The JSON bodies of the admin routes.

use std::fmt::Display;
use std::str::FromStr;

use axum::body::{Body, to_bytes};
use axum::extract::{FromRequest, Request};
use serde::de::DeserializeOwned;

use crate::admin::{Code, Failure, deadline};

const MAX_BODY_BYTES: usize = 64 << 10;

/// A body that is read as JSON whatever its `Content-Type`, so that `curl -d` will do.
pub(super) struct JsonBody<T>(pub(super) T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = Failure;

    async fn from_request(request: Request<Body>, _: &S) -> Result<Self, Failure> {
        let Some(Ok(bytes)) = deadline().limit(to_bytes(request.into_body(), MAX_BODY_BYTES)).await
        else {
            return Code::BadParameter
                .refuse(format!("the body is late, cut short or over {MAX_BODY_BYTES} bytes"));
        };
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        serde_json::from_slice(text).map(Self).map_err(|error| {
            Failure::new(Code::BadParameter, format!("the body is not the JSON expected: {error}"))
        })
    }
}

/// Parses a field, and refuses a bad one with `code`.
pub(super) fn required<T: FromStr<Err: Display>>(text: &str, code: Code) -> Result<T, Failure> {
    text.parse().map_err(|error| Failure::new(code, error))
}

/// The same for a field that may be left out. CubeFS's clients send an empty one for none.
pub(super) fn optional<T: FromStr<Err: Display>>(
    text: Option<&str>,
    code: Code,
) -> Result<Option<T>, Failure> {
    text.filter(|text| !text.is_empty()).map(|text| required(text, code)).transpose()
}
