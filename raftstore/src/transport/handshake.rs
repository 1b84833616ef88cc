//! The handshake that two nodes run between TLS and their first frame.
//!
//! TLS shows only that the peer belongs to the cluster. The handshake checks that it is the expected
//! node, that it still has the same disk, and that neither node runs on an older copy of its data
//! folder.
//!
//! ```text
//! dialer ─────── Hello ──────▶ answerer   each side judges both Hellos, and reaches the same verdict
//! dialer ◀────── Hello ─────── answerer
//! dialer ◀─ RememberedStamp ─▶ answerer   each sends the last stamp that it heard from the other
//! dialer ◀── CurrentStamp ───▶ answerer   each sends its own stamp, or admits that it was rolled back
//! dialer ◀────── READY ──────▶ answerer   each sends this once it has durably pinned the other's disk
//! ```
//!
//! No disk is pinned before the verdict, and the verdict depends only on the Hellos, so a refusal
//! changes neither side. Each message but the single byte `READY` follows its length (`u16`,
//! little-endian). The format of a Hello must never change, because it is how releases find out whether
//! they can talk.
//!
//! A dialer whose Hello expects no node is making a [greeting](super::seeds), and no link follows. Once the
//! Hellos have passed, the answerer sends its address book, and then the dialer sends its own. Each book
//! ends its direction of the stream.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use consensus::NodeId;
use quinn::{
    Connection, ConnectionError, ReadError, ReadExactError, RecvStream, SendStream, WriteError,
};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::peer::Peer;
use super::seeds::SharedBook;
use super::{Shared, tls};
use crate::api::Refusal;
use crate::format::archive::{self, FormatError, formats};
use crate::format::stored::DiskId;
use crate::identity::{Book, HeardCount, Identity, StoredStamp};

const OLDEST_WIRE_VERSION: u16 = 2;
const NEWEST_WIRE_VERSION: u16 = 2;
/// The most bytes in a greeting's address book, which is above what a full one takes.
const MAX_BOOK_BYTES: usize = 2 << 20;
const READY: u8 = b'R';
/// How long a node that finds itself rolled back waits for its peer to read the news, before it stops.
const ROLLBACK_REPORT_TIME: Duration = Duration::from_millis(500);

formats! {
    Hello = "handshake", version 1;
    RememberedStamp = "remembered stamp of a peer", version 1;
    CurrentStamp = "current stamp of a peer", version 1;
}

/// The last stamp that the sender has heard from the receiver's disk.
#[derive(Debug, Archive, Serialize, Deserialize)]
struct RememberedStamp(Option<StoredStamp>);

/// The sender's own stamp, or its admission that it runs on an older copy of its data folder.
#[derive(Debug, Archive, Serialize, Deserialize)]
enum CurrentStamp {
    At(StoredStamp),
    RolledBack,
}

/// Why a connection did not become a link. Only `Refused` is reported to the transport's owner.
#[derive(Debug, thiserror::Error)]
pub(super) enum HandshakeError {
    #[error("{0}")]
    Refused(Refusal),
    #[error("the handshake timed out")]
    TimedOut,
    #[error("the peer broke off the handshake")]
    BrokenOff,
    #[error(transparent)]
    Connect(#[from] quinn::ConnectError),
    #[error(transparent)]
    Connection(ConnectionError),
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<ConnectionError> for HandshakeError {
    fn from(error: ConnectionError) -> Self {
        tls::refusal(&error).map_or(Self::Connection(error), Self::Refused)
    }
}

impl From<ReadExactError> for HandshakeError {
    fn from(error: ReadExactError) -> Self {
        match error {
            ReadExactError::ReadError(ReadError::ConnectionLost(cause)) => cause.into(),
            _ => Self::BrokenOff,
        }
    }
}

impl From<WriteError> for HandshakeError {
    fn from(error: WriteError) -> Self {
        match error {
            WriteError::ConnectionLost(cause) => cause.into(),
            _ => Self::BrokenOff,
        }
    }
}

/// The first message from each side: who the sender is, and whom it expects to be talking to.
#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) oldest_wire_version: u16,
    pub(super) newest_wire_version: u16,
    cluster: String,
    node: u64,
    disk: DiskId,
    /// The node that the sender expects the receiver to be, or `None` if the receiver is not in its
    /// address book.
    expected_node: Option<u64>,
    /// The disk that the sender has pinned for that node, if they have met before.
    pinned_disk: Option<DiskId>,
}

impl Hello {
    pub(super) fn new(identity: &Identity, expected: Option<NodeId>) -> Self {
        Self {
            oldest_wire_version: OLDEST_WIRE_VERSION,
            newest_wire_version: NEWEST_WIRE_VERSION,
            cluster: identity.cluster(),
            node: identity.node().0,
            disk: identity.disk(),
            expected_node: expected.map(|node| node.0),
            pinned_disk: expected.and_then(|node| identity.pinned_disk(node)),
        }
    }

