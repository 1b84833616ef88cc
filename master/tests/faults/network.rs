//! A network namespace for each node, joined by a bridge in one more, where the clients are.
//!
//! None has a name or a link to the machine's own network. Each is held by a process that ends with
//! this one, so the kernel removes them however a run ends.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};

use itertools::Itertools;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::Value;

/// A node's number.
pub(crate) type Host = u8;

pub(crate) const HOSTS: [Host; 5] = [1, 2, 3, 4, 5];

fn ip(host: Host) -> String {
    format!("192.0.2.{host}")
}

pub(crate) fn address(host: Host) -> String {
    format!("{}:17010", ip(host))
}

/// Packets from one node that another does not get. Clients always reach every node.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut {
    pub(crate) from: Host,
    pub(crate) to: Host,
}

pub(crate) struct Network {
    hosts: [Namespace; HOSTS.len()],
    _hub: Namespace,
}

impl Network {
    /// Makes the network, and moves the calling thread, and any that it starts later, into the hub.
    pub(crate) fn enter() -> Self {
        let (hub, hosts) = (Namespace::new(), HOSTS.map(|_| Namespace::new()));
        hub.run("ip link add name hub up type bridge");
        hub.run(&format!("ip address add {}/24 dev hub", ip(254)));
        for (host, namespace) in HOSTS.into_iter().zip(&hosts) {
            let holder = namespace.holder.id();
            hub.run(&format!(
                "ip link add name port{host} type veth peer name eth0 netns {holder}"
            ));
            hub.run(&format!("ip link set port{host} master hub up"));
            namespace.run(&format!("ip address add {}/24 dev eth0", ip(host)));
            namespace.run("ip link set eth0 up");
            namespace.run("ip link set lo up");
            namespace.run(
                "nft add table faults ; add counter faults dropped ; \
                 add chain faults input { type filter hook input priority 0 ; }",
            );
        }
        let file = File::open(hub.path()).unwrap();
        move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        Self { hosts, _hub: hub }
    }

    fn namespace(&self, host: Host) -> &Namespace {
        &self.hosts[usize::from(host - 1)]
    }

    /// Returns a command that runs its arguments on a host.
    pub(crate) fn command_on(&self, host: Host) -> Command {
        self.namespace(host).command()
    }

    /// Drops this share of the packets, at random, until `mend`.
    pub(crate) fn drop_packets(&self, cuts: &[Cut], percent: u8) {
        for (to, cuts) in cuts.iter().into_group_map_by(|cut| cut.to) {
            let senders = cuts.iter().map(|cut| ip(cut.from)).join(",");
            self.namespace(to).run(&format!(
                "nft add rule faults input ip saddr {{ {senders} }} \
                 numgen random mod 100 le {} counter name dropped drop",
                percent - 1
            ));
        }
    }

    pub(crate) fn mend(&self) {
        for namespace in &self.hosts {
            namespace.run("nft flush chain faults input");
        }
    }

    pub(crate) fn dropped_packets(&self) -> u64 {
        let count = |namespace: &Namespace| {
            let listing = namespace.run("nft --json list counter faults dropped");
            let listing: Value = serde_json::from_slice(&listing).unwrap();
            listing["nftables"][1]["counter"]["packets"].as_u64().unwrap()
        };
        self.hosts.iter().map(count).sum()
    }
}

struct Namespace {
    holder: Child,
}

impl Namespace {
    fn new() -> Self {
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "sh", "-c", "echo; exec cat"]);
        let mut holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        // Until the holder prints its line, it may still be in the machine's own namespace.
        let spoke = holder.stdout.as_mut().unwrap().read_exact(&mut [0]);
        let namespace = Self { holder };
        spoke.expect("making a network namespace needs root");
        namespace
    }

    fn path(&self) -> String {
        format!("/proc/{}/ns/net", self.holder.id())
    }

    fn command(&self) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.arg(format!("--net={}", self.path()));
        nsenter
    }

    /// Runs a command in the namespace, and returns its output. `words` are split at spaces.
    fn run(&self, words: &str) -> Vec<u8> {
        let output = self.command().args(words.split_whitespace()).output().unwrap();
        assert!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        self.holder.kill().unwrap();
        self.holder.wait().unwrap();
    }
}
