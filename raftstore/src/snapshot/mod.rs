//! Snapshots: their files, and how those travel between nodes.

pub(crate) mod file;
mod layout;
pub(crate) mod transfer;