    /// Decides whether the two nodes are of one cluster, and can talk.
    fn judge_cluster(&self, theirs: &Self) -> Result<(), Refusal> {
        if self.oldest_wire_version.max(theirs.oldest_wire_version)
            > self.newest_wire_version.min(theirs.newest_wire_version)
        {
            return Err(Refusal::NoCommonWireVersion {
                ours: self.oldest_wire_version..=self.newest_wire_version,
                theirs: theirs.oldest_wire_version..=theirs.newest_wire_version,
            });
        }
        if self.cluster != theirs.cluster {
            return Err(Refusal::OtherCluster {
                ours: self.cluster.clone(),
                theirs: theirs.cluster.clone(),
            });
        }
        Ok(())
    }

    /// Decides whether the two nodes may swap their address books. `pinned` is the disk that this node
    /// knows for the other.
    fn judge_greeting(&self, theirs: &Self, pinned: Option<DiskId>) -> Result<(), Refusal> {
        self.judge_cluster(theirs)?;
        if theirs.node == self.node && theirs.disk != self.disk {
            return Err(Refusal::SameNodeId);
        }
        self.judge_disks(theirs, pinned)
    }

    /// Decides whether the two nodes may link. This refuses if and only if `theirs.judge(self)` does,
    /// so neither side needs to send its verdict.
    pub(super) fn judge(&self, theirs: &Self) -> Result<(), Refusal> {
        self.judge_cluster(theirs)?;
        let directions = [(self, theirs), (theirs, self)];
        for (from, to) in directions {
            if let Some(expected) = from.expected_node.filter(|node| *node != to.node) {
                return Err(Refusal::WrongNode {
                    dialer: NodeId(from.node),
                    expected: NodeId(expected),
                    found: NodeId(to.node),
                });
            }
        }
        for (from, to) in directions {
            if from.expected_node.is_none() {
                return Err(Refusal::NotInAddressBook {
                    node: NodeId(to.node),
                    book_of: NodeId(from.node),
                });
            }
        }
        self.judge_disks(theirs, self.pinned_disk)
    }

    fn judge_disks(&self, theirs: &Self, pinned: Option<DiskId>) -> Result<(), Refusal> {
        if theirs.pinned_disk.is_some_and(|disk| disk != self.disk) {
            return Err(Refusal::ThisNodeHasAnotherDisk);
        }
        if pinned.is_some_and(|disk| disk != theirs.disk) {
            return Err(Refusal::PeerHasAnotherDisk);
        }
        Ok(())
    }
}

/// Runs the dialer's side of the handshake. Returns the counter that the link's frames are to raise.
pub(super) async fn dial(
    shared: &Shared,
    connection: &Connection,
    peer: NodeId,
) -> Result<HeardCount, HandshakeError> {
    let mut stream = HandshakeStream::from(connection.open_bi().await?);
    let ours = Hello::new(&shared.identity, Some(peer));
    stream.say_hello(&ours).await?;
    let theirs = stream.hear_hello().await?;
    ours.judge(&theirs).map_err(HandshakeError::Refused)?;
    stream.conclude(shared, connection, &theirs).await
}

/// Runs the dialer's side of a greeting, and reports a refusal.
pub(super) async fn greet(
    shared: &Arc<Shared>,
    book: &SharedBook,
    connection: &Connection,
) -> Result<(), HandshakeError> {
    let mut stream = HandshakeStream::from(connection.open_bi().await?);
    let ours = Hello::new(&shared.identity, None);
    stream.say_hello(&ours).await?;
    let theirs = stream.hear_hello().await?;
    let node = NodeId(theirs.node);
    let verdict = ours.judge_greeting(&theirs, shared.identity.pinned_disk(node));
    if let Err(refusal) = verdict.and(theirs.expected_node.ok_or(Refusal::NotASeed)) {
        shared.report(node, refusal.clone());
        return Err(HandshakeError::Refused(refusal));
    }
    book.merge(shared, &stream.hear_book().await?);
    stream.say_book(&book.book()).await?;
    // The answerer closes the connection once it has the book.
    match connection.closed().await {
        ConnectionError::ApplicationClosed(close) if close.reason[..] == [READY] => Ok(()),
        error => Err(error.into()),
    }
}

/// Runs the answerer's side of a greeting.
async fn answer_greeting(
    shared: &Arc<Shared>,
    connection: &Connection,
    mut stream: HandshakeStream,
    theirs: &Hello,
) -> Result<(), HandshakeError> {
    let node = NodeId(theirs.node);
    let book = shared.book.as_ref().filter(|_| !shared.identity.has_lost(node));
    let ours = Hello::new(&shared.identity, book.map(|_| node));
    stream.say_hello(&ours).await?;
    match ours.judge_greeting(theirs, ours.pinned_disk).and(book.ok_or(Refusal::NotASeed)) {
        Ok(book) => {
            stream.say_book(&book.book()).await?;
            book.merge(shared, &stream.hear_book().await?);
            connection.close(0_u32.into(), &[READY]);
            Ok(())
        }
        Err(refusal) => {
            shared.report(node, refusal);
            Err(connection.closed().await.into())
        }
    }
}

/// Runs the answerer's side of the handshake, and returns the peer that has dialed with its counter, or
/// `None` after a greeting. If the Hellos lead to a refusal, this function reports it, since it knows the
/// dialer's id.
pub(super) async fn answer(
    shared: &Arc<Shared>,
    connection: &Connection,
) -> Result<Option<(Arc<Peer>, HeardCount)>, HandshakeError> {
    let mut stream = HandshakeStream::from(connection.accept_bi().await?);
    let theirs = stream.hear_hello().await?;
    if theirs.expected_node.is_none() {
        return answer_greeting(shared, connection, stream, &theirs).await.map(|()| None);
    }
    let node = NodeId(theirs.node);
    let peer = shared.peer(node).filter(|peer| peer.address().is_some());
    let ours = Hello::new(&shared.identity, peer.as_ref().map(|peer| peer.node()));
    stream.say_hello(&ours).await?;
    if let Err(refusal) = ours.judge(&theirs) {
        shared.report(node, refusal);
        // Closing now could discard our Hello, from which the dialer learns the reason.
        return Err(connection.closed().await.into());
    }
    let heard = stream.conclude(shared, connection, &theirs).await?;
    Ok(Some((peer.expect("a node that is not in the address book is refused"), heard)))
}

/// The bidirectional stream that carries the handshake.
pub(super) struct HandshakeStream {
    send: SendStream,
    receive: RecvStream,
}

impl From<(SendStream, RecvStream)> for HandshakeStream {
    fn from((send, receive): (SendStream, RecvStream)) -> Self {
        Self { send, receive }
    }
}

impl HandshakeStream {
    pub(super) async fn say_hello(&mut self, hello: &Hello) -> Result<(), HandshakeError> {
        self.say(&archive::encode(hello)).await
    }

