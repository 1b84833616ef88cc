//! One-time values that keep a signed request from being replayed.
//!
//! Anyone may ask for a challenge, so issuing one stores nothing. A challenge carries its time of
//! issue, and an HMAC under a key that lasts as long as the process. Only redeemed challenges are
//! remembered, until they are too old to be accepted anyway. Times come from the monotonic clock.

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use ring::hmac::{self, HMAC_SHA256, Key};
use ring::rand::SystemRandom;

/// How long a challenge is valid. This is longer than a caller waits for its answer.
const LIFETIME: Duration = Duration::from_secs(10);
/// The most redeemed challenges that are remembered. Past this many within one lifetime, requests are
/// refused.
const MAX_REDEEMED: usize = 1 << 16;
const SERIAL_BYTES: usize = size_of::<Serial>();

/// A challenge's time of issue, in nanoseconds since the [`Challenger`] was created. It is raised if
/// need be to make it unique.
type Serial = u64;

/// A serial followed by its HMAC. Its text form is base64.
#[derive(Clone, Copy)]
pub(crate) struct Challenge([u8; SERIAL_BYTES + 32]);

impl Challenge {
    /// The request header in which a challenge goes back to its issuer.
    pub(crate) const HEADER: &str = "peer-challenge";

    pub(crate) fn parse(text: &[u8]) -> Option<Self> {
        BASE64_STANDARD.decode(text).ok()?.try_into().ok().map(Self)
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for Challenge {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        BASE64_STANDARD.encode(self.0).fmt(formatter)
    }
}

/// Issues this node's challenges, and accepts each of them at most once.
pub(super) struct Challenger {
    key: Key,
    created: Instant,
    last_issued: Mutex<Serial>,
    redeemed: Mutex<BTreeSet<Serial>>,
}

impl Challenger {
    pub(super) fn new() -> Self {
        let key = Key::generate(HMAC_SHA256, &SystemRandom::new());
        Self {
            key: key.expect("the system gives random bytes"),
            created: Instant::now(),
            last_issued: Mutex::default(),
            redeemed: Mutex::default(),
        }
    }

    pub(super) fn issue(&self) -> Challenge {
        let mut last = self.last_issued.lock();
        *last = (*last + 1).max(self.created.elapsed().as_nanos() as Serial);
        let serial = last.to_le_bytes();
        let bytes = [&serial, hmac::sign(&self.key, &serial).as_ref()].concat();
        Challenge(bytes.try_into().expect("an HMAC-SHA256 has 32 bytes"))
    }

    /// Uses a challenge up. Returns whether it was issued here, has not expired, and had not been used.
    pub(super) fn redeem(&self, challenge: &Challenge) -> bool {
        let (serial, tag) = challenge.0.split_first_chunk().expect("it starts with a serial");
        if hmac::verify(&self.key, serial, tag).is_err() {
            return false;
        }
        // The clock must be read under the lock. Otherwise a caller with an earlier reading could
        // accept a used challenge that another caller has just forgotten as expired.
        let mut redeemed = self.redeemed.lock();
        let oldest = self.created.elapsed().saturating_sub(LIFETIME).as_nanos() as Serial;
        *redeemed = redeemed.split_off(&oldest);
        let serial = Serial::from_le_bytes(*serial);
        serial >= oldest && redeemed.len() < MAX_REDEEMED && redeemed.insert(serial)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_challenge_is_refused_and_forgotten() {
        let mut challenger = Challenger::new();
        let [used, unused] = [challenger.issue(), challenger.issue()];
        assert!(challenger.redeem(&Challenge::parse(used.to_string().as_bytes()).unwrap()));
        challenger.created -= LIFETIME + Duration::from_secs(1);
        assert!(!challenger.redeem(&used) && !challenger.redeem(&unused));
        assert!(challenger.redeem(&challenger.issue()));
        assert_eq!(challenger.redeemed.lock().len(), 1);
    }
}
