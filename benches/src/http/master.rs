//! A volume to load: on three `master` nodes with their default settings, or on the user's cluster.

use std::fs;
use std::path::Path;
use std::process::{self, Command};

use anyhow::{Context, Result, ensure};
use bench_harness::{KeyLoad, KeyReport, REPLICAS};
use futures_util::future::try_join_all;
use serde_json::Value;

use super::client::HttpClient;
use super::servers::{Servers, fetch, free_addresses, total};
use super::{HttpOptions, Service};
use crate::options::{Options, build};

/// The volume's owner, and its MD5, which deleting the volume takes.
const OWNER: (&str, &str) = ("bench", "1d28d258250876fb7dde22a17436ef9c");
const CAPACITY_GIB: u32 = 1 << 20;

pub(super) struct Master {
    addresses: Vec<String>,
    bearer: Option<String>,
    volume: String,
    servers: Option<Servers>,
}

impl Master {
    pub(super) fn start(options: &Options, http: &HttpOptions, partitions: u64) -> Result<Self> {
        let bearer = http.token_file.as_deref().map(read_bearer).transpose()?;
        let (addresses, servers) = if http.addr.is_empty() {
            let program = http.master.clone().map_or_else(|| build("..", "master"), Ok)?;
            let addresses = free_addresses(REPLICAS)?;
            let servers = start_nodes(&program, &options.data_dir, &addresses)?;
            (addresses, Some(servers))
        } else {
            (http.addr.clone(), None)
        };
        let (volume, (owner, _)) = (format!("bench-{}-{partitions}", process::id()), OWNER);
        let create = format!(
            "/admin/createVol?name={volume}&owner={owner}&capacity={CAPACITY_GIB}&dpCount={partitions}&engine={}",
            http.engine
        );
        administer(&addresses[0], &create, bearer.as_deref()).context("cannot create a volume")?;
        Ok(Self { addresses, bearer, volume, servers })
    }
}

impl Service for Master {
    /// The clients take the nodes in turn, and know nothing of who leads.
    fn load(&self, load: KeyLoad) -> Result<KeyReport> {
        let connect = |address| HttpClient::connect(address, &self.volume, self.bearer.as_deref());
        let addresses = self.addresses.iter().map(String::as_str).cycle().take(load.clients);
        load.run(try_join_all(addresses.map(connect)))
    }

    fn servers(&self) -> Option<&Servers> {
        self.servers.as_ref()
    }

    fn flushes(&self) -> Result<u64> {
        total(&self.addresses, "master_store_flushes_total", self.bearer.as_deref())
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        let delete = format!("/vol/delete?name={}&authKey={}", self.volume, OWNER.1);
        if self.servers.is_none()
            && let Err(error) = administer(&self.addresses[0], &delete, self.bearer.as_deref())
        {
            eprintln!("the volume {} is left behind: {error:#}", self.volume);
        }
    }
}

fn start_nodes(program: &Path, folder: &Path, addresses: &[String]) -> Result<Servers> {
    let peers: Vec<_> = addresses.iter().zip(1..).map(|(it, id)| format!("{id}:{it}")).collect();
    let mut servers = Servers::start(folder, |node, folder| {
        let mut command = Command::new(program);
        command.args(["serve", "--stop-with-stdin", "--id", &(node + 1).to_string()]);
        command.args(["--listen", &addresses[node], "--peers", &peers.join(",")]);
        command.arg("--data-dir").arg(folder);
        command.env("RUST_LOG", std::env::var_os("RUST_LOG").unwrap_or("error".into()));
        command
    })?;
    for address in addresses {
        servers.wait_for("the nodes to be ready", || fetch(address, "/readyz", None).ok())?;
    }
    Ok(servers)
}

fn administer(address: &str, path: &str, bearer: Option<&str>) -> Result<()> {
    let envelope: Value = serde_json::from_str(&fetch(address, path, bearer)?)?;
    ensure!(envelope["code"] == 0, "{}", envelope["msg"]);
    Ok(())
}

fn read_bearer(file: &Path) -> Result<String> {
    let text =
        fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(format!("Bearer {}", text.lines().next().unwrap_or_default().trim()))
}
