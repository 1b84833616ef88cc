//! A block: the commands that one lane took in one turn, arranged by group, in one buffer.
//!
//! The leader gathers commands in an [`OpenBlock`], and turns that into a [`Block`] when the turn ends
//! or the block is full.

use std::ops::Range;

use bytes::Bytes;

use crate::{
    CallerId, Command, Elapsed, Entry, Index, Label, LabelKind, PartitionId, Payload, Proposal,
    Term, TermTag, Timestamp,
};

/// Consecutive commands of one group in a block. Their entries share a term and a clock reading, so
/// those are stored once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    /// The group whose log the commands belong to.
    pub group: PartitionId,
    /// The term of the group's leader, and so of every entry in the run.
    pub term: Term,
    /// The tag of that term.
    pub tag: TermTag,
    /// The index of the first command.
    pub first: Index,
    /// The partition clock when the leader took the last command.
    pub clock: Elapsed,
    /// The kind of label that each command starts with, if they have labels.
    pub labels: Option<LabelKind>,
    /// Which of the block's commands these are. There is at least one.
    pub commands: Range<u32>,
}

impl Run {
    /// The index of the last command.
    pub fn last(&self) -> Index {
        self.first + (self.commands.len() as u64 - 1)
    }

    /// The positions of the commands in their block.
    pub fn positions(&self) -> Range<usize> {
        self.commands.start as usize..self.commands.end as usize
    }
}

/// The commands of many groups. The same buffer goes to every follower, to the journal, and to the
/// state machines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    time: Timestamp,
    runs: Vec<Run>,
    /// Where each command starts in `data`, and then where the last one ends.
    bounds: Vec<u32>,
    data: Bytes,
}

impl Block {
    /// Builds a block from its parts, or returns `None` if they do not fit each other. The runs must
    /// cover all the commands, in order, and `lengths` gives the length of each command in `data`.
    pub fn new(
        time: Timestamp,
        runs: Vec<Run>,
        lengths: impl IntoIterator<Item = u32>,
        data: Bytes,
    ) -> Option<Self> {
        let lengths = lengths.into_iter();
        let mut bounds = Vec::with_capacity(lengths.size_hint().0 + 1);
        let mut end = 0_u32;
        bounds.push(end);
        for length in lengths {
            end = end.checked_add(length)?;
            bounds.push(end);
        }
        let block = (end as usize == data.len()).then_some(Self { time, runs, bounds, data })?;
        let mut next = 0;
        for run in &block.runs {
            let is_sound = run.commands.start == next
                && (next + 1..block.bounds.len() as u32).contains(&run.commands.end)
                && (1..u64::MAX / 2).contains(&run.first.0)
                && (run.labels.is_none() || block.commands(run).all(|it| it.len() >= Label::BYTES));
            next = is_sound.then_some(run.commands.end)?;
        }
        (next as usize + 1 == block.bounds.len()).then_some(block)
    }

    /// The leader's wall clock when it ended the block.
    pub fn time(&self) -> Timestamp {
        self.time
    }

    /// The runs. Those of one group are in the order of their indexes.
    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    /// The bytes of all commands, joined.
    pub fn data(&self) -> &Bytes {
        &self.data
    }

    /// The length of each command in [`data`](Self::data).
    pub fn lengths(&self) -> impl ExactSizeIterator<Item = u32> {
        self.bounds.windows(2).map(|pair| pair[1] - pair[0])
    }

    /// Where each command of `run` starts in [`data`](Self::data), and then where the last one ends.
    pub fn bounds(&self, run: &Run) -> &[u32] {
        &self.bounds[run.positions().start..=run.positions().end]
    }

