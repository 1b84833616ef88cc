//! How a volume keeps its keys. It is chosen when the volume is made, and never changes.

use serde::{Deserialize, Serialize};

use super::{Share, VersionEpoch, hash_slot};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub(crate) layout: Layout,
    pub(crate) engine: Engine,
    /// The epoch that its partitions are born with.
    pub(crate) version_epoch: VersionEpoch,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Layout {
    #[default]
    Hash,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Engine {
    #[default]
    Sled,
}

impl Layout {
    /// Which of `slots` partitions, counting from 0, owns `key`.
    pub(crate) fn slot_of(&self, key: &str, slots: u32) -> u32 {
        match self {
            Self::Hash => hash_slot(key, slots),
        }
    }

    /// The keys that a partition is born owning.
    pub(crate) fn share(&self, slot: u32, slots: u32) -> Share {
        match self {
            Self::Hash => Share::Hash { slot, slots },
        }
    }
}
