//! The thread that steps every group.
//!
//! A turn takes in all that has queued, advances each group that it touched, and then sends
//! one frame to each node, one batch to the writer and one batch of answers.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use bench_harness::{NodeStatus, REPLICAS, Setup};
use bytes::Bytes;
use raft::{Config, INVALID_ID, NO_LIMIT};
use tokio::sync::mpsc::UnboundedSender;

use crate::group::{Group, Output};
use crate::intake::{Answers, Proposal};
use crate::link::Links;
use crate::wire::take_message;
use crate::writer::{Batch, Writer};

const ROUND: Duration = Duration::from_millis(100);
const ELECTION_TICKS: usize = 10;
/// From here on, heartbeats every 100 ms would take a noticeable share of the processor.
const MANY_PARTITIONS: u64 = 500;
/// Keeps a flood of events from putting off ticks and answers for ever.
const MAX_TURN_EVENTS: usize = 256;
/// About as many groups as stay in the processor's cache between being stepped and advanced.
const CACHED_GROUPS: usize = 128;

pub(crate) enum Event {
    Proposals(Vec<Proposal>),
    Frame(Bytes),
    /// Partitions, each with the number of a `Ready` that is now durable.
    Synced(Vec<(usize, u64)>),
    Summarize(mpsc::Sender<Summary>),
}

pub(crate) struct Summary {
    pub(crate) led: Vec<u64>,
    pub(crate) status: NodeStatus,
    pub(crate) counts: Vec<u64>,
}

/// The groups, and which of them this turn has touched.
struct Groups {
    all: Vec<Group>,
    is_touched: Vec<bool>,
    touched: Vec<usize>,
}

impl Groups {
    fn touch(&mut self, partition: usize) -> &mut Group {
        if !std::mem::replace(&mut self.is_touched[partition], true) {
            self.touched.push(partition);
        }
        &mut self.all[partition]
    }
}

pub(crate) struct Store {
    groups: Groups,
    /// Each round ticks one group in this many, which spreads the heartbeats out.
    rounds_per_tick: usize,
    output: Output,
    inbox: mpsc::Receiver<Event>,
    writer: Arc<Writer>,
    links: Arc<Links>,
    answers: UnboundedSender<Answers>,
}

impl Store {
    pub(crate) fn new(
        setup: &Setup,
        inbox: mpsc::Receiver<Event>,
        writer: Arc<Writer>,
        links: Arc<Links>,
        answers: UnboundedSender<Answers>,
    ) -> Result<Self> {
        // Many groups get TiKV's defaults: heartbeats every 2 s, and an election timeout of 10 s.
        let many = setup.partitions >= MANY_PARTITIONS;
        let (rounds_per_tick, heartbeat_tick) = if many { (10, 2) } else { (1, 1) };
        let config = Config {
            heartbeat_tick,
            election_tick: ELECTION_TICKS,
            pre_vote: true,
            check_quorum: true,
            batch_append: true,
            skip_bcast_commit: true,
            // Each follower's window is a ring, and a long one would miss the cache.
            max_inflight_msgs: if many { 8 } else { 256 },
            max_size_per_msg: NO_LIMIT,
            ..Config::new(setup.node as u64 + 1)
        };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let partitions = setup.partitions as usize;
        let mut groups = Groups {
            all: (0..partitions)
                .map(|partition| Group::new(partition, &config, &logger))
                .collect::<Result<_>>()?,
            is_touched: vec![false; partitions],
            touched: Vec::new(),
        };
        for partition in (setup.node..partitions).step_by(REPLICAS) {
            groups.touch(partition).node.campaign()?;
        }
        Ok(Self {
            groups,
            rounds_per_tick,
            output: Output::default(),
            inbox,
            writer,
            links,
            answers,
        })
    }

    pub(crate) fn run(mut self) -> Result<()> {
        let writer = Arc::clone(&self.writer);
        for round in (0..self.rounds_per_tick).cycle() {
            writer.fill(|batch| self.tick(round, batch))?;
            self.send_output()?;
            // A late round is not made up for, so a stalled node does not start elections.
            let end = Instant::now() + ROUND;
            while let Some(left) = end.checked_duration_since(Instant::now())
                && let Ok(event) = self.inbox.recv_timeout(left)
            {
                writer.fill(|batch| self.turn(event, batch))?;
                self.send_output()?;
            }
        }
        Ok(())
    }

    fn turn(&mut self, first: Event, batch: &mut Batch) -> Result<()> {
        self.handle(first, batch)?;
        for _ in 1..MAX_TURN_EVENTS {
            match self.inbox.try_recv() {
                Ok(event) => self.handle(event, batch)?,
                Err(_) => break,
            }
        }
        self.advance(batch)
    }

    fn handle(&mut self, event: Event, batch: &mut Batch) -> Result<()> {
        match event {
            Event::Proposals(proposals) => {
                for proposal in proposals {
                    let group = self.groups.touch(proposal.partition);
                    group.gather(proposal.command, proposal.ticket, &mut self.output);
                }
            }
            Event::Frame(frame) => {
                let mut rest = &frame[..];
                while !rest.is_empty() {
                    let (partition, message) = take_message(&frame, &mut rest);
                    self.groups.touch(partition).node.step(message)?;
                    self.advance_while_cached(batch)?;
                }
            }
            Event::Synced(readies) => {
                for (partition, number) in readies {
                    self.groups.touch(partition).on_synced(number);
                    self.advance_while_cached(batch)?;
                }
            }
            Event::Summarize(reply) => {
                // A change of leader is counted only when its group is advanced.
                self.advance(batch)?;
                reply.send(self.summary())?;
            }
        }
        Ok(())
    }

    fn tick(&mut self, round: usize, batch: &mut Batch) -> Result<()> {
        for partition in (round..self.groups.all.len()).step_by(self.rounds_per_tick) {
            if self.groups.all[partition].node.tick() {
                self.groups.touch(partition);
            }
        }
        self.advance(batch)
    }

    fn advance_while_cached(&mut self, batch: &mut Batch) -> Result<()> {
        if self.groups.touched.len() >= CACHED_GROUPS {
            self.advance(batch)?;
        }
        Ok(())
    }

    fn advance(&mut self, batch: &mut Batch) -> Result<()> {
        for partition in self.groups.touched.drain(..) {
            self.groups.is_touched[partition] = false;
            self.groups.all[partition].advance(batch, &mut self.output)?;
        }
        Ok(())
    }

    fn send_output(&mut self) -> Result<()> {
        self.links.send(&mut self.output.messages);
        if !self.output.answers.is_empty() {
            self.answers.send(self.output.answers.split_off(0))?;
        }
        Ok(())
    }

    fn summary(&self) -> Summary {
        let groups = &self.groups.all;
        let led: Vec<_> = (0..)
            .zip(groups)
            .filter_map(|(partition, group)| group.leads().then_some(partition))
            .collect();
        let leaders = groups.iter().map(|group| group.node.raft.leader_id);
        Summary {
            status: NodeStatus {
                leading: led.len() as u64,
                leaderless: leaders.filter(|leader| *leader == INVALID_ID).count() as u64,
                leader_changes: self.output.leader_changes,
            },
            led,
            counts: groups.iter().map(|group| group.count).collect(),
        }
    }
}
