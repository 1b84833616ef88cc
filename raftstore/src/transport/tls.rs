//! Mutual TLS 1.3: whom a node trusts, and how it proves that it belongs to the cluster.
//!
//! Every holder of a secret derives the same certificate authority from it, and signs a fresh key for
//! itself. The derivation is fast, so a secret must be random, not a password. An operator's own
//! authorities and certificate work too. Either way a certificate proves only membership, whatever
//! names it holds. The handshake that follows TLS establishes which node the peer is.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use consensus::NodeId;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::rustls::client::Resumption;
use quinn::rustls::crypto::CryptoProvider;
use quinn::rustls::crypto::ring::cipher_suite;
use quinn::rustls::pki_types::pem::PemObject;
use quinn::rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use quinn::rustls::{self, AlertDescription, CertificateError};
use quinn::{Connection, ConnectionError, TransportErrorCode};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use ring::hmac;

use super::TransportError;
use super::verifier::MemberVerifier;
use crate::api::{BoxError, Refusal};

/// The name in the certificates that come from a secret.
pub(super) const SERVER_NAME: &str = "raftstore";
const PROTOCOL_NAME: &[u8] = b"raftstore";
/// The secret that a node uses if the operator gives no credentials. Anyone can know it.
const BUILT_IN_SECRET: &[u8] = b"raftstore: public, for loopback only";
/// In PKCS #8, what comes before an Ed25519 seed (RFC 8410, section 7).
const ED25519_SEED_PREFIX: &[u8] =
    b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// The secrets and certificates that the operator has configured. With no secret, authority or
/// certificate, a built-in secret is used, which keeps nobody out. This type has no `Debug`, so that it
/// cannot reach a log.
#[derive(Clone, Default)]
pub(crate) struct Trust {
    /// The cluster secrets. A peer may use any of them. This node uses the first, unless it has a
    /// certificate.
    pub(crate) secrets: Vec<Vec<u8>>,
    /// The operator's certificate authorities. Each element is PEM, and holds one certificate or more.
    pub(crate) authorities: Vec<Vec<u8>>,
    /// This node's certificate chain and its private key, in PEM.
    pub(crate) certificate: Option<(Vec<u8>, Vec<u8>)>,
    /// The keys that endorse certificates, as `verifier` explains. A peer may use any of them, and this
    /// node uses the first.
    pub(crate) cluster_keys: Vec<Vec<u8>>,
}

impl Trust {
    /// Whether the built-in secret would be used, so that anyone could link with this node.
    pub(crate) fn is_public(&self) -> bool {
        self.secrets.is_empty() && self.authorities.is_empty() && self.certificate.is_none()
    }

    /// Checks that the credentials load, and that a peer with the same trust would accept them.
    pub(crate) fn check(&self) -> Result<(), TransportError> {
        Credentials::new(self)?.check_own_certificate()
    }
}

/// A [`Trust`], loaded into what TLS needs: this node's chain and key, and a verifier for peers.
pub(super) struct Credentials {
    source: Trust,
    verifier: Arc<MemberVerifier>,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    /// The seed for [`stable_key`](Self::stable_key). It is secret, and is the same after a restart.
    stable_seed: hmac::Tag,
}

impl Credentials {
    pub(super) fn new(trust: &Trust) -> Result<Self, TransportError> {
        if trust.secrets.iter().chain(&trust.cluster_keys).any(Vec::is_empty) {
            return Err(TransportError::EmptySecret);
        }
        let mut source = trust.clone();
        if source.is_public() {
            source.secrets.push(BUILT_IN_SECRET.into());
        }
        Self::load(source).map_err(TransportError::Tls)
    }

    fn load(source: Trust) -> Result<Self, BoxError> {
        let verifier = Arc::new(verifier(&source)?);
        let (chain, key, stable_seed) = match (&source.certificate, source.secrets.first()) {
            (Some((chain, key)), _) => {
                let mut chain = certificates("the node's", chain)?;
                chain.extend(verifier.endorse(&chain[0]));
                let key = PrivateKeyDer::from_pem_slice(key)
                    .map_err(|_| "the node's key is not a private key in PEM")?;
                let stable_seed = derive(key.secret_der(), "raftstore endpoint 1");
                (chain, key, stable_seed)
            }
            (None, Some(secret)) => {
                let key = KeyPair::generate_for(&rcgen::PKCS_ED25519)?;
                let certificate = CertificateParams::new([SERVER_NAME.to_owned()])?
                    .signed_by(&key, &*authority(secret)?)?;
                let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
                (vec![certificate.into()], key, derive(secret, "raftstore endpoint 1"))
            }
            (None, None) => {
                return Err(
                    "the node has an authority, and neither a certificate nor a secret".into()
                );
            }
        };
        Ok(Self { source, verifier, chain, key, stable_seed })
    }

