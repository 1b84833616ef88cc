//! The bridge between the transport and the workers. It runs the node's heartbeats, tells the workers
//! when links begin and end, and sorts arriving frames by worker.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use consensus::{HeartbeatEvent, Instant, LinkId, NodeHeartbeats, NodeId};
use parking_lot::Mutex;

use super::input::{Arrival, Control, IncomingFile, Input};
use super::mailbox::Mailboxes;
use super::series::ROLLBACKS;
use crate::api::{Availability, Error, Event, PeerStatus, Publisher, Refusal, Room};
use crate::format::archive::{self, FormatError};
use crate::format::call::Offer;
use crate::format::frame::{self, Received};
use crate::format::shard::ShardFrame;
use crate::snapshot::{Content, Store};
use crate::transport::transfer::IncomingSnapshot;
use crate::transport::{Channel, Inbound, Link, Permit};

struct State {
    heartbeats: NodeHeartbeats,
    links: BTreeMap<NodeId, Link>,
    /// The linked peers whose last heartbeat said that they are short of room.
    full: BTreeSet<NodeId>,
    /// Why the last attempt to link with each node was refused. An entry goes when a link comes up.
    refusals: BTreeMap<NodeId, Refusal>,
}

/// This node's view of its peers. The transport calls it through [`Inbound`], and the tick loop through
/// [`tick`](Self::tick).
pub(crate) struct Peers {
    pub(crate) mailboxes: Arc<Mailboxes>,
    pub(crate) events: Publisher,
    snapshots: Arc<Store>,
    /// The zero of the node's monotonic clock.
    started: std::time::Instant,
    /// This lock is taken for heartbeats and link changes, and never for log traffic.
    state: Mutex<State>,
}

impl Peers {
    pub(crate) fn new(
        settings: consensus::Settings,
        mailboxes: Arc<Mailboxes>,
        snapshots: Arc<Store>,
    ) -> Self {
        let state = State {
            heartbeats: NodeHeartbeats::new(settings),
            links: BTreeMap::new(),
            full: BTreeSet::new(),
            refusals: BTreeMap::new(),
        };
        Self {
            mailboxes,
            events: Publisher::new(),
            snapshots,
            started: std::time::Instant::now(),
            state: Mutex::new(state),
        }
    }

    /// The node's monotonic clock.
    pub(crate) fn now(&self) -> Instant {
        Instant::START + self.started.elapsed()
    }

    /// Sends the heartbeats that are due, ends the links that have failed, and publishes changes in the
    /// peers' availability.
    pub(crate) fn tick(&self, room: Room) {
        let mut state = self.state.lock();
        for (node, event) in state.heartbeats.tick(self.now(), |peer| self.mailboxes.digest(peer)) {
            match (event, state.links.get(&node)) {
                (HeartbeatEvent::Send(heartbeat), Some(link)) => link.send(
                    Channel::Urgent,
                    frame::encode_heartbeat(heartbeat, room != Room::Plenty),
                ),
                (HeartbeatEvent::EndLink(fault), Some(link)) => link.end(&fault.to_string()),
                (HeartbeatEvent::Available(is), _) => {
                    self.events.publish(Event::Peer { node, availability: Availability::of(is) })
                }
                (_, None) => {}
            }
        }
    }

    /// Records whether `peer` is short of room, and tells the workers if that has changed.
    fn set_full(&self, state: &mut State, peer: NodeId, is_full: bool) {
        let is_news = if is_full { state.full.insert(peer) } else { state.full.remove(&peer) };
        if is_news {
            self.mailboxes.tell_all(|| Control::FullPeers(state.full.clone()));
        }
    }

    pub(crate) fn end_all_links(&self, reason: &str) {
        self.state.lock().links.values().for_each(|link| link.end(reason));
    }

    pub(crate) fn links(&self) -> BTreeMap<NodeId, Link> {
        self.state.lock().links.clone()
    }

    pub(crate) fn link(&self, peer: NodeId) -> Option<Link> {
        self.state.lock().links.get(&peer).cloned()
    }

    /// The peers that knew this node with another disk, and refuse it.
    pub(crate) fn knowing_another_disk(&self) -> Vec<NodeId> {
        let state = self.state.lock();
        let refusals = state.refusals.iter();
        refusals.filter(|(_, it)| **it == Refusal::ThisNodeHasAnotherDisk).map(|it| *it.0).collect()
    }

    pub(crate) fn is_available(&self, node: NodeId) -> bool {
        self.state.lock().heartbeats.is_available(node)
    }

