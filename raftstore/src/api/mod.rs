//! The types that users see. The crate's root exports them.
//!
//! A handle checks a call, charges it to a budget, and queues it for a worker. Nothing here decides
//! anything about Raft.

pub(crate) mod config;
pub(crate) mod error;
pub(crate) mod event;
pub(crate) mod handle;
pub(crate) mod machine;
pub(crate) mod partition;
pub(crate) mod server;
pub(crate) mod status;
pub(crate) mod stopped;
