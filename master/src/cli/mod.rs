//! The command line: parses the arguments and the configuration, and runs the command.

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

/// Beside 0 for success, 1 for a failure or a refusal, and clap's 2 for bad usage.
const OUTCOME_UNKNOWN: u8 = 3;
/// A node's `PATH`. Sled runs `sync` at each opening if it finds it, and would then wait for every
/// disk of the machine, even one that hangs.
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
    logging::last_words(&error);
    match error.downcast_ref() {
        Some(raftstore_client::Error::OutcomeUnknown(_)) => OUTCOME_UNKNOWN.into(),
        _ => ExitCode::FAILURE,
    }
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
        Command::Completions { shell } => output::print(&arguments::completions(shell)),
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
