//! A user's command with all that it starts, which can be stopped together and does not outlive this process.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, PipeWriter, Write};
use std::mem;
use std::process::{ExitStatus, Stdio};

use procfs::ProcResult;
use procfs::process::{Process, Stat};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

/// Reads the command's process id, and waits until its input ends, which happens however this process dies. It then
/// kills the command with all descendants, any process group that the command has made, and its own group.
///
/// It lists a process's children before it stops the process too, because the kernel hangs up a stopped process
/// whose group has just lost this parent.
const GUARD: &str = r#"
    trap '' HUP INT QUIT TERM
    end() {
        earlier=$(cat /proc/"$1"/task/*/children)
        kill -s STOP "$1"
        for child in $earlier $(cat /proc/"$1"/task/*/children); do end "$child"; done
        kill -s KILL "$1"
    }
    if read -r command; then
        read -r _
        end "$command"
        kill -s KILL -- "-$command"
    fi
    kill -s KILL 0
"#;

/// A running command. It starts in its guard's process group, unless it must be able to read the terminal.
pub(super) struct Job {
    command: Child,
    guard: Child,
    _guard_input: PipeWriter,
    /// The guard's process group, and the one that the command may make for itself, as `timeout` does.
    groups: [Pid; 2],
    /// The processes that were sent the last signal, if there was one. One may have lost its parent since.
    signalled: Option<Family>,
}

impl Job {
    pub(super) fn start(command: &mut Command) -> io::Result<Self> {
        Self::spawn(command, !io::stdin().is_terminal())
    }

    fn spawn(command: &mut Command, has_group: bool) -> io::Result<Self> {
        let (input, mut guard_input) = io::pipe()?;
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", GUARD]).process_group(0);
        let guard = shell.stdin(input).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        if has_group {
            // Ctrl-Z would suspend only this process, and the command would go on.
            drop(signal(SignalKind::from_raw(Signal::TSTP.as_raw()))?);
            command.process_group(Pid::as_raw(id(&guard)));
        }
        let command = command.kill_on_drop(true).spawn()?;
        let groups = [&guard, &command].map(|it| id(it).expect("it has not been waited for"));
        writeln!(guard_input, "{}", groups[1])?;
        Ok(Self { command, guard, _guard_input: guard_input, groups, signalled: None })
    }

    pub(super) async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.command.wait().await
    }

    /// Sends a signal, once, to the command and all that it has started. That fails only for a process that has gone.
    pub(super) fn signal(&mut self, signal: Signal) {
        let family = self.signalled.get_or_insert_default();
        family.update(id(&self.command));
        for process in family.outside(&self.groups) {
            _ = kill_process(process, signal);
        }
        self.groups.iter().for_each(|&group| _ = kill_process_group(group, signal));
    }

    /// Kills what is left of a command that was told to stop. One that has ended by itself keeps what it has started.
    pub(super) async fn finish(mut self) -> io::Result<()> {
        if self.signalled.is_some() {
            self.signal(Signal::KILL);
        }
        self.guard.kill().await?;
        self.wait().await.map(drop)
    }
}

fn id(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()? as i32)
}

/// Some processes and their descendants, by id.
#[derive(Default)]
struct Family(BTreeMap<i32, Stat>);

impl Family {
    /// Adds `root` and all new descendants, and forgets the processes that have gone, since their ids may be reused.
    fn update(&mut self, root: Option<Pid>) {
        for (id, known) in mem::take(&mut self.0) {
            if Process::new(id)
                .and_then(|it| it.stat())
                .is_ok_and(|it| it.starttime == known.starttime)
            {
                _ = self.add(id);
            }
        }
        root.into_iter().for_each(|root| _ = self.add(root.as_raw_pid()));
    }

    /// Adds a process with its descendants. That fails only for a process that has gone.
    fn add(&mut self, id: i32) -> ProcResult<()> {
        let process = Process::new(id)?;
        if self.0.insert(id, process.stat()?).is_none() {
            let lists = process.tasks()?.flatten().flat_map(|thread| thread.children());
            lists.flatten().for_each(|child| _ = self.add(child as i32));
        }
        Ok(())
    }

    fn outside(&self, groups: &[Pid]) -> impl Iterator<Item = Pid> {
        let is_outside = |it: &&Stat| groups.iter().all(|group| group.as_raw_pid() != it.pgrp);
        self.0.values().filter(is_outside).filter_map(|it| Pid::from_raw(it.pid))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use itertools::iproduct;
    use tokio::io::AsyncReadExt;
    use tokio::time::timeout;

    use super::*;

    /// Scripts that print a line once all their processes are there.
    const SCRIPTS: [&str; 4] = [
        "(sleep 100 & echo; wait) & wait",
        "exec timeout 100 sh -c '(sleep 100 &); echo; sleep 100'",
        "exec setsid sh -c '(sleep 100 &); echo; sleep 100'",
        "setsid sh -c 'echo; exec sleep 100' & wait",
    ];

    /// Checks that `stop` ends every process of every script, both on a terminal and off it.
    async fn assert_ends_all(stop: impl AsyncFn(Job)) {
        for (script, has_group) in iproduct!(SCRIPTS, [true, false]) {
            let mut command = Command::new("/bin/sh");
            command.args(["-c", script]).stdout(Stdio::piped());
            let mut job = Job::spawn(&mut command, has_group).unwrap();
            let mut output = job.command.stdout.take().unwrap();
            output.read_u8().await.unwrap();
            // The pipe ends once no process has it open.
            let rest = async {
                stop(job).await;
                output.read_u8().await
            };
            let rest = timeout(Duration::from_secs(30), rest).await;
            assert!(matches!(rest, Ok(Err(_))), "{script}, has_group: {has_group}");
        }
    }

    #[tokio::test]
    async fn all_that_a_command_has_started_dies_with_this_process_in_whatever_group() {
        assert_ends_all(async |mut job| {
            drop(job._guard_input);
            job.command.wait().await.unwrap();
        })
        .await;
    }

    #[tokio::test]
    async fn all_that_a_command_has_started_is_stopped_with_it_in_whatever_group() {
        assert_ends_all(async |mut job| {
            job.signal(Signal::TERM);
            job.wait().await.unwrap();
            job.finish().await.unwrap();
        })
        .await;
    }

    #[tokio::test]
    async fn what_an_orphan_starts_after_the_first_signal_is_killed_too() {
        let orphan = "trap 'sleep 100 & echo' TERM; echo; while :; do sleep 0.1; done";
        let mut command = Command::new("/bin/sh");
        command.args(["-c", r#"sh -c "$0" 2>/dev/null & wait"#, orphan]).stdout(Stdio::piped());
        let mut job = Job::spawn(&mut command, false).unwrap();
        let mut output = job.command.stdout.take().unwrap();
        output.read_u8().await.unwrap();
        job.signal(Signal::TERM);
        job.wait().await.unwrap();
        output.read_u8().await.unwrap();
        job.finish().await.unwrap();
        assert!(matches!(timeout(Duration::from_secs(30), output.read_u8()).await, Ok(Err(_))));
    }
}
