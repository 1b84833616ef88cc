//! Whom the client trusts over HTTPS.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{
    WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use rustls_platform_verifier::BuilderVerifierExt;

use crate::Error;

/// Why this client refuses a certificate that curl and browsers take, and how to mend it.
pub const MARKED_AS_AUTHORITY: &str = "the certificate is marked as an authority (CA:TRUE), \
    which `openssl req -x509` does by default: make it again with \
    `-addext basicConstraints=critical,CA:FALSE -addext subjectAltName=DNS:HOST,IP:ADDRESS`";

/// Which certificates prove that a server is one of the cluster's nodes.
#[derive(Clone, Debug)]
pub enum Trust {
    /// Those from the authorities that the operating system trusts.
    System,
    /// Those from these authorities, in PEM.
    Authorities(String),
    /// Any certificate, so the server is not authenticated and a token is not safe. It is for
    /// messages that hold no secret and prove their sender by themselves.
    Anyone,
}

/// With no `trust` the configuration trusts nobody, and is never used.
pub(crate) fn config(trust: Option<&Trust>) -> Result<ClientConfig, Error> {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
    )]
    let provider = Arc::new(ring::default_provider());
    let any = Arc::new(AnyCertificate(provider.signature_verification_algorithms));
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(Error::invalid)?;
    let builder = match trust {
        None => builder.with_root_certificates(RootCertStore::empty()),
        Some(Trust::System) => builder.with_platform_verifier().map_err(Error::invalid)?,
        Some(Trust::Authorities(pem)) => builder.with_root_certificates(roots(pem)?),
        Some(Trust::Anyone) => builder.dangerous().with_custom_certificate_verifier(any),
    };
    Ok(builder.with_no_client_auth())
}

fn roots(pem: &str) -> Result<RootCertStore, Error> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    let mut roots = RootCertStore::empty();
    match roots.add_parsable_certificates(found.map_err(Error::invalid)?) {
        (0, _) => Err(Error::invalid("there is no certificate in PEM")),
        _ => Ok(roots),
    }
}

/// Takes any certificate whose key has signed the handshake.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
