//! The `master` binary: a replicated key-value cluster, built on raftstore's public API alone.
//!
//! Partition 1 is the [`metadata`] group, which says what volumes there are. Each node [reconciles](reconcile)
//! its replicas with that, [routes](router) any key to its partition's [state machine](kv), and
//! keeps both kinds of machine in one [`store`].

#![forbid(unsafe_code)]

mod cli;
mod deadline;
mod dev;
mod format;
mod founders;
mod http;
mod kv;
mod locate;
mod metadata;
mod node;
mod planner;
mod reconcile;
mod record_file;
mod router;
mod serve;
mod signals;
mod store;
mod usage;
mod volumes;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use cli::Command;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // With standard error closed, the exit code is all that can be said.
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    let filter = std::env::var("RUST_LOG").unwrap_or_else(|_| "info".to_owned());
    let filter: Targets = filter.parse().context("cannot read RUST_LOG")?;
    let log = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    tracing_subscriber::registry().with(log).with(filter).init();

    let runtime = tokio::runtime::Runtime::new()?;
    let result = match command {
        Command::Dev(options) => runtime.block_on(dev::run(options)),
        Command::Serve(options) => runtime.block_on(serve::run(options)),
    };
    // What is still blocked, on standard input or on a long erasure, is safe to cut short.
    runtime.shutdown_background();
    result
}
