//! The five nodes: a process on each host, each with a disk that can lose power.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use itertools::Itertools;
use raftstore_api::volumes::{self, CreateVolume};
use tempfile::TempDir;

use crate::clients::VOLUMES;
use crate::harness::{Client, Disk, Process, new_volume};
use crate::network::{HOSTS, Host, Network, address};

const DISK_MEBIBYTES: u64 = 1024;
const PARTITIONS_PER_VOLUME: u32 = 6;
/// These flags give a run many snapshots, and some repairs.
const FLAGS: [&str; 4] = ["--compact-after", "16384", "--repair-after", "8s"];

pub(crate) struct Nodes {
    // This field is first, so that the processes are gone before their disks.
    running: BTreeMap<Host, Process>,
    frozen: Vec<Host>,
    unpowered: Vec<Host>,
    disks: BTreeMap<Host, Disk>,
    /// This folder holds the binary, so that a build during the run does not change the nodes.
    release: TempDir,
    logs: PathBuf,
    pub(crate) network: Network,
}

impl Nodes {
    /// Founds the cluster, and returns once its volumes are made.
    pub(crate) fn found(network: Network, logs: PathBuf) -> Self {
        let disks = HOSTS.map(|host| (host, Disk::new(DISK_MEBIBYTES))).into();
        let release = TempDir::new_in(&logs).unwrap();
        let built = env!("CARGO_BIN_EXE_master");
        fs::hard_link(built, release.path().join("master")).unwrap();
        let (running, frozen, unpowered) = Default::default();
        let mut nodes = Self { running, frozen, unpowered, disks, release, logs, network };
        nodes.recover();
        for host in HOSTS {
            Client::new(address(host)).wait_until_ready();
        }
        let client = Client::new(address(HOSTS[0]));
        for volume in VOLUMES {
            let engine = Some(volume.to_owned().try_into().unwrap());
            let dp_count = Some(PARTITIONS_PER_VOLUME);
            client.call(
                volumes::CREATE,
                CreateVolume { engine, dp_count, ..new_volume(volume, "me") },
            );
        }
        nodes
    }

    fn start(&self, host: Host) -> Process {
        let mut command = self.network.command_on(host);
        // Even a frozen node must not outlive the runner.
        command.args(["setpriv", "--pdeathsig", "KILL"]).arg(self.release.path().join("master"));
        let peers = HOSTS.iter().map(|&peer| format!("{peer}:{}", address(peer))).join(",");
        command.args([
            "serve",
            "--id",
            &host.to_string(),
            "--listen",
            &address(host),
            "--peers",
            &peers,
        ]);
        command.arg("--insecure").arg("--data-dir").arg(self.disks[&host].path().join("data"));
        Process::spawn(command, FLAGS)
    }

    pub(crate) fn is_up(&self, host: Host) -> bool {
        self.running.contains_key(&host) && !self.frozen.contains(&host)
    }

    /// No fault gives a node a reason to exit, or to lose a replica. This comes before each end of
    /// a process, since one whose disk has lost power does have a reason.
    pub(crate) fn assert_none_has_failed(&mut self) {
        for (&host, process) in &mut self.running {
            process.assert_nothing_failed(host.into());
        }
    }

    pub(crate) fn kill(&mut self, hosts: &[Host]) {
        self.assert_none_has_failed();
        self.end(hosts);
    }

    pub(crate) fn freeze(&mut self, hosts: &[Host]) {
        for host in hosts {
            if let Some(process) = self.running.get(host) {
                process.set_frozen(true);
                self.frozen.push(*host);
            }
        }
    }

    /// The disks go first, so that nothing is synced while the processes die.
    pub(crate) fn cut_power(&mut self, hosts: &[Host]) {
        self.assert_none_has_failed();
        for host in hosts {
            if !self.unpowered.contains(host) {
                self.disks[host].cut_power();
                self.unpowered.push(*host);
            }
        }
        self.end(hosts);
    }

    fn end(&mut self, hosts: &[Host]) {
        let mut doomed = hosts.iter().filter_map(|it| self.running.remove_entry(it)).collect_vec();
        doomed.iter_mut().for_each(|(_, process)| process.kill());
        for (host, process) in doomed {
            let path = self.logs.join(format!("node{host}.log"));
            let mut log = File::options().create(true).append(true).open(path).unwrap();
            writeln!(log, "{}--- killed", process.output()).unwrap();
        }
        self.frozen.retain(|host| !hosts.contains(host));
    }

    /// Ends every fault, and does not wait for the nodes to be ready.
    pub(crate) fn recover(&mut self) {
        self.assert_none_has_failed();
        self.network.mend();
        self.frozen.drain(..).for_each(|host| self.running[&host].set_frozen(false));
        self.unpowered.drain(..).for_each(|host| self.disks[&host].restore_power());
        for host in HOSTS {
            if !self.running.contains_key(&host) {
                self.running.insert(host, self.start(host));
            }
        }
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        self.end(&HOSTS);
    }
}
