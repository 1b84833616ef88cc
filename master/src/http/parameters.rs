//! A request's query parameters. As in CubeFS, an empty value is no value and the first one counts.

use std::convert::Infallible;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use axum::extract::FromRequestParts;
use axum::http::Uri;
use axum::http::request::Parts;

/// It names the parameter and the rule, and never repeats the value.
#[derive(Debug, thiserror::Error)]
#[error("parameter {name}: {problem}")]
pub(super) struct BadParameter {
    name: &'static str,
    problem: String,
}

impl BadParameter {
    pub(super) fn new(name: &'static str, problem: impl ToString) -> Self {
        Self { name, problem: problem.to_string() }
    }

    pub(super) fn missing(name: &'static str) -> Self {
        Self::new(name, "it is required")
    }
}

pub(super) struct Parameters(Vec<(String, String)>);

impl<S: Sync> FromRequestParts<S> for Parameters {
    type Rejection = Infallible;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self::of(&request.uri))
    }
}

impl Parameters {
    pub(super) fn of(uri: &Uri) -> Self {
        let pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        Self(pairs.into_owned().filter(|(_, value)| !value.is_empty()).collect())
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub(super) fn optional<T: FromStr<Err: Display>>(
        &self,
        name: &'static str,
    ) -> Result<Option<T>, BadParameter> {
        let parse =
            |text: &str| text.parse().map_err(|error: T::Err| BadParameter::new(name, error));
        self.text(name).map(parse).transpose()
    }

    pub(super) fn required<T: FromStr<Err: Display>>(
        &self,
        name: &'static str,
    ) -> Result<T, BadParameter> {
        self.optional(name)?.ok_or_else(|| BadParameter::missing(name))
    }

    pub(super) fn number<T>(
        &self,
        name: &'static str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, BadParameter>
    where
        T: FromStr + PartialOrd + Display,
    {
        let refuse = || {
            BadParameter::new(
                name,
                format!("it must be a whole number from {} to {}", range.start(), range.end()),
            )
        };
        let parse = |text: &str| {
            text.parse().ok().filter(|number| range.contains(number)).ok_or_else(refuse)
        };
        self.text(name).map(parse).transpose()
    }
}
