//! Joining by seeds: spreads the shared address [`Book`] by *greetings*.
//!
//! A greeting is a short connection in which two nodes swap their books. A node greets each of its seeds
//! once. It greets every node in its book too, and again when that node's listing changes, or when it has
//! changed a listing itself. A greeting that fails is repeated. So a joiner learns of all nodes from any
//! one, and all of them learn of it. A cluster in which nothing changes sends no greetings.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use consensus::NodeId;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::connect::{resolve, within};
use super::handshake::{self, HandshakeError};
use super::{Shared, check_address};
use crate::identity::{Book, Listing};

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);

/// How a node joins its cluster.
pub(crate) struct Seeds {
    pub(crate) addresses: Vec<String>,
    /// The address that this node lists for itself, if that is not the one of its socket.
    pub(crate) advertised: Option<String>,
    pub(crate) stored: Book,
}

#[derive(Default)]
struct State {
    book: Book,
    /// How many times this node has changed a listing itself.
    edits: u64,
    /// The seeds that have not been greeted yet.
    silent_seeds: BTreeSet<String>,
    /// The nodes that have a task which greets them.
    greeted: BTreeSet<NodeId>,
}

/// The shared address book of a node with seeds.
pub(super) struct SharedBook {
    own_address: String,
    state: watch::Sender<State>,
}

impl SharedBook {
    pub(super) fn new(own_address: String) -> Self {
        Self { own_address, state: watch::Sender::default() }
    }

    pub(super) fn book(&self) -> Book {
        self.state.borrow().book.clone()
    }

    /// Enters the stored nodes in the transport's own book, and starts to greet them and the seeds.
    pub(super) fn start(&self, shared: &Arc<Shared>, Seeds { addresses, stored, .. }: Seeds) {
        self.merge(shared, &stored);
        self.state.send_modify(|state| state.silent_seeds.extend(addresses.clone()));
        for seed in addresses {
            let greeter = Arc::clone(shared);
            shared.spawn(async move {
                greet_until_done(&greeter, &seed).await;
                book_of(&greeter).state.send_modify(|state| _ = state.silent_seeds.remove(&seed));
            });
        }
    }

    pub(super) fn silent_seed(&self) -> Option<String> {
        self.state.borrow().silent_seeds.first().cloned()
    }

    /// Lists a node at this address, or as removed, and tells all nodes.
    pub(super) fn set(&self, shared: &Arc<Shared>, node: NodeId, address: Option<&str>) {
        self.change(shared, |state| state.edits += u64::from(state.book.set(node, address)));
    }

    pub(super) fn merge(&self, shared: &Arc<Shared>, theirs: &Book) {
        self.change(shared, |state| _ = state.book.merge(theirs));
    }

    /// Changes the book. What has changed is then entered in the transport's own book, and stored.
    fn change(&self, shared: &Arc<Shared>, change: impl FnOnce(&mut State)) {
        let has_changed = self.state.send_if_modified(|state| {
            let (before, here) = (state.book.clone(), shared.identity.node());
            change(state);
            state.edits += u64::from(state.book.set(here, Some(&self.own_address)));
            let news = state.book.listings().filter(|(node, it)| before.listing(*node) != Some(it));
            for (node, Listing { address, .. }) in news {
                shared.set_address(node, address.clone().filter(|it| check_address(it).is_ok()));
                if node != here && state.greeted.insert(node) {
                    shared.spawn(keep_greeting(Arc::clone(shared), node));
                }
            }
            state.book != before
        });
        if has_changed {
            shared.inbound.book_changed();
            shared.tasks.spawn_on(store(Arc::clone(shared)), &shared.runtime);
        }
    }
}

fn book_of(shared: &Shared) -> &SharedBook {
    shared.book.as_ref().expect("only a node with seeds greets")
}

async fn store(shared: Arc<Shared>) {
    let store = move || shared.identity.store_book(|| book_of(&shared).book());
    if let Ok(Err(error)) = spawn_blocking(store).await {
        tracing::warn!("cannot store the address book: {error}");
    }
}

/// Greets a node whenever its listing has changed, or this node has changed any.
async fn keep_greeting(shared: Arc<Shared>, node: NodeId) {
    let mut states = book_of(&shared).state.subscribe();
    let occasion = |state: &State| (state.book.listing(node).cloned(), state.edits);
    loop {
        let seen = occasion(&states.borrow());
        let greet = async {
            let address = seen.0.as_ref().and_then(|listing| listing.address.as_ref());
            if let Some(address) = address.filter(|_| !shared.identity.has_lost(node)) {
                greet_until_done(&shared, address).await;
            }
            std::future::pending::<()>().await
        };
        tokio::select! {
            () = greet => {}
            _ = async { states.wait_for(|state| occasion(state) != seen).await.is_ok() } => {}
        }
    }
}

async fn greet_until_done(shared: &Arc<Shared>, address: &str) {
    let (mut backoff, mut last_failure) = (FIRST_BACKOFF, String::new());
    while let Err(error) = greet(shared, address, shared.redial_interval + backoff).await {
        if std::mem::replace(&mut last_failure, error.to_string()) != last_failure {
            tracing::warn!(address, "cannot swap address books with this node yet: {error}");
        }
        sleep(backoff).await;
        backoff = (backoff * 2).min(LONGEST_BACKOFF);
    }
}

/// Greets the first of a name's addresses that answers within `patience`.
async fn greet(shared: &Arc<Shared>, name: &str, patience: Duration) -> Result<(), HandshakeError> {
    for address in resolve(name, shared.quic.local_addr()).await? {
        if let Ok(connection) = timeout(patience, shared.quic.connect(address)?).await {
            let (connection, book) = (connection?, book_of(shared));
            return within(shared.handshake_timeout, handshake::greet(shared, book, &connection))
                .await;
        }
    }
    Err(HandshakeError::TimedOut)
}
