//! Decides whether a certificate chain proves that its holder belongs to the cluster.
//!
//! A chain from a secret is proof enough. A chain from an operator's authority may have been issued
//! to anyone, so if the node has cluster keys the chain must end in an *endorsement*: an HMAC of its
//! first certificate under one of those keys. A copied endorsement is useless without that
//! certificate's private key. Names are never checked, because a node's address may change.

use std::sync::Arc;
use std::time::Duration;

use quinn::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use quinn::rustls::client::verify_server_cert_signed_by_trust_anchor;
use quinn::rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use quinn::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use quinn::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use quinn::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use quinn::rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    SignatureScheme,
};
use ring::hmac;

use crate::api::BoxError;

/// Marks an endorsement in a chain. A certificate in DER starts with 0x30, so none starts like this.
const ENDORSEMENT_PREFIX: &[u8] = b"endorsement";
/// Certificates from a secret are checked as of this instant, which lies within their validity. So a
/// wrong clock on a node cannot make them fail.
const TIME_OF_SECRETS: UnixTime = UnixTime::since_unix_epoch(Duration::from_secs(1 << 30));

/// Verifies a peer's certificate chain. It applies the same checks to a peer that dials and to one that
/// answers.
#[derive(Debug)]
pub(super) struct MemberVerifier {
    provider: Arc<CryptoProvider>,
    /// The authorities that are derived from the cluster's secrets.
    of_secrets: RootCertStore,
    of_operator: Option<OperatorAuthorities>,
    cluster_keys: Vec<hmac::Key>,
}

/// The certificate authorities that the operator has configured.
#[derive(Debug)]
struct OperatorAuthorities {
    certificates: Vec<CertificateDer<'static>>,
    roots: Arc<RootCertStore>,
    for_clients: Arc<dyn ClientCertVerifier>,
}

impl MemberVerifier {
    pub(super) fn new(
        provider: Arc<CryptoProvider>,
        of_secrets: &[CertificateDer<'static>],
        of_operator: Vec<CertificateDer<'static>>,
        cluster_keys: Vec<hmac::Key>,
    ) -> Result<Self, BoxError> {
        let of_operator = if of_operator.is_empty() {
            None
        } else {
            let roots = Arc::new(root_store(&of_operator)?);
            let for_clients =
                WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
                    .build()?;
            Some(OperatorAuthorities { certificates: of_operator, roots, for_clients })
        };
        Ok(Self { provider, of_secrets: root_store(of_secrets)?, of_operator, cluster_keys })
    }

    /// Makes the endorsement for the certificate `own`, which a node adds to the end of its chain.
    /// Returns `None` if the node has no cluster key.
    pub(super) fn endorse(&self, own: &CertificateDer) -> Option<CertificateDer<'static>> {
        let tag = hmac::sign(self.cluster_keys.first()?, own);
        Some([ENDORSEMENT_PREFIX, tag.as_ref()].concat().into())
    }

    pub(super) fn verify_chain(
        &self,
        chain: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), Error> {
        let (own, rest) = chain.split_first().ok_or(Error::NoCertificatesPresented)?;
        self.verify(own, rest, now)
    }

    /// Checks a peer's own certificate, and the `rest` of its chain. A certificate from an operator's
    /// authority must be valid for both a server and a client.
    fn verify(
        &self,
        own: &CertificateDer,
        rest: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), Error> {
        let endorsement = rest.last().and_then(|last| last.strip_prefix(ENDORSEMENT_PREFIX));
        let issuers = &rest[..rest.len() - usize::from(endorsement.is_some())];
        let parsed = ParsedCertificate::try_from(own)?;
        let algorithms = self.provider.signature_verification_algorithms.all;
        let as_server = |roots, time| {
            verify_server_cert_signed_by_trust_anchor(&parsed, roots, issuers, time, algorithms)
        };
        if as_server(&self.of_secrets, TIME_OF_SECRETS).is_ok() {
            return Ok(());
        }

        let operator = self.of_operator.as_ref().ok_or(CertificateError::UnknownIssuer)?;
        let as_both = as_server(&operator.roots, now)
            .and_then(|()| operator.for_clients.verify_client_cert(own, issuers, now));
        match as_both {
            // `openssl req -x509` marks its certificate as an authority. Webpki refuses such a
            // certificate with this error, but only after it has found the dates valid. An authority
            // can issue itself any certificate, so accepting its own lets nobody else in.
            Err(Error::InvalidCertificate(CertificateError::Other(_)))
                if operator.certificates.contains(own) => {}
            Err(error) => return Err(error),
            Ok(_) => {}
        }
        let is_signer = |key| hmac::verify(key, own, endorsement.unwrap_or_default()).is_ok();
        if self.cluster_keys.is_empty() || self.cluster_keys.iter().any(is_signer) {
            Ok(())
        } else {
            Err(CertificateError::ApplicationVerificationFailure.into())
        }
    }
}

fn root_store(certificates: &[CertificateDer<'static>]) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    certificates.iter().try_for_each(|certificate| roots.add(certificate.clone()))?;
    Ok(roots)
}

/// The three methods that both of rustls's verifier traits have.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &self.provider.signature_verification_algorithms;
            verify_tls12_signature(message, certificate, signature, algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &self.provider.signature_verification_algorithms;
            verify_tls13_signature(message, certificate, signature, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.provider.signature_verification_algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for MemberVerifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        rest: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify(own, rest, now).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for MemberVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer,
        rest: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(own, rest, now).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}
