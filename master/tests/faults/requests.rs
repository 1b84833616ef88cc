//! Sends one operation to a node, and says what its answer means.

use std::io::ErrorKind;
use std::iter;
use std::time::Duration;

use fastrand::Rng;
use ureq::Agent;
use ureq::http::{Request, request};

use crate::harness::Reply;
use crate::history::{Condition, Item, Key, Step, Value};
use crate::network::{Host, address};

/// Shorter than some elections and longer than others.
const TIMEOUT_MS: u32 = 1500;
/// For a node that is frozen.
const PATIENCE: Duration = Duration::from_secs(3);

impl Value {
    /// Its number, and then bytes that follow from it. A few are long enough to be stored in chunks.
    fn to_bytes(self) -> Vec<u8> {
        let mut rng = Rng::with_seed(self.0);
        let length = if rng.u8(..) == 0 { rng.usize(..40_000) } else { rng.usize(..100) };
        let filler = iter::repeat_with(|| rng.u8(..)).take(length);
        self.0.to_le_bytes().into_iter().chain(filler).collect()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        let value = bytes.first_chunk().map(|&number| Self(u64::from_le_bytes(number)));
        let value = value.filter(|value| value.to_bytes() == bytes);
        value.unwrap_or_else(|| panic!("a value was served that nobody wrote: {bytes:?}"))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Ask {
    Read { consistency: &'static str },
    Write { condition: Condition, value: Value, is_idempotent: bool },
    Delete,
}

pub(crate) enum NoAnswer {
    /// The connection was refused, so nothing was sent.
    Refused,
    Lost,
}

/// A client that gives up on a silent node.
pub(crate) struct Caller {
    pub(crate) host: Host,
    agent: Agent,
}

impl Caller {
    pub(crate) fn new(host: Host) -> Self {
        let config = Agent::config_builder().proxy(None).http_status_as_error(false);
        Self { host, agent: config.timeout_global(Some(PATIENCE)).build().into() }
    }

    fn request(&self, method: &str, path: &str) -> request::Builder {
        Request::builder().method(method).uri(format!("http://{}{path}", address(self.host)))
    }

    fn send(&self, request: request::Builder, body: Option<Vec<u8>>) -> Result<Reply, NoAnswer> {
        let response = match body {
            Some(body) => self.agent.run(request.body(body).unwrap()),
            None => self.agent.run(request.body(()).unwrap()),
        };
        let response = response.map_err(|error| match error.into_io().kind() {
            ErrorKind::ConnectionRefused => NoAnswer::Refused,
            _ => NoAnswer::Lost,
        });
        let (head, mut body) = response?.into_parts();
        let body = body.read_to_vec().map_err(|_| NoAnswer::Lost)?;
        Ok(Reply { status: head.status.as_u16(), headers: head.headers, body })
    }

    /// The data of an admin route, if it succeeds.
    pub(crate) fn try_admin(&self, path: &str) -> Option<serde_json::Value> {
        let mut envelope = self.send(self.request("GET", path), None).ok()?.json();
        (envelope["code"] == 0).then(|| envelope["data"].take())
    }

    /// `None` if it had no effect and showed nothing.
    pub(crate) fn ask(&self, key: &Key, ask: Ask) -> Option<Step> {
        let path = format!("/v1/volumes/{}/keys/{}?timeout_ms={TIMEOUT_MS}", key.volume, key.name);
        let reply = match ask {
            Ask::Read { consistency } => {
                self.send(self.request("GET", &format!("{path}&consistency={consistency}")), None)
            }
            Ask::Write { condition, value, is_idempotent } => {
                let mut request = match (self.request("PUT", &path), condition) {
                    (put, Condition::Always) => put,
                    (put, Condition::Unchanged(None)) => put.header("If-None-Match", "*"),
                    (put, Condition::Unchanged(Some(seen))) => {
                        put.header("If-Match", format!("\"{}\"", seen.version))
                    }
                };
                if is_idempotent {
                    request = request.header("Idempotency-Key", value.0);
                }
                self.send(request, Some(value.to_bytes()))
            }
            Ask::Delete => self.send(self.request("DELETE", &path), None),
        };
        match reply {
            Ok(reply) => meaning(ask, &reply),
            Err(NoAnswer::Refused) => None,
            Err(NoAnswer::Lost) => unknown(ask),
        }
    }
}

fn meaning(ask: Ask, reply: &Reply) -> Option<Step> {
    let item = |value| Item { value, version: reply.version() };
    let is_absent = || reply.json()["error"] == "no_key";
    Some(match (ask, reply.status) {
        (_, 503) => return None,
        (Ask::Write { .. } | Ask::Delete, 504) => return unknown(ask),
        (Ask::Read { .. }, 200) => Step::Read(Some(item(Value::from_bytes(&reply.body)))),
        (Ask::Read { .. }, 404) if is_absent() => Step::Read(None),
        (Ask::Write { condition, value, .. }, 200) => Step::Wrote(condition, item(value)),
        (Ask::Write { condition, .. }, 412) => Step::ConditionFailed(condition),
        (Ask::Delete, 200) => Step::Deleted { existed: true },
        (Ask::Delete, 404) if is_absent() => Step::Deleted { existed: false },
        (_, status) => panic!("{ask:?} got {status}: {}", reply.text()),
    })
}

fn unknown(ask: Ask) -> Option<Step> {
    match ask {
        Ask::Read { .. } => None,
        Ask::Write { condition, value, .. } => Some(Step::MayWrite(condition, value)),
        Ask::Delete => Some(Step::MayDelete),
    }
}
