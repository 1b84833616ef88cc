//! Runs the tutorial "Your first secured cluster" as its reader would: every `sh` block, in order, in
//! one shell. Each block must print what its [samples](crate::samples) show, and nothing else.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use itertools::Itertools;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use tempfile::TempDir;

use crate::harness::{Ports, Process, wait_for};
use crate::samples::{localise, matches, read_page, samples_in_block, shell_blocks};

const PAGE: &str = "docs/getting-started/first-cluster.md";

/// Stops the script at the first command that fails. A failed test shows the script's standard error,
/// so the commands are traced there, and the ends of the nodes' logs follow them.
const PRELUDE: &str = "set -euxo pipefail\ntrap 'tail -n 30 ./*.log >&2 || true' EXIT\n";

/// A bash script that leads a process group of its own, which the nodes that it starts inherit.
/// Dropping it kills that group, so no node outlives a script that has failed halfway.
struct Script {
    shell: Process,
    folder: TempDir,
}

impl Script {
    /// Runs the blocks in a temporary folder. Each block's standard output goes to a file of its own.
    fn start(blocks: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        // The script gets the folder as `$1`.
        let text = blocks
            .iter()
            .enumerate()
            .map(|(number, block)| format!("exec > \"$1/output-{number}\"\n{block}"))
            .join("");
        fs::write(folder.path().join("script"), format!("{PRELUDE}{text}")).unwrap();

        let programs = Path::new(env!("CARGO_BIN_EXE_master")).parent().unwrap();
        let path = format!("{}:{}", programs.display(), env::var("PATH").unwrap());
        let mut bash = Command::new("bash");
        // A proxy or a `MASTER_*` variable of the caller's would change what the commands do.
        bash.env_clear().env("PATH", path).current_dir(folder.path()).process_group(0);
        let shell = Process::spawn(bash, [Path::new("script"), folder.path()]);
        Self { shell, folder }
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.shell.id().try_into().unwrap()).unwrap()
    }

    /// Waits for the script to end. The shell is not reaped, so no other process can take the group's
    /// id before the group is killed.
    fn exit_code(&self) -> Option<i32> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        wait_for("the script to end", || waitid(WaitId::Pid(self.pid()), options).unwrap())
            .exit_status()
    }

    fn output_of_block(&self, number: usize) -> String {
        fs::read_to_string(self.folder.path().join(format!("output-{number}"))).unwrap()
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        _ = kill_process_group(self.pid(), Signal::KILL);
    }
}

#[test]
#[ignore = "needs openssl"]
fn the_first_cluster_tutorial_prints_what_it_shows() {
    let ports = Ports::reserve();
    let page = localise(&read_page(PAGE), &ports);
    let blocks = shell_blocks(&page);
    assert!(!blocks.is_empty(), "{PAGE} has no commands");
    for block in &blocks {
        assert!(!block.contains(":1701"), "this block uses a port that is not reserved:\n{block}");
    }

    let script = Script::start(&blocks);
    assert_eq!(script.exit_code(), Some(0), "a command of {PAGE} has failed");
    for (number, block) in blocks.iter().enumerate() {
        let samples = samples_in_block(block);
        let expected =
            samples.iter().flat_map(|sample| sample.expected.split_whitespace()).join(" ");
        let printed = script.output_of_block(number).split_whitespace().join(" ");
        assert!(matches(&expected, &printed), "{block}\nexpected: {expected}\n printed: {printed}");
    }
}
