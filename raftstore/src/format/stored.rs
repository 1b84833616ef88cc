//! The archives that are stored for a replica: memberships, the start of a snapshot file, its tombstone
//! and its receipts.

use std::sync::Arc;

use bytes::Bytes;
use consensus::{
    Elapsed, Index, Member, MemberType, Membership, NodeId, PartitionId, Position, Receipt,
    ReplicaId, RequestId, Sequence, SessionId, SessionRecord, SnapshotMeta, Term, TermTag,
    Timestamp,
};
use rkyv::{Archive, Deserialize, Serialize};

use crate::format::archive::{self, FormatError, formats};

// Version 2 of the receipt contains the whole of version 1, and adds to it.
formats! {
    StoredMembership = "membership", version 1;

    StoredMeta = "snapshot metadata", version 1;

    Tombstone = "tombstone", version 1;
    UntimedReceipt = "receipt", version 1;
    StoredReceipt = "receipt", version 2;
}

/// The stored form of [`MemberType`].
#[derive(
    Clone, Copy, Debug, Archive, Serialize, Deserialize, serde::Serialize, serde::Deserialize,
)]
pub(crate) enum StoredType {
    Active,
    Passive,
    Reserve,
    Inactive,
}

impl From<MemberType> for StoredType {
    fn from(kind: MemberType) -> Self {
        match kind {
            MemberType::Active => Self::Active,
            MemberType::Passive => Self::Passive,
            MemberType::Reserve => Self::Reserve,
            MemberType::Inactive => Self::Inactive,
            _ => unreachable!("{kind:?} has no stored form"),
        }
    }
}

impl From<StoredType> for MemberType {
    fn from(kind: StoredType) -> Self {
        match kind {
            StoredType::Active => Self::Active,
            StoredType::Passive => Self::Passive,
            StoredType::Reserve => Self::Reserve,
            StoredType::Inactive => Self::Inactive,
        }
    }
}

/// The stored form of [`Member`].
#[derive(Debug, Archive, Serialize, Deserialize, serde::Serialize, serde::Deserialize)]
struct StoredMember {
    node: u64,
    replica: u64,
    kind: StoredType,
    outgoing_voter: bool,
}

/// The stored form of [`Membership`]. Converting it back checks that it is valid.
#[derive(Debug, Archive, Serialize, Deserialize, serde::Serialize, serde::Deserialize)]
pub(crate) struct StoredMembership {
    members: Vec<StoredMember>,
    last_replica: u64,
}

impl From<&Membership> for StoredMembership {
    fn from(membership: &Membership) -> Self {
        let stored = |member: &Member| StoredMember {
            node: member.node.0,
            replica: member.replica.0,
            kind: member.kind.into(),
            outgoing_voter: member.outgoing_voter,
        };
        Self {
            members: membership.members().iter().map(stored).collect(),
            last_replica: membership.last_replica().0,
        }
    }
}

impl TryFrom<StoredMembership> for Membership {
    type Error = FormatError;

    fn try_from(stored: StoredMembership) -> Result<Self, FormatError> {
        let member = |stored: StoredMember| Member {
            node: NodeId(stored.node),
            replica: ReplicaId(stored.replica),
            kind: stored.kind.into(),
            outgoing_voter: stored.outgoing_voter,
        };
        Self::new(stored.members.into_iter().map(member).collect(), ReplicaId(stored.last_replica))
            .map_err(FormatError::malformed::<StoredMembership>)
    }
}

/// The stored form of [`Position`].
#[derive(
    Clone, Copy, Debug, Archive, Serialize, Deserialize, serde::Serialize, serde::Deserialize,
)]
pub(crate) struct StoredPosition {
    term: u64,
    index: u64,
}

impl From<Position> for StoredPosition {
    fn from(position: Position) -> Self {
        Self { term: position.term.0, index: position.index.0 }
    }
}

impl From<StoredPosition> for Position {
    fn from(stored: StoredPosition) -> Self {
        Self { term: Term(stored.term), index: Index(stored.index) }
    }
}

/// The log position and the membership at which a snapshot was taken. It is the first chunk of a
/// snapshot file.
#[derive(Debug, Archive, Serialize, Deserialize, serde::Serialize, serde::Deserialize)]
pub(crate) struct StoredMeta {
    position: StoredPosition,
    membership: StoredMembership,
}

impl From<&SnapshotMeta> for StoredMeta {
    fn from(meta: &SnapshotMeta) -> Self {
        Self { position: meta.position.into(), membership: (&*meta.membership).into() }
    }
}

impl StoredMeta {
    /// Builds the whole [`SnapshotMeta`] from this and the fields that format version 1 lacked. Those
    /// are kept beside this value in the log's record and in an offer.
    pub(crate) fn with(
        self,
        MetaTail { clock, tag }: MetaTail,
    ) -> Result<SnapshotMeta, FormatError> {
        let (position, membership) = (self.position.into(), Arc::new(self.membership.try_into()?));
        Ok(SnapshotMeta { position, tag: TermTag(tag), membership, clock: Elapsed(clock) })
    }
}

/// The fields of a snapshot's metadata that format version 2 added: the partition clock and the term's
/// tag. The default stands for a snapshot of version 1, which has neither.
#[derive(Debug, Default, Archive, Serialize, Deserialize, serde::Serialize, serde::Deserialize)]
pub(crate) struct MetaTail {
    clock: u64,
    tag: [u8; 3],
}

impl From<&SnapshotMeta> for MetaTail {
    fn from(meta: &SnapshotMeta) -> Self {
        Self { clock: meta.clock.0, tag: meta.tag.0 }
    }
}

