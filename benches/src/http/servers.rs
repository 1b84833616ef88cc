//! The server processes of a run. They listen on loopback, and keep their data in a temporary
//! folder.

use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use procfs::process::{Process, Stat};
use procfs::{ProcResult, WithCurrentSystemInfo};
use raftstore_api::{Address, Effect};
use raftstore_client::{Client, Options};
use tempfile::TempDir;
use walkdir::WalkDir;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Servers {
    children: Vec<Child>,
    folder: TempDir,
}

impl Servers {
    /// Starts the processes. `command` builds each from the node's number, from 0, and its data folder.
    pub(super) fn start(
        parent: &Path,
        count: usize,
        command: impl Fn(usize, &Path) -> Command,
    ) -> Result<Self> {
        let folder = TempDir::with_prefix_in("bench-data-", parent)?;
        let mut servers = Self { children: Vec::new(), folder };
        for node in 0..count {
            let mut command = command(node, &servers.folder.path().join(node.to_string()));
            let child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn();
            let program = command.get_program().display();
            servers.children.push(child.with_context(|| format!("cannot start {program}"))?);
        }
        Ok(servers)
    }

    /// Polls until `probe` finds what it is looking for.
    pub(super) fn wait_for<T>(&mut self, what: &str, probe: impl Fn() -> Option<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            if let Some(found) = probe() {
                return Ok(found);
            }
            for child in &mut self.children {
                ensure!(child.try_wait()?.is_none(), "a node has exited: RUST_LOG=info shows why");
            }
            ensure!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    pub(super) fn cpu_time(&self) -> Result<Duration> {
        let ticks: u64 = self.stats()?.iter().map(|stat| stat.utime + stat.stime).sum();
        Ok(Duration::from_secs_f64(ticks as f64 / procfs::ticks_per_second() as f64))
    }

    pub(super) fn largest_resident_bytes(&self) -> Result<u64> {
        Ok(self.stats()?.iter().map(|stat| stat.rss_bytes().get()).max().unwrap_or_default())
    }

    /// The most memory that any one process has had resident.
    pub(super) fn peak_resident_bytes(&self) -> Result<u64> {
        let peak = |process: Process| Ok(process.status()?.vmhwm.unwrap_or_default() << 10);
        Ok(self.read(peak)?.into_iter().max().unwrap_or_default())
    }

    /// How many bytes the processes have sent to the disk.
    pub(super) fn written_bytes(&self) -> Result<u64> {
        Ok(self.read(|process| process.io().map(|io| io.write_bytes))?.iter().sum())
    }

    /// The size of the files in the processes' folders.
    pub(super) fn disk_bytes(&self) -> u64 {
        // A file may be deleted while the folder is read.
        let files = WalkDir::new(&self.folder).into_iter().flatten();
        files.filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum()
    }

    fn read<T>(&self, read: impl Fn(Process) -> ProcResult<T>) -> Result<Vec<T>> {
        self.children.iter().map(|child| Ok(read(Process::new(child.id().try_into()?)?)?)).collect()
    }

    fn stats(&self) -> Result<Vec<Stat>> {
        self.read(|process| process.stat())
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        for child in &mut self.children {
            // `kill` and `wait` fail only if the process has gone already.
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// Loopback addresses that were free a moment ago.
pub(super) fn free_addresses(count: usize) -> Result<Vec<Address>> {
    let listeners = (0..count).map(|_| TcpListener::bind("127.0.0.1:0"));
    let listeners: Vec<_> = listeners.collect::<Result<_, _>>()?;
    listeners.iter().map(|listener| Ok(listener.local_addr()?.to_string().parse()?)).collect()
}

/// Makes a call that is not measured, with a client and a runtime of its own.
pub(super) fn ask<T>(
    address: &Address,
    token: Option<&str>,
    call: impl AsyncFnOnce(Client) -> Result<T, raftstore_client::Error>,
) -> Result<T> {
    let client = Client::new(
        [address.clone()],
        Options { token: token.map(str::to_owned), ..Options::default() },
    )?;
    Ok(tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(call(client))?)
}

/// Gets the text at `path`, and fails unless the status is a success.
pub(super) fn fetch(address: &Address, path: &str, token: Option<&str>) -> Result<String> {
    let request = http::Request::get(path).body(Default::default())?;
    let reply = ask(address, token, async |client| client.send(Effect::Read, &request).await)?;
    Ok(String::from_utf8(reply.into_body().into())?)
}

/// Adds up a Prometheus counter over these nodes. A node may not show a counter until it first
/// counts, so a missing one is 0.
pub(super) fn total(addresses: &[Address], series: &str, token: Option<&str>) -> Result<u64> {
    let count = |address: &Address| {
        let metrics = fetch(address, "/metrics", token)?;
        let value = metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        Ok(value.map_or(Ok(0.0), str::parse::<f64>)? as u64)
    };
    addresses.iter().map(count).sum()
}
