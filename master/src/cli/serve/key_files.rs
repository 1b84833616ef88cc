//! Reads a node's [`Keys`] from their files, at its start and whenever a file changes.
//!
//! At the start, a file that cannot be used is an error. Later such a file is only reported: what
//! it held before stays in use, and it is tried again at each look. So a certificate and its key
//! may be replaced in either order, and take effect together.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::sleep;
use tracing::warn;

use super::credential_file::CredentialFile;
use super::keys::{Keys, PeerKeys};
use super::secret_list::{self, Kind};
use crate::base::tls::{self, Validity};
use crate::cli::arguments::ServeOptions;
use crate::node::peers::Signer;

/// How often the files are read. A change is in use within two intervals.
const INTERVAL: Duration = Duration::from_secs(1);

/// A certificate chain and its key.
type Pair = [CredentialFile; 2];

/// All of a node's credential files, and the [`Keys`] that they feed.
pub(super) struct KeyFiles {
    secrets: Option<CredentialFile>,
    tokens: Option<CredentialFile>,
    peer_authorities: Option<CredentialFile>,
    peer_certificate: Option<Pair>,
    https: Option<Pair>,
    keys: Keys,
}

impl KeyFiles {
    pub(super) fn read(options: &ServeOptions) -> Result<Self> {
        ensure!(
            options.peer_cert.is_none() || options.peer_ca.is_some(),
            "--peer-cert needs --peer-ca, which for a self-signed certificate is the same file"
        );
        let secrets = open("secret-file", &options.secret_file)?;
        let tokens = open("token-file", &options.token_file)?;
        let peer_authorities = open("peer-ca", &options.peer_ca)?;
        let peer_certificate =
            open_pair(("peer-cert", &options.peer_cert), ("peer-key", &options.peer_key))?;
        let https = open_pair(("tls-cert", &options.tls_cert), ("tls-key", &options.tls_key))?;

        let list = |kind, file: &Option<CredentialFile>| match file {
            Some(file) => secret_list::parse(kind, file.in_use()),
            None => Ok(Vec::new()),
        };
        let peer = PeerKeys {
            secrets: list(Kind::Secret, &secrets).context("cannot use --secret-file")?,
            tokens: list(Kind::Token, &tokens).context("cannot use --token-file")?,
            authorities: peer_authorities.as_ref().map(|file| file.in_use().to_owned()),
            certificate: peer_certificate
                .as_ref()
                .map(|pair| pair.each_ref().map(|file| file.in_use().to_owned())),
        };
        let acceptor = https.as_ref().map(|[chain, key]| -> Result<_> {
            let acceptor = tls::acceptor(chain.in_use(), key.in_use())?;
            warn_about_https(chain.in_use());
            Ok(watch::Sender::new(acceptor))
        });
        let keys = Keys {
            https: acceptor.transpose().context("cannot use --tls-cert and --tls-key")?,
            signer: Signer::new(&peer.secrets, &peer.tokens, peer.authorities.is_some()),
            tokens: watch::Sender::new(peer.tokens.clone()),
            peer: watch::Sender::new(peer),
        };
        peer_certificate.iter().chain(&https).for_each(|[chain, _]| chain.publish_expiry());
        Ok(Self { secrets, tokens, peer_authorities, peer_certificate, https, keys })
    }

    pub(super) fn keys(&self) -> Keys {
        self.keys.clone()
    }

    /// Keeps the keys up to date, for as long as the runtime lives.
    pub(super) async fn follow(mut self) {
        loop {
            sleep(INTERVAL).await;
            block_in_place(|| self.reload());
        }
    }

    fn reload(&mut self) {
        let singles = [&mut self.secrets, &mut self.tokens, &mut self.peer_authorities];
        let pairs = [&mut self.peer_certificate, &mut self.https].into_iter().flatten().flatten();
        singles.into_iter().flatten().chain(pairs).for_each(CredentialFile::look);

        let mut peer = self.keys.peer.borrow().clone();
        reload_list(Kind::Secret, &mut self.secrets, &mut peer.secrets);
        reload_list(Kind::Token, &mut self.tokens, &mut peer.tokens);
        self.reload_peer_certificates(&mut peer);
        if peer != *self.keys.peer.borrow() {
            self.keys.signer.set_keys(&peer.secrets, &peer.tokens);
            self.keys.tokens.send_replace(peer.tokens.clone());
            self.keys.peer.send_replace(peer);
        }
        self.reload_https();
    }

