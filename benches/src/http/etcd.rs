//! Runs three etcd nodes with their default settings, fsync included. The gRPC client that loads
//! them is in benches/peers.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use bench_harness::{KeyLoad, KeyReport, REPLICAS};

use super::servers::{Servers, fetch, free_addresses, total};
use super::{HttpOptions, Service};
use crate::options::{Options, build};
use raftstore_api::Address;

/// The storage quota is raised, since etcd keeps every revision and by default refuses writes at 2 GiB.
const QUOTA_BYTES: u64 = 8 << 30;

pub(super) struct Etcd {
    client: PathBuf,
    addresses: Vec<Address>,
    /// Where each of the clients' connections goes.
    connections: Vec<String>,
    servers: Servers,
}

impl Etcd {
    pub(super) fn start(program: &Path, options: &Options, http: &HttpOptions) -> Result<Self> {
        let client = build("peers", "etcd-client")?;
        let addresses = free_addresses(2 * REPLICAS)?;
        let (for_clients, for_peers) = addresses.split_at(REPLICAS);
        let members = for_peers.iter().enumerate().map(|(node, it)| format!("{node}=http://{it}"));
        let members = members.collect::<Vec<_>>().join(",");
        let mut servers = Servers::start(&options.data_dir, REPLICAS, |node, folder| {
            let mut command = Command::new(program);
            command.arg("--data-dir").arg(folder).args([
                format!("--name={node}"),
                format!("--listen-client-urls=http://{}", for_clients[node]),
                format!("--advertise-client-urls=http://{}", for_clients[node]),
                format!("--listen-peer-urls=http://{}", for_peers[node]),
                format!("--initial-advertise-peer-urls=http://{}", for_peers[node]),
                format!("--initial-cluster={members}"),
                format!("--quota-backend-bytes={QUOTA_BYTES}"),
            ]);
            if std::env::var_os("RUST_LOG").is_none() {
                command.args(["--logger=zap", "--log-level=error"]).stderr(Stdio::null());
            }
            command
        })?;
        for address in for_clients {
            servers.wait_for("etcd to be healthy", || fetch(address, "/health", None).ok())?;
        }
        let leads = |address: &&Address| {
            fetch(address, "/metrics", None)
                .is_ok_and(|it| it.contains("\netcd_server_is_leader 1"))
        };
        let leader = servers.wait_for("etcd's leader", || for_clients.iter().find(leads))?;
        let others = for_clients.iter().filter(|&address| http.etcd_spread && address != leader);
        let targets = others.chain([leader]).cycle().take(http.etcd_connections);
        Ok(Self {
            client,
            addresses: for_clients.to_vec(),
            connections: targets.map(Address::to_string).collect(),
            servers,
        })
    }
}

impl Service for Etcd {
    fn load(&self, load: KeyLoad) -> Result<KeyReport> {
        let mut command = Command::new(&self.client);
        command.arg(serde_json::to_string(&load)?).args(&self.connections);
        let output = command.stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "etcd's client has failed");
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    fn servers(&self) -> Option<&Servers> {
        Some(&self.servers)
    }

    fn flushes(&self) -> Result<u64> {
        total(&self.addresses, "etcd_disk_backend_commit_duration_seconds_count", None)
    }
}
