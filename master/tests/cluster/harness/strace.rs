//! Delays or fails the system calls of a running node, from outside. It needs root and `strace`.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use super::wait_until;

/// An `strace` that tampers with one kind of system call, until it is dropped.
pub(crate) struct Strace(Child);

impl Strace {
    /// Delays each `call` of every thread that the process has or starts.
    pub(crate) fn delay_process(process: u32, call: &str, delay: &str) -> Self {
        let (threads, target) = (threads(process, ""), ["-f", "-p", &process.to_string()]);
        Self::attach(&target, call, &format!("delay_exit={delay}"), || threads.clone())
    }

    /// Delays each `call` of the threads of that name.
    pub(crate) fn delay_threads(process: u32, name: &str, call: &str, delay: &str) -> Self {
        let threads = threads(process, name);
        let target = ["-p", &threads.join(",")];
        Self::attach(&target, call, &format!("delay_exit={delay}"), || threads.clone())
    }

    /// Fails each thread's next `call` on one of these files, and no later one.
    pub(crate) fn fail_once(process: u32, call: &str, error: &str, paths: &[PathBuf]) -> Self {
        let id = process.to_string();
        let mut target = vec!["-f", "-p", &id];
        target.extend(paths.iter().flat_map(|path| ["-P", path.to_str().unwrap()]));
        Self::attach(&target, call, &format!("error={error}:when=1"), || threads(process, ""))
    }

    /// Starts `strace`, and waits until it traces all of `threads`.
    fn attach(target: &[&str], call: &str, fault: &str, threads: impl Fn() -> Vec<String>) -> Self {
        let mut command = Command::new("strace");
        command.args(["-o", "/dev/null"]).args(target);
        command.arg(format!("--trace={call}")).arg(format!("--inject={call}:{fault}"));
        let strace = Self(command.stderr(Stdio::null()).spawn().expect("strace is installed"));
        // A call may have failed already, and ended a thread or the whole node.
        let is_untraced = |thread: &String| {
            let status = fs::read_to_string(format!("/proc/{thread}/status"));
            status.is_ok_and(|it| it.contains("TracerPid:\t0\n") && !it.contains("(zombie)"))
        };
        wait_until("strace to attach", || !threads().iter().any(is_untraced));
        strace
    }
}

impl Drop for Strace {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// The ids of the process's threads whose names start with `name`.
fn threads(process: u32, name: &str) -> Vec<String> {
    let all = fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten();
    let named = all.filter(|thread| {
        fs::read_to_string(thread.path().join("comm")).is_ok_and(|comm| comm.starts_with(name))
    });
    named.map(|thread| thread.file_name().into_string().unwrap()).collect()
}
