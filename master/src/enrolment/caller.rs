//! Calls another node over HTTP, under the cluster's [seal](Seal).

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;
use ureq::http::{Response, StatusCode};
use ureq::{Agent, Body};

use super::{Challenge, MAX_MESSAGE_BYTES, Seal};
use crate::address::Address;
use crate::format::{self, Format};
use crate::tls;

const CONNECT_TIME: Duration = Duration::from_secs(1);
const CALL_TIME: Duration = Duration::from_secs(4);
const MAX_QUOTED_CHARS: usize = 200;

#[derive(Clone)]
pub(crate) struct Caller {
    agent: Agent,
    /// In the order in which they are tried.
    schemes: [&'static str; 2],
    seal: Seal,
}

impl Caller {
    /// `is_https` says what this node serves, and so what the others most likely do.
    pub(crate) fn new(seal: Seal, is_https: bool) -> Self {
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .max_idle_connections(0)
            .http_status_as_error(false)
            .tls_config(tls::client_of_anyone())
            .timeout_connect(Some(CONNECT_TIME))
            .timeout_global(Some(CALL_TIME));
        let schemes = if is_https { ["https", "http"] } else { ["http", "https"] };
        Self { agent: config.build().into(), schemes, seal }
    }

    pub(crate) async fn exchange<T: Format + DeserializeOwned>(
        &self,
        to: &Address,
        route: &str,
        message: &(impl Format + Serialize),
    ) -> Result<T> {
        let (caller, target, message) =
            (self.clone(), format!("{to}{route}"), format::encode(message));
        let answer = spawn_blocking(move || caller.call(&target, &message)).await??;
        Ok(format::decode(&answer)?)
    }

    fn call(&self, target: &str, message: &[u8]) -> Result<Vec<u8>> {
        let (url, response) = self.ask_for_challenge(target)?;
        let challenge = Challenge::parse(&body(response)?)
            .context("it is not a node that this release can talk to")?;
        let request = self.seal.close(challenge.as_bytes(), message);
        let post = self.agent.post(url).header(Challenge::HEADER, challenge.to_string());
        Ok(self.seal.open(&request, &body(post.send(&request)?)?)?.to_vec())
    }

    /// Returns the URL that has answered. While HTTPS is being turned on or off, some nodes serve
    /// the other scheme. A sealed message holds no secret and proves its sender, so either will do.
    fn ask_for_challenge(&self, target: &str) -> Result<(String, Response<Body>), ureq::Error> {
        let ask = |scheme| {
            let url = format!("{scheme}://{target}");
            self.agent.get(&url).call().map(|response| (url, response))
        };
        ask(self.schemes[0]).or_else(|error| match error {
            ureq::Error::Timeout(_) => Err(error),
            _ => ask(self.schemes[1]).map_err(|_| error),
        })
    }
}

/// The body of a success. Any other answer is an error that quotes the node's reason.
fn body(mut response: Response<Body>) -> Result<Vec<u8>> {
    let body = response.body_mut().with_config().limit(MAX_MESSAGE_BYTES as u64).read_to_vec()?;
    let status = response.status();
    if status != StatusCode::OK {
        let error: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let reason = error["message"].as_str().unwrap_or_default().replace(char::is_control, " ");
        bail!("it answered {status}: {reason:.MAX_QUOTED_CHARS$}");
    }
    Ok(body)
}
