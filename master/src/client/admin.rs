//! Calls to the admin routes, which answer in CubeFS's envelope.

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::header::CONTENT_TYPE;
use ureq::http::{Method, Request};

use super::connection::{Connection, Effect, OutcomeUnknown, reason};
use crate::admin::Code;

/// A request in the making.
pub(super) struct Call {
    effect: Effect,
    path: &'static str,
    parameters: Vec<(&'static str, String)>,
    body: Vec<u8>,
}

/// An answer's data: the part that we understand, and all of it for `--json`.
pub(super) struct Data<T> {
    pub(super) view: T,
    pub(super) json: Value,
}

#[derive(Deserialize)]
struct Envelope {
    code: u8,
    msg: String,
    #[serde(default)]
    data: Value,
}

impl Call {
    pub(super) fn read(path: &'static str) -> Self {
        Self { effect: Effect::Read, path, parameters: Vec::new(), body: Vec::new() }
    }

    pub(super) fn change(path: &'static str) -> Self {
        Self { effect: Effect::Change, ..Self::read(path) }
    }

    pub(super) fn with(self, name: &'static str, value: impl ToString) -> Self {
        self.with_some(name, Some(value))
    }

    pub(super) fn with_some(mut self, name: &'static str, value: Option<impl ToString>) -> Self {
        self.parameters.extend(value.map(|value| (name, value.to_string())));
        self
    }

    pub(super) fn with_body(self, body: &Value) -> Self {
        Self { body: body.to_string().into_bytes(), ..self }
    }

    pub(super) fn send<T: DeserializeOwned>(self, connection: &Connection) -> Result<Data<T>> {
        let Self { effect, path, parameters, body } = self;
        let query =
            form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish();
        let request = Request::builder()
            .method(if effect == Effect::Change { Method::POST } else { Method::GET })
            .uri(format!("{path}?{query}"))
            .header(CONTENT_TYPE, "application/json")
            .body(body)
            .context("the arguments are too long for a request")?;
        let reply = connection.send(effect, &request)?;
        if !reply.status().is_success() {
            bail!(reason(&reply));
        }

        let in_doubt = |why: String| match effect {
            Effect::Read => anyhow::Error::msg(why),
            Effect::Change => OutcomeUnknown(why).into(),
        };
        let garbled = |error| in_doubt(format!("the answer to {path} is not a master's: {error}"));
        let Envelope { code, msg, data } = serde_json::from_slice(reply.body()).map_err(garbled)?;
        match code {
            0 => Ok(Data { view: T::deserialize(&data).map_err(garbled)?, json: data }),
            _ if code == Code::OutcomeUnknown as u8 => Err(in_doubt(msg)),
            _ => bail!(msg),
        }
    }

    /// For a route whose data is a sentence.
    pub(super) fn message(self, connection: &Connection) -> Result<String> {
        Ok(self.send(connection)?.view)
    }
}
