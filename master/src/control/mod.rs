//! Starts a node, and runs the tasks that keep it and its cluster right.

mod addresses;
mod controller;
pub(crate) mod disk_reserve;
pub(crate) mod join;
mod readiness;
mod reconcile;
mod reports;
mod start;

use std::convert::Infallible;

pub(crate) use start::RunningNode;

/// A node's background tasks. Each runs for ever, so one that ends takes the node with it.
type Tasks = tokio::task::JoinSet<anyhow::Result<Infallible>>;
