//! A replica's first task, which brings its state machine to a point that its log continues from.
//!
//! [`Opener::start`] claims the partition and queues the task. An apply thread then reads what the node
//! stores of the replica, restores a snapshot if one is needed, and hands the replica to its worker.

use std::sync::Arc;

use consensus::host::{Opened, Resumption, SHORT_LOG_BYTES, StoredReplica};
use consensus::{
    Entry, HardState, Index, Membership, MembershipError, NodeId, Opening, Origin, ReplicaId,
    SnapshotMeta,
};
use wal::{Batch, GroupInfo};

use super::pool::{Pool, PoolThread};
use super::runner::catch_failure;
use super::{Job, Runner, Task};
use crate::api::{BoxError, Error, Member, PartitionConfig, Start, StateMachine};
use crate::format::stored::Records;
use crate::format::{entry, group, state, stored};
use crate::node::Node;
use crate::node::input::{Control, OnOpened, OpenedReplica};
use crate::node::replica::Replica;
use crate::snapshot::{Content, Frozen};

/// Makes a replica's state machine. It runs only once the partition is claimed, so no two machines of one
/// replica exist at once.
pub(crate) type MakeMachine = Box<dyn FnOnce() -> Result<Box<dyn StateMachine>, BoxError> + Send>;

/// The opening of a replica, on its way to an apply thread.
pub(crate) struct Opener {
    /// How the replica starts, as a founder or blank, if none is stored.
    origin: Origin,
    config: PartitionConfig,
    machine: MakeMachine,
    done: OnOpened,
}

impl Opener {
    /// Checks the configuration, claims the partition, and queues the task that opens it. `done` gets
    /// the replica once its worker runs it, or else the error.
    pub(crate) fn start(
        node: &Arc<Node>,
        pool: &Pool,
        config: PartitionConfig,
        machine: MakeMachine,
        done: impl FnOnce(Result<Arc<Replica>, Error>) + Send + 'static,
    ) {
        let claimed = origin(node.id(), &config)
            .map_err(Error::from)
            .and_then(|origin| Ok((origin, pool.claim(node, config.id, config.reserved)?)));
        match claimed {
            Err(error) => done(Err(error)),
            Ok((origin, replica)) => {
                let opener = Box::new(Self { origin, config, machine, done: Box::new(done) });
                pool.submit(vec![Job::Task(replica.key, Task::Open(opener))]);
            }
        }
    }

    /// Prepares the state machine, and sends the replica to its worker. On failure this releases the
    /// partition, answers the caller, and returns `None`.
    pub(super) fn open(self, replica: &Arc<Replica>, thread: PoolThread<'_>) -> Option<Runner> {
        let Self { origin, config, machine, done } = self;
        // Check again that the node is running. A shutdown that began before the claim might not wait
        // for this replica.
        let made = replica.node.check_running().and_then(|()| {
            // What a peer asks for is a new replica. One that is stored may have been stopped on purpose.
            let is_asked = matches!(config.start, Start::Found { .. } | Start::Invited(..));
            match is_asked && replica.node.wal.group(group(replica.id)).is_some() {
                true => Err(Error::AlreadyOpen(replica.id)),
                false => catch_failure(machine).map(Runner::new),
            }
        });
        let error = match made {
            Ok(mut runner) => {
                match catch_failure(|| runner.recover(replica, thread, origin, &config)).flatten() {
                    Ok(opened) => {
                        let ready = OpenedReplica { replica: Arc::clone(replica), opened, done };
                        replica.mailbox().tell(Control::Open(Box::new(ready)));
                        return Some(runner);
                    }
                    Err(error) => {
                        runner.fail(replica, &error);
                        error
                    }
                }
            }
            Err(error) => error,
        };
        replica.node.registry.release(replica.id);
        done(Err(error));
        None
    }
}

