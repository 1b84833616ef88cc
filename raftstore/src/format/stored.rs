//! What is stored for a replica besides its entries: hard state, snapshot record, tombstone, receipts.

use std::sync::Arc;

use bytes::Bytes;
use consensus::{
    Contradiction, Elapsed, Fingerprint, HardState, Index, Landmark, Member, MemberType,
    Membership, NodeId, PartitionId, Position, Receipt, ReplicaId, RequestId, SnapshotMeta, Term,
    TermTag, Timestamp,
};
use rkyv::{Archive, Deserialize, Serialize};

use crate::archive::{self, FormatError, formats};
use crate::identity::DiskId;

// Each second version holds the whole of the first, and adds to it.
formats! {
    StoredMembership = "membership", version 1;
    RaftState = "replica state", version 1;
    StoredState = "replica state", version 2;
    StoredMeta = "snapshot metadata", version 1;
    UntimedSnapshot = "snapshot record", version 1;
    SnapshotRecord = "snapshot record", version 2;
    Tombstone = "tombstone", version 1;
    UntimedReceipt = "receipt", version 1;
    StoredReceipt = "receipt", version 2;
}

#[derive(Clone, Copy, Debug, Archive, Serialize, Deserialize)]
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

#[derive(Debug, Archive, Serialize, Deserialize)]
struct StoredMember {
    node: u64,
    replica: u64,
    kind: StoredType,
    outgoing_voter: bool,
}

#[derive(Debug, Archive, Serialize, Deserialize)]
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

#[derive(Clone, Copy, Debug, Archive, Serialize, Deserialize)]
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

#[derive(Debug, Archive, Serialize, Deserialize)]
struct MembershipAt {
    index: u64,
    membership: StoredMembership,
}

#[derive(Debug, Archive, Serialize, Deserialize)]
struct RaftState {
    replica: u64,
    term: u64,
    vote: Option<u64>,
    terms: Vec<StoredPosition>,
    memberships: Vec<MembershipAt>,
}

#[derive(Debug, Archive, Serialize, Deserialize)]
struct StoredState {
    raft: RaftState,
    /// One for each of the terms.
    tags: Vec<[u8; 3]>,
    fingerprint: u64,
    committed: u64,
    clock: u64,
    recoveries_at_birth: u8,
    contradiction: Option<Box<StoredContradiction>>,
}

#[derive(Debug, Archive, Serialize, Deserialize)]
struct StoredContradiction {
    leader: u64,
    position: StoredPosition,
    is_emptied: bool,
}

impl From<RaftState> for StoredState {
    fn from(raft: RaftState) -> Self {
        let is_blank = ReplicaId(raft.replica) == ReplicaId::NONE;
        let fingerprint = if is_blank { Fingerprint::NONE } else { Fingerprint::UNRECORDED }.0;
        let clock = Elapsed::UNTIMED.0;
        Self {
            raft,
            tags: Vec::new(),
            fingerprint,
            committed: 0,
            clock,
            recoveries_at_birth: 0,
            contradiction: None,
        }
    }
}

pub(crate) fn encode_state(state: &HardState) -> Vec<u8> {
    let memberships = state.memberships.iter();
    let raft = RaftState {
        replica: state.replica.0,
        term: state.term.0,
        vote: state.vote.map(|node| node.0),
        terms: state.terms.iter().map(|start| start.position.into()).collect(),
        memberships: memberships
            .map(|(index, membership)| MembershipAt {
                index: index.0,
                membership: (&**membership).into(),
            })
            .collect(),
    };
    let contradiction = |Contradiction { leader, position, is_emptied }| {
        Box::new(StoredContradiction { leader: leader.0, position: position.into(), is_emptied })
    };
    archive::encode(&StoredState {
        raft,
        tags: state.terms.iter().map(|start| start.tag.0).collect(),
        fingerprint: state.fingerprint.0,
        committed: state.committed.0,
        clock: state.clock.0,
        recoveries_at_birth: state.recoveries_at_birth,
        contradiction: state.contradiction.map(contradiction),
    })
}

pub(crate) fn decode_state(bytes: &[u8]) -> Result<HardState, FormatError> {
    let StoredState {
        raft,
        tags,
        fingerprint,
        committed,
        clock,
        recoveries_at_birth,
        contradiction,
    } = archive::decode_since::<RaftState, _>(bytes)?;
    let memberships = raft.memberships.into_iter();
    let memberships =
        memberships.map(|at| Ok((Index(at.index), Arc::new(at.membership.try_into()?))));
    let tags = tags.into_iter().map(TermTag).chain(std::iter::repeat(TermTag::UNKNOWN));
    let terms = raft.terms.into_iter().zip(tags);
    Ok(HardState {
        fingerprint: Fingerprint(fingerprint),
        replica: ReplicaId(raft.replica),
        term: Term(raft.term),
        vote: raft.vote.map(NodeId),
        terms: terms.map(|(start, tag)| Landmark { position: start.into(), tag }).collect(),
        memberships: memberships.collect::<Result<_, _>>()?,
        committed: Index(committed),
        clock: Elapsed(clock),
        recoveries_at_birth,
        contradiction: contradiction.map(|stored| Contradiction {
            leader: NodeId(stored.leader),
            position: stored.position.into(),
            is_emptied: stored.is_emptied,
        }),
    })
}

