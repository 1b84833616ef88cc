//! A test harness that runs real transports on loopback. It records their `Inbound` calls, which a test
//! awaits one by one.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use consensus::{LinkId, NodeId};
use tempfile::TempDir;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::transfer::IncomingSnapshot;
use super::{Inbound, Link, Permit, Settings, Transport, bind};
use crate::api::Refusal;
use crate::format::archive::FormatError;
use crate::identity::{Identity, Stamps};

/// The one frame that a test node rejects.
pub(super) const MALFORMED: &[u8] = b"malformed";

/// One recorded call of [`Inbound`].
#[derive(Debug)]
enum Event {
    Up(Link),
    Down(LinkId),
    Frame(Bytes, Permit),
    Snapshot(IncomingSnapshot),
    Refused(NodeId, Refusal),
}

/// An [`Inbound`] that queues each call for the test.
struct Recorder(UnboundedSender<Event>);

impl Recorder {
    fn record(&self, event: Event) {
        // The test may be over.
        let _ = self.0.send(event);
    }
}

impl Inbound for Recorder {
    fn link_up(&self, link: Link) {
        self.record(Event::Up(link));
    }

    fn link_down(&self, _: NodeId, link: LinkId) {
        self.record(Event::Down(link));
    }

    fn frame(&self, _: NodeId, _: LinkId, frame: Bytes, permit: Permit) -> Result<(), FormatError> {
        if frame == MALFORMED {
            return Err(FormatError::Malformed {
                format: "test frame",
                reason: "it says so".to_owned(),
            });
        }
        self.record(Event::Frame(frame, permit));
        Ok(())
    }

    fn snapshot(&self, _: Link, incoming: IncomingSnapshot) {
        self.record(Event::Snapshot(incoming));
    }

    fn refused(&self, peer: NodeId, refusal: Refusal) {
        self.record(Event::Refused(peer, refusal));
    }

    fn rolled_back(&self, witness: NodeId) {
        panic!("no test here copies a folder, but node {witness} has caught one");
    }
}

/// A transport with its own data folder. Each async method expects one kind of event next, and panics
/// on any other.
pub(crate) struct Node {
    pub(super) transport: Transport,
    pub(super) identity: Arc<Identity>,
    stamps: Arc<Stamps>,
    events: UnboundedReceiver<Event>,
    folder: Arc<TempDir>,
}

macro_rules! expect_event {
    ($node:expr, $pattern:pat => $value:expr) => {
        match tokio::time::timeout(Duration::from_secs(30), $node.events.recv()).await {
            Ok(Some($pattern)) => $value,
            other => panic!("expected {}, got {other:.0?}", stringify!($pattern)),
        }
    };
}

impl Node {
    pub(super) fn new(id: u64) -> Self {
        Self::with(id, "blue", &[])
    }

    pub(super) fn with(id: u64, cluster: &str, secrets: &[&str]) -> Self {
        let folder = Arc::new(tempfile::tempdir().unwrap());
        let address = "127.0.0.1:0".parse().unwrap();
        Self::start(NodeId(id), cluster, secrets, folder, address)
    }

    /// Starts again on the same folder and port, once this node has let go of the port.
    pub(super) fn restart(&self) -> Self {
        self.stamps.close();
        self.identity.release();
        let (folder, address) = (Arc::clone(&self.folder), self.transport.local_addr());
        Self::start(self.id(), "blue", &[], folder, address)
    }

    fn start(
        id: NodeId,
        cluster: &str,
        secrets: &[&str],
        folder: Arc<TempDir>,
        address: SocketAddr,
    ) -> Self {
        let identity = Arc::new(Identity::open(folder.path(), cluster, id).unwrap());
        let stamps = Arc::new(Stamps::begin(folder.path(), || 0).unwrap());
        let (sender, events) = mpsc::unbounded_channel();
        let settings = Settings {
            socket: bind(address).unwrap(),
            identity: Arc::clone(&identity),
            stamps: Arc::clone(&stamps),
            seeds: None,
            trust: super::Trust {
                secrets: secrets.iter().map(|&secret| secret.into()).collect(),
                ..Default::default()
            },
            heartbeat: Duration::from_millis(100),
            election_timeout: Duration::from_secs(1),
        };
        Self {
            transport: Transport::start(settings, Arc::new(Recorder(sender))).unwrap(),
            identity,
            stamps,
            events,
            folder,
        }
    }

    pub(super) fn id(&self) -> NodeId {
        self.identity.node()
    }

    pub(super) fn add(&self, other: &Self) {
        let address = other.transport.local_addr().to_string();
        self.transport.add_node(other.id(), address);
    }

    pub(super) async fn up(&mut self) -> Link {
        expect_event!(self, Event::Up(link) => link)
    }

    pub(super) async fn down(&mut self) -> LinkId {
        expect_event!(self, Event::Down(link) => link)
    }

    pub(super) async fn refusal(&mut self) -> (NodeId, Refusal) {
        expect_event!(self, Event::Refused(peer, refusal) => (peer, refusal))
    }

    pub(crate) async fn frame(&mut self) -> (Bytes, Permit) {
        expect_event!(self, Event::Frame(frame, permit) => (frame, permit))
    }

    pub(crate) async fn snapshot(&mut self) -> IncomingSnapshot {
        expect_event!(self, Event::Snapshot(incoming) => incoming)
    }
}

/// Nodes 1 and 2, and each one's end of their first link.
pub(crate) struct Pair {
    pub(crate) low: Node,
    pub(crate) high: Node,
    pub(crate) low_link: Link,
    pub(crate) high_link: Link,
}

impl Pair {
    pub(crate) async fn linked() -> Self {
        Self::link(Node::new(1), Node::new(2)).await
    }

    pub(super) async fn link(mut low: Node, mut high: Node) -> Self {
        high.add(&low);
        low.add(&high);
        Self { low_link: low.up().await, high_link: high.up().await, low, high }
    }

    pub(super) async fn both_down(&mut self) {
        assert_eq!(self.low.down().await, self.low_link.id());
        assert_eq!(self.high.down().await, self.high_link.id());
    }
}
