//! Runs the binary as a process that is killed when dropped, and shows its log if a test fails.

use std::ffi::OsStr;
use std::fs;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

pub(crate) struct Process {
    child: Child,
    output: NamedTempFile,
}

impl Process {
    pub(crate) fn start(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self::spawn(Command::new(env!("CARGO_BIN_EXE_master")), arguments)
    }

    /// Starts the binary under these soft and hard limits on open files.
    pub(crate) fn start_with_file_limits(soft: u32, hard: u32, arguments: &[&str]) -> Self {
        let script = format!(r#"ulimit -Sn {soft} && ulimit -Hn {hard} && exec "$0" "$@""#);
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_master")]);
        Self::spawn(shell, arguments)
    }

    /// Starts the binary under `wrapper`, which is a program and its arguments.
    pub(crate) fn start_under(wrapper: &[String], arguments: &[&str]) -> Self {
        let mut command = Command::new(&wrapper[0]);
        command.args(&wrapper[1..]).arg(env!("CARGO_BIN_EXE_master"));
        Self::spawn(command, arguments)
    }

    pub(crate) fn spawn(
        mut command: Command,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Self {
        let output = NamedTempFile::new().unwrap();
        let file = || output.as_file().try_clone().unwrap();
        command
            .args(arguments)
            .env_remove("RUST_LOG")
            .stdin(Stdio::piped())
            .stdout(file())
            .stderr(file());
        Self { child: command.spawn().unwrap(), output }
    }

    /// All that the process has printed so far.
    pub(crate) fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path()).unwrap()).into_owned()
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn peak_resident_bytes(&self) -> u64 {
        self.memory_bytes("VmHWM:")
    }

    /// The heap leaves out the log's segments, which are mapped files that the kernel drops at will.
    pub(crate) fn heap_bytes(&self) -> u64 {
        self.memory_bytes("RssAnon:")
    }

    fn memory_bytes(&self, label: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(label)).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
    }

    pub(crate) fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Checks that the node runs and has logged no failure. A node mends a failed replica by itself,
    /// which would otherwise hide a fault in recovery.
    #[track_caller]
    pub(crate) fn assert_nothing_failed(&mut self, node: u16) {
        const SIGNS: [&str; 8] = [
            "has failed",
            "failed replica",
            "did not open",
            "is restarting",
            "panicked",
            "older copy",
            "contradict",
            "another founding",
        ];
        if let Some(status) = self.child.try_wait().unwrap() {
            panic!("node {node} has exited, with {status}");
        }
        for line in self.output().lines() {
            assert!(!SIGNS.iter().any(|sign| line.contains(sign)), "node {node} says: {line}");
        }
    }

    /// Waits for the process to end by itself.
    pub(crate) fn exit_code(&mut self) -> Option<i32> {
        super::wait_for("the process to exit", || self.child.try_wait().unwrap()).code()
    }

    /// Checks that the process ends by itself with this code, and names the cause.
    #[track_caller]
    pub(crate) fn assert_exits(mut self, code: i32, cause: &str) {
        assert_eq!(self.exit_code(), Some(code));
        super::assert_says(&self.output(), cause);
    }

    /// Sends SIGTERM, and returns the exit code.
    pub(crate) fn terminate(&mut self) -> Option<i32> {
        assert!(self.is_running());
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        self.exit_code()
    }

    /// Suspends the process with SIGSTOP, or resumes it.
    pub(crate) fn set_frozen(&self, is_frozen: bool) {
        let signal = if is_frozen { Signal::STOP } else { Signal::CONT };
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Sends SIGKILL, and does not wait.
    pub(crate) fn kill(&mut self) {
        self.child.kill().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        self.child.wait().unwrap();
        if std::thread::panicking() {
            eprintln!("--- process {}\n{}", self.child.id(), self.output());
        }
    }
}
