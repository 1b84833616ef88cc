//! The secrets, tokens and certificates that a node uses, as their files last gave them.

use raftstore::{Config, RaftServer};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tracing::error;

use crate::node::peers::{PeerClient, Signer};

/// A node's credentials. Each field is updated in place when the
/// [files](super::key_files::KeyFiles) change, so whoever holds one need not be rebuilt. The type
/// has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub(super) struct Keys {
    pub(super) peer: watch::Sender<PeerKeys>,
    pub(super) tokens: watch::Sender<Vec<String>>,
    pub(super) https: Option<watch::Sender<TlsAcceptor>>,
    pub(super) signer: Signer,
}

/// The credentials that secure the links between nodes.
#[derive(Clone, PartialEq)]
pub(super) struct PeerKeys {
    pub(super) secrets: Vec<String>,
    /// The operator tokens. A peer with a certificate must hold a token too, since its authority
    /// may also issue certificates outside the cluster.
    pub(super) tokens: Vec<String>,
    pub(super) authorities: Option<String>,
    /// This node's certificate chain and its key, in PEM.
    pub(super) certificate: Option<[String; 2]>,
}

impl PeerKeys {
    pub(super) fn add_to(&self, config: Config) -> Config {
        let Self { secrets, tokens, authorities, certificate } = self.clone();
        let config = secrets.into_iter().fold(config, Config::secret);
        let config = tokens.into_iter().fold(config, Config::cluster_key);
        let config = authorities.into_iter().fold(config, Config::authority);
        certificate.into_iter().fold(config, |config, [chain, key]| config.certificate(chain, key))
    }

    /// Builds a library configuration that holds these keys and none of the node's other settings,
    /// for checking or reloading them.
    pub(super) fn alone(&self) -> Config {
        self.add_to(Config::new(1, ([127, 0, 0, 1], 0), ""))
    }
}

impl Keys {
    pub(super) fn has_token(&self) -> bool {
        !self.tokens.borrow().is_empty()
    }

    /// Whether both peers and clients have to prove themselves.
    pub(super) fn authenticate_everyone(&self) -> bool {
        let peer = self.peer.borrow();
        self.has_token() && (!peer.secrets.is_empty() || peer.certificate.is_some())
    }

    pub(super) fn peer_client(&self) -> PeerClient {
        PeerClient::new(self.signer.clone(), self.https.is_some())
    }

    /// Passes each change of the peer keys on to `server`, until the returned task is dropped.
    pub(super) fn supply(&self, server: RaftServer) -> JoinSet<()> {
        let mut keys = self.peer.subscribe();
        // The keys may have changed while the server was starting, so they are passed on once at first.
        keys.mark_changed();
        JoinSet::from_iter([async move {
            while keys.changed().await.is_ok() {
                let config = keys.borrow_and_update().alone();
                if let Err(error) = server.reload_credentials(&config) {
                    error!("the links between nodes keep their old credentials: {error}");
                }
            }
        }])
    }
}
