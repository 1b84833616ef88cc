//! One random run: clients, operators and faults take turns, and then everything is repaired.

use std::time::Duration;

use consensus::host::Room;
use consensus::{MemberChange, MemberType, NodeId, PartitionId};
use fastrand::Rng;

use super::plan::{Plan, Step, pick};
use crate::harness::{Cluster, Coverage, Operation, Path, Routing, milliseconds, trace};

/// Ends one fault.
type Repair = Box<dyn FnOnce(&mut Cluster)>;

/// A cluster under random steps, and the faults that are under way in it.
pub(super) struct Chaos {
    pub(super) cluster: Cluster,
    /// What ends each fault under way, and when.
    repairs: Vec<(Duration, Repair)>,
    /// The writes that have request ids, and so may be sent again.
    repeatable: Vec<Operation>,
    /// A group that is being deleted, on each node at its own time.
    doomed: Option<PartitionId>,
    /// The nodes that have been told to shut down. They campaign again only after a restart.
    retired: Vec<NodeId>,
}

pub(super) fn run(seed: u64) -> Coverage {
    let plan = Plan::new(seed);
    let mut chaos = Chaos::new(Cluster::start(plan.config.clone()), &plan);
    chaos.run_steps(&plan);
    chaos.recover(&plan);
    chaos.cluster.world.coverage
}

impl Chaos {
    pub(super) fn new(mut cluster: Cluster, plan: &Plan) -> Self {
        trace!(cluster.world, "{:?} {:?}", plan.config, plan.noise);
        let network = &mut cluster.world.network;
        network.noise = plan.noise.unwrap_or_default();
        network.snapshot_time = plan.snapshot_time;
        network.snapshot_failures = plan.snapshot_failures;
        network.bulk_time = plan.bulk_time;
        let (repairs, repeatable, retired) = Default::default();
        Self { cluster, repairs, repeatable, doomed: None, retired }
    }

    /// Takes the plan's random steps.
    pub(super) fn run_steps(&mut self, plan: &Plan) {
        for _ in 0..plan.length {
            let step = pick(self.random(), &plan.steps);
            self.take(step);
            // Steps come in clumps, so that several fall in one turn or one round trip.
            let pauses = [Duration::ZERO, plan.config.latency, plan.pause, plan.pause];
            let most = pick(self.random(), &pauses);
            self.pause(most);
        }
    }

