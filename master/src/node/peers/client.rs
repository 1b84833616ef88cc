//! Calls another node over HTTP, with [signed](Signer) messages.
//!
//! A call is two requests to one route. A GET fetches a [`Challenge`], and a POST carries the message,
//! whose signature covers that challenge.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::Request;
use raftstore::Bytes;
use raftstore_api::Address;
use raftstore_client::{Client, Miss, Options, Refusal, Reply, Trust};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Challenge, MAX_MESSAGE_BYTES, Signer};
use crate::base::format::{self, Format};

const CONNECT_TIME: Duration = Duration::from_secs(1);
const CALL_TIME: Duration = Duration::from_secs(4);
/// How much of another node's reason for a refusal is quoted in an error.
const MAX_QUOTED_CHARS: usize = 200;

/// The HTTP client for calls between nodes. It accepts any TLS certificate, since the signatures are
/// what authenticates the other node.
#[derive(Clone)]
pub(crate) struct PeerClient {
    /// One client for HTTP and one for HTTPS, in the order in which they are tried.
    clients: [Client; 2],
    signer: Signer,
}

impl PeerClient {
    /// `is_https` says whether this node serves HTTPS. The others most likely do the same, so that
    /// scheme is tried first.
    pub(crate) fn new(signer: Signer, is_https: bool) -> Self {
        let client = |is_https: bool| {
            let options = Options {
                token: None,
                https: is_https.then_some(Trust::Anyone),
                timeout: CALL_TIME,
                connect_timeout: CONNECT_TIME,
                keep_connections: false,
                max_reply_bytes: MAX_MESSAGE_BYTES,
                ..Options::default()
            };
            Client::new([], options).expect("there is no token or certificate to be wrong")
        };
        Self { clients: [is_https, !is_https].map(client), signer }
    }

    /// Sends a message and returns the answer. The error is a [`Miss`] if the node did not reply.
    pub(crate) async fn exchange<T: Format + DeserializeOwned>(
        &self,
        to: &Address,
        route: &str,
        message: &(impl Format + Serialize),
    ) -> Result<T> {
        let (client, reply) =
            self.ask_for_challenge(to, Request::get(route).body(Bytes::new())?).await?;
        let challenge = Challenge::parse(&body(reply)?)
            .context("it is not a node that this release can talk to")?;
        let request = Bytes::from(self.signer.sign(challenge.as_bytes(), &format::encode(message)));
        let post = Request::post(route).header(Challenge::HEADER, challenge.to_string());
        let answer = body(client.exchange(to, post.body(request.clone())?).await?)?;
        Ok(format::decode(self.signer.verify(&request, &answer)?)?)
    }

    /// Requests a challenge, and returns the reply together with the client that got it.
    ///
    /// While HTTPS is being turned on or off, some nodes serve the other scheme, so that is tried after
    /// any failure but a timeout. A signed message holds no secret and proves its sender, so either
    /// scheme will do.
    async fn ask_for_challenge(
        &self,
        to: &Address,
        request: Request<Bytes>,
    ) -> Result<(&Client, Reply), Miss> {
        let [likely, other] = &self.clients;
        match likely.exchange(to, request.clone()).await {
            Ok(reply) => Ok((likely, reply)),
            Err(miss @ (Miss::ConnectTimeout | Miss::Timeout(_))) => Err(miss),
            Err(miss) => Ok((other, other.exchange(to, request).await.map_err(|_| miss)?)),
        }
    }
}

/// Returns the body of a successful reply. Any other reply becomes an error that quotes the node's
/// reason.
fn body(reply: Reply) -> Result<Bytes> {
    let reason = || Refusal::of(&reply).message.replace(char::is_control, " ");
    ensure!(
        reply.status().is_success(),
        "it answered {}: {:.MAX_QUOTED_CHARS$}",
        reply.status(),
        reason()
    );
    Ok(reply.into_body())
}
