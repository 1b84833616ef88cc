//! One request, to the first node that can take it.
//!
//! A change goes on to the next address only when it is certain not to have been made.

use std::io::ErrorKind;
use std::net::ToSocketAddrs;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use serde_json::Value;
use ureq::http::header::AUTHORIZATION;
use ureq::http::{HeaderValue, Request, Response, StatusCode};
use ureq::{Agent, Timeout};

use crate::address::Address;
use crate::admin::Code;
use crate::{text_file, tls};

const CONNECT_TIME: Duration = Duration::from_secs(3);
const MAX_REPLY_BYTES: u64 = 256 << 20;
const MAX_QUOTED_CHARS: usize = 1000;

/// A node, as `--addr` names it.
#[derive(Clone, Debug)]
pub(super) struct Target {
    address: Address,
    is_https: bool,
}

impl FromStr for Target {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
        ensure!(["http", "https"].contains(&scheme), "it is neither HTTP nor HTTPS");
        Ok(Self { address: rest.trim_end_matches('/').parse()?, is_https: scheme == "https" })
    }
}

/// What a request does, and so whether it is safe to send twice.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effect {
    Read,
    Change,
}

/// A change may or may not have been made.
#[derive(Debug, thiserror::Error)]
#[error("the outcome is unknown: {0}")]
pub(crate) struct OutcomeUnknown(pub(super) String);

pub(super) type Reply = Response<Vec<u8>>;

/// Why one node gave no final answer.
enum Miss {
    NotApplied(String),
    Unknown(String),
}

#[derive(Clone)]
pub(super) struct Connection {
    addresses: Vec<Address>,
    scheme: &'static str,
    authorization: Option<HeaderValue>,
    agent: Agent,
    /// For each answer.
    pub(super) timeout: Duration,
}

impl Connection {
    pub(super) fn new(
        targets: Vec<Target>,
        token_file: Option<&Path>,
        tls_ca: Option<&Path>,
        timeout: Duration,
    ) -> Result<Self> {
        let authorities = tls_ca.map(text_file::read).transpose();
        let trust = authorities
            .and_then(|pem| tls::client(pem.as_deref()))
            .context("cannot use --tls-ca")?;
        let is_https = tls_ca.is_some() || targets.iter().any(|target| target.is_https);
        let addresses = targets.into_iter().map(|target| target.address).collect();
        let authorization = token_file.map(|file| {
            bearer(file).with_context(|| format!("cannot use --token-file {}", file.display()))
        });
        let config = Agent::config_builder()
            .proxy(None)
            .tls_config(trust)
            .max_redirects(0)
            .http_status_as_error(false)
            // On a kept connection that the node has closed, an unsent change would look like a lost one.
            .max_idle_connections(0)
            // Shorter than the whole, so that a request that never left is known for one.
            .timeout_connect(Some(CONNECT_TIME.min(timeout / 2)))
            .timeout_global(Some(timeout));
        let (authorization, agent) = (authorization.transpose()?, config.build().into());
        Ok(Self {
            addresses,
            scheme: if is_https { "https" } else { "http" },
            authorization,
            agent,
            timeout,
        })
    }

    /// The same, to other nodes.
    pub(super) fn to(&self, addresses: Vec<Address>) -> Self {
        Self { addresses, ..self.clone() }
    }

    pub(super) fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    /// The request's URI is a path and a query. The reply may be a refusal, but a final one.
    pub(super) fn send(&self, effect: Effect, request: &Request<Vec<u8>>) -> Result<Reply> {
        let mut misses = Vec::new();
        for address in &self.addresses {
            match self.attempt(address, request.clone()) {
                Ok(reply) => return Ok(reply),
                Err(Miss::Unknown(why)) if effect == Effect::Change => {
                    bail!(OutcomeUnknown(format!("{address}: {why}")));
                }
                Err(Miss::NotApplied(why) | Miss::Unknown(why)) => misses.push((address, why)),
            }
        }
        Err(anyhow!(misses.iter().map(|(address, why)| format!("{address}: {why}")).join("; ")))
    }

    fn attempt(&self, address: &Address, mut request: Request<Vec<u8>>) -> Result<Reply, Miss> {
        // ureq reports a name that does not resolve just as it does a broken connection.
        address.as_str().to_socket_addrs().map_err(Miss::not_applied)?;
        *request.uri_mut() = format!("{}://{address}{}", self.scheme, request.uri())
            .parse()
            .map_err(Miss::not_applied)?;
        request.headers_mut().extend(self.authorization.clone().map(|it| (AUTHORIZATION, it)));

        let (head, body) = self.agent.run(request)?.into_parts();
        let body = body.into_with_config().limit(MAX_REPLY_BYTES).read_to_vec()?;
        let reply = Reply::from_parts(head, body);
        let has_no_leader = || {
            serde_json::from_slice(reply.body())
                .is_ok_and(|envelope: Value| envelope["code"] == Code::NoLeader as u8)
        };
        match reply.status() {
            StatusCode::BAD_REQUEST if has_no_leader() => Err(Miss::NotApplied(reason(&reply))),
            StatusCode::SERVICE_UNAVAILABLE => Err(Miss::NotApplied(reason(&reply))),
            StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT => {
                Err(Miss::Unknown(reason(&reply)))
            }
            _ => Ok(reply),
        }
    }
}

/// What a reply that is no success says: an error's message, an envelope's, or its plain text.
pub(super) fn reason(reply: &Reply) -> String {
    let json: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
    json["message"].as_str().or(json["msg"].as_str()).map(str::to_owned).unwrap_or_else(|| {
        let text = String::from_utf8_lossy(reply.body());
        format!("HTTP {}: {:.MAX_QUOTED_CHARS$}", reply.status(), text.trim())
    })
}

fn bearer(file: &Path) -> Result<HeaderValue> {
    let text = text_file::read(file)?;
    let token = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    let token = token.context("its first line is empty or a comment, and so is every other")?;
    format!("Bearer {token}").parse().context("its token has a control character")
}

impl Miss {
    fn not_applied(why: impl ToString) -> Self {
        Self::NotApplied(why.to_string())
    }
}

impl From<ureq::Error> for Miss {
    fn from(error: ureq::Error) -> Self {
        use ErrorKind::{AddrNotAvailable, ConnectionRefused, HostUnreachable, NetworkUnreachable};
        match error {
            ureq::Error::Io(cause)
                if matches!(
                    cause.kind(),
                    ConnectionRefused | HostUnreachable | NetworkUnreachable | AddrNotAvailable
                ) =>
            {
                Self::NotApplied(format!("cannot connect: {cause}"))
            }
            ureq::Error::Io(cause) if let Some(problem) = tls::certificate_problem(&cause) => {
                Self::NotApplied(problem)
            }
            ureq::Error::Timeout(Timeout::Connect) => {
                Self::not_applied("cannot connect: timed out")
            }
            ureq::Error::Timeout(_) => Self::Unknown("no answer within --timeout".to_owned()),
            other => Self::Unknown(format!("no whole answer: {other}")),
        }
    }
}