    fn take(&mut self, step: Step) {
        let settings = self.cluster.world.config.settings;
        let groups = self.cluster.world.config.groups;
        let group = PartitionId(self.random().u64(..groups));
        let (anyone, peer) = (self.any_node(), self.any_node());
        let leader = self.leader_or(group, anyone, 90);
        let node = self.leader_or(group, anyone, 40);
        let cluster = &mut self.cluster;
        match step {
            Step::Write => self.write(leader, group),
            Step::Burst => (0..self.random().usize(2..20)).for_each(|_| self.write(leader, group)),
            Step::Stream => self.stream(),
            Step::Retry => self.retry(anyone),
            // Most requests are refused in some seeds, and the history holds only those that begin.
            Step::Read if cluster.world.chance(70) => _ = cluster.read(node, group),
            Step::Read => {
                let routing = self.any_way();
                _ = self.cluster.query(routing, node, group);
            }
            Step::Transfer => _ = cluster.transfer(leader, group, peer),
            Step::Change => {
                let changes: Vec<_> =
                    (0..self.random().usize(1..=3)).map(|_| self.any_change()).collect();
                _ = self.cluster.change(leader, group, &changes);
            }
            Step::Save => cluster.save(node, group),
            Step::Compact => cluster.truncate(node, group),
            Step::Checkpoint => cluster.prepare_checkpoint(node),
            Step::Flush => cluster.flush(node),
            Step::FillDisk => {
                let room = pick(&mut cluster.world.random, &[Room::Low, Room::Exhausted]);
                cluster.set_room(node, room);
                self.repair_later(move |cluster| cluster.set_room(node, Room::Plenty));
            }
            Step::Place => {
                cluster.world.config.node_ids().for_each(|node| cluster.open(node, group))
            }
            Step::Close => {
                cluster.close(node, group);
                self.repair_later(move |cluster| cluster.open(node, group));
            }
            Step::Delete => {
                let group = *self.doomed.get_or_insert(group);
                // Half are deleted only after they have closed.
                if cluster.world.chance(50) {
                    cluster.close(node, group);
                    cluster.run_for(milliseconds(100));
                }
                cluster.delete(node, group)
            }
            Step::Crash => self.crash(node),
            Step::PowerCut => cluster.world.config.node_ids().for_each(|node| self.crash(node)),
            Step::Fuse => {
                if let Some((process, world)) = cluster.running(node) {
                    process.fuse = Some(world.random.u32(..30));
                }
            }
            Step::Retire => {
                cluster.retire(node);

                self.retired.push(node);
                self.repair_later(move |cluster| cluster.crash(node));
            }
            Step::Freeze => {
                cluster.freeze(node);
                self.repair_later(move |cluster| cluster.thaw(node));
            }
            // A leader wakes with its bonds intact, and has not heard that it was replaced.
            Step::Vanish => {
                cluster.cut_off(&[leader]);
                cluster.freeze(leader);
                self.repair_later(move |cluster| {
                    cluster.thaw(leader);
                    _ = cluster.read(leader, group);
                    cluster.run_for(settings.heartbeat);
                    cluster.unblock_all();
                });
            }
            Step::EndLink => cluster.end_link(node, peer),
            Step::Split => {
                let size = cluster.world.random.usize(1..=2);
                cluster.cut_off(&[node, peer][..size]);
                self.repair_later(Cluster::unblock_all);
            }
            Step::Block => {
                let (from, to) = pick(&mut cluster.world.random, &[(node, peer), (peer, node)]);
                cluster.block(from, to);
                self.repair_later(move |cluster| cluster.unblock(from, to));
            }
            Step::Congest => {
                cluster.world.network.congestion = cluster.world.up_to(settings.election_timeout);
                self.repair_later(|cluster| cluster.world.network.congestion = Duration::ZERO);
            }
            Step::SlowJournal | Step::HangJournal | Step::SlowApply => self.slow_down(node, step),
            Step::BlockApply => {
                cluster.block_apply(node, group, true);
                self.repair_later(move |cluster| cluster.block_apply(node, group, false));
            }
            Step::Idle => self.pause(settings.election_timeout * 7),
        }
    }

    fn write(&mut self, node: NodeId, group: PartitionId) {
        let has_id = self.random().bool();
        let padding = pick(self.random(), &[0, 0, 0, 300]);
        let operation = self.cluster.prepare(group, has_id, padding);
        let (routing, anyone) = (self.any_way(), self.any_node());
        let node =
            if matches!(routing, Routing::Direct) || self.random().bool() { node } else { anyone };
        _ = self.cluster.submit_by(routing, node, operation);
        self.cluster.write_to_impostors();
        if has_id {
            self.repeatable.push(operation);
        }
    }

    /// Keeps writes to all groups under way for a few round trips, so that the next step finds blocks
    /// in flight in the lanes.
    fn stream(&mut self) {
        let config = self.cluster.world.config.clone();
        for _ in 0..self.random().usize(2..12) {
            let span = self.cluster.world.up_to(config.latency);
            self.cluster.run_for(span);
            for group in config.group_ids() {
                let operation = self.cluster.prepare(group, false, 0);
                if let Some(leader) = self.cluster.leader(group) {
                    _ = self.cluster.submit_by(Routing::Local(Duration::ZERO), leader, operation);
                }
            }
        }
    }

    /// Picks a random way for a request to reach its leader.
    fn any_way(&mut self) -> Routing {
        let timeout =
            self.cluster.world.up_to(self.cluster.world.config.settings.election_timeout * 2);
        pick(
            self.random(),
            &[
                Routing::Direct,
                Routing::Local(timeout),
                Routing::Local(timeout),
                Routing::Remote(timeout),
            ],
        )
    }

