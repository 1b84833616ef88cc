//! Sends the requests of a backup or a restore. Each request is safe to repeat, so once the cluster
//! has been reached, the client retries through elections and restarts.

use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use axum::http;
use raftstore_api::Effect;
use raftstore_client::Error;

use super::connection::Connection;
use super::progress::POLL_INTERVAL;
use crate::base::format;
use crate::service::backup::{Answer, Catalog, ROUTE, Request};

pub(super) struct BackupClient(Connection);

impl BackupClient {
    /// Fetches the cluster's catalog of users and volumes. It does not retry, so it fails at once
    /// if no node answers.
    pub(super) fn connect(connection: Connection) -> Result<(Self, Catalog)> {
        let client = Self(connection);
        match client.attempt(&Request::Catalog)? {
            Answer::Catalog(catalog) => Ok((client, catalog)),
            _ => Err(unexpected()),
        }
    }

    /// Sends a request, and retries for up to `--timeout` while the cluster is unavailable.
    pub(super) fn send(&self, request: &Request) -> Result<Answer> {
        let started = Instant::now();
        let is_transient =
            |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Error::Unavailable(_)));
        loop {
            match self.attempt(request) {
                Err(error) if is_transient(&error) && started.elapsed() < self.0.timeout => {
                    thread::sleep(POLL_INTERVAL)
                }
                answer => return answer,
            }
        }
    }

    fn attempt(&self, request: &Request) -> Result<Answer> {
        let request = http::Request::post(ROUTE).body(format::encode(request).into())?;
        let reply = self.0.wait(self.0.client.send(Effect::Read, &request))?;
        format::decode(reply.body())
            .with_context(|| format!("the answer to {ROUTE} is not a master's"))
    }

    /// Sends a request whose only good answer is `Done`.
    pub(super) fn carry_out(&self, request: &Request) -> Result<()> {
        ensure!(self.send(request)? == Answer::Done, unexpected());
        Ok(())
    }
}

/// The error for an answer of the wrong kind.
pub(super) fn unexpected() -> anyhow::Error {
    anyhow!("the node's answer does not fit the request")
}
