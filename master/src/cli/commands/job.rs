//! A user's command with all that it starts, which can be stopped together and does not outlive this process.

use std::collections::HashSet;
use std::io::{self, IsTerminal};
use std::process::{ExitStatus, Stdio};
use std::{fs, iter};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

/// Waits until its input ends, which happens however this process dies. It then kills the process that its argument
/// names with all descendants, or with no argument its own process group.
const GUARD: &str = r#"
    trap '' HUP INT QUIT TERM
    end() {
        kill -s STOP "$1"
        for child in $(cat /proc/"$1"/task/*/children); do end "$child"; done
        kill -s KILL "$1"
    }
    read -r _
    if [ "$1" ]; then end "$1"; else kill -s KILL 0; fi
"#;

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
        Self::spawn(command, !io::stdin().is_terminal())
    }

    fn spawn(command: &mut Command, has_group: bool) -> io::Result<Self> {
        let guard = |target: &str| {
            let mut shell = Command::new("/bin/sh");
            shell.args(["-c", GUARD, "guard", target]).process_group(0);
            shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
        };

        let (guard, command) = if has_group {
            // Ctrl-Z would suspend only this process, and the command would go on.
            drop(signal(SignalKind::from_raw(Signal::TSTP.as_raw()))?);
            let guard = guard("")?;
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::io::AsyncReadExt;
    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn all_that_a_command_has_started_dies_with_this_process_on_a_terminal_too() {
        for has_group in [true, false] {
            let mut command = Command::new("/bin/sh");
            command.args(["-c", "(sleep 100 & echo; wait) & wait"]).stdout(Stdio::piped());
            let mut job = Job::spawn(&mut command, has_group).unwrap();
            let mut output = job.command.stdout.take().unwrap();
            output.read_u8().await.unwrap();
            drop(job.guard.stdin.take());
            // The pipe ends once no process has it open.
            let rest = timeout(Duration::from_secs(30), output.read(&mut [0])).await;
            assert_eq!(rest.unwrap().unwrap(), 0);
        }
    }
}