    pub(super) async fn hear_hello(&mut self) -> Result<Hello, HandshakeError> {
        Ok(archive::decode(&self.hear().await?)?)
    }

    async fn say_book(&mut self, book: &Book) -> Result<(), HandshakeError> {
        self.send.write_all(&archive::encode(book)).await?;
        self.send.finish().map_err(|_| HandshakeError::BrokenOff)
    }

    async fn hear_book(&mut self) -> Result<Book, HandshakeError> {
        let bytes = self.receive.read_to_end(MAX_BOOK_BYTES).await;
        Ok(archive::decode(&bytes.map_err(|_| HandshakeError::BrokenOff)?)?)
    }

    async fn say(&mut self, bytes: &[u8]) -> Result<(), HandshakeError> {
        let length = u16::try_from(bytes.len()).expect("a cluster name is short");
        let message = [&length.to_le_bytes()[..], bytes].concat();
        Ok(self.send.write_all(&message).await?)
    }

    async fn hear(&mut self) -> Result<Vec<u8>, HandshakeError> {
        let mut length = [0; 2];
        self.receive.read_exact(&mut length).await?;
        let mut bytes = vec![0; usize::from(u16::from_le_bytes(length))];
        self.receive.read_exact(&mut bytes).await?;
        Ok(bytes)
    }

    /// Runs the rest of the handshake once the Hellos have passed: compares stamps, and then pins
    /// disks.
    async fn conclude(
        mut self,
        shared: &Shared,
        connection: &Connection,
        theirs: &Hello,
    ) -> Result<HeardCount, HandshakeError> {
        let (peer, stamps) = (NodeId(theirs.node), &shared.stamps);
        let memory = RememberedStamp(stamps.recall(peer, theirs.disk).map(StoredStamp::from));
        self.say(&archive::encode(&memory)).await?;
        // Each node checks itself for a rollback, and reads its count of synced writes only after the
        // peer's message has arrived. An older link may still be delivering higher counts to the peer,
        // so a count that was read earlier could make a sound node look rolled back.
        let RememberedStamp(remembered) = archive::decode(&self.hear().await?)?;
        if stamps.check_rollback(peer, remembered.map(Into::into)) {
            self.report_rollback(shared, connection, peer).await;
            return Err(HandshakeError::BrokenOff);
        }
        self.say(&archive::encode(&CurrentStamp::At(stamps.current().into()))).await?;
        let CurrentStamp::At(stamp) = archive::decode(&self.hear().await?)? else {
            return Err(HandshakeError::Refused(Refusal::PeerWasRolledBack));
        };
        self.introduce(&shared.identity, theirs).await?;
        Ok(stamps.hear(peer, theirs.disk, stamp.into()))
    }

