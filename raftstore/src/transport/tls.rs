//! Mutual TLS 1.3: whom a node trusts, and how it proves that it belongs to the cluster.
//!
//! Every holder of a secret derives the same certificate authority from it, and signs a fresh key
//! for itself. The derivation is fast, so a secret must be random, not a password. An operator's own
//! authorities and certificate work too. Either way a certificate proves membership only, whatever
//! names it holds; which node has it is settled by the handshake.

use std::sync::Arc;

use consensus::NodeId;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use quinn::rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor};
use quinn::rustls::crypto::ring::cipher_suite;
use quinn::rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use quinn::rustls::pki_types::pem::PemObject;
use quinn::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use quinn::rustls::server::danger::ClientCertVerifier;
use quinn::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use quinn::rustls::{
    self, AlertDescription, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use quinn::{ConnectionError, TransportErrorCode};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use ring::hmac;

use super::TransportError;
use crate::BoxError;

/// The name in the certificates that come from a secret.
pub(super) const SERVER_NAME: &str = "raftstore";
const PROTOCOL_NAME: &[u8] = b"raftstore";
const BUILT_IN_SECRET: &[u8] = b"raftstore: public, for loopback only";
/// In PKCS #8, what comes before an Ed25519 seed (RFC 8410, section 7).
const ED25519_SEED_PREFIX: &[u8] =
    b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// What the operator has given. With none of it a built-in secret is used, which keeps nobody out. It
/// has no `Debug`, so that it cannot reach a log.
#[derive(Clone, Default)]
pub(crate) struct Trust {
    /// All are accepted, and the first is used unless there is a certificate.
    pub(crate) secrets: Vec<Vec<u8>>,
    /// Each is PEM, of one certificate or more.
    pub(crate) authorities: Vec<Vec<u8>>,
    /// A chain and its key, in PEM.
    pub(crate) certificate: Option<(Vec<u8>, Vec<u8>)>,
}

impl Trust {
    pub(crate) fn is_public(&self) -> bool {
        self.secrets.is_empty() && self.authorities.is_empty() && self.certificate.is_none()
    }

    pub(crate) fn check(&self) -> Result<(), TransportError> {
        Credentials::new(self).map(drop)
    }
}

/// What TLS needs, wherever it came from.
pub(super) struct Credentials {
    authorities: Arc<RootCertStore>,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    /// Secret, and the same after a restart.
    stable_seed: hmac::Tag,
}

impl Credentials {
    pub(super) fn new(trust: &Trust) -> Result<Self, TransportError> {
        if trust.secrets.iter().any(Vec::is_empty) {
            return Err(TransportError::EmptySecret);
        }
        let built_in = Trust { secrets: vec![BUILT_IN_SECRET.into()], ..Trust::default() };
        Self::load(if trust.is_public() { &built_in } else { trust }).map_err(TransportError::Tls)
    }

    fn load(trust: &Trust) -> Result<Self, BoxError> {
        let mut authorities = RootCertStore::empty();
        for secret in &trust.secrets {
            authorities.add(authority(secret)?.der().clone())?;
        }
        for pem in &trust.authorities {
            for certificate in certificates("the authority's", pem)? {
                authorities.add(certificate)?;
            }
        }
        let authorities = Arc::new(authorities);
        match (&trust.certificate, trust.secrets.first()) {
            (Some((chain, key)), _) => Self::read(authorities, chain, key),
            (None, Some(secret)) => Self::issue(authorities, secret),
            (None, None) => {
                Err("the node has an authority, and neither a certificate nor a secret".into())
            }
        }
    }

    fn issue(authorities: Arc<RootCertStore>, secret: &[u8]) -> Result<Self, BoxError> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ED25519)?;
        // The default validity spans millennia, so no node's clock matters.
        let certificate = CertificateParams::new([SERVER_NAME.to_owned()])?
            .signed_by(&key, &*authority(secret)?)?;
        Ok(Self {
            authorities,
            chain: vec![certificate.into()],
            key: PrivateKeyDer::Pkcs8(key.serialize_der().into()),
            stable_seed: derive(secret, "raftstore endpoint 1"),
        })
    }

    /// It judges the certificate as a peer will, which could not say what is wrong with it.
    fn read(authorities: Arc<RootCertStore>, chain: &[u8], key: &[u8]) -> Result<Self, BoxError> {
        let chain = certificates("the node's", chain)?;
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| "the node's key is not a private key in PEM")?;
        let stable_seed = derive(key.secret_der(), "raftstore endpoint 1");
        let credentials = Self { authorities, chain, key, stable_seed };
        let (own, issuers, now) = (&credentials.chain[0], &credentials.chain[1..], UnixTime::now());
        credentials
            .server_verifier()
            .verify(own, issuers, now)
            .map_err(BoxError::from)
            .and_then(|_| Ok(credentials.client_verifier()?.verify_client_cert(own, issuers, now)?))
            .map_err(|cause| format!("its own authorities do not accept the node's certificate for both server and client: {cause}"))?;
        credentials
            .server()
            .map_err(|cause| format!("the node's key does not suit its certificate: {cause}"))?;
        Ok(credentials)
    }

    fn server_verifier(&self) -> AnyMember {
        AnyMember {
            authorities: Arc::clone(&self.authorities),
            algorithms: provider().signature_verification_algorithms,
        }
    }

    fn client_verifier(&self) -> Result<Arc<dyn ClientCertVerifier>, BoxError> {
        Ok(WebPkiClientVerifier::builder_with_provider(Arc::clone(&self.authorities), provider())
            .build()?)
    }

    /// A key for `purpose` that `node` has again after a restart.
    pub(super) fn stable_key(&self, node: NodeId, purpose: &str) -> hmac::Tag {
        derive(self.stable_seed.as_ref(), &format!("{purpose} of {node}"))
    }

    pub(super) fn server(&self) -> Result<QuicServerConfig, BoxError> {
        let mut config = rustls::ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(self.client_verifier()?)
            .with_single_cert(self.chain.clone(), self.key.clone_key())?;
        config.alpn_protocols = vec![PROTOCOL_NAME.to_vec()];
        // A resumed session would skip the certificate check.
        config.send_tls13_tickets = 0;
        Ok(config.try_into()?)
    }

    pub(super) fn client(&self) -> Result<QuicClientConfig, BoxError> {
        let mut config = rustls::ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self.server_verifier()))
            .with_client_auth_cert(self.chain.clone(), self.key.clone_key())?;
        config.alpn_protocols = vec![PROTOCOL_NAME.to_vec()];
        config.resumption = Resumption::disabled();
        Ok(config.try_into()?)
    }
}

/// One or more.
fn certificates(whose: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, BoxError> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    Ok(found
        .filter(|found| !found.is_empty())
        .ok_or(format!("{whose} certificate is not in PEM"))?)
}

/// The usual checks of a server's certificate, but for its name: a node's address may change.
#[derive(Debug)]
struct AnyMember {
    authorities: Arc<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl AnyMember {
    fn verify(
        &self,
        own: &CertificateDer,
        issuers: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let own = ParsedCertificate::try_from(own)?;
        verify_server_cert_signed_by_trust_anchor(
            &own,
            &self.authorities,
            issuers,
            now,
            self.algorithms.all,
        )?;
        Ok(ServerCertVerified::assertion())
    }
}

impl ServerCertVerifier for AnyMember {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        issuers: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.verify(own, issuers, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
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
        AlertDescription::CertificateExpired,
        AlertDescription::CertificateRequired,
        AlertDescription::DecryptError,
        AlertDescription::UnknownCA,
        AlertDescription::UnsupportedCertificate,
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
        let trust = Trust { secrets: vec![b"good".to_vec(), Vec::new()], ..Trust::default() };
        assert!(matches!(trust.check(), Err(TransportError::EmptySecret)));
    }
}
