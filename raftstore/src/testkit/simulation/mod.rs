//! Runs a user's state machine on a simulated cluster, whose every choice comes from a seed.
//!
//! The nodes in `node` run the library's own Raft, on the disks in `disk`. This file is their network and
//! their clock, and injects the faults. `referee` compares what the machines do. Nothing here starts a thread
//! or reads a clock, so a seed gives the same run every time, if the machine is deterministic.

mod disk;
mod node;
mod referee;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use consensus::host::Operation;
use consensus::{Instant, MemberChange, MemberType, NodeId, Proposal};
use fastrand::Rng;

use crate::api::{BoxError, StateMachine};
use node::{Node, Parcel, Surroundings};
use referee::Referee;

const NODES: u64 = 4;
const VOTERS: usize = 3;
/// The simulated time between two steps.
const STEP: Duration = Duration::from_millis(20);
/// How many steps have faults and commands, which makes a minute.
const STORMY_STEPS: usize = 3000;
/// How many more steps the replicas may take to catch up.
const CALM_STEPS: usize = 10_000;

/// What [`simulate`] has found wrong, and the seed that shows it again.
#[derive(Debug, thiserror::Error)]
#[error("with seed {seed}, {cause}")]
#[non_exhaustive]
pub struct Divergence {
    /// The seed of the run.
    pub seed: u64,
    /// Which replicas differed, where and how, or else how a machine failed.
    pub cause: String,
}

/// What the runs of a [`simulate`] call went through, added up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Coverage {
    /// The commands that were applied, each counted once.
    pub commands: u64,
    /// The times that a node crashed, and lost what it had not synced.
    pub crashes: u64,
    /// The times that a node was cut off.
    pub cuts: u64,
    /// The snapshots that were restored, at a start or from a leader.
    pub restores: u64,
    /// The replicas that were dropped, because they had moved to another node.
    pub moves: u64,
}

/// Runs your state machine on a simulated cluster, once for each seed, and compares its replicas.
///
/// A run is a simulated minute of one partition with three voters on four nodes. Nodes crash and are cut off,
/// logs are compacted, snapshots are sent, and replicas move. Replicas must give the same reply to each
/// command. Wherever two have applied the same entries, they must also give the same answers to `queries`, and
/// have the same [digest](StateMachine::digest) and the same [wake](StateMachine::next_wake).
///
/// `open` makes a machine whose data, if it stores any, is in the given folder. `command` makes a command
/// from a random number. Commands have no request ids and no sessions.
pub fn simulate<M: StateMachine, C: Into<Bytes>>(
    seeds: Range<u64>,
    open: impl Fn(&Path) -> Result<M, BoxError>,
    command: impl Fn(u64) -> C,
    queries: &[&[u8]],
) -> Result<Coverage, Divergence> {
    let open = |folder: &Path| Ok(Box::new(open(folder)?) as Box<dyn StateMachine>);
    let mut coverage = Coverage::default();
    for seed in seeds {
        let run = || {
            let (random, referee) = (Rng::with_seed(seed), Referee::new(queries));
            let around =
                Surroundings { now: Instant::START, random, referee, open: &open, coverage };
            Cluster::start(around)?.run(&|number| command(number).into())
        };
        let panicked = |_| Err("the run panicked, with the message above".into());
        let result = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(panicked);
        coverage =
            result.map_err(|cause: BoxError| Divergence { seed, cause: cause.to_string() })?;
    }
    Ok(coverage)
}

struct Cluster<'a> {
    nodes: BTreeMap<NodeId, Node>,
    /// What is on its way over each link, by sender and receiver. Two nodes that are not linked have no entry.
    links: BTreeMap<(NodeId, NodeId), VecDeque<Parcel>>,
    cut_off: Option<NodeId>,
    around: Surroundings<'a>,
}

impl<'a> Cluster<'a> {
    fn start(mut around: Surroundings<'a>) -> Result<Self, BoxError> {
        let all: Vec<_> = (1..=NODES).map(NodeId).collect();
        let start = |&id| Ok((id, Node::found(id, &all, &all[..VOTERS], &mut around)?));
        let nodes = all.iter().map(start).collect::<Result<_, BoxError>>()?;
        Ok(Self { nodes, links: BTreeMap::new(), cut_off: None, around })
    }

