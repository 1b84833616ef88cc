//! Keeps the library's address book equal to the latest directory that this node has seen.
//!
//! A node that has moved cannot commit its new address until it has links again. So what a member
//! says of its own address is believed until the directory next changes it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use raftstore::{NodeId, RaftServer};
use tokio::sync::watch;
use tracing::error;

use super::{Contact, Directory, Greeting, Seat};
use crate::address::Address;

pub(crate) struct AddressBook {
    server: RaftServer,
    own: Contact,
    cluster_id: String,
    known: Mutex<Known>,
    /// Turns true if a directory leaves this node out.
    is_retired: watch::Sender<bool>,
    has_met_a_twin: AtomicBool,
}

#[derive(Default)]
struct Known {
    directory: Directory,
    /// What the library has been given.
    addresses: BTreeMap<NodeId, Address>,
}

impl AddressBook {
    pub(crate) fn new(server: RaftServer, address: Address, seat: &Seat) -> Self {
        let own = Contact { id: server.node_id(), address };
        let book = Self {
            server,
            own,
            cluster_id: seat.cluster_id(),
            known: Mutex::default(),
            is_retired: watch::Sender::new(false),
            has_met_a_twin: AtomicBool::new(false),
        };
        book.replace(&mut book.known.lock(), seat.directory.clone());
        book
    }

    pub(crate) fn own(&self) -> &Contact {
        &self.own
    }

    pub(crate) fn address_of(&self, node: NodeId) -> Option<Address> {
        self.known.lock().addresses.get(&node).cloned()
    }

    pub(crate) fn greeting(&self) -> Greeting {
        Greeting {
            from: self.own.clone(),
            cluster_id: self.cluster_id.clone(),
            directory: self.known.lock().directory.clone(),
        }
    }

    /// Takes a directory of this cluster, if it is later than the last.
    pub(crate) fn adopt(&self, directory: Directory) {
        let mut known = self.known.lock();
        if directory.roster > known.directory.roster {
            self.replace(&mut known, directory);
        }
    }

    /// Learns what it can from a greeting, unless that is from another cluster.
    pub(crate) fn hear(&self, Greeting { from, cluster_id, directory }: Greeting) {
        let ours = self.known.lock().directory.cluster;
        match ours.zip(directory.cluster) {
            _ if cluster_id != self.cluster_id => return,
            _ if self.server.lost_nodes().contains(&from.id) => return,
            Some((ours, theirs)) if ours != theirs => {
                if !self.has_met_a_twin.swap(true, Ordering::Relaxed) {
                    error!(
                        "{} is in another cluster of the same name and founders. If this node lost its disk and has founded \
                         a second one, stop it, empty its data folder, and start it with --join",
                        from.address
                    );
                }
                return;
            }
            Some(_) => self.adopt(directory),
            None => {}
        }
        let mut known = self.known.lock();
        if known.addresses.contains_key(&from.id) {
            self.enter(&mut known, from);
        }
    }

    /// Resolves once this node is known to have been removed or replaced.
    pub(crate) async fn retirement(&self) {
        self.is_retired.subscribe().wait_for(|is| *is).await.expect("`self` holds the sender");
    }

    fn replace(&self, known: &mut Known, directory: Directory) {
        for contact in &directory.contacts {
            if known.directory.address_of(contact.id) != Some(&contact.address) {
                self.enter(known, contact.clone());
            }
        }
        for (gone, _) in known.addresses.extract_if(.., |&id, _| directory.address_of(id).is_none())
        {
            self.server.remove_node(gone);
        }
        self.is_retired.send_replace(directory.address_of(self.own.id).is_none());
        known.directory = directory;
    }

    fn enter(&self, known: &mut Known, Contact { id, address }: Contact) {
        if known.addresses.get(&id) != Some(&address) {
            // The address is well formed, so this fails only for a lost node or a stopped server.
            _ = self.server.add_node(id, &address);
            known.addresses.insert(id, address);
        }
    }
}
