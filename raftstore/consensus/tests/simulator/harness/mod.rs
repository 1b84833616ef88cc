//! A simulated cluster. All that happens in it follows from its [`Config`], seed included.
//!
//! Each node runs the real [`Host`](consensus::host::Host)s. The harness is only their runtime: it
//! stands in for the disk, the links and the state machines, and makes no decision of its own. It uses
//! only the crate's public interface, reads no real clock, and does no I/O but to print a trace.
//!
//! 1. A test causes faults through [`Cluster`] (`cluster.rs`, `operator_errors.rs`), and makes requests
//!    through it (`clients.rs`).
//! 2. The cluster takes the next action from the queue in `world.rs`, and gives it to a process in
//!    `node.rs`, which feeds its hosts.
//! 3. `turn.rs` carries out the hosts' effects. Records go to `disk.rs`. Packets go to `network.rs`,
//!    and arrive through `links.rs`, `calls.rs` and `snapshots.rs`. Tasks go to `replica.rs` and its
//!    state machine in `machine.rs`. Each of these schedules further actions.
//!
//! Three checks watch a run: `oracle.rs` for Raft's safety, `history.rs` for what clients are told, and
//! `settling.rs` for liveness once the faults end. `coverage.rs` counts the paths that the run took.
//! Section 8.3 of the Raft thesis discusses this kind of testing.

/// Prints a line of the trace, if one was asked for.
macro_rules! trace {
    ($world:expr, $($message:tt)*) => {
        if $world.is_tracing {
            println!("{:>12.6} {}", $world.elapsed().as_secs_f64(), format_args!($($message)*));
        }
    };
}
pub(crate) use trace;

mod calls;
mod clients;
mod cluster;
mod coverage;
mod disk;
mod history;
mod links;
mod machine;
mod network;
mod node;
mod operator_errors;
mod oracle;
mod replica;
mod settling;
mod snapshots;
mod turn;
mod world;

pub(crate) use clients::Routing;
pub(crate) use cluster::Cluster;
pub(crate) use coverage::{Coverage, Path};
pub(crate) use history::Operation;
pub(crate) use network::Noise;
pub(crate) use world::{Config, milliseconds};
