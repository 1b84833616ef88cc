//! Multi-raft.

mod archive;
mod identity;
mod snapshot;
mod transport;

pub use transport::Refusal;
