//! What is stored for a replica besides its entries: hard state, snapshot record, tombstone, receipts.

use std::sync::Arc;

use bytes::Bytes;
use consensus::{
    HardState, Index, Member, MemberType, Membership, NodeId, Position, Receipt, ReplicaId,
    RequestId, SnapshotMeta, Term, Timestamp,
};
use rkyv::{Archive, Deserialize, Serialize};

use crate::archive::{self, FormatError, formats};

formats! {
    StoredMembership = "membership", version 1;
    StoredState = "replica state", version 1;
    StoredMeta = "snapshot metadata", version 1;
    SnapshotRecord = "snapshot record", version 1;
    Tombstone = "tombstone", version 1;
    StoredReceipt = "receipt", version 1;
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
struct StoredState {
    replica: u64,
    term: u64,
    vote: Option<u64>,
    terms: Vec<StoredPosition>,
    memberships: Vec<MembershipAt>,
}

pub(crate) fn encode_state(state: &HardState) -> Vec<u8> {
    let memberships = state.memberships.iter();
    archive::encode(&StoredState {
        replica: state.replica.0,
        term: state.term.0,
        vote: state.vote.map(|node| node.0),
        terms: state.terms.iter().map(|&start| start.into()).collect(),
        memberships: memberships
            .map(|(index, membership)| MembershipAt {
                index: index.0,
                membership: (&**membership).into(),
            })
            .collect(),
    })
}

pub(crate) fn decode_state(bytes: &[u8]) -> Result<HardState, FormatError> {
    let stored: StoredState = archive::decode(bytes)?;
    let memberships = stored.memberships.into_iter();
    let memberships =
        memberships.map(|at| Ok((Index(at.index), Arc::new(at.membership.try_into()?))));
    Ok(HardState {
        replica: ReplicaId(stored.replica),
        term: Term(stored.term),
        vote: stored.vote.map(NodeId),
        terms: stored.terms.into_iter().map(Position::from).collect(),
        memberships: memberships.collect::<Result<_, _>>()?,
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

impl TryFrom<StoredMeta> for SnapshotMeta {
    type Error = FormatError;

    fn try_from(stored: StoredMeta) -> Result<Self, FormatError> {
        Ok(Self {
            position: stored.position.into(),
            membership: Arc::new(stored.membership.try_into()?),
        })
    }
}

/// The log's record of a replica's snapshot. A snapshot file counts only once this names it.
#[derive(Debug, Archive, Serialize, Deserialize)]
struct SnapshotRecord {
    meta: StoredMeta,
    content: StoredContent,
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
    archive::encode(&SnapshotRecord { meta: meta.into(), content })
}

pub(crate) fn decode_snapshot(bytes: &[u8]) -> Result<(SnapshotMeta, StoredContent), FormatError> {
    let SnapshotRecord { meta, content } = archive::decode(bytes)?;
    Ok((meta.try_into()?, content))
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

#[derive(Debug, Archive, Serialize, Deserialize)]
struct StoredReceipt {
    id: [u8; 16],
    index: u64,
    time: u64,
    fingerprint: u64,
    reply: Bytes,
}

pub(crate) fn encode_receipt(receipt: &Receipt) -> Vec<u8> {
    archive::encode(&StoredReceipt {
        id: receipt.id.0,
        index: receipt.index.0,
        time: receipt.time.0,
        fingerprint: receipt.fingerprint,
        reply: receipt.reply.clone(),
    })
}

pub(crate) fn decode_receipt(bytes: &[u8]) -> Result<Receipt, FormatError> {
    let StoredReceipt { id, index, time, fingerprint, reply } = archive::decode(bytes)?;
    Ok(Receipt {
        id: RequestId(id),
        index: Index(index),
        time: Timestamp(time),
        fingerprint,
        reply,
    })
}
