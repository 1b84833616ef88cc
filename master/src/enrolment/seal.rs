//! Proves that a message over HTTP comes from a holder of the cluster's secret and token.
//!
//! Neither is ever sent, since an address may have passed to another host. A reply's seal covers its
//! request too, so it answers no other.

use ring::hmac::{self, HMAC_SHA256, Key};
use serde::{Deserialize, Serialize};

use crate::format::{self, Format};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Sealed<'a> {
    /// Each is empty if the sender has none.
    #[serde(with = "serde_bytes")]
    by_secret: &'a [u8],
    #[serde(with = "serde_bytes")]
    by_token: &'a [u8],
    #[serde(with = "serde_bytes")]
    message: &'a [u8],
}

impl Format for Sealed<'_> {
    const NAME: &'static str = "sealed message";
    const VERSION: u8 = 1;
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum BrokenSeal {
    #[error("the message is not from a node that this release can talk to")]
    Malformed,
    #[error("the two nodes do not accept each other's secret: give both the same --secret-file")]
    Secret,
    #[error("the two nodes do not accept each other's token: give both the same --token-file")]
    Token,
}

/// Of each kind of key, the first is used and all are accepted.
#[derive(Clone)]
pub(crate) struct Seal {
    secrets: Vec<Key>,
    tokens: Vec<Key>,
    /// A peer may have a certificate and no secret. Only its Raft link can judge that.
    takes_certificates: bool,
}

impl Seal {
    pub(crate) fn new(secrets: &[String], tokens: &[String], takes_certificates: bool) -> Self {
        let purpose = Key::new(HMAC_SHA256, b"raftstore seal 1");
        let key =
            |text: &String| Key::new(HMAC_SHA256, hmac::sign(&purpose, text.as_bytes()).as_ref());
        Self {
            secrets: secrets.iter().map(key).collect(),
            tokens: tokens.iter().map(key).collect(),
            takes_certificates,
        }
    }

    /// `request` is what a reply answers, and is empty for a request.
    pub(crate) fn close(&self, request: &[u8], message: &[u8]) -> Vec<u8> {
        let covered = covered(request, message);
        let tag = |keys: &[Key]| {
            keys.first().map_or(Vec::new(), |key| hmac::sign(key, &covered).as_ref().to_vec())
        };
        format::encode(&Sealed {
            by_secret: &tag(&self.secrets),
            by_token: &tag(&self.tokens),
            message,
        })
    }

    pub(crate) fn open<'a>(
        &self,
        request: &[u8],
        sealed: &'a [u8],
    ) -> Result<&'a [u8], BrokenSeal> {
        let Sealed { by_secret, by_token, message } =
            format::decode(sealed).map_err(|_| BrokenSeal::Malformed)?;
        let covered = covered(request, message);
        let accepts =
            |keys: &[Key], tag| keys.iter().any(|key| hmac::verify(key, &covered, tag).is_ok());
        let has_no_secret = self.secrets.is_empty() && by_secret.is_empty();
        if !(self.takes_certificates || has_no_secret || accepts(&self.secrets, by_secret)) {
            Err(BrokenSeal::Secret)
        } else if !(self.tokens.is_empty() || accepts(&self.tokens, by_token)) {
            Err(BrokenSeal::Token)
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

    fn seal(secrets: &[&str], tokens: &[&str]) -> Seal {
        let owned = |texts: &[&str]| texts.iter().map(ToString::to_string).collect::<Vec<_>>();
        Seal::new(&owned(secrets), &owned(tokens), false)
    }

    #[test]
    fn a_seal_opens_only_with_its_keys_unaltered_and_for_its_own_request() {
        let (ours, sealed) = (
            seal(&["new", "old"], &["token"]),
            seal(&["old"], &["token"]).close(b"ask", b"answer"),
        );
        assert_eq!(ours.open(b"ask", &sealed), Ok(&b"answer"[..]));
        assert_eq!(ours.open(b"other", &sealed), Err(BrokenSeal::Secret));
        assert_eq!(seal(&["new"], &["token"]).open(b"ask", &sealed), Err(BrokenSeal::Secret));
        assert_eq!(seal(&["old"], &["other"]).open(b"ask", &sealed), Err(BrokenSeal::Token));
        assert_eq!(ours.open(b"", &seal(&[], &["token"]).close(b"", b"")), Err(BrokenSeal::Secret));
        assert_eq!(ours.open(b"", &seal(&["old"], &[]).close(b"", b"")), Err(BrokenSeal::Token));
        for at in 0..sealed.len() {
            let mut altered = sealed.clone();
            altered[at] ^= 1;
            assert!(ours.open(b"ask", &altered).is_err(), "{at}");
        }
    }

    #[test]
    fn fuzz_a_seal_which_opens_to_no_other_message() {
        // It ignores the secret's tag, so that some mutants are accepted.
        let ours = Seal { takes_certificates: true, ..seal(&["secret"], &["token"]) };
        fuzz::Fuzzer::new("a sealed message", [ours.close(b"ask", b"answer")])
            .run(|bytes| ours.open(b"ask", bytes).map(|message| assert_eq!(message, b"answer")));
    }

    #[test]
    fn the_bytes_are_pinned() {
        assert_eq!(seal(&[], &[]).close(b"", b"m"), b"\x01\x00\x00\x01m");
        let sealed = seal(&["s"], &[]).close(b"r", b"m");
        assert_eq!(sealed[2..10], [187, 51, 213, 144, 183, 175, 253, 38]);
    }
}
