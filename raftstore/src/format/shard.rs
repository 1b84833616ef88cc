//! A message from one worker's shard to another's: a lane's block, acknowledgement or end, or a
//! question or an answer that confirms reads.
//!
//! The message is [packed], and the commands of its block follow it, if it has one. The
//! commands stay in the frame's buffer all the way to the state machines.

use std::sync::Arc;

use bytes::Bytes;
use consensus::{
    Block, BondedFollower, Elapsed, Index, LabelKind, LaneId, PartitionId, ReplicaId, Round, Run,
    RunId, ShardBody, ShardMessage, Term, TermTag, Timestamp, WorkerId,
};
use serde::{Deserialize, Serialize};

use super::archive::{FormatError, formats};
use super::packed;

/// About the encoded size of a run, with the length of one command. It serves to size the buffer.
const RUN_BYTES: usize = 24;

formats! {
    ShardFrame = "shard message", version 1;
}

/// The wire form of a [`ShardMessage`]. `from` and `to` are workers.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ShardFrame {
    from: u8,
    to: u8,
    body: WireBody,
}

/// The wire form of a [`ShardBody`].
#[derive(Debug, Serialize, Deserialize)]
enum WireBody {
    Replicate {
        lane: u32,
        left_out: Vec<u64>,
        block: Option<WireBlock>,
        committed: u64,
    },
    /// Each exception is a group and a run.
    Acknowledge {
        lane: u32,
        exceptions: Vec<(u64, u64)>,
        durable: u64,
    },
    Close {
        lane: u32,
    },
    Confirm {
        round: u64,
        groups: Vec<WireBondedFollower>,
    },
    Confirmed {
        round: u64,
        groups: Vec<WireBondedFollower>,
    },
}

/// The wire form of a [`Block`], without the bytes of its commands.
#[derive(Debug, Serialize, Deserialize)]
struct WireBlock {
    time: u64,
    runs: Vec<WireRun>,
    /// The length of each command.
    lengths: Vec<u32>,
}

/// The wire form of a [`Run`]. Its commands are the next `count` of the block.
#[derive(Debug, Serialize, Deserialize)]
struct WireRun {
    group: u64,
    term: u64,
    tag: [u8; 3],
    first: u64,
    clock: u64,
    labels: WireLabels,
    count: u32,
}

#[derive(Debug, Serialize, Deserialize)]
enum WireLabels {
    None,
    Requests,
    Directives,
}

/// The wire form of a [`BondedFollower`].
#[derive(Debug, Serialize, Deserialize)]
struct WireBondedFollower {
    group: u64,
    replica: u64,
    term: u64,
}

/// Returns the packed message, and the commands that are to follow it in the frame.
pub(super) fn encode(message: &ShardMessage) -> (Vec<u8>, Bytes) {
    let followers = |groups: &[BondedFollower]| {
        let wire = |it: &BondedFollower| WireBondedFollower {
            group: it.group.0,
            replica: it.replica.0,
            term: it.term.0,
        };
        groups.iter().map(wire).collect()
    };
    let mut carried = None;
    let body = match &message.body {
        ShardBody::Replicate { lane, left_out, block, committed } => {
            carried = block.as_deref();
            let left_out = left_out.iter().map(|group| group.0).collect();
            WireBody::Replicate {
                lane: lane.0,
                left_out,
                block: carried.map(WireBlock::of),
                committed: committed.0,
            }
        }
        ShardBody::Acknowledge { lane, exceptions, durable } => {
            let exceptions = exceptions.iter().map(|(group, run)| (group.0, run.0)).collect();
            WireBody::Acknowledge { lane: lane.0, exceptions, durable: durable.0 }
        }
        ShardBody::Close(lane) => WireBody::Close { lane: lane.0 },
        ShardBody::Confirm(round, groups) => {
            WireBody::Confirm { round: round.0, groups: followers(groups) }
        }
        ShardBody::Confirmed(round, groups) => {
            WireBody::Confirmed { round: round.0, groups: followers(groups) }
        }
    };
    let capacity = RUN_BYTES * (2 + carried.map_or(0, |block| block.runs().len()));
    let packed =
        packed::encode(&ShardFrame { from: message.from.0, to: message.to.0, body }, capacity);
    (packed, carried.map(|block| block.data().clone()).unwrap_or_default())
}

pub(super) fn decode(bytes: &[u8], commands: Bytes) -> Result<ShardMessage, FormatError> {
    let followers = |groups: Vec<WireBondedFollower>| {
        let of = |WireBondedFollower { group, replica, term }| BondedFollower {
            group: PartitionId(group),
            replica: ReplicaId(replica),
            term: Term(term),
        };
        groups.into_iter().map(of).collect()
    };
    let ShardFrame { from, to, body } = packed::decode(bytes)?;
    let body = match body {
        WireBody::Replicate { lane, left_out, block, committed } => ShardBody::Replicate {
            lane: LaneId(lane),
            left_out: left_out.into_iter().map(PartitionId).collect(),
            block: block.map(|block| block.with(commands).map(Arc::new)).transpose()?,
            committed: RunId(committed),
        },
        WireBody::Acknowledge { lane, exceptions, durable } => ShardBody::Acknowledge {
            lane: LaneId(lane),
            exceptions: exceptions
                .into_iter()
                .map(|(group, run)| (PartitionId(group), RunId(run)))
                .collect(),
            durable: RunId(durable),
        },
        WireBody::Close { lane } => ShardBody::Close(LaneId(lane)),
        WireBody::Confirm { round, groups } => ShardBody::Confirm(Round(round), followers(groups)),
        WireBody::Confirmed { round, groups } => {
            ShardBody::Confirmed(Round(round), followers(groups))
        }
    };
    Ok(ShardMessage { from: WorkerId(from), to: WorkerId(to), body })
}

impl WireBlock {
    fn of(block: &Block) -> Self {
        let run = |run: &Run| WireRun {
            group: run.group.0,
            term: run.term.0,
            tag: run.tag.0,
            first: run.first.0,
            clock: run.clock.0,
            labels: match run.labels {
                None => WireLabels::None,
                Some(LabelKind::Request) => WireLabels::Requests,
                Some(LabelKind::Directive) => WireLabels::Directives,
            },
            count: run.commands.len() as u32,
        };
        Self {
            time: block.time().0,
            runs: block.runs().iter().map(run).collect(),
            lengths: block.lengths().collect(),
        }
    }

    /// Rebuilds the block around its `commands`. Fails if the runs and the lengths do not fit them.
    fn with(self, commands: Bytes) -> Result<Block, FormatError> {
        let mut next = 0_u32;
        let run = |run: WireRun| {
            let start = next;
            next = next.saturating_add(run.count);
            Run {
                group: PartitionId(run.group),
                term: Term(run.term),
                tag: TermTag(run.tag),
                first: Index(run.first),
                clock: Elapsed(run.clock),
                labels: match run.labels {
                    WireLabels::None => None,
                    WireLabels::Requests => Some(LabelKind::Request),
                    WireLabels::Directives => Some(LabelKind::Directive),
                },
                commands: start..next,
            }
        };
        Block::new(
            Timestamp(self.time),
            self.runs.into_iter().map(run).collect(),
            self.lengths,
            commands,
        )
        .ok_or_else(|| FormatError::malformed::<ShardFrame>("its runs do not fit its commands"))
    }
}
