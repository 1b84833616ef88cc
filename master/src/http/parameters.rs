//! A request's parameters, from its query and its form. As in CubeFS, an empty value is no value.
//!
//! A handler gets them only after the route's [contract](super::contract) has accepted them.

use itertools::Itertools;
use percent_encoding::percent_decode;
use serde::de::DeserializeOwned;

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

    pub(super) fn missing(name: &str) -> Self {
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

    /// Parses those that `T` has fields for. The contract has made sure that its required ones are
    /// there, and that a repeated one has the same value each time.
    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T, BadParameter> {
        let given = self.0.iter().filter(|it| !it.value.is_empty()).unique_by(|it| &it.name);
        let mut query = form_urlencoded::Serializer::new(String::new());
        let query = query.extend_pairs(given.map(|it| (&it.name, &it.value))).finish();
        let input = serde_urlencoded::Deserializer::new(form_urlencoded::parse(query.as_bytes()));
        serde_path_to_error::deserialize(input)
            .map_err(|error| BadParameter::new(&error.path().to_string(), error.inner()))
    }
}
