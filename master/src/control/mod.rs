//! Starts a node, and runs the background tasks that keep it and its cluster in the intended state.
//!
//! `master serve` first gets an empty data folder an identity (`join.rs`), and converts a store of an
//! earlier release (`upgrade.rs`). [`RunningNode`] (`start.rs`) then opens the store and the metadata
//! group, builds the services, and spawns these tasks:
//!
//! | where | job |
//! |---|---|
//! | `controller/` | On the metadata's leader only: decides what should be, and commits it |
//! | `reconcile/` | Makes this node's replicas agree with the metadata |
//! | `reports.rs` | Reports this node's disk and replicas to the metadata's leader |
//! | `settling.rs` | Ends the transactions whose coordinator has gone |
//! | `handing_over.rs` | Carries out the splits and merges of the partitions that this node leads |
//! | `addresses.rs` | Keeps the address book up to date |
//! | `readiness.rs` | Catches up with the metadata, and marks the node ready |
//! | `disk_reserve.rs` | Stops writes before the disk is full |
//!
//! The first three form a loop: the nodes report, the controller commits a placement, and the nodes
//! carry it out.
//!
//! The tasks run on tokio. They read clocks, call the library and other nodes, and touch the disk.
//! They use `service` and the layers below it, and serve no HTTP.

mod addresses;
mod controller;
pub(crate) mod disk_reserve;
mod handing_over;
pub(crate) mod join;
mod readiness;
mod reconcile;
mod reports;
mod settling;
mod start;
pub(crate) mod upgrade;

use std::convert::Infallible;

pub(crate) use start::RunningNode;

/// A node's background tasks. Each is meant to run for ever, so the node stops if one of them ends.
type Tasks = tokio::task::JoinSet<anyhow::Result<Infallible>>;