/// What remains of a partition's dropped replicas: the highest replica id whose promises this node has
/// forgotten. The node must never make a promise under that id again.
#[derive(Debug, Archive, Serialize, Deserialize)]
struct Tombstone {
    replica: u64,
}

pub(crate) fn encode_tombstone(replica: ReplicaId) -> Vec<u8> {
    archive::encode(&Tombstone { replica: replica.0 })
}

pub(crate) fn decode_tombstone(bytes: &[u8]) -> Result<ReplicaId, FormatError> {
    archive::decode(bytes).map(|tombstone: Tombstone| ReplicaId(tombstone.replica))
}

/// A value that the library gives an on-disk state machine to store among its receipts. It is a
/// real receipt, a session's record, or the mark that says which replica owns the store.
#[derive(Debug, PartialEq)]
pub(crate) enum MachineRecord {
    Receipt(Receipt),
    Owner(Owner),
    Session(SessionRecord),
}

/// The library's own part of a replica's state, which a snapshot holds ahead of the state machine's.
#[derive(Debug, Default)]
pub(crate) struct Records {
    pub(crate) receipts: Vec<Receipt>,
    pub(crate) sessions: Vec<SessionRecord>,
}

impl Records {
    pub(crate) fn count(&self) -> usize {
        self.receipts.len() + self.sessions.len()
    }

    /// The bytes of each record, with the id that an on-disk state machine stores them under.
    pub(crate) fn encode(&self) -> impl Iterator<Item = (RequestId, Vec<u8>)> {
        let receipts = self.receipts.iter().map(|it| (it.id, encode_receipt(it)));
        receipts.chain(self.sessions.iter().map(|it| (session_key(it.id), encode_session(it))))
    }

    /// Decodes a record and adds it. An owner's mark is returned instead.
    pub(crate) fn add(&mut self, bytes: &[u8]) -> Result<Option<Owner>, FormatError> {
        match decode_machine_record(bytes)? {
            MachineRecord::Receipt(receipt) => self.receipts.push(receipt),
            MachineRecord::Session(session) => self.sessions.push(session),
            MachineRecord::Owner(owner) => return Ok(Some(owner)),
        }
        Ok(None)
    }
}

/// A random id for one incarnation of a data folder. A folder that is wiped gets another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(crate) struct DiskId(pub(crate) [u8; 16]);

/// The replica that a machine's data belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Owner {
    pub(crate) partition: PartitionId,
    pub(crate) disk: DiskId,
}

/// The stored form of [`MachineRecord`].
#[derive(Debug, Archive, Serialize, Deserialize)]
enum StoredReceipt {
    Request { receipt: UntimedReceipt, clock: u64 },
    Owner { partition: u64, disk: DiskId },
    Session { id: u64, timeout_ms: u64, term: u64, clock: u64, applied: u64, replies: Vec<Bytes> },
}

/// A receipt in format version 1, which had no partition clock.
#[derive(Debug, Archive, Serialize, Deserialize)]
struct UntimedReceipt {
    id: [u8; 16],
    index: u64,
    time: u64,
    fingerprint: u64,
    reply: Bytes,
}

impl From<UntimedReceipt> for StoredReceipt {
    fn from(receipt: UntimedReceipt) -> Self {
        Self::Request { receipt, clock: Elapsed::UNTIMED.0 }
    }
}

pub(crate) fn encode_owner(Owner { partition, disk }: Owner) -> Vec<u8> {
    archive::encode(&StoredReceipt::Owner { partition: partition.0, disk })
}

pub(crate) fn encode_receipt(receipt: &Receipt) -> Vec<u8> {
    let untimed = UntimedReceipt {
        id: receipt.id.0,
        index: receipt.index.0,
        time: receipt.time.0,
        fingerprint: receipt.fingerprint,
        reply: receipt.reply.clone(),
    };
    archive::encode(&StoredReceipt::Request { receipt: untimed, clock: receipt.clock.0 })
}

/// The id that a session's record is stored under. Users' request ids are counters or random, so in
/// practice they never start like this one.
pub(crate) fn session_key(session: SessionId) -> RequestId {
    (u128::from(u64::from_be_bytes(*b"\xffsession")) << 64 | u128::from(session.0)).into()
}

pub(crate) fn encode_session(record: &SessionRecord) -> Vec<u8> {
    archive::encode(&StoredReceipt::Session {
        id: record.id.0,
        timeout_ms: record.timeout_ms,
        term: record.heard.0.0,
        clock: record.heard.1.0,
        applied: record.applied.0,
        replies: record.replies.iter().cloned().collect(),
    })
}

pub(crate) fn decode_machine_record(bytes: &[u8]) -> Result<MachineRecord, FormatError> {
    Ok(match archive::decode_since::<UntimedReceipt, _>(bytes)? {
        StoredReceipt::Owner { partition, disk } => {
            MachineRecord::Owner(Owner { partition: PartitionId(partition), disk })
        }
        StoredReceipt::Session { id, timeout_ms, term, clock, applied, replies } => {
            MachineRecord::Session(SessionRecord {
                id: SessionId(id),
                timeout_ms,
                heard: (Term(term), Elapsed(clock)),
                applied: Sequence(applied),
                replies: replies.into(),
            })
        }
        StoredReceipt::Request { receipt, clock } => MachineRecord::Receipt(Receipt {
            id: RequestId(receipt.id),
            index: Index(receipt.index),
            clock: Elapsed(clock),
            time: Timestamp(receipt.time),
            fingerprint: receipt.fingerprint,
            reply: receipt.reply,
        }),
    })
}
