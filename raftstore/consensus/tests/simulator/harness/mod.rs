//! A simulated cluster. All that happens in it follows from its [`Config`], seed included.
//!
//! Each node runs the real [`Host`](consensus::host::Host)s. The harness is only their runtime: it
//! stands in for the disk, the links and the state machines, and makes no decision of its own.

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
