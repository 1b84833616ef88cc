//! Inspects the data folder of a node that is not running, and recovers its partitions from a lost
//! quorum.

use std::fmt;
use std::path::{Path, PathBuf};

use consensus::{HardState, Index, Losses, NodeId, PartitionId, Payload, Position, Term};
use wal::{GroupInfo, Inspection};

use crate::api::{BoxError, Command, FolderError, Logged, Member};
use crate::format::{entry, group, state};
use crate::identity::{Identity, LOG_FOLDER_NAME, clear_rollback, rollback_witness};
use crate::snapshot;

/// How many bytes of a log [`StoppedNode::entries`] reads into memory at a time.
const READ_BYTES: usize = 4 << 20;

/// The data folder of a node that is not running, opened for inspection or recovery. The folder stays
/// locked until this value is dropped.
///
/// Every method blocks on the disk, and only [`recover`](Self::recover) changes anything.
pub struct StoppedNode {
    folder: PathBuf,
    identity: Identity,
    log: Inspection,
}

/// What a data folder holds for one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredReplica {
    /// The highest term that the replica has seen.
    pub term: Term,
    /// The node that the replica voted for in that term.
    pub vote: Option<NodeId>,
    /// The last membership in the replica's log, committed or not. The list is empty for a blank
    /// replica.
    pub members: Vec<Member>,
    /// The index before the log's first entry.
    pub compacted: Index,
    /// The index of the log's last entry.
    pub last: Index,
    /// The last index that the replica's snapshot includes, if it has a snapshot.
    pub snapshot: Option<Index>,
    /// The leader that has [contradicted](crate::Error::Contradicted) the replica, if the replica is
    /// waiting to be refilled.
    pub contradicted_by: Option<NodeId>,
    /// The approximate size of the log's entries.
    pub log_bytes: u64,
}

/// An entry of a replica's log. The entries at the end of a log may never have committed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogEntry {
    /// The entry's index in the log.
    pub index: Index,
    /// The term of the leader that made the entry.
    pub term: Term,
    /// What the entry holds.
    pub content: EntryContent,
}

/// What an entry holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum EntryContent {
    /// A [tick](crate::StateMachine::on_tick), which carries only the time. Each leader starts its term
    /// with one.
    Empty,
    /// A change of membership, with the members from this entry on.
    Members(Vec<Member>),
    /// A command for the state machine.
    Command(Command),
}

