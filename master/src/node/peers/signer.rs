//! Proves that a message over HTTP comes from a holder of the cluster's secret and token.
//!
//! Neither of the two is ever sent, since a node's address may have passed to another host. A message
//! carries an HMAC under each instead. A request's signature covers a [challenge](Challenge) from its
//! receiver, so the request cannot be replayed. A reply's signature covers its request, so the reply
//! cannot pass for the answer to another.

use std::sync::Arc;

use parking_lot::RwLock;
use ring::hmac::{self, HMAC_SHA256, Key};
use serde::{Deserialize, Serialize};

use super::challenge::{Challenge, Challenger};
use crate::base::format::{self, versioned};

/// A message with its two signatures, as it is sent. A signature is empty if the sender has no key of
/// that kind.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Signed<'a> {
    /// The HMAC under the cluster's secret.
    #[serde(with = "serde_bytes")]
    by_secret: &'a [u8],
    /// The HMAC under the token.
    #[serde(with = "serde_bytes")]
    by_token: &'a [u8],
    #[serde(with = "serde_bytes")]
    message: &'a [u8],
}

versioned!(Signed<'_>, "signed message", 1);

/// Why a signed message is refused.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum BadSignature {
    #[error("the message is not from a node that this release can talk to")]
    Malformed,
    #[error("the two nodes do not accept each other's secret: give both the same --secret-file")]
    Secret,
    #[error("the two nodes do not accept each other's token: give both the same --token-file")]
    Token,
    #[error("the message has been sent before, or has taken too long to arrive")]
    Stale,
}

/// Signs and verifies messages between nodes. Clones share their keys and challenges.
#[derive(Clone)]
pub(crate) struct Signer {
    keys: Arc<RwLock<Keys>>,
    /// Whether this node accepts peers by certificate. Such a peer may have no secret, and only its
    /// Raft link can check its certificate, so the signature by the secret is then not checked.
    takes_certificates: bool,
    challenger: Arc<Challenger>,
}

/// The HMAC keys that are derived from the secrets and the tokens. Of each kind, the first key signs
/// and all are accepted.
struct Keys {
    secrets: Vec<Key>,
    tokens: Vec<Key>,
}

impl Keys {
    fn derive(secrets: &[String], tokens: &[String]) -> Self {
        let purpose = Key::new(HMAC_SHA256, b"raftstore seal 1");
        let key =
            |text: &String| Key::new(HMAC_SHA256, hmac::sign(&purpose, text.as_bytes()).as_ref());
        Self {
            secrets: secrets.iter().map(key).collect(),
            tokens: tokens.iter().map(key).collect(),
        }
    }
}

impl Signer {
    pub(crate) fn new(secrets: &[String], tokens: &[String], takes_certificates: bool) -> Self {
        let keys = Arc::new(RwLock::new(Keys::derive(secrets, tokens)));
        Self { keys, takes_certificates, challenger: Arc::new(Challenger::new()) }
    }

    pub(crate) fn set_keys(&self, secrets: &[String], tokens: &[String]) {
        *self.keys.write() = Keys::derive(secrets, tokens);
    }

    /// Issues a challenge, which the signature of one request to this node must cover.
    pub(crate) fn challenge(&self) -> Challenge {
        self.challenger.issue()
    }

    /// Verifies a request, uses up its challenge, and returns its message. The signature is checked
    /// first, so only a holder of the keys can use a challenge up.
    pub(crate) fn verify_request<'a>(
        &self,
        challenge: Option<Challenge>,
        signed: &'a [u8],
    ) -> Result<&'a [u8], BadSignature> {
        let message = self.verify(challenge.as_ref().map_or(&[], Challenge::as_bytes), signed)?;
        let is_fresh = challenge.is_some_and(|challenge| self.challenger.redeem(&challenge));
        is_fresh.then_some(message).ok_or(BadSignature::Stale)
    }

    /// Signs and encodes `message`. The signature also covers `request`, which is what the message
    /// answers: a signed request, or a challenge.
    pub(crate) fn sign(&self, request: &[u8], message: &[u8]) -> Vec<u8> {
        let Keys { secrets, tokens } = &*self.keys.read();
        let covered = covered(request, message);
        let tag = |keys: &[Key]| {
            keys.first().map_or(Vec::new(), |key| hmac::sign(key, &covered).as_ref().to_vec())
        };
        format::encode(&Signed { by_secret: &tag(secrets), by_token: &tag(tokens), message })
    }

    /// Checks that `signed` was signed as an answer to `request`, and returns its message. A node with
    /// no token accepts any token, but a node with no secret refuses a sender that has one, unless it
    /// takes certificates.
    pub(crate) fn verify<'a>(
        &self,
        request: &[u8],
        signed: &'a [u8],
    ) -> Result<&'a [u8], BadSignature> {
        let Signed { by_secret, by_token, message } =
            format::decode(signed).map_err(|_| BadSignature::Malformed)?;
        let covered = covered(request, message);
        let Keys { secrets, tokens } = &*self.keys.read();
        let accepts =
            |keys: &[Key], tag| keys.iter().any(|key| hmac::verify(key, &covered, tag).is_ok());
        let has_no_secret = secrets.is_empty() && by_secret.is_empty();
        if !(self.takes_certificates || has_no_secret || accepts(secrets, by_secret)) {
            Err(BadSignature::Secret)
        } else if !(tokens.is_empty() || accepts(tokens, by_token)) {
            Err(BadSignature::Token)
        } else {
            Ok(message)
        }
    }
}