    fn run(mut self, command: &dyn Fn(u64) -> Bytes) -> Result<Coverage, BoxError> {
        for _ in 0..STORMY_STEPS {
            self.disturb(command)?;
            self.step()?;
        }
        self.cut_off = None;
        self.nodes.values_mut().try_for_each(|node| node.start(&mut self.around))?;
        for _ in 0..CALM_STEPS {
            self.step()?;
            let goal = self.nodes.values().find_map(Node::goal);
            if goal.is_some_and(|(members, last)| {
                members.iter().all(|it| self.nodes[it].applied() == last)
            }) {
                self.around.coverage.commands += self.around.referee.commands();
                return Ok(self.around.coverage);
            }
        }
        Err("the replicas did not catch up once the faults had ended".into())
    }

    /// Makes this step's random choice: mostly a command or nothing, and now and then a fault or its end.
    fn disturb(&mut self, command: &dyn Fn(u64) -> Bytes) -> Result<(), BoxError> {
        let Surroundings { random, coverage, .. } = &mut self.around;
        let (chosen, draw) = (NodeId(random.u64(1..=NODES)), random.u32(..1000));
        let node = self.nodes.get_mut(&chosen).expect("it is one of the nodes");
        match draw {
            0..4 => coverage.crashes += u64::from(node.crash()),
            4..7 => {
                self.cut_off = Some(chosen);
                coverage.cuts += 1;
            }
            7..17 => self.cut_off = None,
            17..27 => node.compact(),
            27..32 => {
                let change = |node| match node == chosen {
                    true => MemberChange::Remove(node),
                    false => MemberChange::Add(node, MemberType::Active),
                };
                let changes =
                    Operation::ChangeMembers(self.nodes.keys().copied().map(change).collect());
                self.nodes.values_mut().for_each(|node| node.request_if_leading(changes.clone()));
            }
            32..100 => node.start(&mut self.around)?,
            100..200 => {
                for _ in 0..random.usize(1..6) {
                    let submit =
                        Operation::Submit(Proposal { label: None, data: command(random.u64(..)) });
                    self.nodes
                        .values_mut()
                        .for_each(|node| node.request_if_leading(submit.clone()));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Lets time pass, and gives each running node one turn. A link is sometimes slow, and delivers nothing.
    fn step(&mut self) -> Result<(), BoxError> {
        self.around.now = self.around.now + STEP;
        self.nodes.values_mut().for_each(|node| node.begin_turn(&mut self.around));
        self.rewire();
        for (&(from, to), parcels) in &mut self.links {
            let node = self.nodes.get_mut(&to).expect("it is one of the nodes");
            let count = if self.around.random.u8(..8) == 0 { 0 } else { parcels.len() };
            parcels.drain(..count).for_each(|parcel| node.receive(from, parcel));
        }
        for (&from, node) in &mut self.nodes {
            let sent = node
                .end_turn(&mut self.around)
                .map_err(|cause| format!("on node {from}, {cause}"))?;
            for (to, parcel) in sent {
                self.links.entry((from, to)).and_modify(|parcels| parcels.push_back(parcel));
            }
        }
        Ok(())
    }

    /// Links the nodes that run and are not cut off, and ends all other links.
    fn rewire(&mut self) {
        let is_reachable =
            |(id, node): (&NodeId, &Node)| node.is_running() && self.cut_off != Some(*id);
        let reachable: Vec<_> =
            self.nodes.iter().filter(|it| is_reachable(*it)).map(|it| *it.0).collect();
        for (&from, node) in &mut self.nodes {
            for to in (1..=NODES).map(NodeId).filter(|to| *to != from) {
                let is_wanted = reachable.contains(&from) && reachable.contains(&to);
                if is_wanted != self.links.contains_key(&(from, to)) {
                    node.set_linked(to, is_wanted, self.around.now);
                    match is_wanted {
                        true => self.links.insert((from, to), VecDeque::new()),
                        false => self.links.remove(&(from, to)),
                    };
                }
            }
        }
    }
}
