//! Proves that a message over HTTP comes from a holder of the cluster's secret and token.
//!
//! Neither is ever sent, since an address may have passed to another host. A reply's seal covers its
//! request too, so it answers no other. A request's seal covers a [challenge] from its receiver, so
//! it cannot be sent again.

use std::sync::Arc;

use parking_lot::RwLock;
use ring::hmac::{self, HMAC_SHA256, Key};
use serde::{Deserialize, Serialize};

use super::challenge::{Challenge, Challenger};
use crate::base::format::{self, versioned};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Signed<'a> {
    /// Each is empty if the sender has none.
    #[serde(with = "serde_bytes")]
    by_secret: &'a [u8],
    #[serde(with = "serde_bytes")]
    by_token: &'a [u8],
    #[serde(with = "serde_bytes")]
    message: &'a [u8],
}

versioned!(Signed<'_>, "sealed message", 1);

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

/// Clones share their keys and challenges.
#[derive(Clone)]
pub(crate) struct Signer {
    keys: Arc<RwLock<Keys>>,
    /// A peer may have a certificate and no secret. Only its Raft link can judge that.
    takes_certificates: bool,
    challenger: Arc<Challenger>,
}

/// Of each kind of key, the first is used and all are accepted.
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

    /// What the next request to this node must answer.
    pub(crate) fn challenge(&self) -> Challenge {
        self.challenger.issue()
    }

    /// Opens a request, and uses up its challenge. Only a holder of the keys can use one up.
    pub(crate) fn verify_request<'a>(
        &self,
        challenge: Option<Challenge>,
        signed: &'a [u8],
    ) -> Result<&'a [u8], BadSignature> {
        let message = self.verify(challenge.as_ref().map_or(&[], Challenge::as_bytes), signed)?;
        let is_fresh = challenge.is_some_and(|challenge| self.challenger.redeem(&challenge));
        is_fresh.then_some(message).ok_or(BadSignature::Stale)
    }

    /// `request` is what the message answers: a sealed request, or a challenge.
    pub(crate) fn sign(&self, request: &[u8], message: &[u8]) -> Vec<u8> {
        let Keys { secrets, tokens } = &*self.keys.read();
        let covered = covered(request, message);
        let tag = |keys: &[Key]| {
            keys.first().map_or(Vec::new(), |key| hmac::sign(key, &covered).as_ref().to_vec())
        };
        format::encode(&Signed { by_secret: &tag(secrets), by_token: &tag(tokens), message })
    }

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
    fn a_seal_opens_only_with_its_keys_unaltered_and_for_its_own_request() {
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
    fn a_request_opens_once_and_only_at_the_node_whose_challenge_it_answers() {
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
    fn fuzz_a_seal_which_opens_to_no_other_message() {
        // It ignores the secret's tag, so that some mutants are accepted.
        let ours = Signer { takes_certificates: true, ..signer(&["secret"], &["token"]) };
        fuzz::Fuzzer::new("a sealed message", [ours.sign(b"ask", b"answer")])
            .run(|bytes| ours.verify(b"ask", bytes).map(|message| assert_eq!(message, b"answer")));
    }

    #[test]
    fn the_bytes_are_pinned() {
        assert_eq!(signer(&[], &[]).sign(b"", b"m"), b"\x01\x00\x00\x01m");
        let signed = signer(&["s"], &[]).sign(b"r", b"m");
        assert_eq!(signed[2..10], [187, 51, 213, 144, 183, 175, 253, 38]);
    }
}
