//! Sends one operation to a node, and says what its answer means.

use std::iter;
use std::time::Duration;

use fastrand::Rng;
use raftstore_api::ErrorKind;
use raftstore_api::data::{CommonParameters, Consistency};
use raftstore_client::{Client, Error, Options, Versioned, WriteOptions};

use crate::harness::block_on;
use crate::history::{Condition, Item, Key, Step, Value};
use crate::network::{Host, address};

/// This timeout is shorter than some elections and longer than others.
pub(crate) const TIMEOUT_MS: u64 = 1500;
/// A client gives up on a frozen node after this long.
const PATIENCE: Duration = Duration::from_secs(3);

impl Value {
    /// Encodes the value as its number, and then bytes that follow from the number. A few values are
    /// long enough to be stored in chunks.
    pub(crate) fn to_bytes(self) -> Vec<u8> {
        let mut rng = Rng::with_seed(self.0);
        let length = if rng.u8(..) == 0 { rng.usize(..40_000) } else { rng.usize(..100) };
        let filler = iter::repeat_with(|| rng.u8(..)).take(length);
        self.0.to_le_bytes().into_iter().chain(filler).collect()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        let value = bytes.first_chunk().map(|&number| Self(u64::from_le_bytes(number)));
        let value = value.filter(|value| value.to_bytes() == bytes);
        value.unwrap_or_else(|| panic!("a value was served that nobody wrote: {bytes:?}"))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Ask {
    Read { consistency: Consistency },
    Write { condition: Condition, value: Value, is_idempotent: bool },
    Delete,
}

/// A client that gives up on a silent node.
pub(crate) struct Caller {
    pub(crate) host: Host,
    pub(crate) client: Client,
}

impl Caller {
    pub(crate) fn new(host: Host) -> Self {
        let options = Options { timeout: PATIENCE, ..Options::default() };
        Self { host, client: Client::new([address(host).parse().unwrap()], options).unwrap() }
    }

    /// Sends an operation, and returns `None` if it had no effect and showed nothing. The history
    /// takes the client at its word, so an error that wrongly says "not applied" fails the run.
    pub(crate) fn ask(&self, key: &Key, ask: Ask) -> Option<Step> {
        match (block_on(self.send(key, ask)), ask) {
            (Ok(step), _) => Some(step),
            (Err(Error::Unavailable(_)), _) => None,
            (Err(Error::OutcomeUnknown(_)), Ask::Write { condition, value, .. }) => {
                Some(Step::MayWrite(condition, value))
            }
            (Err(Error::OutcomeUnknown(_)), Ask::Delete) => Some(Step::MayDelete),
            (Err(error), Ask::Write { condition, .. })
                if error.kind() == Some(ErrorKind::PreconditionFailed) =>
            {
                Some(Step::ConditionFailed(condition))
            }
            (Err(error), _) => panic!("{ask:?} got {error:?}"),
        }
    }

    async fn send(&self, key: &Key, ask: Ask) -> Result<Step, Error> {
        let consistency =
            if let Ask::Read { consistency } = ask { Some(consistency) } else { None };
        let volume = self.client.volume(key.volume.parse().unwrap()).direct();
        let volume = volume.with(CommonParameters { timeout_ms: Some(TIMEOUT_MS), consistency });
        Ok(match ask {
            Ask::Read { .. } => {
                let item = |Versioned { value, version, .. }| Item {
                    value: Value::from_bytes(&value),
                    version,
                };
                Step::Read(volume.get(&key.name).await?.map(item))
            }
            Ask::Write { condition, value, is_idempotent } => {
                let options = WriteOptions {
                    condition: match condition {
                        Condition::Always => raftstore_client::Condition::Always,
                        Condition::Unchanged(None) => raftstore_client::Condition::Absent,
                        Condition::Unchanged(Some(seen)) => {
                            raftstore_client::Condition::Version(seen.version)
                        }
                    },
                    ttl: None,
                    idempotency_key: is_idempotent.then(|| value.0.to_string()),
                };
                let version = volume.put(&key.name, value.to_bytes(), options).await?;
                Step::Wrote(condition, Item { value, version })
            }
            Ask::Delete => {
                Step::Deleted { existed: volume.delete(&key.name, WriteOptions::default()).await? }
            }
        })
    }
}