/// Works out how a new replica starts. For a founder, this checks that both this node and the first
/// leader are among the founders.
fn origin(node: NodeId, config: &PartitionConfig) -> Result<Origin, MembershipError> {
    let (founders, fingerprint, has_first_state) = match &config.start {
        Start::Blank => return Ok(Origin::Blank),
        Start::Invited(by, header) => return Ok(Origin::Invited(*by, *header)),
        Start::Bootstrap(founders) => (founders, None, !config.starts_empty),
        Start::Found { founders, fingerprint, first_state } => {
            (founders, Some(*fingerprint), first_state.is_some())
        }
    };
    let membership = Membership::founding(founders)?;
    let by_turn = membership.members()[(config.id.0 % founders.len() as u64) as usize].node;
    // The other founders of a `found` start with no log, so only its origin can lead first.
    let first_leader = fingerprint.map_or(config.first_leader.unwrap_or(by_turn), |_| node);
    match [node, first_leader].into_iter().find(|&node| membership.member(node).is_none()) {
        Some(stranger) => Err(MembershipError::NotAMember(stranger)),
        None => Ok(Origin::Founder {
            membership: Arc::new(membership),
            first_leader,
            has_first_state,
            fingerprint,
        }),
    }
}

impl Runner {
    /// Prepares the state machine of a new or stored replica, and returns what the host needs to run
    /// it. The outer error is a failure of the machine or of the storage. The inner error is a refusal
    /// to open, because the replica was removed or is contradicted.
    fn recover(
        &mut self,
        replica: &Arc<Replica>,
        thread: PoolThread<'_>,
        origin: Origin,
        config: &PartitionConfig,
    ) -> Result<Result<Opened<Content>, Error>, BoxError> {
        let node = &replica.node;
        let durable = self.machine.durable_index();
        self.on_disk = durable.is_some();
        if durable > Some(Index(0)) {
            self.load_receipts(replica)?;
        }
        let (tombstone, reserved) = (node.tombstone(replica.id)?, replica.reserved);
        let opening = Opening { origin, tombstone, reserved, on_disk: self.on_disk };
        let mut opened = Opened {
            opening,
            frees_space: config.frees_space,
            snapshot: None,
            first_state: None,
            log_bytes: 0,
        };
        let Some(mut info) = node.wal.group(group(replica.id)) else {
            return Ok(self.begin(replica, config, &mut opened)?.map(|()| opened));
        };
        let mut state = state::decode_state(&info.state)?;
        // If the operator has given up the contradicting leader as lost, whatever only its log held is
        // given up too, and the contradiction no longer counts.
        state.contradiction.take_if(|contradiction| node.identity.has_lost(contradiction.leader));
        match state.contradicted_by() {
            None => {}
            Some(_) if config.refills => {
                state = state.emptied();
                info = self.empty(replica, &info, &state, tombstone)?;
            }
            Some(leader) => {
                node.contradicted.lock().insert(replica.id);
                return Ok(Err(Error::Contradicted(leader)));
            }
        }
        node.contradicted.lock().remove(&replica.id);
        self.resume(replica, thread, &info, state, &mut opened)?;
        Ok(Ok(opened))
    }

    /// Prepares the state machine of a replica that is not stored. For a founder, this also saves the
    /// machine's first state as a snapshot. A founder is refused if the partition has a tombstone here.
    fn begin(
        &mut self,
        replica: &Arc<Replica>,
        config: &PartitionConfig,
        opened: &mut Opened<Content>,
    ) -> Result<Result<(), Error>, BoxError> {
        let was_removed = opened.opening.tombstone != ReplicaId::NONE;
        let durable = self.machine.durable_index().unwrap_or_default();
        if was_removed {
            // A deletion writes the tombstone first, so a crash may have left the machine's data.
            self.destroy()?;
        } else if durable > Index(0) {
            let flaw =
                format!("the state machine holds index {durable}, but this node has no log for it");
            return Err(flaw.into());
        }
        let Origin::Founder { membership, has_first_state, .. } = &opened.opening.origin else {
            return Ok(Ok(()));
        };
        if was_removed {
            return Ok(Err(Error::Removed));
        }
        // The founders are in no entry that the machine has applied, so tell it about them here.
        self.machine.on_member_change(&Member::all(membership));
        if *has_first_state {
            let meta = SnapshotMeta::founding(Arc::clone(membership));
            let state = match &config.start {
                Start::Found { first_state: Some(bytes), .. } => {
                    // A state that no machine can restore would stop the partition for good. So it is tried
                    // here, before anything is stored.
                    let tried = self.machine.restore(&mut &bytes[..]);
                    self.destroy()?;
                    tried
                        .map_err(|cause| format!("the first state cannot be restored: {cause}"))?;
                    bytes.clone().into()
                }
                _ => self.machine.snapshot()?,
            };
            let frozen = Frozen::new(replica.id, meta, Records::default(), state);
            opened.first_state = Some(frozen.write(&replica.node.snapshots)?);
        }
        Ok(Ok(()))
    }