    pub(crate) fn status(&self, node: NodeId, address: String) -> PeerStatus {
        let state = self.state.lock();
        PeerStatus {
            node,
            address,
            availability: Availability::of(state.heartbeats.is_available(node)),
            silent_for: state.heartbeats.last_heard(node).map(|heard| self.now() - heard),
            round_trip: state.links.get(&node).map(Link::rtt),
            refusal: state.refusals.get(&node).cloned(),
        }
    }
}

impl Inbound for Peers {
    fn link_up(&self, link: Link) {
        let mut state = self.state.lock();
        state.heartbeats.link_up(link.peer(), link.id(), self.now());
        state.refusals.remove(&link.peer());
        state.links.insert(link.peer(), link.clone());
        self.mailboxes.tell_all(|| Control::LinkUp(link.clone()));
    }

    fn link_down(&self, peer: NodeId, _: LinkId) {
        let mut state = self.state.lock();
        state.links.remove(&peer);
        self.set_full(&mut state, peer, false);
        let heard = state.heartbeats.link_down(peer);
        self.mailboxes.tell_all(|| Control::LinkDown(peer, heard));
    }

    fn frame(
        &self,
        peer: NodeId,
        link: LinkId,
        frame: Bytes,
        permit: Permit,
    ) -> Result<(), FormatError> {
        let arrival = Arrival { peer, link, _permit: Arc::new(permit) };
        match frame::decode(frame)? {
            Received::Heartbeat { heartbeat, is_full } => {
                let mut state = self.state.lock();
                state.heartbeats.receive(peer, link, heartbeat, self.now());
                if state.links.get(&peer).is_some_and(|current| current.id() == link) {
                    self.set_full(&mut state, peer, is_full);
                }
            }
            Received::Messages(messages) => {
                let messages = Arc::new(messages);
                for mailbox in self.mailboxes.of_any(&messages.groups) {
                    mailbox.send(Input::Messages(arrival.clone(), Arc::clone(&messages)));
                }
            }
            Received::Shard(message) => {
                let mailbox = self.mailboxes.get(message.to);
                let unknown = || {
                    FormatError::malformed::<ShardFrame>("it is for a worker that this node lacks")
                };
                mailbox.ok_or_else(unknown)?.send(Input::Shard(arrival, message));
            }
            Received::Calls(calls) => {
                for (mailbox, calls) in self.mailboxes.split(calls) {
                    mailbox.send(Input::Calls(arrival.clone(), calls));
                }
            }
        }
        Ok(())
    }

    fn snapshot(&self, link: Link, incoming: IncomingSnapshot) {
        let (mailboxes, store) = (Arc::clone(&self.mailboxes), Arc::clone(&self.snapshots));
        tokio::spawn(async move {
            if let Err(error) = receive_snapshot(&link, incoming, &mailboxes, &store).await {
                tracing::warn!(peer = %link.peer(), "a snapshot did not arrive: {error}");
            }
        });
    }

    fn refused(&self, node: NodeId, refusal: Refusal) {
        // A refused handshake can claim any node id, so without a bound the map could grow for ever.
        const MAX_REFUSALS: usize = 4096;
        let mut state = self.state.lock();
        if state.refusals.len() < MAX_REFUSALS {
            state.refusals.insert(node, refusal.clone());
        }
        if refusal == Refusal::PeerWasRolledBack {
            metrics::counter!(ROLLBACKS).increment(1);
            self.events.publish(Event::RolledBack { node });
        }
        self.events.publish(Event::Refused { node, refusal });
    }

    fn book_changed(&self) {
        self.mailboxes.tell_all(|| Control::AddressBook);
    }

    fn rolled_back(&self, witness: NodeId) {
        self.mailboxes.fail_node(Error::RolledBack(witness));
    }
}

/// Receives a snapshot into a new file, and hands it to the worker that owns its partition.
async fn receive_snapshot(
    link: &Link,
    mut incoming: IncomingSnapshot,
    mailboxes: &Mailboxes,
    store: &Arc<Store>,
) -> io::Result<()> {
    let offer: Offer = archive::decode(&incoming.header().await?).map_err(io::Error::other)?;
    let (header, meta) = offer.open().map_err(io::Error::other)?;
    if store.room.get() == Room::Exhausted {
        return Err(io::ErrorKind::StorageFull.into());
    }
    let mut file = store.new_file(header.group);
    incoming.receive(file.path()).await?;
    let content =
        tokio::task::spawn_blocking(move || file.measure().map(|()| Content::File(Arc::new(file))))
            .await??;
    let (peer, link) = (link.peer(), link.id());
    let file = IncomingFile { peer, link, header, meta, content };
    mailboxes.of(header.group).tell(Control::Snapshot(Box::new(file)));
    // Confirm only after the snapshot is in the worker's mailbox. The leader's next probe then queues
    // behind it, and finds the snapshot installed.
    incoming.confirm();
    Ok(())
}
