//! The `master` binary: a replicated key-value cluster, built on raftstore's public API alone.
//!
//! Partition 1 is the [`metadata`] group, which says what nodes and volumes there are, and where each
//! replica should be. Operators change that through [`admin`], and its leader's [`steward`] keeps it
//! right. Each node [reconciles](reconcile) its replicas with it, [routes](router) any key to its
//! partition's [state machine](kv), and keeps both kinds of machine in one [`store`].

#![forbid(unsafe_code)]

mod address;
mod admin;
mod backup;
mod census;
mod cli;
mod client;
mod condition;
mod configuration;
mod deadline;
mod dev;
mod disk_space;
mod enrolment;
mod examples;
mod exporter;
mod format;
mod founders;
mod headroom;
mod http;
mod kv;
mod lagging;
mod locate;
mod logging;
mod metadata;
mod node;
mod offline;
mod planner;
mod readiness;
mod reconcile;
mod record_file;
mod reports;
mod router;
mod series;
mod serve;
mod signals;
mod steward;
mod store;
mod survey;
mod text_file;
mod timestamp;
mod tls;
mod usage;

use std::convert::Infallible;
use std::env;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{self, ExitCode};

use cli::Command;

// The tests have the fuzzer's, which counts.
#[cfg(not(test))]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Beside 0 for success, 1 for a failure or a refusal, and clap's 2 for bad usage.
const OUTCOME_UNKNOWN: u8 = 3;
/// A node's `PATH`. Sled runs `sync` at each opening if it finds it, and would then wait for every
/// disk of the machine, even one that hangs.
const NO_PROGRAMS: &str = "/dev/null";

fn main() -> ExitCode {
    // With huge pages, a node of 10,000 idle replicas takes over twice the memory. The allocator's own
    // switch for this is a Cargo feature, which would reach every binary that is built with this one.
    _ = rustix::thread::disable_transparent_huge_pages(true);
    let Err(mut error) = run() else {
        logging::finish();
        return ExitCode::SUCCESS;
    };
    let restarts = error.is::<node::Restart>();
    if restarts {
        tracing::warn!("{error}");
    }
    logging::finish();
    if restarts {
        let Err(failure) = run_again();
        error = error.context(format!("cannot run the program again: {failure}"));
    }
    logging::last_words(&error);
    if error.is::<client::OutcomeUnknown>() { OUTCOME_UNKNOWN.into() } else { ExitCode::FAILURE }
}

fn run() -> anyhow::Result<()> {
    let mut warnings = Vec::new();
    // Before the configuration is read, which may come from a pipe.
    if env::args_os().nth(1).is_some_and(|command| command == "serve")
        && env::var_os("PATH").is_none_or(|path| path != NO_PROGRAMS)
    {
        let Err(error) = run_again();
        warnings.push(format!("cannot clear PATH, so sled may sync the whole machine: {error}"));
    }
    let command = configuration::load(env::args_os().collect(), env::vars_os(), &mut warnings)
        .unwrap_or_else(|usage| usage.exit());
    match &command {
        Command::Serve(options) => logging::start_for_node(options.log_format)?,
        _ => logging::start_for_command()?,
    }
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    match command {
        Command::Dev(options) => block_on(dev::run(options)),
        Command::Serve(options) => block_on(serve::run(*options)),
        Command::Recover(options) => options.run(),
        Command::Wal(action) => action.run(),
        Command::Client(command) => command.run(),
        Command::Completions { shell } => client::print(&cli::completions(shell)),
    }
}

/// Starts over in the same process. To the data folder it is as if the node had been killed.
fn run_again() -> io::Result<Infallible> {
    let mut program = process::Command::new(env::current_exe()?);
    let mut arguments = env::args_os();
    program.arg0(arguments.next().unwrap_or_default()).args(arguments);
    Err(program.env("PATH", NO_PROGRAMS).exec())
}

fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(work);
    // What is still blocked, on standard input or on a long erasure, is safe to cut short.
    runtime.shutdown_background();
    result
}
