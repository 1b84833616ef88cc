//! Opening a replica: bringing its state machine to a point that its log continues from.

use std::sync::Arc;

use consensus::{Elapsed, HardState, Membership, Opening, Origin, ReplicaId, SnapshotMeta};
use wal::{Batch, GroupInfo};

use super::runner::contain;
use super::{Runner, Task};
use crate::format::{entry, stored};
use crate::node::{Node, group};
use crate::replica::Replica;
use crate::snapshot::{Content, Frozen};
use crate::{
    BoxError, Error, Index, Member, MembershipError, NodeId, PartitionConfig, StateMachine,
};

type Done = Box<dyn FnOnce(Result<Arc<Replica>, Error>) + Send>;

pub(crate) struct Opener {
    /// What the replica is if none is stored.
    origin: Origin,
    refills: bool,
    machine: Box<dyn StateMachine>,
    done: Done,
}

/// What the worker needs to host a replica whose state machine is ready.
pub(crate) struct Opened {
    pub(crate) opening: Opening,
    pub(crate) on_disk: bool,
    /// The snapshot that an in-memory machine was restored from.
    pub(crate) snapshot: Option<Content>,
    /// The state that a founder came with, which Raft installs as its first snapshot.
    pub(crate) first_state: Option<Content>,
    /// The size of the entries that are in the log.
    pub(crate) log_bytes: u64,
}

impl Opener {
    pub(crate) fn start(
        node: &Arc<Node>,
        config: PartitionConfig,
        machine: Box<dyn StateMachine>,
        done: impl FnOnce(Result<Arc<Replica>, Error>) + Send + 'static,
    ) {
        let claimed = origin(node.id(), &config)
            .map_err(Error::from)
            .and_then(|origin| Ok((origin, node.registry.claim(Replica::new(node, &config))?)));
        match claimed {
            Err(error) => done(Err(error)),
            Ok((origin, replica)) => match node.check_running() {
                Ok(()) => replica.run(Task::Open(Box::new(Self {
                    origin,
                    refills: config.refills,
                    machine,
                    done: Box::new(done),
                }))),
                // A shutdown that began before the claim might not have seen it.
                Err(error) => {
                    node.registry.release(config.id);
                    done(Err(error));
                }
            },
        }
    }

    pub(super) fn open(self, replica: &Arc<Replica>) -> Option<Runner> {
        let Self { origin, refills, machine, done } = self;
        let mut runner = Runner::new(machine);
        match contain(|| runner.recover(replica, origin, refills)).flatten() {
            Ok(opened) => {
                let owned = Arc::clone(replica);
                replica.mailbox().run(move |worker| worker.open(owned, opened, done));
                Some(runner)
            }
            Err(error) => {
                runner.fail(&error);
                replica.node.registry.release(replica.id);
                done(Err(error));
                None
            }
        }
    }
}

fn origin(node: NodeId, config: &PartitionConfig) -> Result<Origin, MembershipError> {
    let Some(founders) = &config.founders else {
        return Ok(Origin::Blank);
    };
    let membership = Membership::founding(founders)?;
    let by_turn = membership.members()[(config.id.0 % founders.len() as u64) as usize].node;
    let first_leader = config.first_leader.unwrap_or(by_turn);
    match [node, first_leader].into_iter().find(|&node| membership.member(node).is_none()) {
        Some(stranger) => Err(MembershipError::NotAMember(stranger)),
        None => Ok(Origin::Founder {
            membership: Arc::new(membership),
            first_leader,
            has_first_state: !config.starts_empty,
        }),
    }
}

impl Runner {
    /// The inner error is a refusal to open a replica that is sound.
    fn recover(
        &mut self,
        replica: &Arc<Replica>,
        origin: Origin,
        refills: bool,
    ) -> Result<Result<Opened, Error>, BoxError> {
        let node = &replica.node;
        let durable = self.machine.durable_index();
        self.on_disk = durable.is_some();
        if durable > Some(Index(0)) {
            self.load_receipts(replica)?;
        }
        let (buried, reserved) = (node.buried(replica.id)?, replica.account.reserved);
        let opening = Opening { origin, buried, reserved, on_disk: self.on_disk };
        let mut opened = Opened {
            opening,
            on_disk: self.on_disk,
            snapshot: None,
            first_state: None,
            log_bytes: 0,
        };
        let Some(mut info) = node.wal.group(group(replica.id)) else {
            return Ok(self.begin(replica, &mut opened)?.map(|()| opened));
        };
        let mut state = stored::decode_state(&info.state)?;
        // An operator who gives that leader up has given up what only its history held.
        state.contradiction.take_if(|contradiction| node.identity.has_lost(contradiction.leader));
        match state.contradicted_by() {
            None => {}
            Some(_) if refills => {
                state = state.emptied();
                info = self.empty(replica, &info, &state, buried)?;
            }
            Some(leader) => {
                node.contradicted.lock().insert(replica.id);
                return Ok(Err(Error::Contradicted(leader)));
            }
        }
        node.contradicted.lock().remove(&replica.id);
        self.resume(replica, &info, state, &mut opened)?;
        Ok(Ok(opened))
    }

