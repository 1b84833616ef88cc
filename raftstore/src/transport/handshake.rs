//! What two nodes say between TLS and their first frame.
//!
//! ```text
//! dialer ── Hello ─▶ answerer     each judges the two Hellos, and so reaches the same verdict
//! dialer ◀─ Hello ── answerer
//! dialer ◀ Memory ─▶ answerer     each says how far the other had come when it last heard from it
//! dialer ◀ Standing ▶ answerer    each says how far it has come, or that it has fallen short of that
//! dialer ◀─ Ready ─▶ answerer     each says it after durably pinning the other's disk
//! ```
//!
//! Nothing is pinned before the verdict, and the verdict depends on nothing but the Hellos, so a
//! refused meeting changes neither side. Each message follows its length (`u16`, little-endian). The
//! format of a Hello is fixed for good, as it is how releases find out whether they can talk.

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
use super::{Shared, tls};
use crate::api::Refusal;
use crate::format::archive::{self, FormatError, formats};
use crate::format::stored::DiskId;
use crate::identity::{HeardCount, Identity, StoredStamp};

const OLDEST_WIRE_VERSION: u16 = 2;
const NEWEST_WIRE_VERSION: u16 = 2;
const READY: u8 = b'R';
/// How long a node that has been caught gives its peer to read that, before it stops.
const ROLLBACK_REPORT_TIME: Duration = Duration::from_millis(500);

formats! {
    Hello = "handshake", version 1;
    RememberedStamp = "memory of a peer", version 1;
    CurrentStamp = "standing of a peer", version 1;
}

/// The last stamp that the sender has heard from the receiver's disk.
#[derive(Debug, Archive, Serialize, Deserialize)]
struct RememberedStamp(Option<StoredStamp>);

#[derive(Debug, Archive, Serialize, Deserialize)]
enum CurrentStamp {
    At(StoredStamp),
    RolledBack,
}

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

#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) oldest_wire_version: u16,
    pub(super) newest_wire_version: u16,
    cluster: String,
    node: u64,
    disk: DiskId,
    /// Whom the sender takes the receiver for: nobody, if it is not in the address book.
    expected_node: Option<u64>,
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

    /// Refuses if and only if `theirs.judge(self)` does.
    pub(super) fn judge(&self, theirs: &Self) -> Result<(), Refusal> {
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
        if theirs.pinned_disk.is_some_and(|disk| disk != self.disk) {
            return Err(Refusal::ThisNodeHasAnotherDisk);
        }
        if self.pinned_disk.is_some_and(|disk| disk != theirs.disk) {
            return Err(Refusal::PeerHasAnotherDisk);
        }
        Ok(())
    }
}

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

/// Returns who has dialed. A refusal that names the dialer is reported from here.
pub(super) async fn answer(
    shared: &Shared,
    connection: &Connection,
) -> Result<(Arc<Peer>, HeardCount), HandshakeError> {
    let mut stream = HandshakeStream::from(connection.accept_bi().await?);
    let theirs = stream.hear_hello().await?;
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
    Ok((peer.expect("a node that is not in the address book is refused"), heard))
}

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

    /// All that follows two Hellos that have passed.
    async fn conclude(
        mut self,
        shared: &Shared,
        connection: &Connection,
        theirs: &Hello,
    ) -> Result<HeardCount, HandshakeError> {
        let (peer, stamps) = (NodeId(theirs.node), &shared.stamps);
        let memory = RememberedStamp(stamps.recall(peer, theirs.disk).map(StoredStamp::from));
        self.say(&archive::encode(&memory)).await?;
        // Each node judges itself, and counts its writes only after the other has spoken. A count
        // that was taken earlier could be below one that an older link has delivered since.
        let RememberedStamp(remembered) = archive::decode(&self.hear().await?)?;
        if stamps.is_caught_by(peer, remembered.map(Into::into)) {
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

    /// Records that this node has forgotten what it acknowledged, tells the peer, and stops the node.
    /// That is a task of its own, since a handshake may be dropped at any point.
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