    /// The bytes of each command of `run`, with its label in front if it has one.
    pub fn commands(&self, run: &Run) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        run.positions().map(|position| &self.data[self.span(position)])
    }

    /// The entries of `run`, which keep the whole block in memory for as long as they live.
    pub fn entries(&self, run: &Run) -> impl ExactSizeIterator<Item = Entry> {
        self.entries_from(run, |span| self.data.slice(span))
    }

    /// The entries of `run`, copied so that they do not keep the block in memory.
    pub fn copy_entries(&self, run: &Run) -> impl ExactSizeIterator<Item = Entry> {
        self.entries_from(run, |span| Bytes::copy_from_slice(&self.data[span]))
    }

    /// What the entries of `run` count for in a budget.
    pub fn weight_of(&self, run: &Run) -> usize {
        let Range { start, end } = run.positions();
        (self.bounds[end] - self.bounds[start]) as usize + (end - start) * size_of::<Entry>()
    }

    /// What the whole block counts for in a budget.
    pub fn weight(&self) -> usize {
        self.data.len() + (self.bounds.len() - 1) * size_of::<Entry>()
    }

    /// A block with only the runs whose position passes `keep`. It shares the whole buffer, so its runs
    /// no longer cover every command.
    pub(super) fn filtered(&self, keep: impl Fn(usize) -> bool) -> Self {
        let runs = self.runs.iter().enumerate().filter(|(at, _)| keep(*at));
        let runs = runs.map(|(_, run)| run.clone()).collect();
        Self { time: self.time, runs, bounds: self.bounds.clone(), data: self.data.clone() }
    }

    /// Where the command at `position` is in [`data`](Self::data).
    #[inline]
    pub fn span(&self, position: usize) -> Range<usize> {
        self.bounds[position] as usize..self.bounds[position + 1] as usize
    }

    /// The label of the command of `run` that is at `position`, and where its own bytes are in
    /// [`data`](Self::data).
    #[inline]
    pub fn command(&self, run: &Run, position: usize) -> (Option<Label>, Range<usize>) {
        let mut span = self.span(position);
        let label = run.labels.map(|kind| {
            let bytes = self.data[span.clone()].first_chunk().expect("the command has its label");
            span.start += Label::BYTES;
            Label { kind, bytes: *bytes }
        });
        (label, span)
    }

    fn entries_from(
        &self,
        run: &Run,
        take: impl Fn(Range<usize>) -> Bytes,
    ) -> impl ExactSizeIterator<Item = Entry> {
        run.positions().map(move |position| {
            let (label, span) = self.command(run, position);
            let command = Command { time: self.time, label, data: take(span) };
            Entry { term: run.term, clock: run.clock, payload: Payload::Command(command) }
        })
    }
}

/// The block that a leader is filling. The commands of different groups arrive interleaved, and are
/// sorted into their runs when the block ends.
#[derive(Debug, Default)]
pub(super) struct OpenBlock {
    /// Until the block ends, each run's range of commands starts at 0 and only counts them.
    pub(super) runs: Vec<Run>,
    /// Each command in order of arrival, with the position of its run and its caller.
    commands: Vec<(u32, Proposal, CallerId)>,
    data_bytes: usize,
}

impl OpenBlock {
    pub(super) fn weight(&self) -> usize {
        self.data_bytes + self.commands.len() * size_of::<Entry>()
    }

    /// Adds a command to the run at `position`.
    pub(super) fn push(&mut self, position: usize, proposal: Proposal, caller: CallerId) {
        self.runs[position].commands.end += 1;
        self.data_bytes += proposal.data.len() + proposal.label.map_or(0, |_| Label::BYTES);
        self.commands.push((position as u32, proposal, caller));
    }

    /// Ends the block, and returns it with the caller of each command.
    pub(super) fn seal(&mut self, time: Timestamp) -> (Block, Vec<CallerId>) {
        // The next block will be much like this one.
        let next_runs = Vec::with_capacity(self.runs.len());
        let mut runs = std::mem::replace(&mut self.runs, next_runs);
        // A counting sort: give each run its range, and then place each command in its run's range.
        let mut start = 0;
        for run in &mut runs {
            let count = std::mem::replace(&mut run.commands, start..start).end;
            start += count;
        }
        let mut order = vec![0_u32; self.commands.len()];
        for ((run, ..), arrival) in self.commands.iter().zip(0..) {
            let commands = &mut runs[*run as usize].commands;
            order[commands.end as usize] = arrival;
            commands.end += 1;
        }

        let mut data = Vec::with_capacity(std::mem::take(&mut self.data_bytes));
        let mut bounds = Vec::with_capacity(order.len() + 1);
        let mut callers = Vec::with_capacity(order.len());
        bounds.push(0);
        for arrival in order {
            let (_, proposal, caller) = &self.commands[arrival as usize];
            proposal.label.iter().for_each(|label| data.extend_from_slice(&label.bytes));
            data.extend_from_slice(&proposal.data);
            bounds.push(data.len() as u32);
            callers.push(*caller);
        }
        self.commands.clear();
        (Block { time, runs, bounds, data: data.into() }, callers)
    }
}
