//! A simulated node: the library's [`Host`] with one replica, and the least runtime that can drive it.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use consensus::host::{
    Effect, Host, LogSettings, Notice, Opened, Operation, OutgoingSnapshot, Request, Save, Saved,
    Setup, Source, StoredReplica, Task, Update,
};
use consensus::{
    CallerId, Elapsed, Index, Instant, Membership, NodeId, Opening, Origin, Packet, PartitionId,
    Settings, Slot, Timestamp, View, WorkerId, WriteId,
};
use fastrand::Rng;
use tempfile::TempDir;

use super::Coverage;
use super::disk::{Disk, Image};
use super::referee::{Player, Referee};
use crate::api::{BoxError, Member, StateMachine};

const PARTITION: PartitionId = PartitionId(1);
/// The simulation reads no answers, so all its requests have one caller.
const NOBODY: CallerId = CallerId(0);
/// Logs are short, so that snapshots are common.
const LOGS: LogSettings = LogSettings {
    snapshot_after_bytes: 4 << 10,
    total_bytes: u64::MAX,
    retained_bytes: 1 << 10,
    catch_up_bytes: 1 << 20,
    inline_bytes: 0,
};

type Open<'a> = &'a dyn Fn(&Path) -> Result<Box<dyn StateMachine>, BoxError>;

/// What all nodes of a run share.
pub(super) struct Surroundings<'a> {
    pub(super) now: Instant,
    pub(super) random: Rng,
    pub(super) referee: Referee<'a>,
    pub(super) open: Open<'a>,
    pub(super) coverage: Coverage,
}

/// What travels over a link.
pub(super) enum Parcel {
    Packet(Packet),
    Snapshot(Box<OutgoingSnapshot<Image>>),
}

/// A replica that is open.
struct Replica {
    slot: Slot,
    player: Player,
    view: View,
    tasks: VecDeque<Task<Image>>,
}

pub(super) struct Node {
    id: NodeId,
    all: Vec<NodeId>,
    disk: Disk,
    /// The node's Raft, or `None` while the node is down.
    host: Option<Host<Image>>,
    /// The last batch of writes that has not been synced.
    unsynced: Option<WriteId>,
    replica: Option<Replica>,
    /// The machine's own folder. It comes last, so that the machine is dropped before it.
    folder: TempDir,
}

impl Node {
    /// Starts a node for the first time, with a replica if it is one of the founders.
    pub(super) fn found(
        id: NodeId,
        all: &[NodeId],
        founders: &[NodeId],
        around: &mut Surroundings<'_>,
    ) -> Result<Self, BoxError> {
        let (disk, host, unsynced, replica) = Default::default();
        let mut node = Self {
            id,
            all: all.to_vec(),
            disk,
            host,
            unsynced,
            replica,
            folder: tempfile::tempdir()?,
        };
        node.start(around)?;
        if founders.contains(&id) {
            let (membership, first_leader) =
                (Arc::new(Membership::founding(founders)?), founders[0]);
            let origin = Origin::Founder {
                membership,
                first_leader,
                has_first_state: false,
                fingerprint: None,
            };
            node.open(Some(origin), around)?;
            node.end_turn(around)?;
            node.disk.sync();
        }
        Ok(node)
    }

    /// Starts the node if it is down, and reopens its replica.
    pub(super) fn start(&mut self, around: &mut Surroundings<'_>) -> Result<(), BoxError> {
        if self.is_running() {
            return Ok(());
        }
        let (settings, losses, seed) =
            (Settings::default(), Default::default(), around.random.u64(..));
        let setup = Setup {
            node: self.id,
            worker: WorkerId(0),
            settings,
            log_settings: LOGS,
            losses,
            seed,
        };
        self.host.insert(Host::new(setup)).set_nodes(self.all.clone());
        self.begin_turn(around);
        if self.disk.state.is_some() {
            self.open(None, around)
                .map_err(|cause| format!("when node {} restarted, {cause}", self.id))?;
        }
        Ok(())
    }

    /// Drops all that is not durable. Returns whether the node was running.
    pub(super) fn crash(&mut self) -> bool {
        (self.replica, self.unsynced) = (None, None);
        self.disk.unsynced.clear();
        self.host.take().is_some()
    }

    pub(super) fn is_running(&self) -> bool {
        self.host.is_some()
    }

    pub(super) fn applied(&self) -> Index {
        self.replica.as_ref().map_or(Index(0), |replica| replica.player.applied)
    }

