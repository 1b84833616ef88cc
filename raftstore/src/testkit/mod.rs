//! Tools for testing your own state machine, behind the feature `testkit`.
//!
//! [`check_machine`] tests a machine by itself, with no cluster. [`simulate`] runs it on a simulated
//! cluster, with faults that come from a seed. A [`Cluster`] runs it on real nodes
//! that can be cut off, crashed and restarted, and [`wait_until`] waits for what they do. These tools
//! only wrap the library, which does not depend on them. They use nothing but loopback ports and
//! temporary folders.

mod check;
mod cluster;
mod simulation;

use std::time::Duration;

pub use check::{Flaw, check_machine};
pub use cluster::{Cluster, Place};
pub use simulation::{Coverage, Divergence, simulate};

/// How long a wait may last before it panics. It is long so that an overloaded computer fails no test.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Polls `condition` until it returns true.
///
/// # Panics
///
/// Panics after a minute, with `what` in the message.
pub async fn wait_until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    wait_for(what, async || condition().await.then_some(())).await;
}

/// Works like [`wait_until`], and returns the first value that `attempt` gives.
pub(crate) async fn wait_for<T>(what: &str, mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    let attempts = async {
        loop {
            match attempt().await {
                Some(found) => return found,
                None => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
    };
    let found = tokio::time::timeout(PATIENCE, attempts).await;
    found.unwrap_or_else(|_| panic!("gave up after {PATIENCE:?} of waiting until {what}"))
}
