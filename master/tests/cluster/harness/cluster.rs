//! Clusters on ports and in folders of their own: of `master serve` nodes, or under `master dev`.

use std::collections::BTreeMap;
use std::net::{TcpListener, UdpSocket};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use itertools::Itertools;
use serde_json::Value;
use tempfile::TempDir;

use super::{Client, Disk, PATIENCE, Ports, Process, wait_for, wait_until};

/// Nodes are numbered from 1. Those past the founders join through the founders.
pub(crate) struct Cluster {
    // First, so that the processes are gone before their folders and ports are given up.
    running: BTreeMap<u16, Process>,
    size: u16,
    flags: Vec<String>,
    /// Nodes take these in turn.
    zones: &'static [&'static str],
    /// The nodes that listen on another's port.
    moved: BTreeMap<u16, u16>,
    open_files: Option<u32>,
    /// For some nodes, a program and its arguments, to which the node's command line is added.
    wrappers: BTreeMap<u16, Vec<String>>,
    pub(crate) ports: Ports,
    folder: TempDir,
}

impl Cluster {
    pub(crate) fn start(size: u16) -> Self {
        Self::start_with(size, &[])
    }

    /// Returns once every node is ready.
    pub(crate) fn start_with(size: u16, flags: &[&str]) -> Self {
        Self::start_in_zones(size, &["default"], flags)
    }

