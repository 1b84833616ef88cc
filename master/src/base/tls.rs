//! The server's side of HTTPS. The library secures the Raft links between nodes by itself.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::prelude::{ASN1Time, X509Certificate};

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

/// The period in which every certificate of a chain is valid, in seconds since 1970.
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

    /// Whether the chain is valid at present, by this machine's clock.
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

/// Builds a TLS acceptor from a certificate chain and its private key, both in PEM.
pub(crate) fn acceptor(chain: &str, key: &str) -> Result<TlsAcceptor> {
    // The parser's own error is discarded, because it could quote the private key.
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
        .ok()
        .context("there is no private key in PEM")?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates(chain)?, key)
        .context("the key does not suit the certificate")?;
    // The first of these that a client offers is chosen. HTTP/1.1 carries large values faster.
    config.alpn_protocols = ["http/1.1", "h2", "http/1.0"].map(Into::into).into();
    Ok(Arc::new(config).into())
}
