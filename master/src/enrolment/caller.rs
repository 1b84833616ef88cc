//! Calls another node's HTTP routes.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;
use ureq::Agent;
use ureq::http::{StatusCode, header};

use crate::address::Address;
use crate::format::{self, Format};

const CONNECT_TIME: Duration = Duration::from_secs(1);
const CALL_TIME: Duration = Duration::from_secs(4);
const MAX_REPLY_BYTES: u64 = 2 << 20;

#[derive(Clone)]
pub(crate) struct Caller {
    agent: Agent,
    token: Option<String>,
}

impl Caller {
    pub(crate) fn new(token: Option<String>) -> Self {
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .max_idle_connections(0)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIME))
            .timeout_global(Some(CALL_TIME));
        Self { agent: config.build().into(), token }
    }

    pub(crate) async fn exchange<T: Format + DeserializeOwned>(
        &self,
        to: &Address,
        route: &str,
        message: &(impl Format + Serialize),
    ) -> Result<T> {
        Ok(format::decode(&self.post(to, route, format::encode(message)).await?)?)
    }

    /// The body of the answer, if that is a success.
    pub(crate) async fn post(&self, to: &Address, route: &str, body: Vec<u8>) -> Result<Vec<u8>> {
        let mut request = self.agent.post(format!("http://{to}{route}"));
        if let Some(token) = &self.token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        let call = move || {
            let mut response = request.send(body)?;
            let status = response.status();
            ensure!(status != StatusCode::UNAUTHORIZED, "it wants a token that --token-file lacks");
            ensure!(status.is_success(), "it answered {status}");
            Ok(response.body_mut().with_config().limit(MAX_REPLY_BYTES).read_to_vec()?)
        };
        spawn_blocking(call).await?
    }
}
