//! The liveness check: once nothing is wrong, every group converges, and then costs nothing.

use std::time::Duration;

use consensus::host::{Load, Room};
use consensus::{MemberType, NodeId, PartitionId, Status};

use super::links::digest;
use super::{Cluster, Noise, Path};

/// Returns the obstacle to settling, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($obstacle:tt)*) => {
        if !$condition {
            return Err(format!($($obstacle)*));
        }
    };
}

impl Cluster {
    /// Ends every fault.
    pub(crate) fn heal(&mut self) {
        self.stop_intercepting();
        let network = &mut self.world.network;
        network.noise = Noise::default();
        network.congestion = Duration::ZERO;
        network.bulk_time = Duration::ZERO;
        network.snapshot_failures = 0;
        for id in self.world.config.node_ids() {
            self.restart(id);
            if !self.is_up(id) {
                continue;
            }
            let node = self.node(id);
            node.fuse = None;
            for replica in node.replicas.values_mut() {
                replica.is_blocked = false;
            }
            self.speed_up(id);
            self.set_room(id, Room::Plenty);
            self.thaw(id);
        }
        self.unblock_all();
    }

    /// Runs, with no client, until all groups have converged and only heartbeats are left.
    #[track_caller]
    pub(crate) fn settle(&mut self) {
        self.settle_groups(&self.world.config.group_ids().collect::<Vec<_>>());
    }

    /// Like [`settle`](Self::settle), in a cluster whose other groups have been deleted.
    #[track_caller]
    pub(crate) fn settle_groups(&mut self, groups: &[PartitionId]) {
        self.poll(|cluster| {
            // Every group is looked at even after one has failed, because `converge` also opens and
            // deletes replicas.
            let results: Vec<_> = groups.iter().map(|&group| cluster.converge(group)).collect();
            results.into_iter().collect::<Result<(), _>>()?;
            cluster.is_at_rest()
        });
        let messages = self.count(Path::Message);
        self.run_for(self.world.config.settings.heartbeat * 4);
        let is_quiet = self.count(Path::Message) == messages || !self.world.impostors.is_empty();
        assert!(is_quiet, "a settled cluster sends only heartbeats");
    }

    /// Opens the group on every node, and returns what still keeps its replicas from agreeing, if
    /// anything.
    fn converge(&mut self, group: PartitionId) -> Result<(), String> {
        let nodes = self.world.config.node_ids();
        nodes.for_each(|node| self.open(node, group));
        let leader = self.leader(group).ok_or_else(|| format!("group {group} has no leader"))?;
        let led = self.status(leader, group);
        let is_finished = led.committed == led.last && !led.view.membership.is_joint();
        require!(is_finished, "group {group} does not commit on node {leader}: {led:?}");
        require!(
            led.committed == self.world.oracle(group).committed(),
            "group {group} has a stale leader"
        );
        require!(self.state(leader, group).wake.is_none(), "group {group} is never woken");
        for node in self.world.config.node_ids() {
            if !self.world.judges(node, group) || self.is_barred(node) {
                continue;
            }
            let status = self.try_status(node, group);
            let status =
                status.ok_or_else(|| format!("group {group} is not open on node {node}"))?;
            self.renew_standby(node, &status, &led);
            let is_in_step = match led.view.membership.member(node) {
                None => self.is_gone(node, group, &status, &led),
                Some(member) if member.kind == MemberType::Reserve => status.view == led.view,
                Some(_) => status.view == led.view && self.state(node, group).applied == led.last,
            };
            require!(
                is_in_step,
                "group {group} on node {node} is {status:?}, and on its leader {led:?}"
            );
        }
        let writes = self.state(leader, group).writes;
        assert!(
            writes >= self.world.history.floor(group),
            "group {group} lost an acknowledged write"
        );
        Ok(())
    }

    /// Ends the link of a reserve member that is stuck with a stale membership. Standby notices rely on
    /// their order, and the audit covers only bonds. So after noise, such a member may stay stale until
    /// its next link.
    fn renew_standby(&mut self, node: NodeId, status: &Status, led: &Status) {
        let is_reserve = |status: &Status| {
            let member = status.view.membership.member(node);
            member.is_some_and(|member| member.kind == MemberType::Reserve)
        };
        // A leader never settles while a replica of another founding holds a member's place.
        if self.world.network.was_noisy
            && (led.settled || !self.world.impostors.is_empty())
            && (is_reserve(status) || is_reserve(led))
            && status.view.membership != led.view.membership
            && let Some(leader) = status.view.leader
        {
            self.end_link(node, leader);
        }
    }

    /// Whether a node outside the group is left with only a blank replica. A removed replica must find
    /// out by itself if it knows a voter that can tell it. Any other is deleted here, as placement
    /// would delete it.
    fn is_gone(&mut self, node: NodeId, group: PartitionId, status: &Status, led: &Status) -> bool {
        if status.view.membership.members().is_empty() && status.settled {
            return true;
        }
        let has_witness = status.view.membership.members().iter().any(|known| {
            let current = led.view.membership.member(known.node);
            known.kind == MemberType::Active
                && current.is_some_and(|current| {
                    current.replica == known.replica && current.kind != MemberType::Reserve
                })
        });
        if !(has_witness && self.world.oracle(group).has_dropped(node, status.replica)) {
            self.delete(node, group);
        }
        false
    }

    /// Checks that no request, timer, lane or cached entry is left, and that all nodes are linked and
    /// agree about their bonds.
    fn is_at_rest(&self) -> Result<(), String> {
        require!(
            self.world.history.open.is_empty(),
            "tickets are open: {:?}",
            self.world.history.open
        );
        // A leader never gives up on a member that comes from another founding.
        if !self.world.impostors.is_empty() {
            return Ok(());
        }
        require!(self.world.is_idle(), "messages or disk work never end");
        for node in self.nodes() {
            let id = node.id;
            for shard in &node.shards {
                require!(
                    shard.load() == Load::default(),
                    "node {id} is not at rest: {:?}",
                    shard.load()
                );
            }
            require!(node.callers.is_empty(), "node {id} leaves {:?} waiting", node.callers);
            for peer in self.nodes().filter(|peer| peer.id != id) {
                let link = node.links.get(&peer.id);
                let is_linked = link.is_some() && link == peer.links.get(&id);
                let agrees = digest(&node.shards, peer.id) == digest(&peer.shards, id);
                require!(
                    is_linked && agrees,
                    "nodes {id} and {} disagree about their bonds",
                    peer.id
                );
            }
        }
        Ok(())
    }
}
