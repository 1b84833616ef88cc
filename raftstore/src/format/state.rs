//! The two records that the log keeps for each replica: its hard state and its snapshot.
//!
//! The log holds both in memory for every replica, so version 2 is [packed]. Version 1
//! was an archive, and is only read.

use std::sync::Arc;

use bytes::Bytes;
use consensus::{
    Contradiction, Elapsed, Fingerprint, HardState, Index, NodeId, ReplicaId, SnapshotMeta,
    TaggedPosition, Term, TermTag,
};

use super::archive::{self, Format, FormatError, formats};
use super::packed;
use super::stored::{MetaTail, StoredMembership, StoredMeta, StoredPosition};

/// Room for the usual record, so that encoding it allocates once.
const USUAL_BYTES: usize = 96;

formats! {
    StateV1 = "replica state", version 1;
    State = "replica state", version 2;
    SnapshotRecordV1 = "snapshot record", version 1;
    SnapshotRecord = "snapshot record", version 2;
}

/// A membership, and the index of the entry that holds it.
#[derive(Debug, rkyv::Archive, rkyv::Deserialize, serde::Serialize, serde::Deserialize)]
struct MembershipAt {
    index: u64,
    membership: StoredMembership,
}

/// A replica's hard state in format version 1.
#[derive(Debug, rkyv::Archive, rkyv::Deserialize)]
struct StateV1 {
    replica: u64,
    term: u64,
    vote: Option<u64>,
    terms: Vec<StoredPosition>,
    memberships: Vec<MembershipAt>,
}

/// The stored form of [`HardState`].
#[derive(Debug, Default, serde::Serialize, serde::Deserialize)]
struct State {
    fingerprint: [u8; 8],
    replica: u64,
    term: u64,
    vote: Option<u64>,
    /// Where each term starts, and its tag.
    terms: Vec<(StoredPosition, [u8; 3])>,
    memberships: Vec<MembershipAt>,
    committed: u64,
    clock: u64,
    recoveries_at_creation: u8,
    contradiction: Option<StoredContradiction>,
}

/// The stored form of [`Contradiction`].
#[derive(Debug, serde::Serialize, serde::Deserialize)]
struct StoredContradiction {
    leader: u64,
    position: StoredPosition,
    is_emptied: bool,
}

impl From<StateV1> for State {
    fn from(StateV1 { replica, term, vote, terms, memberships }: StateV1) -> Self {
        let is_blank = ReplicaId(replica) == ReplicaId::NONE;
        let fingerprint = if is_blank { Fingerprint::NONE } else { Fingerprint::UNRECORDED };
        let fingerprint = fingerprint.0.to_le_bytes();
        let terms = terms.into_iter().map(|start| (start, TermTag::UNKNOWN.0)).collect();
        Self { fingerprint, replica, term, vote, terms, memberships, ..Self::default() }
    }
}

pub(crate) fn encode_state(state: &HardState) -> Vec<u8> {
    let memberships = state.memberships.iter();
    let state = State {
        fingerprint: state.fingerprint.0.to_le_bytes(),
        replica: state.replica.0,
        term: state.term.0,
        vote: state.vote.map(|node| node.0),
        terms: state.terms.iter().map(|start| (start.position.into(), start.tag.0)).collect(),
        memberships: memberships
            .map(|(index, membership)| MembershipAt {
                index: index.0,
                membership: (&**membership).into(),
            })
            .collect(),
        committed: state.committed.0,
        clock: state.clock.0,
        recoveries_at_creation: state.recoveries_at_creation,
        contradiction: state.contradiction.map(|Contradiction { leader, position, is_emptied }| {
            StoredContradiction { leader: leader.0, position: position.into(), is_emptied }
        }),
    };
    packed::encode(&state, USUAL_BYTES)
}

pub(crate) fn decode_state(bytes: &[u8]) -> Result<HardState, FormatError> {
    let state: State = match bytes.last() {
        Some(&StateV1::VERSION) => archive::decode::<StateV1>(bytes)?.into(),
        _ => packed::decode(bytes)?,
    };
    let memberships = state.memberships.into_iter();
    let memberships =
        memberships.map(|at| Ok((Index(at.index), Arc::new(at.membership.try_into()?))));
    let terms = state.terms.into_iter();
    Ok(HardState {
        fingerprint: Fingerprint(u64::from_le_bytes(state.fingerprint)),
        replica: ReplicaId(state.replica),
        term: Term(state.term),
        vote: state.vote.map(NodeId),
        terms: terms
            .map(|(start, tag)| TaggedPosition { position: start.into(), tag: TermTag(tag) })
            .collect(),
        memberships: memberships.collect::<Result<_, _>>()?,
        committed: Index(state.committed),
        clock: Elapsed(state.clock),
        recoveries_at_creation: state.recoveries_at_creation,
        contradiction: state.contradiction.map(|stored| Contradiction {
            leader: NodeId(stored.leader),
            position: stored.position.into(),
            is_emptied: stored.is_emptied,
        }),
    })
}

/// Decodes a replica's hard state from the log. A crash can leave the state with a membership whose
/// entry never reached the log, and any such membership is dropped.
pub(crate) fn state_of(info: &wal::GroupInfo) -> Result<HardState, FormatError> {
    let mut state = decode_state(&info.state)?;
    state.memberships.retain(|(index, _)| index.0 <= info.last.0);
    Ok(state)
}

/// The log's record of a replica's snapshot. A snapshot file counts only once this names it.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
struct SnapshotRecord {
    meta: StoredMeta,
    tail: MetaTail,
    content: StoredContent,
}

/// A snapshot record in format version 1.
#[derive(Debug, rkyv::Archive, rkyv::Deserialize)]
struct SnapshotRecordV1 {
    meta: StoredMeta,
    content: StoredContent,
}

/// Where a snapshot's content is: in the record itself, or in the file with this serial number and
/// size.
#[derive(Clone, Debug, rkyv::Archive, rkyv::Deserialize, serde::Serialize, serde::Deserialize)]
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
    let inline = if let StoredContent::Inline(bytes) = &content { bytes.len() } else { 0 };
    let record = SnapshotRecord { meta: meta.into(), tail: meta.into(), content };
    packed::encode(&record, USUAL_BYTES + inline)
}

pub(crate) fn decode_snapshot(bytes: &[u8]) -> Result<(SnapshotMeta, StoredContent), FormatError> {
    let SnapshotRecord { meta, tail, content } = match bytes.last() {
        Some(&SnapshotRecordV1::VERSION) => {
            let SnapshotRecordV1 { meta, content } = archive::decode(bytes)?;
            SnapshotRecord { meta, tail: MetaTail::default(), content }
        }
        _ => packed::decode(bytes)?,
    };
    Ok((meta.with(tail)?, content))
}
