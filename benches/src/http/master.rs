//! Creates a volume and loads it, on three `master` nodes with default settings or on the user's
//! cluster.

use std::fs;
use std::future::ready;
use std::path::Path;
use std::process::{self, Command};

use anyhow::{Context, Result, ensure};
use bench_harness::{KeyClient, KeyLoad, KeyReport, REPLICAS, Work};
use futures_util::stream::LocalBoxStream;
use futures_util::{StreamExt, TryStreamExt};
use raftstore::Bytes;
use raftstore_api::data::{Base64, BatchOperation, BatchRequest, Verb, WatchRequest};
use raftstore_api::volumes::{self, CreateVolume, OwnedVolume};
use raftstore_api::{Address, ErrorKind, VolumeName};
use raftstore_client::{Client, Error, Event, Stream, Volume, WriteOptions};

use super::servers::{Servers, ask, fetch, free_addresses, total};
use super::{HttpOptions, Service};
use crate::options::{Options, build};

const OWNER: &str = "bench";
const CAPACITY_GIB: u32 = 1 << 20;

pub(super) struct Master {
    addresses: Vec<Address>,
    token: Option<String>,
    volume: VolumeName,
    servers: Option<Servers>,
    is_idempotent: bool,
    puts_pairs: bool,
    http2: bool,
    is_routed: bool,
}

impl Master {
    pub(super) fn start(options: &Options, http: &HttpOptions, partitions: u64) -> Result<Self> {
        let token = http.token_file.as_deref().map(read_token).transpose()?;
        let (addresses, servers) = if http.addr.is_empty() {
            let program = http.master.clone().map_or_else(|| build("..", "master"), Ok)?;
            let addresses = free_addresses(REPLICAS)?;
            let servers = start_nodes(&program, &options.data_dir, &addresses)?;
            (addresses, Some(servers))
        } else {
            (http.addr.clone(), None)
        };
        let volume = create_volume(&addresses[0], token.as_deref(), partitions, &http.engine)?;
        Ok(Self {
            addresses,
            token,
            volume,
            servers,
            is_idempotent: http.idempotent,
            puts_pairs: http.pairs,
            http2: http.http2,
            is_routed: http.routed,
        })
    }
}

impl Service for Master {
    /// Runs the load. Unless they are routed, the clients are spread evenly over the nodes, whichever of them lead.
    fn load(&self, load: KeyLoad) -> Result<KeyReport> {
        let (token, http2) = (self.token.clone(), self.http2);
        let options = raftstore_client::Options { token, http2, ..Default::default() };
        let shared = Client::new(self.addresses.clone(), options.clone())?;
        let connect = |address: &Address| {
            let name = self.volume.clone();
            let volume = match (self.is_routed, http2) {
                (true, _) => shared.volume(name),
                (false, true) => shared.with_nodes([address.clone()]).volume(name).direct(),
                (false, false) => {
                    Client::new([address.clone()], options.clone())?.volume(name).direct()
                }
            };
            let second_keys =
                (self.puts_pairs && matches!(load.work, Work::Put)).then_some(load.keys);
            Ok(Keys {
                volume,
                last_read: Bytes::new(),
                is_idempotent: self.is_idempotent,
                second_keys,
            })
        };
        load.run(async { self.addresses.iter().cycle().take(load.clients).map(connect).collect() })
    }

    fn servers(&self) -> Option<&Servers> {
        self.servers.as_ref()
    }

    fn flushes(&self) -> Result<u64> {
        total(&self.addresses, "master_store_flushes_total", self.token.as_deref())
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        let auth_key = volumes::auth_key(&OWNER.parse().expect("it is a valid id"));
        let volume = OwnedVolume { name: self.volume.clone(), auth_key };
        let delete = async |client: Client| client.call(volumes::DELETE, &volume).await;
        if self.servers.is_none()
            && let Err(error) = ask(&self.addresses[0], self.token.as_deref(), delete)
        {
            eprintln!("the volume {} is left behind: {error:#}", self.volume);
        }
    }
}

/// One client of the load.
struct Keys {
    volume: Volume,
    last_read: Bytes,
    is_idempotent: bool,
    /// If a put is an atomic batch of two, how many keys the second is chosen among.
    second_keys: Option<u32>,
}