    /// Verifies this node's certificate and key as a peer will. Checking here gives a useful error,
    /// whereas a peer's refusal could not say what is wrong.
    pub(super) fn check_own_certificate(&self) -> Result<(), TransportError> {
        let problem = match self.verifier.verify_chain(&self.chain, UnixTime::now()) {
            Err(cause) => explain(cause),
            Ok(()) => match self.server() {
                Err(cause) => format!("the node's key does not suit its certificate: {cause}"),
                Ok(_) => return Ok(()),
            },
        };
        Err(TransportError::Tls(problem.into()))
    }

    /// Whether `other` has the same operator's certificate and authorities, whatever its secrets and
    /// keys.
    pub(super) fn has_certificates_of(&self, other: &Self) -> bool {
        self.source.certificate == other.source.certificate
            && self.source.authorities == other.source.authorities
    }

    /// Whether these credentials accept the chain that the peer presented on `connection`, as of the
    /// time when the link was `made`. A link may outlive the dates of its certificates, so only the
    /// withdrawal of a secret, an authority or a cluster key may end it.
    pub(super) fn accepts(&self, connection: &Connection, made: UnixTime) -> bool {
        let chain = connection.peer_identity().and_then(|identity| identity.downcast().ok());
        chain.is_some_and(|chain: Box<Vec<CertificateDer<'static>>>| {
            self.verifier.verify_chain(&chain, made).is_ok()
        })
    }

    /// Derives a key for `purpose` that is the same each time `node` starts with these credentials.
    pub(super) fn stable_key(&self, node: NodeId, purpose: &str) -> hmac::Tag {
        derive(self.stable_seed.as_ref(), &format!("{purpose} of {node}"))
    }

    pub(super) fn server(&self) -> Result<QuicServerConfig, BoxError> {
        let mut config = rustls::ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(self.verifier.clone())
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
            .with_custom_certificate_verifier(self.verifier.clone())
            .with_client_auth_cert(self.chain.clone(), self.key.clone_key())?;
        config.alpn_protocols = vec![PROTOCOL_NAME.to_vec()];
        config.resumption = Resumption::disabled();
        Ok(config.try_into()?)
    }
}

/// Parses the certificates in `pem`, and fails if there is none. `whose` names their owner in the
/// error.
fn certificates(whose: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, BoxError> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    Ok(found
        .filter(|found| !found.is_empty())
        .ok_or(format!("{whose} certificate is not in PEM"))?)
}

fn verifier(trust: &Trust) -> Result<MemberVerifier, BoxError> {
    let of_secrets = trust.secrets.iter().map(|secret| Ok(authority(secret)?.der().clone()));
    let of_secrets = of_secrets.collect::<Result<Vec<_>, rcgen::Error>>()?;
    let of_operator = trust.authorities.iter().map(|pem| certificates("the authority's", pem));
    let of_operator = of_operator.collect::<Result<Vec<_>, _>>()?.concat();
    let cluster_keys = trust.cluster_keys.iter().map(|key| {
        hmac::Key::new(hmac::HMAC_SHA256, derive(key, "raftstore endorsement 1").as_ref())
    });
    MemberVerifier::new(provider(), &of_secrets, of_operator, cluster_keys.collect())
}

/// Says why this node's own certificate was refused.
fn explain(cause: rustls::Error) -> String {
    use CertificateError::{ExpiredContext, NotValidYetContext};
    let date = |time: UnixTime| {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.as_secs()))
    };
    match cause {
        rustls::Error::InvalidCertificate(ExpiredContext { time, not_after }) => format!(
            "the node's certificate expired at {}, and this machine's clock says {}: renew the \
             certificate, or set the clock",
            date(not_after),
            date(time)
        ),
        rustls::Error::InvalidCertificate(NotValidYetContext { time, not_before }) => format!(
            "the node's certificate is valid from {}, and this machine's clock says {}: set the \
             clock, or wait",
            date(not_before),
            date(time)
        ),
        // Rustls passes this error of webpki's on untyped.
        cause if cause.to_string().contains("CaUsedAsEndEntity") => {
            "the node's certificate is marked as an authority (CA:TRUE), as `openssl req -x509` \
             does, and is not among the node's authorities: add it to those of every node"
                .to_owned()
        }
        cause => format!(
            "its own authorities do not accept the node's certificate for both server and client: \
             {cause}"
        ),
    }
}

