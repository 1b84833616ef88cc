//! The replicated state machines, and the planner.

pub(crate) mod kv;
pub(crate) mod metadata;
pub(crate) mod planner;
pub(crate) mod usage;
