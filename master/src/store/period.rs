//! The unit in which kept replies are removed.

use serde::{Deserialize, Serialize};

use super::Table;

/// The number that a key of [`Table::KeptReplies`] starts with. All records of a period are removed at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Period(pub(crate) u32);

impl Period {
    /// The period of a key that starts with its table's number, if that table has periods.
    pub(crate) fn of_record(key: &[u8]) -> Option<Self> {
        let period = key.strip_prefix(&[Table::KeptReplies as u8])?.first_chunk()?;
        Some(Self(u32::from_be_bytes(*period)))
    }

    pub(crate) fn prefix(self) -> [u8; size_of::<Self>()] {
        self.0.to_be_bytes()
    }
}
