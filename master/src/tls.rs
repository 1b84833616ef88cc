//! TLS for HTTP, on both sides. That between the nodes' Raft transports is the library's.

use std::io;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{Error, ServerConfig};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use x509_parser::prelude::{ASN1Time, X509Certificate};

/// Why this program's own commands refuse a certificate that curl and browsers take, and the fix.
pub(crate) const MARKED_AS_AUTHORITY: &str = "the certificate is marked as an authority (CA:TRUE), \
    which `openssl req -x509` does by default: make it again with \
    `-addext basicConstraints=critical,CA:FALSE -addext subjectAltName=DNS:HOST,IP:ADDRESS`";

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>()?;
    ensure!(!found.is_empty(), "there is no certificate in PEM");
    Ok(found)
}

/// When every certificate of a chain is valid, in seconds since 1970.
#[derive(Clone, Copy)]
pub(crate) struct Validity {
    pub(crate) not_before: i64,
    pub(crate) not_after: i64,
}

impl Validity {
    pub(crate) fn of(chain: &str) -> Result<Self> {
        let mut shared = Self { not_before: i64::MIN, not_after: i64::MAX };
        for der in certificates(chain)? {
            let dates = parse(&der)?.tbs_certificate.validity;
            shared.not_before = shared.not_before.max(dates.not_before.timestamp());
            shared.not_after = shared.not_after.min(dates.not_after.timestamp());
        }
        Ok(shared)
    }

    /// By this machine's clock.
    pub(crate) fn includes_now(self) -> bool {
        (self.not_before..=self.not_after).contains(&ASN1Time::now().timestamp())
    }
}

/// Whether a chain's first certificate is marked as an authority.
pub(crate) fn is_authority(chain: &str) -> Result<bool> {
    Ok(parse(&certificates(chain)?[0])?.is_ca())
}

fn parse<'a>(der: &'a CertificateDer) -> Result<X509Certificate<'a>> {
    Ok(x509_parser::parse_x509_certificate(der).context("a certificate is malformed")?.1)
}

pub(crate) fn acceptor(chain: &str, key: &str) -> Result<TlsAcceptor> {
    // The parser's own error could quote the key.
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
        .ok()
        .context("there is no private key in PEM")?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates(chain)?, key)
        .context("the key does not suit the certificate")?;
    Ok(Arc::new(config).into())
}

/// Trusts these authorities, or with none the system's.
pub(crate) fn client(authorities: Option<&str>) -> Result<TlsConfig> {
    let own = |der: &CertificateDer| Certificate::from_der(der).to_owned();
    let roots = match authorities {
        Some(pem) => certificates(pem)?.iter().map(own).into(),
        None => RootCerts::PlatformVerifier,
    };
    Ok(TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider())
        .root_certs(roots)
        .build())
}

/// What is wrong with the server's certificate, if a connection failed on that, and so before
/// anything was sent.
pub(crate) fn certificate_problem(error: &io::Error) -> Option<String> {
    let Error::InvalidCertificate(_) = error.get_ref()?.downcast_ref()? else { return None };
    // Rustls passes this error of webpki's on untyped.
    let problem = error.to_string();
    Some(if problem.contains("CaUsedAsEndEntity") { MARKED_AS_AUTHORITY.into() } else { problem })
}

/// For messages that hold no secret, and that prove their sender by themselves.
pub(crate) fn client_of_anyone() -> TlsConfig {
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider())
        .disable_verification(true)
        .build()
}
