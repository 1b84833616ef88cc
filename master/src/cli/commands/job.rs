//! A user's command with all that it starts, which can be stopped together and does not outlive this process.

use std::collections::HashSet;
use std::io::{self, IsTerminal};
use std::process::{ExitStatus, Stdio};
use std::{fs, iter};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

/// Kills its argument once its input ends, which happens however this process dies.
const GUARD: &str = "trap '' HUP INT QUIT TERM; read -r _; kill -s KILL -- \"$1\"";

/// A running command. It is in its guard's process group, unless it must be able to read the terminal.
pub(super) struct Job {
    command: Child,
    guard: Child,
    has_group: bool,
    /// The processes that have been sent a signal. One may have lost its parent since.
    signalled: HashSet<Pid>,
}

impl Job {
    pub(super) fn start(command: &mut Command) -> io::Result<Self> {
        let guard = |target: &str| {
            let mut shell = Command::new("/bin/sh");
            shell.args(["-c", GUARD, "guard", target]).process_group(0);
            shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
        };
        let has_group = !io::stdin().is_terminal();
        let (guard, command) = if has_group {
            // Ctrl-Z would suspend only this process, and the command would go on.
            drop(signal(SignalKind::from_raw(Signal::TSTP.as_raw()))?);
            let guard = guard("0")?;
            let command = command.process_group(Pid::as_raw(id(&guard))).spawn()?;
            (guard, command)
        } else {
            let command = command.kill_on_drop(true).spawn()?;
            (guard(&Pid::as_raw(id(&command)).to_string())?, command)
        };
        Ok(Self { command, guard, has_group, signalled: HashSet::new() })
    }

    pub(super) async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.command.wait().await
    }

    /// Sends a signal to the command and all that it has started. That fails only for a process that has gone.
    pub(super) fn signal(&mut self, signal: Signal) {
        self.signalled.extend(id(&self.command).into_iter().flat_map(family));
        match id(&self.guard).filter(|_| self.has_group) {
            Some(group) => _ = kill_process_group(group, signal),
            None => self.signalled.iter().for_each(|&process| _ = kill_process(process, signal)),
        }
    }

    /// Kills what is left of a command that was told to stop. One that has ended by itself keeps what it has started.
    pub(super) async fn finish(mut self) -> io::Result<()> {
        if !self.signalled.is_empty() {
            self.signal(Signal::KILL);
        }
        self.guard.kill().await?;
        self.wait().await.map(drop)
    }
}

fn id(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()? as i32)
}

/// A process and its descendants.
fn family(process: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let lists: String =
        threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok()).collect();
    let children = lists.split_whitespace().filter_map(|id| Pid::from_raw(id.parse().ok()?));
    iter::once(process).chain(children.flat_map(family)).collect()
}
