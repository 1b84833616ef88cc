//! Mutual TLS 1.3: whom a node trusts, and how it proves that it belongs to the cluster.
//!
//! Every holder of a secret derives the same certificate authority from it, and signs a fresh key
//! for itself. A certificate proves membership only; which node holds it is settled by the
//! handshake. The derivation is fast, so a secret must be random, not a password.

use std::error::Error;
use std::sync::Arc;

use consensus::NodeId;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::rustls::client::Resumption;
use quinn::rustls::crypto::CryptoProvider;
use quinn::rustls::crypto::ring::cipher_suite;
use quinn::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use quinn::rustls::server::WebPkiClientVerifier;
use quinn::rustls::{self, AlertDescription, RootCertStore};
use quinn::{ConnectionError, TransportErrorCode};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use ring::hmac;

use super::TransportError;

/// The name in every node's certificate.
pub(super) const SERVER_NAME: &str = "raftstore";
const PROTOCOL_NAME: &[u8] = b"raftstore";
const BUILT_IN_SECRET: &[u8] = b"raftstore: public, for loopback only";
/// In PKCS #8, what comes before an Ed25519 seed (RFC 8410, section 7).
const ED25519_SEED_PREFIX: &[u8] =
    b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

type Failure = Box<dyn Error + Send + Sync>;

/// What TLS needs, wherever it came from.
pub(super) struct Credentials {
    authorities: Arc<RootCertStore>,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    /// Secret, and the same after a restart.
    stable_seed: hmac::Tag,
}

impl Credentials {
    pub(super) fn from_secrets(secrets: &[Vec<u8>]) -> Result<Self, TransportError> {
        if secrets.iter().any(Vec::is_empty) {
            return Err(TransportError::EmptySecret);
        }
        match secrets.split_first() {
            Some((used, others)) => Self::issue(used, others),
            None => Self::issue(BUILT_IN_SECRET, &[]),
        }
        .map_err(TransportError::Tls)
    }

    fn issue(used: &[u8], also_accepted: &[Vec<u8>]) -> Result<Self, Failure> {
        let issuer = authority(used)?;
        let mut authorities = RootCertStore::empty();
        authorities.add(issuer.der().clone())?;
        for secret in also_accepted {
            authorities.add(authority(secret)?.der().clone())?;
        }
        let key = KeyPair::generate_for(&rcgen::PKCS_ED25519)?;
        // The default validity spans millennia, so no node's clock matters.
        let certificate =
            CertificateParams::new([SERVER_NAME.to_owned()])?.signed_by(&key, &issuer)?;
        Ok(Self {
            authorities: Arc::new(authorities),
            chain: vec![certificate.into()],
            key: PrivateKeyDer::Pkcs8(key.serialize_der().into()),
            stable_seed: derive(used, "raftstore endpoint 1"),
        })
    }

    /// A key for `purpose` that `node` has again after a restart.
    pub(super) fn stable_key(&self, node: NodeId, purpose: &str) -> hmac::Tag {
        derive(self.stable_seed.as_ref(), &format!("{purpose} of {node}"))
    }

    pub(super) fn server(&self) -> Result<QuicServerConfig, Failure> {
        let authorities = Arc::clone(&self.authorities);
        let verifier = WebPkiClientVerifier::builder_with_provider(authorities, provider());
        let mut config = rustls::ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(verifier.build()?)
            .with_single_cert(self.chain.clone(), self.key.clone_key())?;
        config.alpn_protocols = vec![PROTOCOL_NAME.to_vec()];
        // A resumed session would skip the certificate check.
        config.send_tls13_tickets = 0;
        Ok(config.try_into()?)
    }

    pub(super) fn client(&self) -> Result<QuicClientConfig, Failure> {
        let mut config = rustls::ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(Arc::clone(&self.authorities))
            .with_client_auth_cert(self.chain.clone(), self.key.clone_key())?;
        config.alpn_protocols = vec![PROTOCOL_NAME.to_vec()];
        config.resumption = Resumption::disabled();
        Ok(config.try_into()?)
    }
}

/// Whether a connection ended because one side did not accept the other's certificate.
pub(super) fn is_certificate_refusal(error: &ConnectionError) -> bool {
    let code = match error {
        ConnectionError::TransportError(ours) => ours.code,
        ConnectionError::ConnectionClosed(theirs) => theirs.error_code,
        _ => return false,
    };
    [
        AlertDescription::BadCertificate,
        AlertDescription::CertificateRequired,
        AlertDescription::DecryptError,
        AlertDescription::UnknownCA,
    ]
    .into_iter()
    .any(|alert| code == TransportErrorCode::crypto(alert.into()))
}

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        // In order of speed, on processors with AES instructions.
        cipher_suites: vec![
            cipher_suite::TLS13_AES_128_GCM_SHA256,
            cipher_suite::TLS13_AES_256_GCM_SHA384,
            cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        ],
        ..rustls::crypto::ring::default_provider()
    })
}

fn authority(secret: &[u8]) -> Result<CertifiedIssuer<'static, KeyPair>, rcgen::Error> {
    let seed = derive(secret, "raftstore authority 1");
    let pkcs8 = [ED25519_SEED_PREFIX, seed.as_ref()].concat();
    let key = KeyPair::from_pkcs8_der_and_sign_algo(&pkcs8.into(), &rcgen::PKCS_ED25519)?;
    let mut params = CertificateParams::default();
    let name = &mut params.distinguished_name;
    name.push(DnType::CommonName, "raftstore cluster");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    CertifiedIssuer::self_signed(params, key)
}

/// HKDF-Extract, with the purpose as its salt.
fn derive(secret: &[u8], purpose: &str) -> hmac::Tag {
    let salt = hmac::Key::new(hmac::HMAC_SHA256, purpose.as_bytes());
    hmac::sign(&salt, secret)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_authority_of_a_secret_is_pinned() {
        let authority = authority(b"secret").unwrap();
        let key = authority.key().public_key_raw().iter();
        assert_eq!(
            key.map(|byte| format!("{byte:02x}")).collect::<String>(),
            "a7beece6854b0c53c1f1ac1987ec00917ee5b2848cedb67aaa9626e5638a8b7f"
        );
    }

    #[test]
    fn an_empty_secret_is_refused() {
        let credentials = Credentials::from_secrets(&[b"good".to_vec(), Vec::new()]);
        assert!(matches!(credentials, Err(TransportError::EmptySecret)));
    }
}
