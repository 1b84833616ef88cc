//! Runs a cluster on ports and in folders of its own, as `master serve` nodes or under `master dev`.

use std::collections::BTreeMap;
use std::fs;
use std::net::{TcpListener, UdpSocket};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use itertools::Itertools;
use raftstore_api::cluster::ClusterStatus;
use raftstore_api::partitions::{MoveReplica, WhichReplica};
use tempfile::TempDir;

use super::{Client, Disk, PATIENCE, Ports, Process, votes, wait_for, wait_until};

/// Nodes are numbered from 1. Those past the founders join through the founders.
pub(crate) struct Cluster {
    // This field is first, so that the processes are gone before their folders and ports are given up.
    running: BTreeMap<u16, Process>,
    size: u16,
    flags: Vec<String>,
    /// The nodes are put in these zones in turn.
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

    /// Starts the founders with these flags, and returns once all are ready.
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

    /// Starts a cluster in which some nodes, given by their ids, keep their data on these disks.
    pub(crate) fn start_on<'a>(
        size: u16,
        disks: impl IntoIterator<Item = (u16, &'a Disk)>,
        flags: &[&str],
    ) -> Self {
        let mut cluster = Self::unstarted(size, flags);
        for (id, disk) in disks {
            std::os::unix::fs::symlink(disk.path(), cluster.data_folder(id)).unwrap();
        }
        cluster.restart(1..=size);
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

    /// Limits the open files of each node, from its next start.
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

    /// A volume, through a `raftstore-client` that is told of these nodes.
    pub(crate) fn client_of(
        &self,
        volume: &str,
        ids: impl IntoIterator<Item = u16>,
    ) -> raftstore_client::Volume {
        let nodes = ids.into_iter().map(|id| self.address(id).parse().unwrap());
        let options =
            raftstore_client::Options { retry_for: super::PATIENCE, ..Default::default() };
        raftstore_client::Client::new(nodes, options).unwrap().volume(volume.parse().unwrap())
    }

    /// A client of each founder.
    pub(crate) fn nodes(&self) -> Vec<Client> {
        (1..=self.size).map(|id| self.node(id)).collect()
    }

    pub(crate) fn running(&self) -> Vec<u16> {
        self.running.keys().copied().collect()
    }

    pub(crate) fn running_nodes(&self) -> Vec<Client> {
        self.running.keys().map(|&id| self.node(id)).collect()
    }

    /// Names a node's replica of a partition, for a request.
    pub(crate) fn replica(&self, partition: u64, node: u16) -> WhichReplica {
        WhichReplica { id: partition, addr: self.address(node).parse().unwrap() }
    }

    /// A request to move a partition's replica. With no `to`, the cluster chooses the node.
    pub(crate) fn replica_move(&self, partition: u64, from: u16, to: Option<u16>) -> MoveReplica {
        let address = |node| self.address(node).parse().unwrap();
        MoveReplica { id: partition, addr: address(from), to_addr: to.map(address) }
    }

    /// From its next start the node listens on the port of `other`. Its other flags stay.
    pub(crate) fn give_port_of(&mut self, id: u16, other: u16) {
        self.moved.insert(id, other);
    }

    /// Replaces the flags of each node, from its next start.
    pub(crate) fn set_flags(&mut self, flags: &[&str]) {
        self.flags = flags.iter().map(ToString::to_string).collect();
    }

    pub(crate) fn wipe(&self, id: u16) {
        fs::remove_dir_all(self.data_folder(id)).unwrap();
    }

    /// Empties a stopped node's store, and leaves its log.
    pub(crate) fn empty_store(&self, id: u16) {
        let store = self.data_folder(id).join("store");
        fs::remove_dir_all(&store).and_then(|()| fs::create_dir(&store)).unwrap();
    }

    pub(crate) fn data_folder(&self, id: u16) -> PathBuf {
        self.folder.path().join(id.to_string())
    }

    pub(crate) fn process(&mut self, id: u16) -> &mut Process {
        self.running.get_mut(&id).unwrap()
    }

    /// All that a running node has logged since its last start.
    pub(crate) fn log(&self, id: u16) -> String {
        self.running[&id].output()
    }

    #[track_caller]
    pub(crate) fn wait_for_log(&self, id: u16, words: &str) {
        wait_until(words, || self.log(id).contains(words));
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

    /// Starts a node that must exit 1, and returns all that it has said.
    pub(crate) fn refusal(&mut self, id: u16) -> String {
        self.spawn(id);
        self.failure(id)
    }

    /// Starts nodes that are down, and waits until they are ready.
    pub(crate) fn restart(&mut self, ids: impl IntoIterator<Item = u16> + Clone) {
        ids.clone().into_iter().for_each(|id| self.launch(id));
        ids.into_iter().for_each(|id| self.node(id).wait_until_ready());
    }

    /// Sends SIGKILL to all of these nodes, and then waits for them to end.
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
            let leader = self.any_node().partitions(volume).remove(0).leader_addr;
            self.running().into_iter().find(|&id| leader == self.address(id))
        })
    }

    pub(crate) fn metadata_leader(&self) -> u16 {
        let leader = |status: &ClusterStatus| {
            self.running().into_iter().find(|&id| status.leader == u64::from(id))
        };
        leader(&self.wait_for_status("a leader", |status| leader(status).is_some())).unwrap()
    }

    /// Polls the cluster's status until it passes `test`, and shows the last one if it never does.
    #[track_caller]
    pub(crate) fn wait_for_status(
        &self,
        what: &str,
        test: impl Fn(&ClusterStatus) -> bool,
    ) -> ClusterStatus {
        let (node, started) = (self.any_node(), Instant::now());
        loop {
            let status = node.status();
            if test(&status) {
                return status;
            }
            assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}: {status:#?}");
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    #[track_caller]
    pub(crate) fn wait_for_health(&self) -> ClusterStatus {
        self.wait_for_status("health", |status| status.healthy)
    }

    /// Waits until the cluster is healthy, and no partition is moving.
    #[track_caller]
    pub(crate) fn wait_for_rest(&self) {
        self.wait_for_status("health and no moves", |status| status.healthy && status.moving == 0);
    }

    /// Waits until the cluster is healthy, and can bear one failure.
    #[track_caller]
    pub(crate) fn wait_for_redundancy(&self) {
        self.wait_for_status("redundancy", |status| {
            status.healthy && status.failures_tolerated == 1
        });
    }

    /// Waits until the cluster has three nodes, and all vote in the metadata group.
    #[track_caller]
    pub(crate) fn wait_for_three_voters(&self) {
        self.wait_for_status("three voters", |status| votes(status) == [true; 3]);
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
