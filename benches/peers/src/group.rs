//! One Raft group and its counting state machine.

use std::collections::VecDeque;

use anyhow::Result;
use bench_harness::Refusal;
use bytes::Bytes;
use raft::prelude::{Entry, HardState, Message, MessageType};
use raft::{Config, INVALID_ID, RawNode, StateRole};
use raft_engine::{Command, MessageExt};

use crate::cache::Cache;
use crate::intake::{Answers, Ticket};
use crate::wire::Frames;
use crate::writer::Batch;

/// With either this many entries or this many bytes, the engine's purge has little to rewrite.
const COMPACT_FROM_ENTRIES: u64 = 16;
const COMPACT_FROM_BYTES: usize = 4 << 10;
/// Followers are told at once that a command this large is committed, so that they can let it go.
const ANNOUNCED_FROM_BYTES: usize = 1 << 10;
const HARD_STATE_KEY: &[u8] = b"hard state";

struct Entries;

impl MessageExt for Entries {
    type Entry = Entry;

    fn index(entry: &Entry) -> u64 {
        entry.index
    }
}

/// What groups produce that does not wait for a sync.
#[derive(Default)]
pub(crate) struct Output {
    pub(crate) messages: Frames,
    pub(crate) answers: Answers,
    pub(crate) leader_changes: u64,
}

pub(crate) struct Group {
    pub(crate) node: RawNode<Cache>,
    partition: usize,
    /// Commands applied.
    pub(crate) count: u64,
    applied_term: u64,
    /// This turn's commands, which are proposed together.
    gathered: Vec<Entry>,
    /// One for each command of this leader's term that is not applied, in the log's order.
    tickets: VecDeque<Ticket>,
    /// How many of its readies are with the writer.
    unsynced: u32,
    compacted_index: u64,
    /// Dropped from the cache since the engine was last told to compact.
    dropped_bytes: usize,
    /// The term and vote that were last written.
    vote: (u64, u64),
}

impl Group {
    pub(crate) fn new(partition: usize, config: &Config, logger: &slog::Logger) -> Result<Self> {
        Ok(Self {
            node: RawNode::new(config, Cache::default(), logger)?,
            partition,
            count: 0,
            applied_term: 0,
            gathered: Vec::new(),
            tickets: VecDeque::new(),
            unsynced: 0,
            compacted_index: 0,
            dropped_bytes: 0,
            vote: (0, INVALID_ID),
        })
    }

    pub(crate) fn leads(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    pub(crate) fn gather(&mut self, data: Bytes, ticket: Ticket, output: &mut Output) {
        if self.leads() {
            self.gathered.push(Entry { data, ..Entry::default() });
            self.tickets.push_back(ticket);
        } else {
            output.answers.push((ticket, Err(Refusal::NotApplied)));
        }
    }

    pub(crate) fn on_synced(&mut self, ready_number: u64) {
        self.unsynced -= 1;
        self.node.on_persist_ready(ready_number);
    }

    /// Proposes what has gathered, and handles the group's `Ready` without waiting for the disk.
    pub(crate) fn advance(&mut self, batch: &mut Batch, output: &mut Output) -> Result<()> {
        let entries = std::mem::take(&mut self.gathered);
        if let Some(last) = entries.last()
            && self.leads()
        {
            self.node.skip_bcast_commit(last.data.len() < ANNOUNCED_FROM_BYTES);
            self.node.raft.step(Message {
                msg_type: MessageType::MsgPropose,
                from: self.node.raft.id,
                entries: entries.into(),
                ..Message::default()
            })?;
        }
        if self.node.has_ready() {
            self.handle_ready(batch, output)?;
        }
        self.compact(batch);
        Ok(())
    }

    fn handle_ready(&mut self, batch: &mut Batch, output: &mut Output) -> Result<()> {
        let mut ready = self.node.ready();
        if let Some(state) = ready.ss() {
            output.leader_changes += u64::from(state.leader_id != INVALID_ID);
            if !self.leads() {
                let lost = self.tickets.drain(..);
                (output.answers).extend(lost.map(|ticket| (ticket, Err(Refusal::Unknown))));
            }
        }
        // A change to the commit index alone is not worth a write.
        if ready.must_sync() {
            let (log, group) = (&mut batch.log, self.partition as u64);
            log.add_entries::<Entries>(group, ready.entries())?;
            let voted = |state: &&HardState| (state.term, state.vote) != self.vote;
            if let Some(state) = ready.hs().filter(voted) {
                log.put_message(group, HARD_STATE_KEY.into(), state)?;
                self.vote = (state.term, state.vote);
            }
            self.node.mut_store().append(ready.take_entries());
            batch.readies.push((self.partition, ready.number()));
            self.unsynced += 1;
        }
        // A leader's messages go at once. The others' wait for all that the group has written.
        for message in ready.messages() {
            output.messages.push(self.partition, message);
        }
        let after_sync = match self.unsynced {
            0 => &mut output.messages,
            _ => &mut batch.messages,
        };
        for message in ready.persisted_messages() {
            after_sync.push(self.partition, message);
        }
        for entry in ready.committed_entries() {
            self.apply(entry, &mut output.answers);
        }
        let number = ready.number();
        self.node.advance_append_async(ready);
        self.node.advance_apply();
        if self.unsynced == 0 {
            self.node.on_persist_ready(number);
        }
        Ok(())
    }

    fn apply(&mut self, entry: &Entry, answers: &mut Answers) {
        // A term's first entry is the new leader's own, and a command may be as empty as that is.
        if std::mem::replace(&mut self.applied_term, entry.term) == entry.term {
            self.count += 1;
            if entry.term == self.node.raft.term {
                answers.extend(self.tickets.pop_front().map(|ticket| (ticket, Ok(()))));
            }
        }
    }

    /// Drops what is applied here and, on a leader, is on both followers.
    fn compact(&mut self, batch: &mut Batch) {
        let raft = &self.node.raft;
        let mut index = raft.raft_log.applied;
        if index <= self.node.store().dropped_index() {
            return;
        }
        if self.leads() {
            index = (raft.prs().iter()).fold(index, |least, (_, peer)| least.min(peer.matched));
        }
        self.dropped_bytes += self.node.mut_store().drop_through(index);
        if index >= self.compacted_index + COMPACT_FROM_ENTRIES
            || self.dropped_bytes >= COMPACT_FROM_BYTES
        {
            (self.compacted_index, self.dropped_bytes) = (index, 0);
            (batch.log).add_command(self.partition as u64, Command::Compact { index: index + 1 });
        }
    }
}