/// The bytes that a signature covers. The length comes first, so that no byte can be moved from one
/// part to the other.
fn covered(request: &[u8], message: &[u8]) -> Vec<u8> {
    [&(request.len() as u64).to_le_bytes(), request, message].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signer(secrets: &[&str], tokens: &[&str]) -> Signer {
        let owned = |texts: &[&str]| texts.iter().map(ToString::to_string).collect::<Vec<_>>();
        Signer::new(&owned(secrets), &owned(tokens), false)
    }

    #[test]
    fn a_signature_verifies_only_with_its_keys_unaltered_and_for_its_own_request() {
        let (ours, signed) = (
            signer(&["new", "old"], &["token"]),
            signer(&["old"], &["token"]).sign(b"ask", b"answer"),
        );
        assert_eq!(ours.verify(b"ask", &signed), Ok(&b"answer"[..]));
        assert_eq!(ours.verify(b"other", &signed), Err(BadSignature::Secret));
        assert_eq!(signer(&["new"], &["token"]).verify(b"ask", &signed), Err(BadSignature::Secret));
        assert_eq!(signer(&["old"], &["other"]).verify(b"ask", &signed), Err(BadSignature::Token));
        assert_eq!(
            ours.verify(b"", &signer(&[], &["token"]).sign(b"", b"")),
            Err(BadSignature::Secret)
        );
        assert_eq!(
            ours.verify(b"", &signer(&["old"], &[]).sign(b"", b"")),
            Err(BadSignature::Token)
        );
        for at in 0..signed.len() {
            let mut altered = signed.clone();
            altered[at] ^= 1;
            assert!(ours.verify(b"ask", &altered).is_err(), "{at}");
        }
    }

    #[test]
    fn a_request_is_accepted_once_and_only_by_the_node_that_issued_its_challenge() {
        let [ours, other] = [(); 2].map(|()| signer(&["secret"], &["token"]));
        let challenge = ours.challenge();
        let [signed, forged] =
            [&other, &signer(&[], &[])].map(|sender| sender.sign(challenge.as_bytes(), b"ask"));
        assert_eq!(other.verify_request(Some(challenge), &signed), Err(BadSignature::Stale));
        assert_eq!(ours.verify_request(Some(ours.challenge()), &signed), Err(BadSignature::Secret));
        assert_eq!(ours.verify_request(Some(challenge), &forged), Err(BadSignature::Secret));
        assert_eq!(ours.verify_request(Some(challenge), &signed), Ok(&b"ask"[..]));
        assert_eq!(ours.verify_request(Some(challenge), &signed), Err(BadSignature::Stale));
        assert_eq!(ours.verify_request(None, &other.sign(b"", b"ask")), Err(BadSignature::Stale));
    }

    #[test]
    fn fuzz_a_signed_message_which_verifies_as_no_other_message() {
        // This signer ignores the signature by the secret, so that some mutated messages are accepted.
        let ours = Signer { takes_certificates: true, ..signer(&["secret"], &["token"]) };
        fuzz::Fuzzer::new("a signed message", [ours.sign(b"ask", b"answer")])
            .run(|bytes| ours.verify(b"ask", bytes).map(|message| assert_eq!(message, b"answer")));
    }

    #[test]
    fn the_bytes_are_pinned() {
        assert_eq!(signer(&[], &[]).sign(b"", b"m"), b"\x01\x00\x00\x01m");
        let signed = signer(&["s"], &[]).sign(b"r", b"m");
        assert_eq!(signed[2..10], [187, 51, 213, 144, 183, 175, 253, 38]);
    }
}
