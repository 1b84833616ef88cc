//! Opening a replica: bringing its state machine to a point that its log continues from.

use std::sync::Arc;

use consensus::{Membership, Opening, Origin, ReplicaId};

use super::runner::contain;
use super::{Runner, Task};
use crate::format::stored;
use crate::node::{Node, group};
use crate::replica::Replica;
use crate::snapshot::Content;
use crate::{
    BoxError, Error, Index, Member, MembershipError, NodeId, PartitionConfig, StateMachine,
};

type Done = Box<dyn FnOnce(Result<Arc<Replica>, Error>) + Send>;

pub(crate) struct Opener {
    /// What the replica is if none is stored.
    origin: Origin,
    machine: Box<dyn StateMachine>,
    done: Done,
}

/// What the worker needs to host a replica whose state machine is ready.
pub(crate) struct Opened {
    pub(crate) opening: Opening,
    pub(crate) on_disk: bool,
    /// The snapshot that an in-memory machine was restored from.
    pub(crate) snapshot: Option<Content>,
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
        let Self { origin, machine, done } = self;
        let mut runner = Runner::new(machine);
        match contain(|| runner.recover(replica, origin))
            .and_then(|opened| opened.ok_or(Error::Removed))
        {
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
        None => Ok(Origin::Founder { membership: Arc::new(membership), first_leader }),
    }
}

impl Runner {
    /// `None` if the replica would be founded again after it was removed.
    fn recover(
        &mut self,
        replica: &Arc<Replica>,
        origin: Origin,
    ) -> Result<Option<Opened>, BoxError> {
        let node = &replica.node;
        let buried = node.buried(replica.id)?;
        let durable = self.machine.durable_index();
        self.on_disk = durable.is_some();
        let durable = durable.unwrap_or_default();
        let opening = Opening { origin, buried, reserved: replica.account.reserved };
        let mut opened = Opened { opening, on_disk: self.on_disk, snapshot: None, log_bytes: 0 };

        let Some(info) = node.wal.group(group(replica.id)) else {
            let was_removed = buried != ReplicaId::NONE;
            if was_removed && self.on_disk {
                // The tombstone is written first, so a crash can leave the data behind it.
                self.machine.destroy()?;
            } else if durable > Index(0) {
                return Err(format!(
                    "the state machine holds index {durable}, but this node has no log for it"
                )
                .into());
            }
            let is_refounding =
                was_removed && matches!(opened.opening.origin, Origin::Founder { .. });
            if let (Origin::Founder { membership, .. }, false) =
                (&opened.opening.origin, was_removed)
            {
                // No entry of the log names the founders.
                self.machine.on_member_change(&Member::all(membership));
            }
            return Ok((!is_refounding).then_some(opened));
        };

        let (compacted, last) = (Index(info.compacted.0), Index(info.last.0));
        if durable > last {
            return Err(format!(
                "the state machine holds index {durable}, but the log ends at {last}"
            )
            .into());
        }
        replica.applied.set(durable);
        match info
            .snapshot
            .map(|record| Content::recorded(&node.snapshots, replica.id, &record))
            .transpose()?
        {
            Some((meta, content)) if meta.position.index > durable => {
                self.restore(replica, &meta, &content)?;
                opened.snapshot = (!self.on_disk).then_some(content);
            }
            outdated => {
                outdated.into_iter().for_each(|(_, content)| content.discard());
                self.load_receipts()?;
            }
        }
        let applied = replica.applied.get();
        if applied < compacted {
            return Err(format!(
                "the state machine holds index {applied}, but the log starts after {compacted}"
            )
            .into());
        }
        let state = stored::decode_state(&info.state)?;
        // A restore has told the machine its members. Otherwise it has missed the entry that would.
        if applied == durable
            && let Some((_, membership)) = state.memberships.iter().rfind(|(at, _)| *at <= applied)
        {
            self.announce_members(replica, membership);
        }
        opened.opening.origin = Origin::Stored { state, compacted, last, applied };
        opened.log_bytes = info.bytes;
        Ok(Some(opened))
    }

    fn load_receipts(&mut self) -> Result<(), BoxError> {
        let receipts = if self.on_disk { self.machine.receipts()? } else { Vec::new() };
        if !receipts.is_empty() {
            let receipts = receipts.iter().map(|bytes| stored::decode_receipt(bytes));
            self.requests = Some(Box::new(receipts.collect::<Result<_, _>>()?));
        }
        Ok(())
    }
}