/// The refusal, if a connection ended because one side did not accept the other's certificate.
pub(super) fn refusal(error: &ConnectionError) -> Option<Refusal> {
    let code = match error {
        ConnectionError::TransportError(ours) => ours.code,
        ConnectionError::ConnectionClosed(theirs) => theirs.error_code,
        _ => return None,
    };
    [
        (AlertDescription::AccessDenied, Refusal::OtherClusterKey),
        (AlertDescription::CertificateExpired, Refusal::CertificateOutOfDate),
        (AlertDescription::BadCertificate, Refusal::Untrusted),
        (AlertDescription::CertificateRequired, Refusal::Untrusted),
        (AlertDescription::CertificateUnknown, Refusal::Untrusted),
        (AlertDescription::DecryptError, Refusal::Untrusted),
        (AlertDescription::UnknownCA, Refusal::Untrusted),
        (AlertDescription::UnsupportedCertificate, Refusal::Untrusted),
    ]
    .into_iter()
    .find(|&(alert, _)| code == TransportErrorCode::crypto(alert.into()))
    .map(|(_, refusal)| refusal)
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

/// Derives the certificate authority that all holders of `secret` share.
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

/// Derives a key from `secret` by HKDF-Extract, with `purpose` as the salt.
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

    fn in_year(year: u64) -> UnixTime {
        UnixTime::since_unix_epoch(Duration::from_secs((year - 1970) * 31_556_952))
    }

    /// Makes a trust whose certificate is its own authority, as `openssl req -x509` would. It is valid
    /// for the years from 2020 to 2999.
    fn self_signed() -> Trust {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_before = rcgen::date_time_ymd(2020, 1, 1);
        params.not_after = rcgen::date_time_ymd(3000, 1, 1);
        let pem = params.self_signed(&key).unwrap().pem().into_bytes();
        let certificate = Some((pem.clone(), key.serialize_pem().into()));
        Trust { authorities: vec![pem], certificate, ..Trust::default() }
    }

    fn verdict(judge: &Trust, shown: &Trust, year: u64) -> Result<(), String> {
        let [judge, shown] = [judge, shown].map(|trust| Credentials::new(trust).unwrap());
        judge.verifier.verify_chain(&shown.chain, in_year(year)).map_err(explain)
    }

    #[test]
    fn a_certificate_from_a_secret_is_accepted_whatever_the_clock_says() {
        let trust = Trust { secrets: vec![b"secret".to_vec()], ..Trust::default() };
        for year in [1970, 2026, 9000] {
            assert_eq!(verdict(&trust, &trust, year), Ok(()));
        }
    }

    #[test]
    fn an_authoritys_own_certificate_is_accepted_within_its_dates_and_no_other_authoritys_is() {
        let (ours, theirs) = (self_signed(), self_signed());
        assert_eq!(verdict(&ours, &ours, 2026), Ok(()));
        for (shown, year, cause) in [
            (&ours, 1970, "valid from 2020-01-01T00:00:00Z, and this machine's clock says 1970-"),
            (&ours, 3001, "expired at 3000-01-01T00:00:00Z, and this machine's clock says 300"),
            (&theirs, 2026, "is marked as an authority"),
        ] {
            let refusal = verdict(&ours, shown, year).unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }

    #[test]
    fn with_cluster_keys_a_certificate_needs_its_own_endorsement_under_one_of_them() {
        let (first, mut second) = (self_signed(), self_signed());
        second.authorities.extend(first.authorities.clone());
        let holding = |trust: &Trust, keys: &[&str]| Trust {
            cluster_keys: keys.iter().map(|&key| key.into()).collect(),
            ..trust.clone()
        };
        let judge = holding(&second, &["new", "old"]);
        let accepts = |keys| verdict(&judge, &holding(&first, keys), 2026).is_ok();
        assert!(accepts(&["old"]) && accepts(&["new", "other"]));
        assert!(!accepts(&[]) && !accepts(&["other"]));

        let judge = Credentials::new(&judge).unwrap();
        let mut borrowed = Credentials::new(&first).unwrap().chain;
        borrowed.extend(judge.chain.last().cloned());
        assert!(judge.verifier.verify_chain(&borrowed, in_year(2026)).is_err());
    }

    #[test]
    fn an_empty_secret_is_refused() {
        let trust = Trust { secrets: vec![b"good".to_vec(), Vec::new()], ..Trust::default() };
        assert!(matches!(trust.check(), Err(TransportError::EmptySecret)));
    }
}
