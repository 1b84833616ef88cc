//! The command line: parses the arguments and the configuration, runs the command, and picks the
//! exit code.
//!
//! [`main`] calls `configuration/`, which merges flags, variables and a file into a `Command`
//! (`arguments.rs`). It then starts the log (`logging/`), and runs one of these:
//!
//! | where | commands |
//! |---|---|
//! | `serve/` | `serve`, which runs one node |
//! | `dev.rs` | `dev`, which runs a whole cluster as child processes |
//! | `offline/` | `recover` and `wal`, which work on a stopped node's folder |
//! | `commands/` | All the clients of a running cluster, such as `volume`, `kv` and `backup` |
//!
//! The last two print their results through `output.rs`. This is the top layer, so it may import
//! any other. It owns what belongs to the process: the arguments, the environment, signals, the
//! standard streams and the tokio runtime.

mod arguments;
mod commands;
mod configuration;
mod dev;
mod examples;
mod founders;
mod logging;
mod offline;
mod output;
mod serve;
mod signals;

use std::convert::Infallible;
use std::os::unix::process::CommandExt;
use std::process::{self, ExitCode};
use std::{env, io};

use crate::node::Restart;
use arguments::Command;

/// The exit code of a command whose change may or may not have been made. The others are 0 for
/// success, 1 for a failure or a refusal, and clap's 2 for bad usage.
const OUTCOME_UNKNOWN: u8 = 3;
/// The exit code of `lock run` when it has lost its lock. Otherwise that has its command's.
const LOCK_LOST: u8 = 4;
/// The `PATH` that a node runs with, in which no program can be found. Sled runs `sync` at each opening
/// if it finds that program, and would then wait for every disk of the machine, even one that hangs.
const NO_PROGRAMS: &str = "/dev/null";

/// Runs the program, and returns its exit code.
pub fn main() -> ExitCode {
    // With huge pages, a node of 10,000 idle replicas takes over twice the memory. The allocator's own
    // switch for this is a Cargo feature, which would reach every binary that is built with this one.
    _ = rustix::thread::disable_transparent_huge_pages(true);
    let Err(mut error) = run() else {
        logging::finish();
        return ExitCode::SUCCESS;
    };
    let restarts = error.is::<Restart>();
    if restarts {
        tracing::warn!("{error}");
    }
    logging::finish();
    if restarts {
        let Err(failure) = run_again();
        error = error.context(format!("cannot run the program again: {failure}"));
    }
    match error.downcast_ref() {
        Some(&commands::Exit::Command(code)) => return code.into(),
        _ => logging::log_exit_error(&error),
    }
    match error.downcast_ref() {
        Some(raftstore_client::Error::OutcomeUnknown(_)) => OUTCOME_UNKNOWN.into(),
        _ if error.is::<commands::Exit>() => LOCK_LOST.into(),
        _ => ExitCode::FAILURE,
    }
}

fn run() -> anyhow::Result<()> {
    let mut warnings = Vec::new();
    // A node executes itself again to change its `PATH`. That must come before the configuration is
    // read, since the file may be a pipe, which can be read only once.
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
        Command::Completions { shell } => output::print(&arguments::completions(shell)),
    }
}

/// Executes the program again in this process, with the same arguments, and returns only if that
/// fails. For the data folder, it is as if the node had been killed.
fn run_again() -> io::Result<Infallible> {
    let mut program = process::Command::new(env::current_exe()?);
    let mut arguments = env::args_os();
    program.arg0(arguments.next().unwrap_or_default()).args(arguments);
    Err(program.env("PATH", NO_PROGRAMS).exec())
}

fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    // Raft, QUIC and the store have threads of their own, and do most of a request's work. With a thread
    // for every core, these would mostly wake each other, and would write replies in smaller batches.
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let result = runtime.block_on(work);
    // The runtime does not wait for its blocked threads. They are reading standard input or doing a
    // long erasure, and both are safe to cut short.
    runtime.shutdown_background();
    result
}