    /// Sends a recent write again, whether or not it was answered: the answer may have been lost.
    fn retry(&mut self, anyone: NodeId) {
        let recent = self.repeatable.iter().rev().take(10);
        if let Some(&operation) = self.cluster.world.random.choice(recent) {
            let node = self.leader_or(self.cluster.group_of(operation), anyone, 90);
            self.cluster.submit(node, operation);
        }
    }

    fn crash(&mut self, node: NodeId) {
        self.cluster.crash(node);
        self.repair_later(move |cluster| cluster.restart(node));
    }

    fn slow_down(&mut self, node: NodeId, step: Step) {
        let Some((process, world)) = self.cluster.running(node) else {
            return;
        };
        let slow = world.up_to(world.config.settings.election_timeout);
        match step {
            Step::SlowJournal => process.sync_time = slow,
            Step::SlowApply => process.apply_time = slow,
            _ => process.is_journal_hung = true,
        }
        self.repair_later(move |cluster| cluster.speed_up(node));
    }

    /// Schedules the end of a fault, anywhere from a moment away to longer than the stall timeout.
    fn repair_later(&mut self, repair: impl FnOnce(&mut Cluster) + 'static) {
        let world = &mut self.cluster.world;
        let timeout = world.config.settings.election_timeout;
        let most = pick(&mut world.random, &[milliseconds(20), timeout, timeout * 3, timeout * 7]);
        let due = world.elapsed() + world.up_to(most);
        self.repairs.push((due, Box::new(repair)));
    }

    /// Lets a random time pass, and makes the repairs that are due.
    fn pause(&mut self, most: Duration) {
        let span = self.cluster.world.up_to(most);
        if !span.is_zero() {
            self.cluster.run_for(span);
        }
        let now = self.cluster.world.elapsed();
        for (_, repair) in self.repairs.extract_if(.., |(due, _)| *due <= now) {
            repair(&mut self.cluster);
        }
        // A supervisor restarts whatever has died by itself.
        let node = self.any_node();
        if self.cluster.world.chance(10) {
            self.cluster.restart(node);
        }
    }

    /// Ends every fault, and checks that each group settles, takes a write and settles again.
    pub(super) fn recover(&mut self, plan: &Plan) {
        let cluster = &mut self.cluster;
        self.repairs.clear();
        self.retired.drain(..).for_each(|node| cluster.crash(node));
        cluster.heal();
        let groups: Vec<_> =
            plan.config.group_ids().filter(|&group| Some(group) != self.doomed).collect();
        if let Some(group) = self.doomed {
            plan.config.node_ids().for_each(|node| cluster.delete(node, group));
        }
        cluster.settle_groups(&groups);
        for &group in &groups {
            cluster.write(group);
        }
        cluster.settle_groups(&groups);
        if !cluster.world.network.was_noisy {
            assert_eq!(cluster.count(Path::FailedAudit), 0, "bonds went astray on faithful links");
        }
    }

    fn any_change(&mut self) -> MemberChange {
        let node = self.any_node();
        let changes = [
            MemberChange::Add(node, MemberType::Active),
            MemberChange::Add(node, MemberType::Active),
            MemberChange::Add(node, MemberType::Active),
            MemberChange::Add(node, MemberType::Passive),
            MemberChange::Add(node, MemberType::Reserve),
            MemberChange::Add(node, MemberType::Inactive),
            MemberChange::Promote(node),
            MemberChange::Demote(node),
            MemberChange::Remove(node),
        ];
        pick(self.random(), &changes)
    }

    /// The group's leader in `percent` of cases, if it has one, and otherwise `other`.
    fn leader_or(&mut self, group: PartitionId, other: NodeId, percent: u8) -> NodeId {
        let leader = self.cluster.leader(group);
        leader.filter(|_| self.cluster.world.chance(percent)).unwrap_or(other)
    }

    pub(super) fn any_node(&mut self) -> NodeId {
        let nodes = self.cluster.world.config.nodes;
        NodeId(self.random().u64(1..=nodes))
    }

    pub(super) fn random(&mut self) -> &mut Rng {
        &mut self.cluster.world.random
    }
}