    /// If this node leads, returns the members and the index that they all are to apply.
    pub(super) fn goal(&self) -> Option<(Vec<NodeId>, Index)> {
        let status =
            self.host.as_ref()?.status(PARTITION).filter(|it| it.view.leader == Some(self.id))?;
        Some((
            status.view.membership.members().iter().map(|member| member.node).collect(),
            status.last,
        ))
    }

    pub(super) fn request_if_leading(&mut self, operation: Operation) {
        if let (Some(host), Some(Replica { view, .. })) = (&mut self.host, &self.replica) {
            // A request that names the leader's term is never forwarded, so only a leader takes it.
            let (source, timeout) = (Source::Peer(view.term), Duration::ZERO);
            host.request(Request {
                partition: PARTITION,
                operation,
                source,
                timeout,
                caller: NOBODY,
            });
        }
    }

    pub(super) fn compact(&mut self) {
        let applied = self.applied();
        if let Some(host) = &mut self.host
            && let Some(slot) = host.running(PARTITION)
        {
            host.truncate(slot, applied, NOBODY);
        }
    }

    pub(super) fn set_linked(&mut self, peer: NodeId, is_linked: bool, now: Instant) {
        match &mut self.host {
            Some(host) if is_linked => host.link_up(peer),
            Some(host) => host.link_down(peer, now),
            None => {}
        }
    }

    /// Reads the clocks. The wall clock jumps about within a day, which shows any dependence on it.
    pub(super) fn begin_turn(&mut self, around: &mut Surroundings<'_>) {
        let wall_clock = Timestamp(1_800_000_000_000 + around.random.u64(..86_400_000));
        self.host.iter_mut().for_each(|host| host.advance(around.now, wall_clock));
    }

    pub(super) fn receive(&mut self, from: NodeId, parcel: Parcel) {
        let host = self.host.as_mut().expect("only a running node has links");
        match parcel {
            Parcel::Packet(packet) => host.receive(from, packet),
            Parcel::Snapshot(sent) => {
                _ = host.receive_snapshot(from, sent.header, sent.meta, sent.content)
            }
        }
    }

    /// Perhaps syncs, runs some of the machine's tasks and the timers, and returns what the node sends.
    pub(super) fn end_turn(
        &mut self,
        around: &mut Surroundings<'_>,
    ) -> Result<Vec<(NodeId, Parcel)>, BoxError> {
        let Some(host) = &mut self.host else {
            return Ok(Vec::new());
        };
        if let Some(id) = self.unsynced.take_if(|_| around.random.u8(..4) > 0) {
            self.disk.sync();
            host.synced(id);
        }
        host.tick();
        for _ in 0..around.random.usize(..6) {
            self.run_task(around)?;
        }
        let mut sent = Vec::new();
        while let Some(host) = self.host.as_mut().filter(|host| host.has_work()) {
            let effects = std::mem::take(host.end_turn());
            self.disk.unsynced.extend(effects.records);
            self.unsynced = effects.write_id.or(self.unsynced);
            effects.others.into_iter().try_for_each(|it| self.on_effect(it, &mut sent, around))?;
            sent.extend(effects.packets.into_iter().map(|(to, it)| (to, Parcel::Packet(it))));
        }
        Ok(sent)
    }

    /// Opens a new replica of this origin, or with `None` the stored one.
    fn open(
        &mut self,
        origin: Option<Origin>,
        around: &mut Surroundings<'_>,
    ) -> Result<(), BoxError> {
        let (disk, machine) = (&self.disk, (around.open)(self.folder.path())?);
        let (durable, mut snapshot) = (machine.durable_index(), None);
        let mut player = Player { node: self.id, machine, applied: Index(0) };
        let origin = match (origin, disk.state.clone()) {
            (Some(origin), _) => {
                // A crash may have come between a replica's tombstone and the destruction of its machine.
                durable.map_or(Ok(()), |_| player.machine.destroy())?;
                origin
            }
            (None, state) => {
                let state = state.expect("a replica is stored");
                player.applied = durable.unwrap_or_default();
                let members = state.memberships.iter().rfind(|(at, _)| *at <= player.applied);
                members
                    .iter()
                    .for_each(|(_, it)| player.machine.on_member_change(&Member::all(it)));
                let (compacted, last) = (disk.compacted, disk.last());
                let (newest, meta) =
                    (disk.read(last, last), disk.snapshot.as_ref().map(|it| &it.0));
                let stored = StoredReplica { state, compacted, last, newest, snapshot: meta };
                let resumption = stored.resume(player.applied)?;
                match disk.snapshot.as_ref().filter(|_| resumption.restores) {
                    Some((meta, image)) => {
                        around.referee.restore(&mut player, meta, &image.0)?;
                        around.coverage.restores += 1;
                        snapshot = durable.is_none().then(|| image.clone());
                    }
                    None => around.referee.look_at(&mut player)?,
                }
                resumption.origin
            }
        };
        let opening = Opening {
            origin,
            tombstone: disk.tombstone,
            reserved: false,
            on_disk: durable.is_some(),
        };
        let log_bytes = disk.entries.iter().map(|entry| entry.weight() as u64).sum();
        let opened =
            Opened { opening, frees_space: |_| false, snapshot, first_state: None, log_bytes };
        let slot = self.host.as_mut().expect("the node runs").open(PARTITION, opened, |_| true);
        self.replica =
            Some(Replica { slot, player, view: View::default(), tasks: VecDeque::new() });
        Ok(())
    }