    /// Drops the data of a contradicted replica, and stores `state` for it. The machine is destroyed
    /// before the log is. After a crash in between, the replica is then still marked as contradicted,
    /// and is emptied again.
    fn empty(
        &mut self,
        replica: &Replica,
        info: &GroupInfo,
        state: &HardState,
        tombstone: ReplicaId,
    ) -> Result<GroupInfo, BoxError> {
        let (node, id) = (&replica.node, group(replica.id));
        tracing::warn!(partition = %replica.id, "dropping the data of this contradicted replica, so that its leader can fill it again");
        self.destroy()?;
        let mut batch = Batch::default();
        batch.remove(id, &stored::encode_tombstone(tombstone));
        batch.set_state(id, &state::encode_state(state));
        let (report, written) = crossbeam_channel::bounded(1);
        node.wal.write(batch, move || _ = report.send(()));
        written.recv().map_err(|_| "the log has stopped")?;
        if let Some(record) = &info.snapshot {
            Content::recorded(&node.snapshots, replica.id, record)?.1.discard();
        }
        Ok(node.wal.group(id).expect("the replica's state has just been written"))
    }

    /// Brings the machine of a stored replica to a point that its log continues from.
    fn resume(
        &mut self,
        replica: &Arc<Replica>,
        thread: PoolThread<'_>,
        info: &GroupInfo,
        state: HardState,
        opened: &mut Opened<Content>,
    ) -> Result<(), BoxError> {
        let durable = self.machine.durable_index().unwrap_or_default();
        let (compacted, last) = (Index(info.compacted.0), Index(info.last.0));
        let recorded = |record| Content::recorded(&replica.node.snapshots, replica.id, record);
        let snapshot = info.snapshot.as_deref().map(recorded).transpose()?;
        let newest = newest_entries(replica, info)?;
        let members = state.memberships.iter().rfind(|(at, _)| *at <= durable).cloned();
        let meta = snapshot.as_ref().map(|(meta, _)| meta);
        let stored = StoredReplica { state, compacted, last, newest, snapshot: meta };
        let Resumption { restores, origin } = stored.resume(durable)?;
        replica.applied.set(durable);
        match snapshot {
            Some((meta, content)) if restores => {
                self.restore(replica, thread, &meta, &content)?;
                opened.snapshot = (!self.on_disk).then_some(content);
            }
            outdated => {
                outdated.into_iter().for_each(|(_, content)| content.discard());
                // A restore would tell the machine its members. Without one it must be told here,
                // because it will not apply the entry that named them again.
                members
                    .iter()
                    .for_each(|(_, membership)| self.announce_members(replica, membership));
            }
        }
        opened.opening.origin = origin;
        opened.log_bytes = info.bytes;
        Ok(())
    }
}

/// Reads all entries of a short log, or the last entry of a longer one.
fn newest_entries(replica: &Replica, info: &GroupInfo) -> Result<Vec<Entry>, BoxError> {
    if info.last == info.compacted {
        return Ok(Vec::new());
    }
    let is_short = info.bytes <= SHORT_LOG_BYTES as u64;
    let first = if is_short { wal::Index(info.compacted.0 + 1) } else { info.last };
    let read = replica.node.wal.read(group(replica.id), first, info.last, usize::MAX)?;
    Ok(read.into_iter().map(entry::decode).collect::<Result<_, _>>()?)
}