    pub(crate) fn start_in_zones(
        size: u16,
        zones: &'static [&'static str],
        flags: &[&str],
    ) -> Self {
        let mut cluster = Self { zones, ..Self::unstarted(size, flags) };
        cluster.restart(1..=size);
        cluster
    }

    /// A node on each disk.
    pub(crate) fn start_on(disks: &[Disk], flags: &[&str]) -> Self {
        let mut cluster = Self::unstarted(disks.len() as u16, flags);
        (1..).zip(disks).for_each(|(id, disk)| cluster.put_on(id, disk));
        cluster.restart(1..=cluster.size);
        cluster
    }

    pub(crate) fn unstarted(size: u16, flags: &[&str]) -> Self {
        Self {
            running: BTreeMap::new(),
            size,
            flags: flags.iter().map(ToString::to_string).collect(),
            zones: &["default"],
            moved: BTreeMap::new(),
            open_files: None,
            wrappers: BTreeMap::new(),
            ports: Ports::reserve(),
            folder: TempDir::new().unwrap(),
        }
    }

    /// Makes the disk the data folder of a node that has never started.
    pub(crate) fn put_on(&self, id: u16, disk: &Disk) {
        std::os::unix::fs::symlink(disk.path(), self.data_folder(id)).unwrap();
    }

    /// It holds for each node from its next start.
    pub(crate) fn limit_open_files(&mut self, limit: u32) {
        self.open_files = Some(limit);
    }

    /// From its next start the node is run by `wrapper`, which must become the node's process.
    pub(crate) fn run_under(&mut self, id: u16, wrapper: &[&str]) {
        self.wrappers.insert(id, wrapper.iter().map(ToString::to_string).collect());
    }

    pub(crate) fn address(&self, id: u16) -> String {
        self.ports.address(self.moved.get(&id).copied().unwrap_or(id))
    }

    pub(crate) fn node(&self, id: u16) -> Client {
        Client::new(self.address(id))
    }

    /// The founders.
    pub(crate) fn nodes(&self) -> Vec<Client> {
        (1..=self.size).map(|id| self.node(id)).collect()
    }

    pub(crate) fn running(&self) -> Vec<u16> {
        self.running.keys().copied().collect()
    }

    /// From its next start the node listens on the port of `other`. Its other flags stay.
    pub(crate) fn give_port_of(&mut self, id: u16, other: u16) {
        self.moved.insert(id, other);
    }

    /// For each node from its next start.
    pub(crate) fn set_flags(&mut self, flags: &[&str]) {
        self.flags = flags.iter().map(ToString::to_string).collect();
    }

    pub(crate) fn wipe(&self, id: u16) {
        std::fs::remove_dir_all(self.data_folder(id)).unwrap();
    }

    pub(crate) fn data_folder(&self, id: u16) -> PathBuf {
        self.folder.path().join(id.to_string())
    }

    pub(crate) fn process(&mut self, id: u16) -> &mut Process {
        self.running.get_mut(&id).unwrap()
    }

    /// Starts a node, and waits only until it answers.
    pub(crate) fn launch(&mut self, id: u16) {
        self.spawn(id);
        self.wait_for_answer(id);
    }

    pub(crate) fn launch_with(&mut self, id: u16, flags: &[&str]) {
        self.spawn_with(id, flags);
        self.wait_for_answer(id);
    }

    /// Starts a node, and does not wait.
    pub(crate) fn spawn(&mut self, id: u16) {
        if id > self.size {
            let founders = (1..=self.size).map(|id| self.ports.address(id)).join(",");
            return self.spawn_with(id, &["--join", &founders]);
        }
        let peers = (1..=self.size).map(|id| format!("{id}:{}", self.ports.address(id))).join(",");
        self.spawn_with(id, &["--peers", &peers]);
    }

    fn spawn_with(&mut self, id: u16, flags: &[&str]) {
        let (number, address, folder) = (id.to_string(), self.address(id), self.data_folder(id));
        let zone = self.zones[usize::from(id - 1) % self.zones.len()];
        let mut arguments =
            vec!["serve", "--stop-with-stdin", "--id", &number, "--listen", &address];
        arguments.extend(["--data-dir", folder.to_str().unwrap(), "--zone", zone]);
        arguments.extend(flags);
        arguments.extend(self.flags.iter().map(String::as_str));
        let process = match (self.wrappers.get(&id), self.open_files) {
            (Some(wrapper), _) => Process::start_under(wrapper, &arguments),
            (None, Some(limit)) => Process::start_with_file_limits(limit, limit, &arguments),
            (None, None) => Process::start(arguments),
        };
        assert!(self.running.insert(id, process).is_none());
    }

    fn wait_for_answer(&mut self, id: u16) {
        wait_until("the node to answer", || {
            assert!(self.process(id).is_running());
            self.node(id).try_send("GET", "/healthz", &[], &[]).is_some()
        });
    }

    /// Waits for a node to exit 1, and returns all that it has said.
    pub(crate) fn failure(&mut self, id: u16) -> String {
        let mut process = self.running.remove(&id).unwrap();
        assert_eq!(process.exit_code(), Some(1));
        process.output()
    }

    /// The same for a node that is started now.
    pub(crate) fn refusal(&mut self, id: u16) -> String {
        self.spawn(id);
        self.failure(id)
    }

    /// Starts nodes that are down, and waits until they are ready.
    pub(crate) fn restart(&mut self, ids: impl IntoIterator<Item = u16> + Clone) {
        ids.clone().into_iter().for_each(|id| self.launch(id));
        ids.into_iter()
            .for_each(|id| wait_until("the node to be ready", || self.node(id).is_ready()));
    }

    /// Sends SIGKILL to all of them, and then waits.
    pub(crate) fn kill(&mut self, ids: impl IntoIterator<Item = u16>) {
        let mut doomed = ids.into_iter().map(|id| self.running.remove(&id).unwrap()).collect_vec();
        doomed.iter_mut().for_each(Process::kill);
    }

    /// Stops a node with SIGTERM, which must succeed.
    pub(crate) fn stop(&mut self, id: u16) {
        assert_eq!(self.running.remove(&id).unwrap().terminate(), Some(0));
    }

    fn any_node(&self) -> Client {
        self.node(*self.running.keys().next().unwrap())
    }

    /// The node that leads a volume's first partition.
    pub(crate) fn leader_of(&self, volume: &str) -> u16 {
        wait_for("a leader", || {
            let leader = self.any_node().partitions(volume)[0]["LeaderAddr"].take();
            self.running().into_iter().find(|&id| leader == self.address(id))
        })
    }

    pub(crate) fn metadata_leader(&self) -> u16 {
        let leader = |status: &Value| self.running().into_iter().find(|&id| status["Leader"] == id);
        leader(&self.wait_for_status("a leader", |status| leader(status).is_some())).unwrap()
    }

    /// Polls `/admin/clusterStatus`, and shows the last one if it never passes.
    #[track_caller]
    pub(crate) fn wait_for_status(&self, what: &str, test: impl Fn(&Value) -> bool) -> Value {
        let (node, started) = (self.any_node(), Instant::now());
        loop {
            let status = node.admin("/admin/clusterStatus");
            if test(&status) {
                return status;
            }
            assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}: {status:#}");
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

/// A `master dev` of three nodes.
pub(crate) struct Dev {
    pub(crate) process: Process,
    pub(crate) ports: Ports,
    pub(crate) folder: TempDir,
}

impl Dev {
    pub(crate) fn start() -> Self {
        let (ports, folder) = (Ports::reserve(), TempDir::new().unwrap());
        Self { process: Self::run(&ports, &folder), ports, folder }
    }

    pub(crate) fn start_again(&mut self) {
        self.process = Self::run(&self.ports, &self.folder);
    }

    fn run(ports: &Ports, folder: &TempDir) -> Process {
        let port = ports.of(1).to_string();
        let mut process =
            Process::start(["dev", "--port", &port, "--data-dir", folder.path().to_str().unwrap()]);
        wait_until("dev to be ready", || {
            assert!(process.is_running());
            process.output().contains("The cluster is ready")
        });
        process
    }

    pub(crate) fn node(&self, id: u16) -> Client {
        Client::new(self.ports.address(id))
    }

    pub(crate) fn has_freed_its_ports(&self) -> bool {
        (1..=3)
            .map(|id| self.ports.address(id))
            .all(|address| TcpListener::bind(&address).is_ok() && UdpSocket::bind(&address).is_ok())
    }
}

impl Drop for Dev {
    /// The nodes are not our children, so their folder is kept until they are seen to be going.
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        if self.process.is_running() {
            assert_eq!(self.process.terminate(), Some(0));
        }
        wait_until("dev's nodes to stop", || self.has_freed_its_ports());
    }
}
