//! A server's settings: their defaults, their checks, and each worker's share of the budgets.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use consensus::NodeId;

use crate::api::StartError;
use crate::identity::MAX_LISTINGS;
use crate::transport::{Trust, check_address};

/// The most workers that a node may have. The transport sets the limit, because each worker has its own
/// streams on every link.
const MAX_WORKERS: usize = crate::transport::MAX_WORKERS as usize;
const MIB: u64 = 1 << 20;

/// The settings of one node, for [`RaftServer::start`](crate::RaftServer::start). Only the id, the
/// address and the folder have no default.
#[derive(Clone)]
pub struct Config {
    pub(crate) node: NodeId,
    pub(crate) address: SocketAddr,
    pub(crate) folder: PathBuf,
    pub(crate) cluster_name: String,
    pub(crate) trust: Trust,
    pub(crate) insecure: bool,
    /// The addresses to join by, or `None` if the address book is neither stored nor shared.
    pub(crate) seeds: Option<Vec<String>>,
    pub(crate) advertised: Option<String>,
    pub(crate) heartbeat: Duration,
    pub(crate) election_timeout: Duration,
    pub(crate) request_timeout: Duration,
    pub(crate) session_timeout: Duration,
    pub(crate) workers: usize,
    pub(crate) request_bytes: u64,
    pub(crate) log_bytes: u64,
    pub(crate) journal_bytes: u64,
    pub(crate) snapshot_after_bytes: u64,
    pub(crate) retained_log_bytes: u64,
    pub(crate) snapshot_bytes_per_second: u64,
    pub(crate) digest_bytes_per_second: u64,
    pub(crate) leave_free: fn() -> u64,
    /// Lets tests put the log on a disk that they can break.
    pub(crate) file_system: Option<Arc<dyn wal::FileSystem>>,
}

