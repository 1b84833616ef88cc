//! A node's disk: one journal for all of its replicas, and the stores of on-disk state machines.
//!
//! A record is *written* at once and *durable* when a sync ends. A crash keeps any prefix of the
//! unsynced records that [`Effects::records`](consensus::host::Effects::records) allows.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use consensus::{
    Entry, HardState, Index, Losses, Membership, NodeId, PartitionId, Payload, Position, ReplicaId,
    Stamp, StartHistory, Term, Write, WriteId,
};

use super::machine::Image;
use super::snapshots::Content;
use super::world::Config;
use super::{Coverage, Path};

#[derive(Clone, Debug)]
pub(super) enum Record {
    Write(PartitionId, Write),
    /// Makes this the replica's snapshot. If an install follows, a crash keeps both or neither.
    Snapshot(PartitionId, Content),
    /// Drops the replica and leaves a tombstone.
    Tombstone(PartitionId, ReplicaId),
    /// Ends a batch of the shard with this number.
    End(usize, WriteId),
}

/// What a disk holds of one group.
#[derive(Clone, Debug, Default)]
pub(super) struct Stored {
    /// `None` if there is no replica.
    pub(super) state: Option<HardState>,
    pub(super) compacted: Position,
    pub(super) entries: VecDeque<Entry>,
    pub(super) snapshot: Option<Content>,
    pub(super) tombstone: ReplicaId,
}

impl Stored {
    pub(super) fn last(&self) -> Index {
        self.compacted.index + self.entries.len() as u64
    }

    pub(super) fn entry(&self, index: Index) -> Option<&Entry> {
        let offset = index.0.checked_sub(self.compacted.index.0 + 1)?;
        self.entries.get(offset as usize)
    }

    pub(super) fn term_at(&self, index: Index) -> Option<Term> {
        let compacted = (index == self.compacted.index).then_some(self.compacted.term);
        compacted.or(self.entry(index).map(|entry| entry.term))
    }

    /// Whether the entry is in the log, or so old that it is compacted.
    pub(super) fn holds(&self, position: Position) -> bool {
        position.index < self.compacted.index || self.term_at(position.index) == Some(position.term)
    }

    /// The last membership among the entries after `after`, up to `through`.
    pub(super) fn membership_in(&self, after: Index, through: Index) -> Option<&Membership> {
        (after.0 + 1..=through.0).rev().find_map(|index| match &self.entry(Index(index))?.payload {
            Payload::Membership(membership) => Some(&**membership),
            _ => None,
        })
    }

    fn write(&mut self, write: Write) {
        let is_first = self.state.is_none() && !matches!(write, Write::State(_));
        assert!(!is_first, "{write:?} came before the replica's state");
        match write {
            Write::State(state) => self.state = Some(*state),
            Write::Truncate(keep) => self.entries.truncate((keep - self.compacted.index) as usize),
            Write::Install(meta) => {
                let kept = self.snapshot.as_ref().map(|snapshot| &snapshot.meta);
                assert_eq!(kept, Some(&meta), "another snapshot was accepted last");
                self.entries.clear();
                self.compacted = meta.position;
            }
            Write::Append(index, entry) => {
                assert_eq!(index, self.last() + 1, "an append is not at the log's end");
                self.entries.push_back(entry);
            }
            Write::Compact(index) => {
                let term = self.term_at(index).expect("a compaction is within the log");
                self.entries.drain(..(index - self.compacted.index) as usize);
                self.compacted = Position { term, index };
            }
        }
    }
}

/// One node's disk. It holds each group twice: as written so far, and as it would be found if a crash
/// lost every unsynced record.
#[derive(Clone, Debug, Default)]
pub(crate) struct Disk {
    written: Vec<Stored>,
    durable: Vec<Stored>,
    /// What each on-disk state machine last flushed.
    stores: Vec<Image>,
    /// Each record, with whether a crash may cut the journal just before it.
    unsynced: VecDeque<(Record, bool)>,
    /// How many syncs have ended.
    pub(super) synced: u64,
    pub(super) start_history: StartHistory,
    /// The last stamp from each peer, in memory and as it was last stored.
    pub(super) heard: BTreeMap<NodeId, Stamp>,
    pub(super) stored_heard: BTreeMap<NodeId, Stamp>,
    /// The node may not start: a peer has shown this disk to be an older copy, or the node has been
    /// given up or is being kept away.
    pub(super) is_barred: bool,
    pub(super) losses: Losses,
    /// The nodes that have recorded this disk.
    pub(super) met: BTreeSet<NodeId>,
}