impl StoppedNode {
    /// Locks the folder that was given to [`Config::new`](crate::Config::new), and reads and checks
    /// what its partitions share: the node's identity, the journal and the checkpoint.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, FolderError> {
        let folder = folder.as_ref().to_owned();
        let identity = Identity::open_claimed(&folder).map_err(unusable)?;
        let log = Inspection::open(&folder.join(LOG_FOLDER_NAME));
        Ok(Self { folder, identity, log: log.map_err(unusable)? })
    }

    /// The id of the node that the folder belongs to.
    pub fn node_id(&self) -> NodeId {
        self.identity.node()
    }

    /// The nodes that have been given up by [`recover`](Self::recover).
    pub fn lost_nodes(&self) -> Vec<NodeId> {
        self.identity.losses().nodes
    }

    /// The partitions that have a replica here, in order of id.
    pub fn partitions(&self) -> Vec<PartitionId> {
        self.log.groups().into_iter().map(|group| PartitionId(group.0)).collect()
    }

    /// Describes one replica.
    pub fn replica(&self, id: impl Into<PartitionId>) -> Result<StoredReplica, FolderError> {
        let (info, state) = self.stored(id.into())?;
        let snapshot = info.snapshot.as_deref().map(state::decode_snapshot).transpose();
        let latest = state.memberships.last();
        Ok(StoredReplica {
            term: state.term,
            vote: state.vote,
            members: latest.map(|(_, membership)| Member::all(membership)).unwrap_or_default(),
            compacted: Index(info.compacted.0),
            last: Index(info.last.0),
            snapshot: snapshot.map_err(unusable)?.map(|(meta, _)| meta.position.index),
            contradicted_by: state.contradicted_by(),
            log_bytes: info.bytes,
        })
    }

    /// Returns a replica's entries, in order. If an entry is damaged, the iterator yields an error for
    /// it and then ends.
    pub fn entries(
        &self,
        id: impl Into<PartitionId>,
    ) -> Result<impl Iterator<Item = Result<LogEntry, FolderError>>, FolderError> {
        let id = id.into();
        let (info, _) = self.stored(id)?;
        let mut read = Vec::new().into_iter();
        let mut entry_at = move |index| {
            if read.len() == 0 {
                let bytes = self.log.read(group(id), wal::Index(index), info.last, READ_BYTES)?;
                read = bytes.into_iter();
            }
            let entry = entry::decode(read.next().expect("a read gives one entry or more"))?;
            let (index, term) = (Index(index), entry.term);
            let content = match entry.payload {
                Payload::Tick(_) => EntryContent::Empty,
                Payload::Membership(membership) => EntryContent::Members(Member::all(&membership)),
                Payload::Command(consensus::Command { time, data, .. }) => {
                    let (position, span) = (Position { term, index }, 0..data.len());
                    let logged = Logged { position, clock: entry.clock, time };
                    EntryContent::Command(Command::logged(logged, data, span))
                }
            };
            Ok(LogEntry { index, term, content })
        };
        let indexes = info.compacted.0 + 1..=info.last.0;
        Ok(indexes.scan(true, move |is_whole, index| {
            let entry = is_whole.then(|| entry_at(index).map_err(FolderError::Unusable))?;
            *is_whole = entry.is_ok();
            Some(entry)
        }))
    }

    /// Reads all of a replica's log and its snapshot, and checks every checksum.
    pub fn verify(&self, id: impl Into<PartitionId>) -> Result<(), FolderError> {
        let id = id.into();
        self.entries(id)?.try_for_each(|entry| entry.map(drop))?;
        let record = self.stored(id)?.0.snapshot;
        record
            .map_or(Ok(()), |record| snapshot::verify(&self.folder, id, &record))
            .map_err(unusable)
    }

    /// Lists the partitions here that would be *stranded*, that is, left with no quorum, without the
    /// nodes in `lost` and those that were given up before. This changes nothing.
    pub fn stranded_by(&self, lost: &[NodeId]) -> Result<Vec<PartitionId>, FolderError> {
        self.survey(lost).map(|(_, stranded)| stranded)
    }

    /// Gives the `lost` nodes up for good, so that partitions can go on without a quorum that will
    /// never return. Returns those [stranded](Self::stranded_by) partitions. **They lose every write
    /// that only the lost nodes held.**
    ///
    /// Call this with the same list on every node that is left, and then start those nodes. Each
    /// stranded partition elects the survivor with the best log, passive members included, and drops
    /// the lost members. Before the election it asks every node in the address book, so all must be
    /// running. That is how a replica that missed a change of members finds out, and stands down. Other
    /// partitions lose nothing, and keep their members until you
    /// [change](crate::Partition::change_member) them.
    ///
    /// The recovery covers the replicas that are stored at the time of the call, and none that is made
    /// later. The call refuses a node that is unfit to be a survivor: see [`FolderError::RolledBack`]
    /// and [`FolderError::UnfitReplica`]. This node never links with a lost node again, so give the
    /// replacements new ids. Repeating the call does no harm.
    pub fn recover(&self, lost: &[NodeId]) -> Result<Vec<PartitionId>, FolderError> {
        let (losses, stranded) = self.survey(lost)?;
        self.identity.record_losses(&losses).map_err(unusable)?;
        if rollback_witness(&self.folder).map_err(unusable)?.is_some() {
            clear_rollback(&self.folder).map_err(unusable)?;
        }
        Ok(stranded)
    }

    /// Works out what giving up `lost` would mean, and checks that this node is fit to survive. Returns
    /// the losses to record, earlier ones included, and the partitions that they strand.
    fn survey(&self, lost: &[NodeId]) -> Result<(Losses, Vec<PartitionId>), FolderError> {
        if lost.contains(&self.node_id()) {
            return Err(FolderError::OwnNode(self.node_id()));
        }
        let before = self.identity.losses();
        let mut losses = before.clone();
        losses.nodes.extend(lost);
        losses.nodes.sort();
        losses.nodes.dedup();
        // A folder that was caught as an older copy may survive only if the peer that caught it is
        // lost. The writes that the copy has forgotten are then given up with the node that remembers
        // them.
        let witness = rollback_witness(&self.folder).map_err(unusable)?;
        if let Some(witness) = witness.filter(|witness| !losses.nodes.contains(witness)) {
            return Err(FolderError::RolledBack(witness));
        }
        let is_other_survivor = |node| node != self.node_id() && !losses.nodes.contains(&node);
        let (mut stranded, mut recoveries) = (Vec::new(), before.recoveries);
        for id in self.partitions() {
            let (_, state) = self.stored(id)?;
            recoveries = recoveries.max(Losses::recoveries_by(state.term));
            if let Some((_, latest)) = state.memberships.last().filter(|(_, it)| losses.strand(it))
            {
                if latest.members().iter().any(|member| is_other_survivor(member.node)) {
                    self.verify(id).map_err(|cause| FolderError::UnfitReplica(id, cause.into()))?;
                }
                stranded.push(id);
            }
        }
        if losses != before {
            losses.recoveries = recoveries.checked_add(1).ok_or(FolderError::TooManyRecoveries)?;
        }
        Ok((losses, stranded))
    }

    fn stored(&self, id: PartitionId) -> Result<(GroupInfo, HardState), FolderError> {
        let info = self.log.group(group(id)).ok_or(FolderError::UnknownPartition(id))?;
        let state = state::state_of(&info).map_err(unusable)?;
        Ok((info, state))
    }
}

impl fmt::Debug for StoppedNode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("StoppedNode").field(&self.folder).finish()
    }
}

fn unusable(error: impl Into<BoxError>) -> FolderError {
    FolderError::Unusable(error.into())
}
