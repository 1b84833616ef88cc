//! `master lock`: runs a command while it holds a lock, and lists locks.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Args, Subcommand};
use raftstore_api::VolumeName;
use raftstore_api::data::NamedLock;
use raftstore_client::{Client, Lease, LockOptions, TryStreamExt};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::process::Command;
use tokio::time::timeout;

use super::connection::Connection;
use super::progress;
use crate::cli::output::{Output, table};
use crate::cli::signals::stop_signal;

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// Wait for a lock, and hold it while a command runs. The command is stopped if the lock is lost
    Run(Run),
    /// List the locks that are held
    List {
        volume: VolumeName,
        /// Only names that start so
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        prefix: String,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Run {
    volume: VolumeName,
    name: String,
    /// How long the lock outlives this process if it dies
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = humantime::parse_duration)]
    ttl: Duration,
    /// Give up if the lock is not free within this time [default: never]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    wait: Option<Duration>,
    /// The program and its arguments. It gets the fencing token in MASTER_LOCK_TOKEN
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// How `lock run` ends when its command has run, and has not succeeded.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Exit {
    #[error("the command has exited {0}")]
    Command(u8),
    #[error("the lock was lost, so the command has been stopped")]
    LockLost,
}

pub(super) fn run(action: Action, connection: &Connection, output: Output) -> Result<()> {
    match action {
        Action::Run(run) => connection.wait(run.run(&connection.client)),
        Action::List { volume, prefix } => {
            let locks: Vec<_> =
                connection.wait(connection.client.volume(volume).locks(&prefix).try_collect())?;
            let row = |NamedLock { name, token, owner, ttl_ms }: &NamedLock| {
                [name.clone(), token.to_string(), format!("{ttl_ms} ms"), owner.clone()]
            };
            output.show(&locks, |locks| {
                table(["NAME", "TOKEN", "LEFT", "OWNER"], locks.iter().map(row))
            })
        }
    }
}

impl Run {
    async fn run(self, client: &Client) -> Result<()> {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let options = LockOptions {
            ttl: self.ttl,
            wait: self.wait,
            owner: format!("{host} {}", std::process::id()),
        };
        let spinner = progress::spinner(format!("waiting for the lock {}", self.name));
        let lease = client.volume(self.volume.clone()).lock(&self.name, options).await?;
        drop(spinner);
        let outcome = self.supervise(&lease).await;
        // Once the lease would have run out, a release is of no use.
        if !lease.is_lost()
            && let Ok(Err(error)) = timeout(self.ttl, lease.release()).await
        {
            tracing::warn!("the lock stays held until its lease ends: {error}");
        }
        outcome
    }

    /// Runs the command to its end, or stops it before the lease ends.
    async fn supervise(&self, lease: &Lease) -> Result<()> {
        let (stop, mut command) = (stop_signal()?, Command::new(&self.command[0]));
        command.args(&self.command[1..]).env("MASTER_LOCK_TOKEN", lease.token().to_string());
        // In a group of its own, the command can be stopped with all that it starts. But it could not read a terminal.
        let has_group = !io::stdin().is_terminal();
        if has_group {
            command.process_group(0);
        }
        let mut child =
            command.spawn().with_context(|| format!("cannot run {}", self.command[0].display()))?;
        let id = child
            .id()
            .and_then(|id| Pid::from_raw(id as i32))
            .context("the command has no process")?;
        // This fails only if the command has gone already.
        let send = |signal| {
            _ = if has_group { kill_process_group(id, signal) } else { kill_process(id, signal) }
        };
        let pass_stop_on = async {
            stop.await;
            send(Signal::TERM);
            std::future::pending().await
        };
        tokio::select! {
            biased;
            status = child.wait() => {
                let status = status?;
                match status.code().unwrap_or(128 + status.signal().unwrap_or_default()) {
                    0 => return Ok(()),
                    code => bail!(Exit::Command(code as u8)),
                }
            }
            () = lease.lost() => {}
            () = pass_stop_on => {}
        }
        // A lease counts as lost a fifth before its end. The command gets half of that to stop by itself.
        send(Signal::TERM);
        if timeout(self.ttl / 10, child.wait()).await.is_err() || has_group {
            send(Signal::KILL);
        }
        child.wait().await?;
        bail!(Exit::LockLost)
    }
}
