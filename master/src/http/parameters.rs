//! A request's parameters, from its query and its form. As in CubeFS, an empty value is no value.
//!
//! A handler gets them only after the route's [contract](super::contract) has accepted them.

use std::convert::Infallible;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use percent_encoding::percent_decode;

/// The most of an unknown name that an error repeats.
const MAX_SHOWN_CHARS: usize = 64;

/// It names the parameter and the rule, and never repeats the value.
#[derive(Debug, thiserror::Error)]
#[error("parameter {name}: {problem}")]
pub(super) struct BadParameter {
    name: String,
    problem: String,
}

impl BadParameter {
    pub(super) fn new(name: &str, problem: impl ToString) -> Self {
        Self { name: format!("{name:.MAX_SHOWN_CHARS$}"), problem: problem.to_string() }
    }

    pub(super) fn missing(name: &'static str) -> Self {
        Self::new(name, "it is required")
    }
}

#[derive(Clone, Default)]
pub(super) struct Parameters(Vec<Parameter>);

#[derive(Clone)]
pub(super) struct Parameter {
    pub(super) name: String,
    pub(super) value: String,
    /// Why it cannot be taken as it was decoded, whichever route it is for.
    pub(super) flaw: Option<&'static str>,
}

impl<S: Sync> FromRequestParts<S> for Parameters {
    type Rejection = Infallible;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(request.extensions.remove().unwrap_or_default())
    }
}

impl Parameters {
    /// Adds those of a query or a form.
    pub(super) fn extend(&mut self, encoded: &[u8]) {
        for pair in encoded.split(|&byte| byte == b'&') {
            let Some((name, value)) = form_urlencoded::parse(pair).next() else { continue };
            let flaw = if percent_decode(pair).decode_utf8().is_err() {
                Some("it is not UTF-8 once decoded")
            } else {
                (!pair.contains(&b'=')).then_some("it needs `=` and a value")
            };
            self.0.push(Parameter { name: name.into_owned(), value: value.into_owned(), flaw });
        }
    }

    /// All that were given, the empty ones too.
    pub(super) fn all(&self) -> &[Parameter] {
        &self.0
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        let given = self.0.iter().find(|it| it.name == name && !it.value.is_empty());
        given.map(|parameter| parameter.value.as_str())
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
