//! The file that records which data folder a store belongs to. Without it, a store that was built from
//! another node's log would pass for this node's state.

use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::base::format::versioned;
use crate::base::record_file;

const FILE_NAME: &str = "owner";

/// The ticket of the data folder that owns a store. A ticket is a folder's random id.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Owner(pub(crate) Uuid);

versioned!(Owner, "store's owner", 1);

impl Owner {
    /// Whether this owner has already claimed the store. It fails if another owner has.
    pub(crate) fn has_claimed(&self, store: &Path) -> Result<bool> {
        let file = store.join(FILE_NAME);
        let found: Option<Self> =
            record_file::load(&file).with_context(|| format!("cannot read {}", file.display()))?;
        ensure!(
            found.as_ref().is_none_or(|found| found == self),
            "it belongs to another data folder: give this node its own store, or an empty one"
        );
        Ok(found.is_some())
    }

    pub(crate) fn claim(&self, store: &Path) -> io::Result<()> {
        record_file::store(&store.join(FILE_NAME), self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        let owner = Owner(Uuid::from_bytes(*b"0123456789abcdef"));
        crate::base::format::assert_pinned(owner, b"\x01\x100123456789abcdef");
    }
}
