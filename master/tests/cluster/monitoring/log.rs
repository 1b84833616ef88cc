//! These tests check what the log tells an operator, and what happens when nobody reads it.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use rustix::fs::{CWD, FileType, Mode, OFlags};
use serde_json::Value;

use crate::harness::{Cluster, Process, assert_says, wait_until};

#[track_caller]
fn json_lines(log: &str) -> Vec<Value> {
    let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[test]
fn a_json_log_sums_up_changes_of_leader_and_ends_in_json_too() {
    const PARTITIONS: u32 = 600;
    let mut cluster = Cluster::start_with(3, &["--log-format", "json"]);
    cluster.node(1).create_volume("vol", PARTITIONS);
    cluster.kill([3]);
    let mut lines = Vec::new();
    wait_until("the log to count the changes", || {
        lines = json_lines(&cluster.log(1));
        let summaries = lines.iter().filter(|line| line["message"] == "leaders have changed");
        summaries.map(|line| line["changes"].as_u64().unwrap()).sum::<u64>()
            > u64::from(PARTITIONS + PARTITIONS / 4)
    });
    assert!(lines.len() < 60, "{lines:#?}");

    cluster.set_flags(&["--log-format", "json", "--cluster-name", "other\n\"name\""]);
    let last = json_lines(&cluster.refusal(3)).pop().unwrap();
    assert_eq!(last["level"], "ERROR");
    assert_says(last["message"].as_str().unwrap(), "belongs to cluster \"raftstore\"");
}

/// Makes a named pipe and fills it. It stays full for as long as the result is kept.
fn full_pipe(path: &Path) -> File {
    rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::RWXU, 0).unwrap();
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut pipe = File::from(rustix::fs::open(path, flags, Mode::empty()).unwrap());
    while pipe.write(&[b'.'; 4096]).is_ok() {}
    pipe
}

/// Starts node 2 with all its output going to `pipe`, and with the most verbose log.
fn start_chatty(cluster: &Cluster, pipe: &Path, flags: &[&str]) -> Process {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"RUST_LOG=trace exec "$0" "$@" >"$PIPE" 2>&1"#]).env("PIPE", pipe);
    shell.args([env!("CARGO_BIN_EXE_master"), "serve", "--stop-with-stdin", "--id", "2"]);
    shell.args(["--listen", &cluster.address(2), "--join", &cluster.address(1)]);
    shell.arg("--data-dir").arg(cluster.data_folder(2));
    Process::spawn(shell, flags)
}

#[test]
fn a_node_whose_log_is_not_read_drops_lines_serves_and_stops_when_told() {
    let (cluster, folder) = (Cluster::start(1), tempfile::tempdir().unwrap());
    let path = folder.path().join("log");
    let _pipe = full_pipe(&path);
    let (mut process, node) = (start_chatty(&cluster, &path, &[]), cluster.node(2));
    node.wait_until_ready();
    node.create_volume("vol", 1);
    wait_until("lines to be dropped", || {
        node.write("vol", "key", "before");
        node.metric("master_log_lines_dropped_total") > Some(0.0)
    });
    node.write("vol", "key", "after");
    assert_eq!(node.read("vol", "key").unwrap(), "after");
    assert_eq!(process.terminate(), Some(0));

    let mut refused = start_chatty(&cluster, &path, &["--cluster-name", "other"]);
    assert_eq!(refused.exit_code(), Some(1));
}