/// A replica's state, without the memberships that a crash has left ahead of its entries.
pub(crate) fn state_of(info: &wal::GroupInfo) -> Result<HardState, FormatError> {
    let mut state = decode_state(&info.state)?;
    state.memberships.retain(|(index, _)| index.0 <= info.last.0);
    Ok(state)
}

/// The place in the log that a snapshot stands for. It opens a snapshot file.
#[derive(Debug, Archive, Serialize, Deserialize)]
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
    /// Format version 1 lacked the rest, which is kept beside this in the log's record and in an offer.
    pub(crate) fn with(
        self,
        MetaTail { clock, tag }: MetaTail,
    ) -> Result<SnapshotMeta, FormatError> {
        let (position, membership) = (self.position.into(), Arc::new(self.membership.try_into()?));
        Ok(SnapshotMeta { position, tag: TermTag(tag), membership, clock: Elapsed(clock) })
    }
}

/// The default is that of an untimed snapshot.
#[derive(Debug, Default, Archive, Serialize, Deserialize)]
pub(crate) struct MetaTail {
    clock: u64,
    tag: [u8; 3],
}

impl From<&SnapshotMeta> for MetaTail {
    fn from(meta: &SnapshotMeta) -> Self {
        Self { clock: meta.clock.0, tag: meta.tag.0 }
    }
}

/// The log's record of a replica's snapshot. A snapshot file counts only once this names it.
#[derive(Debug, Archive, Serialize, Deserialize)]
struct SnapshotRecord {
    snapshot: UntimedSnapshot,
    tail: MetaTail,
}

#[derive(Debug, Archive, Serialize, Deserialize)]
struct UntimedSnapshot {
    meta: StoredMeta,
    content: StoredContent,
}

impl From<UntimedSnapshot> for SnapshotRecord {
    fn from(snapshot: UntimedSnapshot) -> Self {
        Self { snapshot, tail: MetaTail::default() }
    }
}

#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub(crate) enum StoredContent {
    Inline(Bytes),
    File {
        serial: u64,
        bytes: u64,
    },
    /// A file that is deleted once an on-disk machine has restored it.
    Transient {
        serial: u64,
        bytes: u64,
    },
}

pub(crate) fn encode_snapshot(meta: &SnapshotMeta, content: StoredContent) -> Vec<u8> {
    let snapshot = UntimedSnapshot { meta: meta.into(), content };
    archive::encode(&SnapshotRecord { snapshot, tail: meta.into() })
}

pub(crate) fn decode_snapshot(bytes: &[u8]) -> Result<(SnapshotMeta, StoredContent), FormatError> {
    let SnapshotRecord { snapshot, tail } = archive::decode_since::<UntimedSnapshot, _>(bytes)?;
    Ok((snapshot.meta.with(tail)?, snapshot.content))
}

/// The highest replica id whose promises this node has forgotten.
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

/// What the library has an on-disk machine store among its receipts.
#[derive(Debug, PartialEq)]
pub(crate) enum Kept {
    Receipt(Receipt),
    Owner(Owner),
}

/// The replica that a machine's data belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Owner {
    pub(crate) partition: PartitionId,
    pub(crate) disk: DiskId,
}

#[derive(Debug, Archive, Serialize, Deserialize)]
enum StoredReceipt {
    Request { receipt: UntimedReceipt, clock: u64 },
    Owner { partition: u64, disk: DiskId },
}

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

pub(crate) fn decode_kept(bytes: &[u8]) -> Result<Kept, FormatError> {
    Ok(match archive::decode_since::<UntimedReceipt, _>(bytes)? {
        StoredReceipt::Owner { partition, disk } => {
            Kept::Owner(Owner { partition: PartitionId(partition), disk })
        }
        StoredReceipt::Request { receipt, clock } => Kept::Receipt(Receipt {
            id: RequestId(receipt.id),
            index: Index(receipt.index),
            clock: Elapsed(clock),
            time: Timestamp(receipt.time),
            fingerprint: receipt.fingerprint,
            reply: receipt.reply,
        }),
    })
}

pub(crate) fn decode_receipt(bytes: &[u8]) -> Result<Receipt, FormatError> {
    match decode_kept(bytes)? {
        Kept::Receipt(receipt) => Ok(receipt),
        Kept::Owner(_) => Err(FormatError::malformed::<StoredReceipt>("it is of no request")),
    }
}
