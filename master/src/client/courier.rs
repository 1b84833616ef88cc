//! Carries the requests of a backup or a restore. Each is safe to repeat, so once the cluster has
//! been reached, elections and restarts are waited out.

use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ureq::http;

use super::connection::{Connection, Effect, Reply, reason};
use super::progress::POLL_INTERVAL;
use crate::backup::{Answer, Catalog, ROUTE, Request};
use crate::format;

pub(super) struct Courier(Connection);

/// A node's final word: the request changed nothing.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Refused(String);

impl Courier {
    /// It fails at once if no node answers.
    pub(super) fn connect(connection: Connection) -> Result<(Self, Catalog)> {
        match open(&connection.send(Effect::Read, &post(&Request::Catalog))?)? {
            Answer::Catalog(catalog) => Ok((Self(connection), catalog)),
            _ => Err(unexpected()),
        }
    }

    /// Tries for up to `--timeout`.
    pub(super) fn send(&self, request: &Request) -> Result<Answer> {
        let (request, started) = (post(request), Instant::now());
        loop {
            match self.0.send(Effect::Read, &request) {
                Ok(reply) => return open(&reply),
                Err(error) if started.elapsed() >= self.0.timeout => return Err(error),
                Err(_) => thread::sleep(POLL_INTERVAL),
            }
        }
    }

    /// For a request whose answer says nothing more.
    pub(super) fn carry_out(&self, request: &Request) -> Result<()> {
        ensure!(self.send(request)? == Answer::Done, unexpected());
        Ok(())
    }
}

pub(super) fn unexpected() -> anyhow::Error {
    anyhow!("the node's answer does not fit the request")
}

fn post(request: &Request) -> http::Request<Vec<u8>> {
    http::Request::post(ROUTE).body(format::encode(request)).expect("the route is a path")
}

fn open(reply: &Reply) -> Result<Answer> {
    if !reply.status().is_success() {
        bail!(Refused(reason(reply)));
    }
    format::decode(reply.body()).with_context(|| format!("the answer to {ROUTE} is not a master's"))
}
