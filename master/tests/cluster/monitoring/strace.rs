//! Slows a running node down from outside. It needs root and `strace`.

use std::fs;
use std::process::{Child, Command, Stdio};

use itertools::Itertools;

use crate::harness::wait_until;

/// Holds up one kind of system call, until it is dropped.
pub(super) struct Delay(Child);

impl Delay {
    /// Delays each `call` of every thread that the process has or starts.
    pub(super) fn of_process(process: u32, call: &str, delay: &str) -> Self {
        Self::start(&threads(process, ""), &["-f", "-p", &process.to_string()], call, delay)
    }

    /// Delays each `call` of the threads of that name.
    pub(super) fn of_threads(process: u32, name: &str, call: &str, delay: &str) -> Self {
        let threads = threads(process, name);
        Self::start(&threads, &["-p", &threads.join(",")], call, delay)
    }

    fn start(threads: &[String], target: &[&str], call: &str, delay: &str) -> Self {
        let mut strace = Command::new("strace");
        strace.args(["-o", "/dev/null"]).args(target);
        strace.arg(format!("--trace={call}")).arg(format!("--inject={call}:delay_exit={delay}"));
        let delay = Self(strace.stderr(Stdio::null()).spawn().expect("strace is installed"));
        let is_free = |thread: &String| {
            let status = fs::read_to_string(format!("/proc/{thread}/status"));
            status.is_ok_and(|status| status.contains("TracerPid:\t0\n"))
        };
        wait_until("strace to attach", || !threads.iter().any(is_free));
        delay
    }
}

impl Drop for Delay {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// The ids of the process's threads whose names start with `name`.
fn threads(process: u32, name: &str) -> Vec<String> {
    let all = fs::read_dir(format!("/proc/{process}/task")).unwrap().map(Result::unwrap);
    let named = all.filter(|thread| {
        fs::read_to_string(thread.path().join("comm")).is_ok_and(|comm| comm.starts_with(name))
    });
    named.map(|thread| thread.file_name().into_string().unwrap()).collect_vec()
}