    /// Ends all links, records that this node has forgotten what it acknowledged, tells the peer, and
    /// has the owner stop the node. The last three steps run as a task of their own, because a
    /// handshake may be dropped at any point.
    async fn report_rollback(mut self, shared: &Shared, connection: &Connection, witness: NodeId) {
        let (stamps, inbound) = (Arc::clone(&shared.stamps), Arc::clone(&shared.inbound));
        let connection = connection.clone();
        shared
            .peers
            .iter()
            .for_each(|peer| peer.end_link("this node's data folder is an older copy"));
        let report = async move {
            let saving = spawn_blocking(move || stamps.save());
            let telling = async {
                if let Ok(Err(error)) = saving.await {
                    tracing::warn!("cannot record that this data folder is an older copy: {error}");
                }
                if self.say(&archive::encode(&CurrentStamp::RolledBack)).await.is_ok() {
                    connection.closed().await;
                }
            };
            let _ = timeout(ROLLBACK_REPORT_TIME, telling).await;
            inbound.rolled_back(witness);
        };
        let _ = shared.tasks.spawn(report).await;
    }

    /// Pins the peer's disk, exchanges `READY`, and records that the peer has pinned this node's disk
    /// too.
    async fn introduce(
        mut self,
        identity: &Arc<Identity>,
        theirs: &Hello,
    ) -> Result<(), HandshakeError> {
        record(identity, theirs, Identity::pin).await?;
        self.send.write_all(&[READY]).await?;
        let mut word = [0];
        self.receive.read_exact(&mut word).await?;
        if word != [READY] {
            return Err(HandshakeError::BrokenOff);
        }
        Ok(record(identity, theirs, Identity::mark_introduced).await?)
    }
}

/// Runs one durable change to the peer's pin on the blocking pool.
async fn record(
    identity: &Arc<Identity>,
    theirs: &Hello,
    step: fn(&Identity, NodeId, DiskId) -> io::Result<()>,
) -> io::Result<()> {
    let (identity, peer, disk) = (Arc::clone(identity), NodeId(theirs.node), theirs.disk);
    spawn_blocking(move || step(&identity, peer, disk))
        .await?
        .inspect_err(|error| tracing::warn!(%peer, "cannot record this peer's disk: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        let hello = Hello {
            oldest_wire_version: 1,
            newest_wire_version: 2,
            cluster: "blue".to_owned(),
            node: 3,
            disk: DiskId(*b"the disk of no.3"),
            expected_node: Some(4),
            pinned_disk: Some(DiskId(*b"the disk of no.4")),
        };
        let golden = b"\x01\0\x02\0blue\xff\xff\xff\xff\0\0\0\0\x03\0\0\0\0\0\0\0the disk of no.3\
            \x01\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\0\x01the disk of no.4\0\0\0\0\0\0\0\x50\0\0\0\x01";
        assert_eq!(archive::encode(&hello), golden);
    }

    #[test]
    fn releases_link_only_with_a_wire_version_in_common() {
        let hello = |node, oldest_wire_version, newest_wire_version| Hello {
            oldest_wire_version,
            newest_wire_version,
            cluster: "blue".to_owned(),
            node,
            disk: DiskId([0; 16]),
            expected_node: Some(3 - node),
            pinned_disk: None,
        };
        let ours = hello(1, OLDEST_WIRE_VERSION, NEWEST_WIRE_VERSION);
        assert_eq!(ours.judge(&hello(2, 2, 3)), Ok(()));
        let refusal = Refusal::NoCommonWireVersion { ours: 2..=2, theirs: 1..=1 };
        assert_eq!(ours.judge(&hello(2, 1, 1)), Err(refusal));
    }

    #[test]
    fn fuzz_the_handshake() {
        let hello = Hello {
            oldest_wire_version: 1,
            newest_wire_version: 2,
            cluster: "a name too long to be inline".to_owned(),
            node: 3,
            disk: DiskId([3; 16]),
            expected_node: Some(3),
            pinned_disk: Some(DiskId([3; 16])),
        };
        let fuzzer = fuzz::Fuzzer::new("the handshake", [archive::encode(&hello)]);
        fuzzer.mending(archive::mend).run(|bytes| {
            archive::decode(bytes).map(|theirs: Hello| {
                assert_eq!(hello.judge(&theirs).is_ok(), theirs.judge(&hello).is_ok());
            })
        });
    }
}
