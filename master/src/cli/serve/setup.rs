//! Checks a node's flags, binds its port, and derives the configuration of each layer from the flags.
//!
//! The checks come before the data folder is touched, so a start that they refuse changes nothing.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use raftstore::{Config, NodeId};
use raftstore_api::{Address, NodeNumber};
use rustix::fs::Mode;
use rustix::process::umask;
use tokio::net::{TcpListener, lookup_host};
use tracing::warn;

use super::key_files::KeyFiles;
use super::keys::Keys;
use super::socket;
use crate::base::disk_space::Claim;
use crate::cli::arguments::ServeOptions;
use crate::http::{Access, HostPolicy, HttpPolicy};
use crate::node::Settings;
use crate::node::folder::{DataFolder, Refills};
use crate::node::peers::{Contact, Directory, NodeIdentity};
use crate::state::metadata::first_incarnation;

const MAX_CLUSTER_NAME_BYTES: usize = 64;
/// Half of the library's default, since the journal is held in memory beside the store's cache.
const JOURNAL_BYTES: u64 = 128 << 20;

/// A node's checked flags, with its credentials and the address that it is bound to.
pub(super) struct Setup {
    pub(super) options: ServeOptions,
    pub(super) number: NodeNumber,
    /// `--listen`, as another node would dial it.
    pub(super) listener: Address,
    bound: SocketAddr,
    pub(super) keys: Keys,
}

impl Setup {
    /// Checks the flags, reads the credentials and starts to follow their files, and binds the TCP port.
    pub(super) async fn prepare(options: ServeOptions) -> Result<(Self, TcpListener)> {
        let (number, listen) = (NodeNumber::try_from(options.id)?, options.listen.clone());
        ensure!(
            (1..=MAX_CLUSTER_NAME_BYTES).contains(&options.cluster_name.len()),
            "--cluster-name must have 1 to {MAX_CLUSTER_NAME_BYTES} bytes"
        );
        ensure!(
            options.peers.as_ref().is_none_or(|peers| peers.address_of(number).is_some()),
            "--peers does not list this node, whose --id is {number}"
        );
        let key_files = KeyFiles::read(&options)?;
        let keys = key_files.keys();
        let mut addresses = lookup_host(&listen)
            .await
            .with_context(|| format!("--listen {listen:?} is not a usable host:port"))?;
        let address =
            addresses.next().ok_or_else(|| anyhow!("--listen {listen:?} has no address"))?;
        ensure!(
            address.ip().is_loopback() || options.insecure || keys.authenticate_everyone(),
            "{address} is not a loopback address, so anyone who can reach it could read and change everything: \
             pass --secret-file and --token-file, with --peer-cert in place of the first if you like, or --insecure on a network that you trust"
        );
        if !address.ip().is_loopback() && keys.has_token() && keys.https.is_none() {
            warn!("tokens and data cross the network in the clear: add --tls-cert and --tls-key");
        }
        let tcp =
            socket::listen(address).with_context(|| format!("cannot listen on TCP {address}"))?;
        let bound = tcp.local_addr()?;
        // This only tests that the UDP port is free. The library binds it for good, but not until
        // the node has an identity.
        UdpSocket::bind(bound).with_context(|| format!("cannot listen on UDP {bound}"))?;
        let listener = socket::address_of_listener(&listen, bound)
            .context("--listen gives no address for other nodes")?;

        let setup = Self { options, number, listener, bound, keys };
        setup.config(first_incarnation(number)).check().map_err(|error| anyhow!("{error}"))?;
        tokio::spawn(key_files.follow());
        // Every file and folder that the node makes from here on is closed to other users.
        umask(Mode::RWXG | Mode::RWXO);
        Ok((setup, tcp))
    }

    /// Builds the library's configuration.
    pub(super) fn config(&self, id: NodeId) -> Config {
        let options = &self.options;
        let config = Config::new(id, self.bound, DataFolder::log_folder(&options.data_dir))
            .heartbeat(options.heartbeat)
            .election_timeout(options.election_timeout)
            .journal_bytes(JOURNAL_BYTES)
            .leave_free(Claim::total_bytes)
            .snapshot_after_bytes(options.compact_after.as_u64())
            .retained_log_bytes(options.compact_after.as_u64() / 4);
        let config = self.keys.peer.borrow().add_to(config);
        if options.insecure { config.insecure() } else { config }
    }

    /// Builds the settings that the layers below work from, the advertised address among them.
    pub(super) fn settings(&self, folder: &DataFolder) -> Settings {
        let options = &self.options;
        let founders = options.peers.iter().flat_map(|peers| peers.nodes());
        let listed = founders.clone().map(|(number, _)| first_incarnation(*number));
        if let (Some(identity), Some(_)) = (folder.identity(), &options.peers)
            && !listed.eq(identity.founders.iter().copied().sorted())
        {
            warn!(
                "--peers lists other nodes than the founders, and adds or removes none: the data \
                 folder belongs to the cluster {:?}. Nodes are added with --join",
                identity.cluster_id()
            );
        }
        let others =
            founders.filter(|(number, _)| *number != self.number).map(|(_, address)| address);
        // The node keeps its first address, which may have come from `--peers`, only while `--listen` is
        // unchanged. A node that listens somewhere new has moved, whatever `--peers` still says.
        let as_before = match folder.identity() {
            Some(_) => folder.first_address(&self.listener),
            None => options.peers.as_ref().and_then(|peers| peers.address_of(self.number)),
        };
        Settings {
            address: options.advertise.as_ref().or(as_before).unwrap_or(&self.listener).clone(),
            zone: options.zone.clone(),
            seeds: others.chain(&options.join).cloned().collect(),
            data_folder: options.data_dir.clone(),
            store_folder: folder.store_folder().to_owned(),
            ticket: folder.ticket(),
            refills: Refills::default(),
            cache_bytes: options.cache_bytes.as_u64() as usize,
            election_timeout: options.election_timeout,
            repair_after: options.repair_after,
            verify_every: options.verify_every,
        }
    }

    /// Returns the identity that the node takes if it founds a cluster. With `--join` it never
    /// founds one.
    pub(super) fn founder_identity(&self, own: &Address) -> Option<NodeIdentity> {
        let alone = [(self.number, own.clone())];
        let founders = self.options.peers.as_ref().map_or(&alone[..], |peers| peers.nodes());
        let contact = |(number, address): &(NodeNumber, Address)| Contact {
            id: first_incarnation(*number),
            address: address.clone(),
        };
        self.options.join.is_empty().then(|| NodeIdentity {
            id: first_incarnation(self.number),
            cluster_name: self.options.cluster_name.clone(),
            founders: founders.iter().map(|(number, _)| first_incarnation(*number)).collect(),
            directory: Directory {
                contacts: founders.iter().map(contact).collect(),
                ..Directory::default()
            },
        })
    }

    pub(super) fn http_policy(&self, own: &Address) -> HttpPolicy {
        let names = [&self.options.listen, own.as_str()];
        HttpPolicy {
            signer: self.keys.signer.clone(),
            max_requests: self.options.max_requests as usize,
            hosts: HostPolicy::new(self.bound, names, self.keys.has_token()),
            access: Access {
                tokens: self.keys.tokens.subscribe(),
                public_reads: self.options.public_reads,
            },
        }
    }
}