    /// Applies changes to the peers' authorities and to this node's peer certificate. They are tried
    /// together, and then each without the other, so that a mistake in one does not hold the other back.
    fn reload_peer_certificates(&mut self, keys: &mut PeerKeys) {
        let (Some(authorities), pair) = (&mut self.peer_authorities, &mut self.peer_certificate)
        else {
            return;
        };
        let mut first_cause = None;
        for (with_authorities, with_pair) in [(true, true), (true, false), (false, true)] {
            let mut candidate = keys.clone();
            if with_authorities {
                candidate.authorities = Some(authorities.newest().to_owned());
            }
            if with_pair {
                candidate.certificate =
                    pair.as_ref().map(|pair| pair.each_ref().map(|file| file.newest().to_owned()));
            }
            if candidate == *keys {
                continue;
            }
            if let Err(error) = candidate.alone().check() {
                first_cause.get_or_insert(error.to_string());
                continue;
            }
            *keys = candidate;
            if with_authorities {
                authorities.accept();
            }
            pair.iter_mut().filter(|_| with_pair).for_each(accept_pair);
        }
        if let Some(cause) = first_cause {
            pair.iter_mut().flatten().chain([authorities]).for_each(|file| file.reject(&cause));
        }
    }

    /// Applies a change to the HTTPS certificate, unless it would replace a valid one by one that
    /// is not.
    fn reload_https(&mut self) {
        let (Some(pair), Some(in_use)) = (&mut self.https, &self.keys.https) else { return };
        let [chain, key] = &*pair;
        if chain.change().or(key.change()).is_none() {
            return;
        }
        match tls::acceptor(chain.newest(), key.newest()) {
            Ok(_) if is_valid_now(chain.in_use()) && !is_valid_now(chain.newest()) => {
                pair.iter_mut().for_each(|file| file.reject(OUT_OF_DATE));
            }
            Ok(acceptor) => {
                warn_about_https(chain.newest());
                in_use.send_replace(acceptor);
                accept_pair(pair);
            }
            Err(error) => pair.iter_mut().for_each(|file| file.reject(&format!("{error:#}"))),
        }
    }
}

const OUT_OF_DATE: &str =
    "by this machine's clock, the certificate has expired or is not valid yet";

fn is_valid_now(chain: &str) -> bool {
    Validity::of(chain).is_ok_and(Validity::includes_now)
}

/// Warns of an HTTPS certificate that is out of date, or is marked as an authority's. Neither is an
/// error: the clients' clocks may be the right ones, and most clients accept that mark.
fn warn_about_https(chain: &str) {
    if !is_valid_now(chain) {
        warn!("clients may refuse --tls-cert: {OUT_OF_DATE}");
    }
    if tls::is_authority(chain).is_ok_and(|is_marked| is_marked) {
        warn!(
            "this program's commands will refuse --tls-cert: {}",
            raftstore_client::MARKED_AS_AUTHORITY
        );
    }
}

fn reload_list(kind: Kind, file: &mut Option<CredentialFile>, entries: &mut Vec<String>) {
    let Some(file) = file else { return };
    match file.change().map(|text| secret_list::parse(kind, text)) {
        Some(Ok(parsed)) => {
            *entries = parsed;
            file.accept();
        }
        Some(Err(error)) => file.reject(&error.to_string()),
        None => {}
    }
}

fn accept_pair([chain, key]: &mut Pair) {
    chain.accept();
    key.accept();
    chain.publish_expiry();
}

fn open(flag: &'static str, path: &Option<PathBuf>) -> Result<Option<CredentialFile>> {
    path.as_ref().map(|path| CredentialFile::open(flag, path)).transpose()
}

type Flag<'a> = (&'static str, &'a Option<PathBuf>);

fn open_pair(chain: Flag, key: Flag) -> Result<Option<Pair>> {
    match (open(chain.0, chain.1)?, open(key.0, key.1)?) {
        (Some(chain), Some(key)) => Ok(Some([chain, key])),
        (None, None) => Ok(None),
        _ => bail!("--{} and --{} go together", chain.0, key.0),
    }
}