impl Config {
    /// Returns the default settings for a node that listens on the UDP `address` and keeps its data in
    /// `folder`.
    ///
    /// Port 0 takes any free port. On any address but loopback, a node also needs a
    /// [`secret`](Self::secret) or a [`certificate`](Self::certificate). The server changes the
    /// folder's permissions so that other users cannot read it.
    pub fn new(
        node: impl Into<NodeId>,
        address: impl Into<SocketAddr>,
        folder: impl Into<PathBuf>,
    ) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            node: node.into(),
            address: address.into(),
            folder: folder.into(),
            cluster_name: "raftstore".to_owned(),
            trust: Trust::default(),
            insecure: false,
            seeds: None,
            advertised: None,
            heartbeat: Duration::from_millis(100),
            election_timeout: Duration::from_secs(1),
            request_timeout: Duration::from_secs(10),
            session_timeout: Duration::from_secs(30),
            workers: (cores / 3).clamp(1, MAX_WORKERS),
            request_bytes: 256 * MIB,
            log_bytes: 1024 * MIB,
            journal_bytes: wal::Options::DEFAULT_JOURNAL_BYTES,
            snapshot_after_bytes: 16 * MIB,
            retained_log_bytes: 4 * MIB,
            snapshot_bytes_per_second: 128 * MIB,
            digest_bytes_per_second: 64 * MIB,
            leave_free: || 0,
            file_system: None,
        }
    }

    /// Names the cluster, in 1 to 255 bytes. The folder records the name, and nodes of another
    /// cluster are refused. The default is `raftstore`.
    pub fn cluster_name(mut self, name: impl Into<String>) -> Self {
        self.cluster_name = name.into();
        self
    }

    /// Makes the node join its cluster through any of these addresses, each `host:port`. The node then
    /// stores its address book and shares it, so that all nodes learn of each other with no call of
    /// [`add_node`](crate::RaftServer::add_node).
    ///
    /// Every node of the cluster needs this setting. The list may be empty, as for the first node, and
    /// may include the node itself. The node joins in the background, and keeps trying a seed that is down.
    pub fn seeds(mut self, addresses: impl IntoIterator<Item = impl ToString>) -> Self {
        self.seeds.get_or_insert_default().extend(addresses.into_iter().map(|it| it.to_string()));
        self
    }

    /// Sets the `host:port` that a node with [`seeds`](Self::seeds) tells the others. The default is the
    /// address that it listens on, which is of no use if that is `0.0.0.0` or `[::]`.
    pub fn advertise(mut self, address: impl ToString) -> Self {
        self.advertised = Some(address.to_string());
        self
    }

    /// Adds a secret that the cluster's nodes share, and derive their TLS certificates from. Use at
    /// least 16 random bytes, not a password. With several secrets, the node proves itself with the
    /// first, and accepts a peer that has any of them.
    pub fn secret(mut self, secret: impl Into<Vec<u8>>) -> Self {
        self.trust.secrets.push(secret.into());
        self
    }

    /// Accepts peers whose certificates come from this certificate authority, or from any of several,
    /// given in PEM. If the authority also issues certificates to others, add a
    /// [`cluster_key`](Self::cluster_key).
    pub fn authority(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.trust.authorities.push(pem.into());
        self
    }

    /// Sets the certificate chain that this node shows its peers, in place of one derived from a
    /// secret. Both the chain and its private key are in PEM.
    ///
    /// The certificate must come from an [`authority`](Self::authority), and allow use by both a server
    /// and a client. The names in it are not checked. A self-signed certificate is its own authority.
    pub fn certificate(mut self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.trust.certificate = Some((chain.into(), key.into()));
        self
    }

    /// Adds a key that a peer must hold as well as a certificate from an
    /// [`authority`](Self::authority), so that others who have such a certificate cannot pose as peers.
    ///
    /// Use at least 16 random bytes. With several keys, the node proves itself with the first, and
    /// accepts a peer that has any of them. No key is ever sent.
    pub fn cluster_key(mut self, key: impl Into<Vec<u8>>) -> Self {
        self.trust.cluster_keys.push(key.into());
        self
    }

    /// Allows a node that is not on loopback to run without a secret or a certificate. Anyone who can
    /// reach the node can then pose as one of its peers.
    pub fn insecure(mut self) -> Self {
        self.insecure = true;
        self
    }

    /// Sets how often the node tells each peer that it is alive. The range is 4 ms to a minute, and the
    /// default is 100 ms.
    pub fn heartbeat(mut self, interval: Duration) -> Self {
        self.heartbeat = interval;
        self
    }

    /// Sets how long a leader may be silent before it is replaced. The range is four heartbeats to an
    /// hour, and the default is 1 s.
    ///
    /// A replica whose disk or state machine is stuck for four election timeouts gives up its
    /// leadership.
    pub fn election_timeout(mut self, timeout: Duration) -> Self {
        self.election_timeout = timeout;
        self
    }

    /// Sets how long a request may wait for a leader, or for room on the way to the leader's log. A
    /// request that times out has not been applied. The default is 10 s.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.request_timeout = timeout;
        self
    }

    /// Sets how long a [session](crate::Session) of this node outlives its last contact with its
    /// partition. The range is four heartbeats or 4 s, whichever is less, to a day, and the default is 30 s.
    pub fn session_timeout(mut self, timeout: Duration) -> Self {
        self.session_timeout = timeout;
        self
    }

    /// Sets the number of *workers*, the threads that run Raft. Each partition belongs to one of them.
    /// The range is 1 to 16, and the default is one for every three cores.
    pub fn workers(mut self, workers: usize) -> Self {
        self.workers = workers;
        self
    }

    /// Sets how many bytes of requests may be unanswered on this node before new ones are refused as
    /// [`Overloaded`](crate::Error::Overloaded). The workers share the bytes evenly, and one partition
    /// may use a quarter of its worker's share. The default is 256 MiB.
    pub fn request_bytes(mut self, bytes: u64) -> Self {
        self.request_bytes = bytes;
        self
    }

    /// Sets how much log one partition gathers before its state machine is snapshotted or flushed, and
    /// the log is compacted. The default is 16 MiB.
    ///
    /// If the last snapshot was large, the next waits until the log has grown by twice that snapshot's
    /// size. A snapshot of up to 16 KiB is also taken sooner, whenever that costs less than storing the
    /// log.
    pub fn snapshot_after_bytes(mut self, bytes: u64) -> Self {
        self.snapshot_after_bytes = bytes;
        self
    }

    /// Sets how much log all partitions may gather together. Past this limit, the partitions with the
    /// most log are compacted early, however little each holds. The default is 1 GiB.
    pub fn log_bytes(mut self, bytes: u64) -> Self {
        self.log_bytes = bytes;
        self
    }

    /// Sets the size of the *journal*, which holds the latest entries of all partitions. Under sustained writes
    /// the node holds as much in memory. With a smaller journal, more entries are copied to their partitions' own
    /// files before they can be compacted. The range is 1 MiB to 8 GiB, and the default is 256 MiB.
    pub fn journal_bytes(mut self, bytes: u64) -> Self {
        self.journal_bytes = bytes;
        self
    }

    /// Makes the log treat the disk as full rather than leave less than `bytes()` free. The log calls
    /// the function before it allocates each file, so a state machine can claim the room that it is
    /// about to use.
    pub fn leave_free(mut self, bytes: fn() -> u64) -> Self {
        self.leave_free = bytes;
        self
    }

    /// Sets how much log a leader keeps, beyond what its snapshot replaces, for a follower that is
    /// away. A follower that returns in time then needs no snapshot. The default is 4 MiB.
    pub fn retained_log_bytes(mut self, bytes: u64) -> Self {
        self.retained_log_bytes = bytes;
        self
    }

    /// Sets how fast this node sends snapshots, to all peers together. The default is 128 MiB/s.
    pub fn snapshot_bytes_per_second(mut self, rate: u64) -> Self {
        self.snapshot_bytes_per_second = rate;
        self
    }

    /// Sets how fast this node reads its replicas to [verify](crate::Partition::verify) them, one at a
    /// time. The default is 64 MiB/s, and less than 64 KiB/s counts as that.
    pub fn digest_bytes_per_second(mut self, rate: u64) -> Self {
        self.digest_bytes_per_second = rate;
        self
    }

    /// Returns an error for settings that cannot work. [`RaftServer::start`](crate::RaftServer::start)
    /// runs the same check before it touches anything.
    pub fn check(&self) -> Result<(), StartError> {
        self.check_exposure(&self.trust)?;
        self.check_seeds().map_err(StartError::Config)?;
        let problem = if let Err(error) = self.trust.check() {
            error.to_string()
        } else if !(Duration::from_millis(4)..=Duration::from_secs(60)).contains(&self.heartbeat) {
            format!("the heartbeat is {:?}, and must be from 4 ms to a minute", self.heartbeat)
        } else if !(self.heartbeat * 4..=Duration::from_secs(3600)).contains(&self.election_timeout)
        {
            format!(
                "the election timeout is {:?}, and must be from four heartbeats of {:?} to an hour",
                self.election_timeout, self.heartbeat
            )
        } else if !(1..=MAX_WORKERS).contains(&self.workers) {
            format!("there are {} workers, and there must be from 1 to {MAX_WORKERS}", self.workers)
        } else if !(self.heartbeat.min(Duration::from_secs(1)) * 4..=Duration::from_secs(86_400))
            .contains(&self.session_timeout)
        {
            format!(
                "the session timeout is {:?}, and must be from four heartbeats or 4 s to a day",
                self.session_timeout
            )
        } else if !(MIB..=wal::Options::MAX_JOURNAL_BYTES).contains(&self.journal_bytes) {
            format!("journal_bytes is {}, and must be from 1 MiB to 8 GiB", self.journal_bytes)
        } else if self.request_bytes == 0 {
            "request_bytes is 0, so every request would be refused".to_owned()
        } else {
            return Ok(());
        };
        Err(StartError::Config(problem))
    }

    fn check_seeds(&self) -> Result<(), String> {
        for address in self.seeds.iter().flatten().chain(&self.advertised) {
            check_address(address).map_err(|error| error.to_string())?;
        }
        match (&self.seeds, &self.advertised) {
            (None, Some(_)) => {
                Err("an address is advertised only to seeds: add `seeds`".to_owned())
            }
            (Some(_), None) if self.address.ip().is_unspecified() => {
                Err(format!("other nodes cannot dial {}: add `advertise`", self.address))
            }
            (Some(seeds), _) if seeds.len() > MAX_LISTINGS => {
                Err(format!("there are {} seeds, and the limit is {MAX_LISTINGS}", seeds.len()))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a `trust` that would leave this node open to anyone who can reach it.
    pub(crate) fn check_exposure(&self, trust: &Trust) -> Result<(), StartError> {
        if self.address.ip().is_loopback() || self.insecure || !trust.is_public() {
            return Ok(());
        }
        Err(StartError::Config(format!(
            "{} is not a loopback address, so the node needs a secret or a certificate",
            self.address
        )))
    }

    /// Raft's timeouts, with one worker's share of its budgets. The send window is split at most four
    /// ways.
    pub(crate) fn consensus(&self) -> consensus::Settings {
        let defaults = consensus::Settings::default();
        consensus::Settings {
            heartbeat: self.heartbeat,
            election_timeout: self.election_timeout,
            window_bytes: defaults.window_bytes / self.workers.min(4),
            lane_bytes: defaults.lane_bytes / self.workers,
            forward_bytes: defaults.forward_bytes / self.workers,
            cache_bytes: defaults.cache_bytes / self.workers,
            ..defaults
        }
    }

    /// One worker's share of the budgets for logs.
    pub(crate) fn log_settings(&self) -> consensus::host::LogSettings {
        consensus::host::LogSettings {
            snapshot_after_bytes: self.snapshot_after_bytes,
            total_bytes: self.log_bytes / self.workers as u64,
            retained_bytes: self.retained_log_bytes,
            catch_up_bytes: 256 * MIB,
            inline_bytes: crate::snapshot::INLINE_BYTES as u64,
        }
    }
}

/// The output leaves out the secrets and keys.
impl fmt::Debug for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Config")
            .field("node", &self.node)
            .field("address", &self.address)
            .field("folder", &self.folder)
            .field("cluster_name", &self.cluster_name)
            .finish_non_exhaustive()
    }
}