    fn on_effect(
        &mut self,
        effect: Effect<Image>,
        sent: &mut Vec<(NodeId, Parcel)>,
        around: &mut Surroundings<'_>,
    ) -> Result<(), BoxError> {
        let host = self.host.as_mut().expect("the node runs");
        match (effect, &mut self.replica) {
            (Effect::Notice(_, Notice::Wanted(peer, header)), None)
                if header.to > self.disk.tombstone =>
            {
                self.open(Some(Origin::Invited(peer, header)), around)?
            }
            (Effect::Task(_, task), Some(replica)) => replica.tasks.push_back(task),
            (Effect::Release(release), Some(replica)) => {
                for (run, _) in
                    release.block.runs().iter().zip(release.slots).filter(|it| it.1.is_some())
                {
                    let (first, entries) = (run.first, release.block.entries(run).collect());
                    let (committed, callers) = (run.last(), Vec::new());
                    replica.tasks.push_back(Task::Apply { first, entries, committed, callers });
                }
            }
            (Effect::Fetch(slot, fetch), _) if host.running(PARTITION).is_some() => {
                host.report(slot, Update::Fetched(fetch, self.disk.read(fetch.from, fetch.through)))
            }
            (Effect::SendSnapshot(_, outgoing), _) => {
                sent.push((outgoing.to, Parcel::Snapshot(outgoing)))
            }
            (Effect::View(_, view), Some(replica)) => replica.view = view,
            (Effect::Closed { .. }, Some(Replica { player, .. })) => {
                player.machine.durable_index().map_or(Ok(()), |_| player.machine.destroy())?;
                self.replica = None;
                around.coverage.moves += 1;
            }
            _ => {}
        }
        Ok(())
    }

    /// Runs the machine's next task, if it has one and the replica is not closing.
    fn run_task(&mut self, around: &mut Surroundings<'_>) -> Result<(), BoxError> {
        let host = self.host.as_mut().filter(|host| host.running(PARTITION).is_some());
        let (Some(host), Some(Replica { slot, player, view, tasks })) = (host, &mut self.replica)
        else {
            return Ok(());
        };
        let update = match tasks.pop_front() {
            None | Some(Task::Read(..) | Task::Await(..)) => None,
            Some(Task::Apply { mut entries, .. }) => {
                // Replicas batch differently, so the entries are split at random.
                while !entries.is_empty() {
                    let batch = entries.drain(..around.random.usize(1..=entries.len())).collect();
                    around.referee.apply(player, batch)?;
                }
                let wake = player.machine.next_wake().map(Elapsed::at_least);
                (view.leader == Some(self.id)).then_some(Update::Wake(wake))
            }
            Some(Task::Restore(snapshot)) => {
                around.referee.restore(player, &snapshot.0, &snapshot.1.0)?;
                around.coverage.restores += 1;
                None
            }
            Some(Task::Save(Save::Snapshot { meta, .. })) => {
                let mut bytes = Vec::new();
                player.machine.snapshot()?.write_to(&mut bytes)?;
                Some(Update::Saved(Saved::Snapshot(meta, Image(bytes.into()))))
            }
            Some(Task::Save(save)) => {
                if let Save::Flush = save {
                    player.machine.flush()?;
                }
                Some(Update::Saved(Saved::Durable(
                    player.machine.durable_index().unwrap_or_default(),
                )))
            }
            Some(Task::Leader(leader, term)) => {
                player.machine.on_leader_change(leader, term);
                None
            }
            Some(Task::Report(index)) => Some(Update::Applied(index)),
        };
        update.into_iter().for_each(|update| host.report(*slot, update));
        Ok(())
    }
}