impl Disk {
    pub(super) fn new(config: &Config) -> Self {
        let groups = config.groups as usize;
        Self {
            written: vec![Stored::default(); groups],
            durable: vec![Stored::default(); groups],
            stores: vec![Image::default(); groups],
            met: config.node_ids().filter(|_| config.have_met).collect(),
            ..Self::default()
        }
    }

    pub(super) fn has_met(&self, node: NodeId) -> bool {
        self.met.contains(&node) || self.losses.nodes.contains(&node)
    }

    pub(super) fn stamp(&self) -> Stamp {
        self.start_history.stamp(self.synced)
    }

    /// Changes what is stored of a group, while the process is down.
    pub(super) fn edit(&mut self, group: PartitionId, edit: impl FnOnce(&mut Stored)) {
        edit(&mut self.durable[group.0 as usize]);
        self.written[group.0 as usize] = self.durable(group).clone();
    }

    pub(super) fn written(&self, group: PartitionId) -> &Stored {
        &self.written[group.0 as usize]
    }

    pub(super) fn durable(&self, group: PartitionId) -> &Stored {
        &self.durable[group.0 as usize]
    }

    pub(super) fn store(&mut self, group: PartitionId) -> &mut Image {
        &mut self.stores[group.0 as usize]
    }

    pub(super) fn unsynced(&self) -> usize {
        self.unsynced.len()
    }

    /// How many unsynced records there are, up to the end of the oldest batch.
    pub(super) fn oldest_batch(&self) -> usize {
        let end = self.unsynced.iter().position(|(record, _)| matches!(record, Record::End(..)));
        end.map_or(self.unsynced.len(), |end| end + 1)
    }

    pub(super) fn has_unsynced(&self, group: PartitionId) -> bool {
        self.unsynced.iter().any(|(record, _)| match record {
            Record::Write(id, _) | Record::Snapshot(id, _) | Record::Tombstone(id, _) => {
                *id == group
            }
            Record::End(..) => false,
        })
    }

    pub(super) fn push(&mut self, record: Record, begins_step: bool) {
        replay(&mut self.written, record.clone());
        self.unsynced.push_back((record, begins_step));
    }

    /// Makes the oldest `count` records durable. Returns the batches that they end.
    pub(super) fn sync(&mut self, count: usize) -> Vec<(usize, WriteId)> {
        let mut batches = Vec::new();
        self.synced += u64::from(count > 0);
        for (record, _) in self.unsynced.drain(..count) {
            match record {
                Record::End(shard, id) => batches.push((shard, id)),
                Record::Tombstone(group, _) => self.stores[group.0 as usize] = Image::default(),
                _ => {}
            }
            replay(&mut self.durable, record);
        }
        batches
    }

    /// Loses power. With `random`, some of the unsynced records may have reached the disk.
    pub(super) fn crash(&mut self, random: Option<&mut fastrand::Rng>, coverage: &mut Coverage) {
        let ends_batch =
            |kept: usize| kept == 0 || matches!(self.unsynced[kept - 1].0, Record::End(..));
        let may_keep = |&kept: &usize| {
            let next = self.unsynced.get(kept);
            ends_batch(kept) || matches!(next, None | Some((_, true)))
        };
        let choices: Vec<_> = (0..=self.unsynced.len()).filter(may_keep).collect();
        let kept = random.and_then(|random| random.choice(choices)).unwrap_or(0);
        if kept < self.unsynced.len() {
            coverage.note(if ends_batch(kept) { Path::LostWrites } else { Path::TornBatch });
        }
        self.sync(kept);
        self.unsynced.clear();
        self.written.clone_from(&self.durable);
        self.heard.clone_from(&self.stored_heard);
    }
}

fn replay(groups: &mut [Stored], record: Record) {
    match record {
        Record::Write(group, write) => groups[group.0 as usize].write(write),
        Record::Snapshot(group, snapshot) => groups[group.0 as usize].snapshot = Some(snapshot),
        Record::Tombstone(group, replica) => {
            let stored = &mut groups[group.0 as usize];
            *stored = Stored { tombstone: stored.tombstone.max(replica), ..Stored::default() };
        }
        Record::End(..) => {}
    }
}