    /// Readies the machine of a replica that is not stored.
    fn begin(
        &mut self,
        replica: &Arc<Replica>,
        opened: &mut Opened,
    ) -> Result<Result<(), Error>, BoxError> {
        let was_removed = opened.opening.buried != ReplicaId::NONE;
        let durable = self.machine.durable_index().unwrap_or_default();
        if was_removed {
            // The tombstone is written first, so a crash can leave the data behind it.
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
        // No entry has been applied that names the founders.
        self.machine.on_member_change(&Member::all(membership));
        if *has_first_state {
            let meta = SnapshotMeta::founding(Arc::clone(membership));
            let frozen = Frozen::new(replica.id, meta, Vec::new(), self.machine.snapshot()?);
            opened.first_state = Some(frozen.write(&replica.node.snapshots)?);
        }
        Ok(Ok(()))
    }

    /// Drops the data of a contradicted replica, and stores `state` for it. The machine goes first:
    /// after a crash in between, the replica is still contradicted, and is emptied again.
    fn empty(
        &mut self,
        replica: &Replica,
        info: &GroupInfo,
        state: &HardState,
        buried: ReplicaId,
    ) -> Result<GroupInfo, BoxError> {
        let (node, id) = (&replica.node, group(replica.id));
        tracing::warn!(partition = %replica.id, "dropping the data of this contradicted replica, so that its leader can fill it again");
        self.destroy()?;
        let mut batch = Batch::default();
        batch.remove(id, &stored::encode_tombstone(buried));
        batch.set_state(id, &stored::encode_state(state));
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
        info: &GroupInfo,
        state: HardState,
        opened: &mut Opened,
    ) -> Result<(), BoxError> {
        let durable = self.machine.durable_index().unwrap_or_default();
        let (compacted, last) = (Index(info.compacted.0), Index(info.last.0));
        if durable > last {
            let flaw =
                format!("the state machine holds index {durable}, but the log ends at {last}");
            return Err(flaw.into());
        }
        replica.applied.set(durable);
        let recorded = |record| Content::recorded(&replica.node.snapshots, replica.id, record);
        let snapshot = info.snapshot.as_deref().map(recorded).transpose()?;
        let clock = match &snapshot {
            _ if last > compacted => last_clock(replica, info)?,
            Some((meta, _)) if meta.position.index == last => meta.clock,
            _ => state.clock,
        };
        match snapshot {
            Some((meta, content))
                if meta.position.index > durable && meta.position.index >= compacted =>
            {
                self.restore(replica, &meta, &content)?;
                opened.snapshot = (!self.on_disk).then_some(content);
            }
            outdated => outdated.into_iter().for_each(|(_, content)| content.discard()),
        }
        let applied = replica.applied.get();
        if applied < compacted {
            let flaw = format!(
                "the state machine holds index {applied}, but the log starts after {compacted}"
            );
            return Err(flaw.into());
        }
        // A restore has told the machine its members. Otherwise it has missed the entry that would.
        if applied == durable
            && let Some((_, membership)) = state.memberships.iter().rfind(|(at, _)| *at <= applied)
        {
            self.announce_members(replica, membership);
        }
        opened.opening.origin = Origin::Stored { state, compacted, last, applied, clock };
        opened.log_bytes = info.bytes;
        Ok(())
    }
}

/// The partition clock in the last entry of a log that has one.
fn last_clock(replica: &Replica, info: &GroupInfo) -> Result<Elapsed, BoxError> {
    let read = replica.node.wal.read(group(replica.id), info.last, info.last, 0)?;
    let bytes = read.into_iter().next().expect("a read gives one entry or more");
    Ok(entry::decode(bytes)?.clock)
}
