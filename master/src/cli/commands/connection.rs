//! Connects a command to the cluster, as its flags say.

use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use raftstore_api::{Address, AdminRoute};
use raftstore_client::{Client, MAX_RETRY_TIME, Options, Trust};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime::{Builder, Runtime};

use crate::base::text_file;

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

/// A client whose calls block, since a command does one thing at a time.
#[derive(Clone)]
pub(super) struct Connection {
    pub(super) client: Client,
    /// How long each answer may take.
    pub(super) timeout: Duration,
    /// The runtime is leaked. Dropping it would wait for a name lookup that hangs, and hold up the exit.
    runtime: &'static Runtime,
}

impl Connection {
    pub(super) fn new(
        targets: Vec<Target>,
        token_file: Option<&Path>,
        tls_ca: Option<&Path>,
        timeout: Duration,
    ) -> Result<Self> {
        let token = token_file.map(|file| {
            first_token(file).with_context(|| format!("cannot use --token-file {}", file.display()))
        });
        let https = match tls_ca {
            Some(file) => {
                Some(Trust::Authorities(text_file::read(file).context("cannot use --tls-ca")?))
            }
            None => targets.iter().any(|target| target.is_https).then_some(Trust::System),
        };
        // Connections are not reused. If the node had closed a kept one, a change that was never
        // sent would look like one whose outcome is unknown.
        let options = Options {
            token: token.transpose()?,
            https,
            timeout,
            keep_connections: false,
            retry_for: timeout.min(MAX_RETRY_TIME),
            ..Options::default()
        };
        let client = Client::new(targets.into_iter().map(|target| target.address), options);
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok(Self {
            client: client.context("cannot set up HTTPS; check --tls-ca")?,
            timeout,
            runtime: Box::leak(runtime.into()),
        })
    }

    /// Returns a connection with the same settings that asks other nodes.
    pub(super) fn to(&self, nodes: Vec<Address>) -> Self {
        Self { client: self.client.with_nodes(nodes), ..*self }
    }

    /// Runs one of the client's calls to its end.
    pub(super) fn wait<T>(&self, call: impl Future<Output = T>) -> T {
        self.runtime.block_on(call)
    }

    /// Calls an admin route.
    pub(super) fn call<Q: Serialize, R: DeserializeOwned>(
        &self,
        route: AdminRoute<Q, R>,
        request: Q,
    ) -> Result<R> {
        Ok(self.wait(self.client.call(route, &request))?)
    }
}

/// Reads the first token in a file, skipping blank lines and comments.
fn first_token(file: &Path) -> Result<String> {
    let text = text_file::read(file)?;
    let token = text_file::entries(&text).next();
    let (_, token) =
        token.context("its first line is empty or a comment, and so is every other")?;
    ensure!(
        !token.contains(|c: char| c.is_control() && c != '\t'),
        "its token has a control character"
    );
    Ok(token.to_owned())
}
