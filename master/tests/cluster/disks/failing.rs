//! Disks that hang, and single calls that fail.

use std::fs;
use std::process::{Child, Command, Stdio};

use super::*;
use crate::harness::{Disk, Load, assert_says, command};

/// Has `strace` fail each thread's next call of one kind on some files, and no later one.
struct Sabotage(Child);

impl Sabotage {
    fn start(process: u32, call: &str, error: &str, paths: &[PathBuf]) -> Self {
        let mut strace = Command::new("strace");
        strace.args(["-f", "-o", "/dev/null", "-p", &process.to_string()]);
        strace.arg(format!("--trace={call}")).arg(format!("--inject={call}:error={error}:when=1"));
        paths.iter().for_each(|path| _ = strace.arg("-P").arg(path));
        let sabotage = Self(strace.stderr(Stdio::null()).spawn().expect("strace is installed"));
        wait_until("strace to attach", || {
            // The call may have failed already, and ended a thread or the whole node.
            let is_free =
                |status: String| status.contains("rPid:\t0\n") && !status.contains("(zombie)");
            let is_traced =
                |thread: &PathBuf| !fs::read_to_string(thread.join("status")).is_ok_and(is_free);
            files(Path::new(&format!("/proc/{process}/task")), "").iter().all(is_traced)
        });
        sabotage
    }
}

impl Drop for Sabotage {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[test]
#[ignore = "it needs root and strace"]
fn a_failed_sync_of_the_log_or_the_store_ends_the_node_though_the_next_would_succeed() {
    let mut cluster = Cluster::start(1);
    cluster.node(1).create_volume("vol", 3);
    let load = Load::start(cluster.nodes());
    for (folder, prefix, call, last_words) in [
        ("raft/wal", "journal-", "fdatasync", "cannot make"),
        ("store/slabs", "", "fsync", "the store in"),
    ] {
        load.wait_for_more();
        let paths = files(&cluster.data_folder(1).join(folder), prefix);
        let _sabotage = Sabotage::start(cluster.process(1).id(), call, "EIO", &paths);
        let log = cluster.failure(1);
        assert_says(&log, last_words);
        assert_says(&log, "Input/output error");
        cluster.restart([1]);
    }
    load.finish().check(&cluster.nodes());
}

#[test]
#[ignore = "it needs root and strace"]
fn a_disk_that_fills_in_the_middle_of_a_flush_is_no_crash() {
    let mut cluster = Cluster::start(1);
    cluster.node(1).create_volume("vol", 3);
    let (load, slabs) = (Load::start(cluster.nodes()), cluster.data_folder(1).join("store/slabs"));
    let sabotage =
        Sabotage::start(cluster.process(1).id(), "pwrite64", "ENOSPC", &files(&slabs, ""));
    wait_for_log(&mut cluster, 1, "the disk filled up while the store was writing");
    drop(sabotage);
    load.wait_for_more();
    load.finish().check(&cluster.nodes());
    assert!(cluster.process(1).is_running());
}

#[test]
#[ignore = "it needs root"]
fn a_node_whose_disk_hangs_loses_its_leaderships_and_catches_up_later() {
    let disk = Disk::new(1024);
    let mut cluster = Cluster::unstarted(3, &[]);
    cluster.put_on(3, &disk);
    cluster.restart(1..=3);
    let (node, keys) = (cluster.node(1), keys("key", 30));
    node.create_volume("vol", 3);
    let hung = cluster.address(3);
    let leads = || node.partitions("vol").iter().any(|partition| partition["LeaderAddr"] == hung);
    wait_until("it to lead", leads);

    let hang = disk.hang();
    write_all(&node, "vol", &keys, KIB);
    assert!(!leads());
    assert_holds(&cluster.node(2), "vol", &keys, KIB);
    // It answers and is ready, so only its log shows that it is no stand-in for another.
    let safe_to_stop = |words| command(&node.address, &format!("node safe-to-stop {words}"));
    let refusal = safe_to_stop("2");
    refusal.assert_fails(1, "3 partitions");
    assert!(!refusal.stderr.contains("node 3 is not ready"), "{refusal:?}");
    drop(hang);
    safe_to_stop("2 --wait").text();

    assert_holds(&cluster.node(3), "vol", &keys, KIB);
    wait_until("it to lead again", leads);
    assert_nothing_failed(&mut cluster);
}
