//! Calls another node over HTTP, under the cluster's [seal](Seal).

use std::time::Duration;

use anyhow::{Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;
use ureq::Agent;
use ureq::http::StatusCode;

use super::{MAX_MESSAGE_BYTES, Seal};
use crate::address::Address;
use crate::format::{self, Format};
use crate::tls;

const CONNECT_TIME: Duration = Duration::from_secs(1);
const CALL_TIME: Duration = Duration::from_secs(4);
const MAX_QUOTED_CHARS: usize = 200;

#[derive(Clone)]
pub(crate) struct Caller {
    agent: Agent,
    scheme: &'static str,
    seal: Seal,
}

impl Caller {
    /// A node that serves HTTPS takes it that the others do.
    pub(crate) fn new(seal: Seal, is_https: bool) -> Self {
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .max_idle_connections(0)
            .http_status_as_error(false)
            .tls_config(tls::client_of_anyone())
            .timeout_connect(Some(CONNECT_TIME))
            .timeout_global(Some(CALL_TIME));
        Self { agent: config.build().into(), scheme: if is_https { "https" } else { "http" }, seal }
    }

    pub(crate) async fn exchange<T: Format + DeserializeOwned>(
        &self,
        to: &Address,
        route: &str,
        message: &(impl Format + Serialize),
    ) -> Result<T> {
        let (sealed, call) = (
            self.seal.close(&[], &format::encode(message)),
            self.agent.post(format!("{}://{to}{route}", self.scheme)),
        );
        let request = sealed.clone();
        let (status, reply) = spawn_blocking(move || {
            let mut response = call.send(request)?;
            let body =
                response.body_mut().with_config().limit(MAX_MESSAGE_BYTES as u64).read_to_vec()?;
            Ok::<_, ureq::Error>((response.status(), body))
        })
        .await??;
        if status != StatusCode::OK {
            let error: serde_json::Value = serde_json::from_slice(&reply).unwrap_or_default();
            let reason =
                error["message"].as_str().unwrap_or_default().replace(char::is_control, " ");
            bail!("it answered {status}: {reason:.MAX_QUOTED_CHARS$}");
        }
        Ok(format::decode(self.seal.open(&sealed, &reply)?)?)
    }
}
