//! The secrets, tokens and certificates that a node is given. They are read once, at its start.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use raftstore::Config;
use tokio_rustls::TlsAcceptor;

use crate::cli::ServeOptions;
use crate::enrolment::{Caller, Seal};
use crate::{text_file, tls};

const MIN_SECRET_BYTES: usize = 16;

/// It has no `Debug`, so that it cannot reach a log.
pub(super) struct Keys {
    secrets: Vec<String>,
    peer_authorities: Option<String>,
    peer_certificate: Option<(String, String)>,
    pub(super) tokens: Vec<String>,
    pub(super) https: Option<TlsAcceptor>,
}

impl Keys {
    pub(super) fn read(options: &ServeOptions) -> Result<Self> {
        let tokens = read_lines("token", options.token_file.as_deref())?;
        ensure!(
            tokens.iter().all(|token| token.bytes().all(|byte| byte.is_ascii_graphic())),
            "a token in --token-file has a space, or a character that is not ASCII"
        );
        ensure!(
            options.peer_cert.is_none() || options.peer_ca.is_some(),
            "--peer-cert needs --peer-ca"
        );
        let https = read_pair("tls", options.tls_cert.as_deref(), options.tls_key.as_deref())?;
        let https = https.map(|(chain, key)| tls::acceptor(&chain, &key)).transpose();
        Ok(Self {
            secrets: read_lines("secret", options.secret_file.as_deref())?,
            peer_authorities: read("peer-ca", options.peer_ca.as_deref())?,
            peer_certificate: read_pair(
                "peer",
                options.peer_cert.as_deref(),
                options.peer_key.as_deref(),
            )?,
            tokens,
            https: https.context("cannot use --tls-cert and --tls-key")?,
        })
    }

    /// Whether both peers and clients have to prove themselves.
    pub(super) fn keep_strangers_out(&self) -> bool {
        !self.tokens.is_empty() && (!self.secrets.is_empty() || self.peer_certificate.is_some())
    }

    pub(super) fn add_to(&self, config: Config) -> Config {
        let config = self.secrets.iter().cloned().fold(config, Config::secret);
        let config = self.peer_authorities.iter().cloned().fold(config, Config::authority);
        self.peer_certificate
            .iter()
            .cloned()
            .fold(config, |config, (chain, key)| config.certificate(chain, key))
    }

    pub(super) fn seal(&self) -> Seal {
        Seal::new(&self.secrets, &self.tokens, self.peer_authorities.is_some())
    }

    pub(super) fn caller(&self) -> Caller {
        Caller::new(self.seal(), self.https.is_some())
    }
}

fn read(flag: &str, file: Option<&Path>) -> Result<Option<String>> {
    let read = |file: &Path| {
        text_file::read(file).with_context(|| format!("cannot use --{flag} {}", file.display()))
    };
    file.map(read).transpose()
}

fn read_pair(
    kind: &str,
    chain: Option<&Path>,
    key: Option<&Path>,
) -> Result<Option<(String, String)>> {
    match (read(&format!("{kind}-cert"), chain)?, read(&format!("{kind}-key"), key)?) {
        (Some(chain), Some(key)) => Ok(Some((chain, key))),
        (None, None) => Ok(None),
        _ => bail!("--{kind}-cert and --{kind}-key go together"),
    }
}

fn read_lines(kind: &str, file: Option<&Path>) -> Result<Vec<String>> {
    let Some(text) = read(&format!("{kind}-file"), file)? else {
        return Ok(Vec::new());
    };
    let lines: Vec<_> =
        text.lines().map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned).collect();
    ensure!(!lines.is_empty(), "cannot use --{kind}-file: it holds no {kind}");
    ensure!(
        lines.iter().all(|line| line.len() >= MIN_SECRET_BYTES),
        "cannot use --{kind}-file: a {kind} is under {MIN_SECRET_BYTES} bytes"
    );
    Ok(lines)
}
