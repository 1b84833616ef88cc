//! What an operator can ask of the cluster, apart from how it is asked.
//!
//! A request is judged on the current view, and is then one entry in the metadata group, which the
//! nodes finish by themselves. One that cannot be met is refused before that, and changes nothing.

mod access;
mod checkup;
mod failure;
mod nodes;
mod partitions;
mod stopping;
mod users;
mod volumes;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use raftstore::NodeId;

use crate::deadline::Deadline;
use crate::metadata::{Change, View, majority};
use crate::node::Node;
use crate::planner::{Health, Site};
pub(crate) use access::{Unconfirmed, check_room_for_grants};
pub(crate) use checkup::Checkup;
pub(crate) use failure::{Code, Failure};
pub(crate) use nodes::{NodeName, check_room_for_node};
pub(crate) use partitions::{Relocation, find_partition};
pub(crate) use users::check_room_for_user;
pub(crate) use volumes::{
    CapacityChange, MAX_PARTITIONS, MAX_REPLICAS, NewVolume, VolumeUpdate, authorize,
};

/// Of a volume or a user.
pub(crate) const MAX_DESCRIPTION_BYTES: usize = 1024;
/// How long a request waits for the metadata group.
const METADATA_TIME: Duration = Duration::from_secs(5);
/// How long it then waits for what it has set in motion.
const SETTLING_TIME: Duration = Duration::from_secs(10);

pub(crate) fn deadline() -> Deadline {
    Deadline::after(METADATA_TIME)
}

/// The members that this node hears. That is more recent than their committed health.
#[derive(PartialEq)]
pub(crate) struct Live(HashSet<NodeId>);

impl Live {
    pub(crate) fn has(&self, node: NodeId) -> bool {
        self.0.contains(&node)
    }

    fn count(&self, nodes: &[NodeId]) -> usize {
        nodes.iter().filter(|&&node| self.has(node)).count()
    }

    fn is_quorum_of(&self, voters: &[NodeId]) -> bool {
        self.count(voters) >= majority(voters.len())
    }

    fn sites<'a>(&self, view: &'a View) -> Vec<Site<'a>> {
        let as_heard = |site: Site<'a>| match (self.has(site.id), site.health) {
            (true, _) => Site { health: Health::Up, ..site },
            (false, Health::Up) => Site { health: Health::Down, ..site },
            (false, _) => site,
        };
        view.sites().into_iter().map(as_heard).collect()
    }
}

impl Node {
    pub(crate) fn live(&self, view: &View) -> Live {
        Live(self.heard_nodes().into_iter().filter(|&node| view.member(node).is_some()).collect())
    }

    /// A view with a change that has just been made. Failing to get one is no refusal of that change.
    async fn view_after_change(&self) -> Result<Arc<View>, Failure> {
        let view = self.metadata.current_view(deadline()).await;
        view.map_err(|_| {
            Failure::new(
                Code::OutcomeUnknown,
                "the change was made, and then the metadata group did not answer",
            )
        })
    }

    /// Makes a change that rests on no view.
    pub(crate) async fn commit(&self, change: Change) -> Result<(), Failure> {
        self.metadata.decide(deadline(), |_| Ok((Some(change.clone()), ()))).await
    }
}
