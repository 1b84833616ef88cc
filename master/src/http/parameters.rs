//! A request's parameters, from its query and its form. As in CubeFS, an empty value is no value.
//!
//! A handler gets them only after the route's [contract](super::contract) has accepted them.

use itertools::Itertools;
use percent_encoding::percent_decode;
use serde::de::DeserializeOwned;

/// The most characters of a parameter's name that an error repeats, since an unknown name can be long.
const MAX_SHOWN_CHARS: usize = 64;

/// The error for a parameter that is refused. It names the parameter and the rule that was broken,
/// and never repeats the value.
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

/// A request's decoded parameters in the order given, with any repeats.
#[derive(Clone, Default)]
pub(super) struct Parameters(Vec<Parameter>);

#[derive(Clone)]
pub(super) struct Parameter {
    pub(super) name: String,
    pub(super) value: String,
    /// Why the parameter is malformed, whichever route it is for. The contract refuses it with this
    /// text.
    pub(super) flaw: Option<&'static str>,
}

impl Parameters {
    /// Decodes a query or a form, and adds its parameters.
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

    /// Returns every parameter that was given, the empty ones too.
    pub(super) fn all(&self) -> &[Parameter] {
        &self.0
    }

    /// Returns the first value of this parameter that is not empty.
    pub(super) fn text(&self, name: &str) -> Option<&str> {
        let given = self.0.iter().find(|it| it.name == name && !it.value.is_empty());
        given.map(|parameter| parameter.value.as_str())
    }

    /// Parses the parameters that `T` has fields for. The contract has already checked that the
    /// required ones are there, and that a repeated one has the same value each time.
    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T, BadParameter> {
        let given = self.0.iter().filter(|it| !it.value.is_empty()).unique_by(|it| &it.name);
        let mut query = form_urlencoded::Serializer::new(String::new());
        let query = query.extend_pairs(given.map(|it| (&it.name, &it.value))).finish();
        let input = serde_urlencoded::Deserializer::new(form_urlencoded::parse(query.as_bytes()));
        serde_path_to_error::deserialize(input)
            .map_err(|error| BadParameter::new(&error.path().to_string(), error.inner()))
    }
}
