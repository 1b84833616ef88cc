//! Multi-raft.
