//! The inside of the `master` binary: a replicated key-value cluster, built on raftstore's public API.
//!
//! Partition 1 is the *metadata group*. It records the cluster's nodes and volumes, and where each
//! replica should be. Every other partition holds some of one volume's keys. Every node has a copy
//! of the metadata, so any node can route any request.
//!
//! The code is in layers, and each folder imports only those below it. `tests/layers.rs` checks that.
//!
//! | layer | job |
//! |---|---|
//! | `cli` | Parses the command line and the configuration, and runs the command |
//! | `http` | Decodes requests and encodes replies |
//! | `control` | Starts a node, and runs the tasks that keep it and its cluster right |
//! | `service` | Carries out requests: for keys, administration, backups and status |
//! | `node` | Holds what a running node shares, and finds partitions and peers |
//! | `state` | The two replicated state machines, and the planner |
//! | `store` | Keeps the state machines' data on disk |
//! | `base` | Deadlines, formats, small files, metrics and TLS |
//!
//! This crate has no API for other crates. To call a cluster, use `raftstore-client`.

#![forbid(unsafe_code)]

mod base;
mod cli;
mod control;
mod http;
mod node;
mod service;
mod state;
mod store;

#[doc(hidden)]
pub use cli::main;
