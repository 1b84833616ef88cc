//! The requests that have been forwarded to another node, and are not yet answered.
//!
//! Once a command is on the wire, only the leader's own answer shows that it was not applied. If the
//! link ends first, its outcome is unknown. It is never sent again, because it could then be applied
//! twice (section 6.3 of the Raft thesis).
//!
//! The unanswered bytes to each node are bounded. The bounds are counted in *windows* of
//! `forward_bytes`.

use rustc_hash::FxHashMap;

use super::core::{Core, Replica};
use super::router::{Leader, Queued};
use super::{Effect, Forward, Operation};
use crate::{NodeId, PartitionId, Ticket};

/// What each request counts for in a window, besides its own bytes.
const OVERHEAD_BYTES: usize = 256;
/// How many windows the small requests to one node may fill. One partition's share of the default
/// request budget is less, so a partition whose leader is stuck cannot keep the others' requests back.
const SMALL_WINDOWS: usize = 6;
/// How many windows may be full before a partition's first large command has to wait. Other large
/// requests wait once one window is full, so here too one stuck partition cannot keep the others back.
const FIRST_LARGE_WINDOWS: usize = 2;

/// A partition's unanswered commands. They are all on one channel to one leader, and so in order.
#[derive(Clone, Copy, Debug)]
struct Commands {
    leader: Leader,
    is_bulk: bool,
    count: usize,
    /// How many of the commands are large.
    large: usize,
}

/// A request that has been forwarded. It is kept whole, in case it has to be routed again.
#[derive(Debug)]
struct Sent {
    leader: Leader,
    is_large: bool,
    queued: Queued,
}

/// The unanswered requests, and the room that they take on each link.
#[derive(Debug, Default)]
pub(super) struct Forwarded {
    sent: FxHashMap<Ticket, Sent>,
    commands: FxHashMap<PartitionId, Commands>,
    /// The unanswered bytes to each node, counted separately for large requests (`true`) and small
    /// ones.
    bytes: FxHashMap<(NodeId, bool), usize>,
}

impl Forwarded {
    /// The leader to which the partition's unanswered commands were sent, if there are any.
    pub(super) fn holder(&self, id: PartitionId) -> Option<Leader> {
        self.commands.get(&id).map(|commands| commands.leader)
    }

    /// Sends a request, or gives it back if there is no link to the leader or no room on it.
    pub(super) fn send<S>(
        &mut self,
        core: &mut Core<S>,
        leader: Leader,
        mut queued: Queued,
    ) -> Option<Queued> {
        if !core.shard.is_linked(leader.node) {
            return Some(queued);
        }
        let (partition, operation) = (queued.request.partition, &queued.request.operation);
        let settings = core.shard.settings();
        let is_large = operation.bytes() >= settings.large_bytes;
        let is_command = matches!(operation, Operation::Submit(_));
        // Channels keep no order between them, so a partition's unanswered commands must all be on one.
        // A small command follows a large one on the bulk channel. Any other change of channel waits
        // until the earlier commands have been answered.
        let earlier = self.commands.get(&partition).filter(|_| is_command);
        let follows_large = earlier.is_some_and(|earlier| earlier.large > 0);
        let is_bulk = is_large || follows_large;
        let windows = match is_large {
            false => SMALL_WINDOWS,
            true if is_command && !follows_large => FIRST_LARGE_WINDOWS,
            true => 1,
        };
        let bytes = self.bytes.entry((leader.node, is_large)).or_default();
        queued.lacks_room = earlier.is_some_and(|earlier| earlier.is_bulk != is_bulk)
            || (*bytes >= settings.forward_bytes * windows
                && !core.replica(partition).is_some_and(Replica::is_reserved));
        if queued.lacks_room {
            return Some(queued);
        }
        *bytes += operation.bytes() + OVERHEAD_BYTES;
        if is_command {
            let commands = self.commands.entry(partition);
            let commands = commands.or_insert(Commands { leader, is_bulk, count: 0, large: 0 });
            commands.count += 1;
            commands.large += usize::from(is_large);
        }
        core.emit(Effect::Forward(Box::new(Forward {
            leader: leader.node,
            term: leader.term,
            partition,
            ticket: queued.ticket,
            timeout: queued.deadline - core.shard.now(),
            operation: operation.clone(),
            is_bulk,
        })));
        self.sent.insert(queued.ticket, Sent { leader, is_large, queued });
        None
    }

    /// Removes a request and frees its room, if it was sent to `peer`. Returns it with the leader that
    /// it was sent to.
    pub(super) fn take(&mut self, peer: NodeId, ticket: Ticket) -> Option<(Leader, Queued)> {
        self.sent.get(&ticket).filter(|sent| sent.leader.node == peer)?;
        let Sent { leader, is_large, queued } = self.sent.remove(&ticket)?;
        let (partition, operation) = (queued.request.partition, &queued.request.operation);
        *self.bytes.entry((peer, is_large)).or_default() -= operation.bytes() + OVERHEAD_BYTES;
        if let (Operation::Submit(_), Some(commands)) =
            (operation, self.commands.get_mut(&partition))
        {
            commands.count -= 1;
            commands.large -= usize::from(is_large);
            if commands.count == 0 {
                self.commands.remove(&partition);
            }
        }
        Some((leader, queued))
    }

    /// The tickets of all that was sent to `peer`, in order.
    pub(super) fn sent_to(&self, peer: NodeId) -> Vec<Ticket> {
        let sent = self.sent.iter().filter(|(_, sent)| sent.leader.node == peer);
        let mut tickets: Vec<_> = sent.map(|(ticket, _)| *ticket).collect();
        tickets.sort_unstable();
        tickets
    }
}
