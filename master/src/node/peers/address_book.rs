//! Keeps the library's address book equal to the latest directory that this node has seen.
//!
//! Directories come from the local metadata and from other nodes' greetings. A node that has moved
//! cannot commit its new address until it has links again. So the address that a member gives in its
//! own greeting is believed until a directory next changes that member's address.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use itertools::Itertools;
use parking_lot::Mutex;
use raftstore::{NodeId, RaftServer};
use raftstore_api::Address;
use tokio::sync::watch;
use tracing::error;

use super::member_list::Conclusion;
use super::{Contact, Greeting, MemberList, NodeIdentity};
use crate::node::{Forked, Retired};
use crate::state::metadata::{NodeList, number_of};

/// The latest member list and the members' addresses. It also notices when this node must leave its
/// cluster, which [`ending`](Self::ending) reports.
pub(crate) struct AddressBook {
    server: RaftServer,
    own: Contact,
    cluster_id: String,
    known: Mutex<Known>,
    /// Whether the latest directory leaves this node out.
    is_retired: watch::Sender<bool>,
    /// Set if this node turns out to serve a second copy of its cluster.
    fork: watch::Sender<Option<Forked>>,
    /// Whether a node of a second copy of the cluster has been logged, which is done only once.
    has_met_a_stranger: AtomicBool,
}

/// The part of the address book that changes, under one lock.
#[derive(Default)]
struct Known {
    list: MemberList,
    /// The addresses that the library has been given. They differ from the list's where a member has
    /// greeted from another address.
    addresses: BTreeMap<NodeId, Address>,
}

impl AddressBook {
    pub(crate) fn new(server: RaftServer, address: Address, identity: &NodeIdentity) -> Self {
        let own = Contact { id: server.node_id(), address };
        let book = Self {
            server,
            own,
            cluster_id: identity.cluster_id(),
            known: Mutex::default(),
            is_retired: watch::Sender::new(false),
            fork: watch::Sender::new(None),
            has_met_a_stranger: AtomicBool::new(false),
        };
        let list = MemberList { directory: identity.directory.clone(), ended: NodeList::default() };
        book.replace(&mut book.known.lock(), list);
        book
    }

    pub(crate) fn address_of(&self, node: NodeId) -> Option<Address> {
        self.known.lock().addresses.get(&node).cloned()
    }

    pub(crate) fn greeting(&self) -> Greeting {
        Greeting {
            from: self.own.clone(),
            cluster_id: self.cluster_id.clone(),
            list: self.known.lock().list.clone(),
            lost: NodeList(self.server.lost_nodes()),
        }
    }

    /// Takes a member list of this cluster, if it supersedes the one that is known.
    pub(crate) fn adopt(&self, list: MemberList) {
        let mut known = self.known.lock();
        if list.directory.cluster.is_some() && list.supersedes(&known.list, self.own.id) {
            self.replace(&mut known, list);
        }
    }

    /// Learns the sender's address and member list from a greeting, or finds that the cluster has
    /// forked. A greeting from another cluster, or from a node that a recovery has given up, is
    /// ignored.
    pub(crate) fn hear(&self, Greeting { from, cluster_id, list, lost }: Greeting) {
        let given_up = self.server.lost_nodes();
        if cluster_id != self.cluster_id || given_up.contains(&from.id) {
            return;
        }
        let lost = [&given_up[..], &lost].concat();
        let conclusion = self.known.lock().list.compare(self.own.id, &list, from.id, &lost);
        let (address, own) = (&from.address, number_of(self.own.id));
        let reason = match conclusion {
            Conclusion::Agreement => return self.believe(from, list),
            Conclusion::Stranger => {
                if !self.has_met_a_stranger.swap(true, Ordering::Relaxed) {
                    error!(
                        "{address} serves a second copy of this cluster, so this node ignores it: its own log says what to do"
                    );
                }
                return;
            }
            Conclusion::FoundedAgain => format!(
                "this node started on an empty folder and founded a second cluster, but {address} is in the first one, \
                 which counts node {own} as a member. Empty this data folder, start the node with --join {address}, \
                 and run `master node replace {own}`"
            ),
            Conclusion::RecoveredAlone(missed) => format!(
                "this node was recovered without knowing of nodes {}, which hold a later state of the cluster. Stop \
                 those, and run `master recover` on them again with node {own} among --lost",
                missed.into_iter().map(number_of).join(", ")
            ),
        };
        self.fork.send_replace(Some(Forked(reason)));
    }

    /// Takes in a greeting that agrees with this node's list. The sender's address is taken only if the
    /// sender is a member, and its list only once this node knows its own cluster's random id.
    fn believe(&self, from: Contact, list: MemberList) {
        if self.known.lock().list.directory.cluster.is_some() {
            self.adopt(list);
        }
        let mut known = self.known.lock();
        if known.addresses.contains_key(&from.id) {
            self.enter(&mut known, from);
        }
    }

    /// Resolves, with the reason, once this node must leave its cluster.
    pub(crate) async fn ending(&self) -> anyhow::Error {
        let (mut is_retired, mut fork) = (self.is_retired.subscribe(), self.fork.subscribe());
        tokio::select! {
            _ = is_retired.wait_for(|is| *is) => Retired.into(),
            Ok(fork) = fork.wait_for(Option::is_some) => fork.clone().expect("it was waited for").into(),
        }
    }

    /// Makes `list` the known list, and tells the library of each member that has come, moved or gone.
    fn replace(&self, known: &mut Known, list: MemberList) {
        let directory = &list.directory;
        for contact in &directory.contacts {
            if known.list.directory.address_of(contact.id) != Some(&contact.address) {
                self.enter(known, contact.clone());
            }
        }
        for (gone, _) in known.addresses.extract_if(.., |&id, _| directory.address_of(id).is_none())
        {
            self.server.remove_node(gone);
        }
        self.is_retired.send_replace(directory.address_of(self.own.id).is_none());
        known.list = list;
    }

    /// Gives the library one node's address, unless it has that address already.
    fn enter(&self, known: &mut Known, Contact { id, address }: Contact) {
        if known.addresses.get(&id) != Some(&address) {
            // The address is well formed, so this fails only for a lost node or a stopped server.
            _ = self.server.add_node(id, &address);
            known.addresses.insert(id, address);
        }
    }
}
