//! `master lock`: runs a command while it holds a lock, and lists locks.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Args, Subcommand};
use futures_util::FutureExt;
use raftstore_api::VolumeName;
use raftstore_api::data::NamedLock;
use raftstore_client::{Client, Lease, LockOptions, TryStreamExt};
use rustix::process::Signal;
use tokio::process::Command;
use tokio::time::timeout;

use super::connection::Connection;
use super::job::Job;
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
        let mut job = Job::start(&mut command)
            .with_context(|| format!("cannot run {}", self.command[0].display()))?;
        let mut stop = pin!(stop.fuse());
        let status = loop {
            tokio::select! {
                biased;
                () = lease.lost() => break None,
                status = job.wait() => break Some(status?),
                () = &mut stop => job.signal(Signal::TERM),
            }
        };
        // A lease counts as lost a fifth before its end. The command gets half of that to stop by itself.
        if status.is_none() {
            job.signal(Signal::TERM);
            _ = timeout(self.ttl / 10, job.wait()).await;
        }
        job.finish().await?;
        let status = status.ok_or(Exit::LockLost)?;
        match status.code().unwrap_or(128 + status.signal().unwrap_or_default()) {
            0 => Ok(()),
            code => bail!(Exit::Command(code as u8)),
        }
    }
}