impl KeyClient for Keys {
    async fn put(&mut self, key: &str, value: &[u8]) -> Result<bool> {
        let idempotency_key = self.is_idempotent.then(|| format!("{:x}", fastrand::u128(..)));
        if let Some(keys) = self.second_keys {
            let put = |key| BatchOperation {
                op: Verb::Put,
                key: Some(key),
                value: Some(Base64(value.to_vec())),
                ..Default::default()
            };
            let ops = vec![put(key.to_owned()), put(format!("pair{:08}", fastrand::u32(..keys)))];
            let done =
                self.volume.batch(&BatchRequest { atomic: true, ops }, idempotency_key).await;
            return Ok(unless_busy(done)?.is_some());
        }
        let options = WriteOptions { idempotency_key, ..WriteOptions::default() };
        let put = self.volume.put(key, value.to_vec(), options);
        Ok(unless_busy(put.await)?.is_some())
    }

    async fn get(&mut self, key: &str) -> Result<Option<&[u8]>> {
        let Some(found) = unless_busy(self.volume.get(key).await)? else { return Ok(None) };
        self.last_read = found.with_context(|| format!("{key} is missing"))?.value;
        Ok(Some(&self.last_read))
    }

    async fn watch(&mut self) -> Result<LocalBoxStream<'static, Result<String>>> {
        let events = synced(&self.volume, "").await?.err_into();
        let key = |event| if let Event::Put { key, .. } = event { Some(key) } else { None };
        Ok(events.try_filter_map(move |event| ready(Ok(key(event)))).boxed_local())
    }
}

/// Watches a prefix, and returns once that has begun.
pub(super) async fn synced(volume: &Volume, prefix: &str) -> Result<Stream<Event>> {
    let mut events =
        volume.watch(WatchRequest { prefix: Some(prefix.to_owned()), ..WatchRequest::default() });
    ensure!(events.try_next().await? == Some(Event::Synced), "the watch has not begun");
    Ok(events)
}

/// Turns a transient failure into `None`: the node was too busy, had no leader, or did not answer.
fn unless_busy<T>(result: Result<T, Error>) -> Result<Option<T>> {
    match result {
        Err(Error::Unavailable(_) | Error::OutcomeUnknown(_)) => Ok(None),
        Err(error) if error.kind() == Some(ErrorKind::RateLimited) => Ok(None),
        result => Ok(Some(result?)),
    }
}

pub(super) fn start_nodes(program: &Path, folder: &Path, addresses: &[Address]) -> Result<Servers> {
    let peers: Vec<_> = addresses.iter().zip(1..).map(|(it, id)| format!("{id}:{it}")).collect();
    let mut servers = Servers::start(folder, addresses.len(), |node, folder| {
        let mut command = Command::new(program);
        command.args(["serve", "--stop-with-stdin", "--id", &(node + 1).to_string()]);
        command.args(["--listen", addresses[node].as_str(), "--peers", &peers.join(",")]);
        command.arg("--data-dir").arg(folder);
        command.env("RUST_LOG", std::env::var_os("RUST_LOG").unwrap_or("error".into()));
        command
    })?;
    for address in addresses {
        servers.wait_for("the nodes to be ready", || fetch(address, "/readyz", None).ok())?;
    }
    Ok(servers)
}

/// The request for a volume that never fills up.
pub(super) fn new_volume(partitions: u64) -> Result<CreateVolume> {
    let name = format!("bench-{}-{partitions}", process::id()).parse()?;
    Ok(CreateVolume {
        dp_count: Some(partitions.try_into()?),
        ..CreateVolume::new(name, OWNER.parse()?, CAPACITY_GIB)
    })
}

/// Creates such a volume with a fixed number of partitions, and returns its name.
pub(super) fn create_volume(
    node: &Address,
    token: Option<&str>,
    partitions: u64,
    engine: &str,
) -> Result<VolumeName> {
    let engine = Some(engine.to_owned().try_into()?);
    let create = CreateVolume { engine, split_bytes: Some(0), ..new_volume(partitions)? };
    ask(node, token, async |client| client.call(volumes::CREATE, &create).await)
        .context("cannot create a volume")?;
    Ok(create.name)
}

fn read_token(file: &Path) -> Result<String> {
    let text =
        fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(text.lines().next().unwrap_or_default().trim().to_owned())
}
