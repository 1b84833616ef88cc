//! Adds, replaces and removes nodes, and says which of them vote in the metadata group.

use std::time::Duration;

use raftstore::NodeId;
use tokio::time::sleep;

use super::{Code, Failure, SETTLING_TIME, deadline};
use crate::address::Address;
use crate::deadline::Deadline;
use crate::metadata::{
    Change, NodeNumber, NodeRecord, Placed, Stage, Summary, View, Zone, majority,
};
use crate::node::Node;
use crate::planner::{MAX_VOTERS, Vote};

const MAX_NODES: usize = 1000;
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// How an operator points at a node.
#[derive(Clone, Debug)]
pub(crate) enum NodeName {
    Number(NodeNumber),
    Address(Address),
}

impl NodeName {
    pub(crate) fn find<'a>(&self, view: &'a View) -> Result<&'a NodeRecord, Failure> {
        let mut named = view.listed().filter(|node| match self {
            Self::Number(number) => node.number() == *number,
            Self::Address(address) => node.address == *address,
        });
        let found = named.next();
        if let Some((one, other)) = found.zip(named.next()) {
            let (one, other) = (one.number(), other.number());
            return Code::Other.refuse(format!("nodes {one} and {other} have had that address: remove or replace by id the one that is gone"));
        }
        found.ok_or_else(|| {
            let message = match self {
                Self::Number(number) => {
                    format!("data node not exists: the cluster has no node {number}")
                }
                Self::Address(address) => {
                    format!("data node not exists: no node has the address {address}")
                }
            };
            Failure::new(Code::NoNode, message)
        })
    }
}

pub(crate) fn check_room_for_node(
    view: &View,
    number: NodeNumber,
    address: &Address,
) -> Result<(), Failure> {
    let others = || view.listed().filter(|node| node.number() != number);
    if let Some(holder) = others().find(|node| node.address == *address) {
        return Code::Other.refuse(format!("{address} is the address of node {}", holder.number()));
    }
    if others().count() >= MAX_NODES {
        return Code::Other
            .refuse(format!("the cluster has {MAX_NODES} nodes, which is the limit"));
    }
    Ok(())
}

/// Whether these voters would have no quorum without `node`. A live node that they need only because
/// they are so few does not count: it can hand its part over.
fn is_needed(node: NodeId, voters: &[NodeId], works: impl Fn(NodeId) -> bool) -> bool {
    let working = || voters.iter().filter(|&&voter| works(voter));
    let others = working().filter(|&&voter| voter != node).count();
    voters.contains(&node) && others < majority(voters.len()) && working().count() < voters.len()
}

impl Node {
    /// Rewrites one node's record, unless `edit` leaves it as it is.
    async fn edit_node(
        &self,
        name: &NodeName,
        edit: impl Fn(&View, &NodeRecord) -> Result<NodeRecord, Failure>,
    ) -> Result<NodeRecord, Failure> {
        let decide = |view: &View| {
            let known = name.find(view)?;
            let edited = edit(view, known)?;
            let change = Change::SetNodes { roster: view.roster(), nodes: vec![edited.clone()] };
            Ok(((edited != *known).then_some(change), edited))
        };
        self.metadata.decide(deadline(), decide).await
    }

    /// The group whose quorum needs the node, if any.
    fn dependant(&self, view: &View, summary: &Summary, node: NodeId) -> Option<String> {
        let (live, stopped) = (self.live(view), summary.stopped_replicas(view));
        if is_needed(node, &self.metadata.voters(), |voter| live.has(voter)) {
            return Some("the metadata group".to_owned());
        }
        let needy = view.partitions().find(|placed| {
            let works = |voter| live.has(voter) && !stopped.contains(&(placed.id(), voter));
            let electorates = placed.electorates();
            // A move that was aimed at it may have got there before it was aimed elsewhere.
            let is_in_doubt =
                placed.involved().contains(&node) && !electorates.concat().contains(&node);
            electorates.iter().any(|voters| is_needed(node, voters, works))
                || (is_in_doubt && !live.has(node))
        })?;
        Some(format!("partition {} of volume {}", needy.id(), needy.volume.settings.name))
    }

    /// Gives the node at `address` a number, which it is then to join with. It may have one already.
    pub(crate) async fn expect_node(
        &self,
        address: Address,
        zone: Zone,
    ) -> Result<NodeNumber, Failure> {
        let decide = |view: &View| {
            if let Ok(known) = NodeName::Address(address.clone()).find(view) {
                return Ok((None, known.number()));
            }
            let next = view.nodes.get_max().map_or(1, |(number, _)| number.get() + 1);
            let number =
                NodeNumber::try_from(next).map_err(|error| Failure::new(Code::Other, error))?;
            check_room_for_node(view, number, &address)?;
            let record = NodeRecord {
                zone: zone.clone(),
                ..NodeRecord::expected(number.first_life(), address.clone())
            };
            Ok((Some(Change::SetNodes { roster: view.roster(), nodes: vec![record] }), number))
        };
        self.metadata.decide(deadline(), decide).await
    }

    /// Gives a node's disk up for good, so that an empty folder may join with its number.
    pub(crate) async fn replace_node(
        &self,
        name: &NodeName,
        force: bool,
    ) -> Result<NodeNumber, Failure> {
        // A node that has just been stopped seems to run for an election timeout, or two if it led.
        let has_stopped = || {
            let view = self.metadata.view();
            !name.find(&view).is_ok_and(|node| self.is_running(&view, node.id))
        };
        wait_until(4 * self.settings.election_timeout, has_stopped).await;
        let summary = self.metadata.summary(deadline()).await?;
        let replace = |view: &View, known: &NodeRecord| match known.stage {
            Stage::Expected => Ok(known.clone()),
            _ => self.next_life(view, &summary, known, force),
        };
        Ok(self.edit_node(name, replace).await?.number())
    }

    /// The record that ends a node's life and waits for its next, if the cluster can do without that life.
    pub(crate) fn next_life(
        &self,
        view: &View,
        summary: &Summary,
        known: &NodeRecord,
        force: bool,
    ) -> Result<NodeRecord, Failure> {
        let number = known.number();
        if self.is_running(view, known.id) {
            return Code::CannotGoOffline.refuse(format!(
                "node {number} is running on its data folder, so it has nothing to be replaced for"
            ));
        }
        match self.dependant(view, summary, known.id).filter(|_| !force) {
            Some(group) => Code::CannotGoOffline.refuse(format!(
                "{group} has no quorum without node {number}'s old data folder: bring that or its other nodes back, or give it up with force"
            )),
            None => Ok(known.reborn()),
        }
    }

    fn is_running(&self, view: &View, id: NodeId) -> bool {
        view.is_up(id) || self.live(view).has(id)
    }

    /// Starts to drain a node. It is removed once nothing is left on it.
    pub(crate) async fn remove_node(&self, name: &NodeName) -> Result<NodeNumber, Failure> {
        let summary = self.metadata.summary(deadline()).await?;
        let remove = |view: &View, known: &NodeRecord| {
            let stage = match known.stage {
                Stage::Member => {
                    self.check_dispensable(view, &summary, known).map(|()| Stage::Leaving)?
                }
                Stage::Leaving => Stage::Leaving,
                Stage::Expected | Stage::Removed => Stage::Removed,
            };
            Ok(NodeRecord { stage, ..known.clone() })
        };
        Ok(self.edit_node(name, remove).await?.number())
    }

    fn check_dispensable(
        &self,
        view: &View,
        summary: &Summary,
        node: &NodeRecord,
    ) -> Result<(), Failure> {
        let (number, live) = (node.number(), self.live(view));
        if let Some(group) = self.dependant(view, summary, node.id) {
            return Code::CannotGoOffline.refuse(format!(
                "the quorum of {group} needs node {number}: bring its other nodes back first"
            ));
        }
        let is_heir = |other: &&NodeRecord| {
            other.id != node.id && other.stage == Stage::Member && live.has(other.id)
        };
        let heirs = || view.members().filter(is_heir);
        if heirs().all(|heir| heir.vote == Vote::Never) {
            return Code::CannotGoOffline.refuse(format!(
                "no other live node could vote in the metadata group in place of node {number}"
            ));
        }
        let (full, roomy): (Vec<_>, Vec<_>) = heirs().partition(|heir| heir.is_full);
        let homes = |placed: Placed| {
            roomy.len() + full.iter().filter(|heir| placed.nodes().contains(&heir.id)).count()
        };
        let size = view.size();
        let needed =
            |placed: Placed| size.replicas_keeping(placed.standing().wanted, placed.nodes().len());
        let mut held = view.partitions().filter(|placed| placed.involved().contains(&node.id));
        match held.find(|&placed| needed(placed) > homes(placed)) {
            Some(placed) => Code::CannotGoOffline.refuse(format!(
                "volume {} needs {} nodes, and without node {number} there would be {} live ones with room: add a node, or lower its replicaNum",
                placed.volume.settings.name,
                needed(placed),
                homes(placed)
            )),
            None => Ok(()),
        }
    }

    /// Stops draining a node, if it is still there.
    pub(crate) async fn keep_node(&self, name: &NodeName) -> Result<NodeNumber, Failure> {
        let keep = |_: &View, known: &NodeRecord| {
            let stage = if known.stage == Stage::Leaving { Stage::Member } else { known.stage };
            Ok(NodeRecord { stage, ..known.clone() })
        };
        Ok(self.edit_node(name, keep).await?.number())
    }

    /// Says that a node always or never votes in the metadata group, and resolves once that is so.
    pub(crate) async fn set_vote(
        &self,
        number: NodeNumber,
        address: &Address,
        votes: bool,
    ) -> Result<(), Failure> {
        let set = |view: &View, known: &NodeRecord| {
            if known.address != *address {
                return Code::BadParameter
                    .refuse(format!("parameter addr: node {number} is at {}", known.address));
            }
            self.check_vote(view, known, votes)?;
            Ok(NodeRecord { vote: if votes { Vote::Always } else { Vote::Never }, ..known.clone() })
        };
        let id = self.edit_node(&NodeName::Number(number), set).await?.id;
        if wait_until(SETTLING_TIME, || self.metadata.voters().contains(&id) == votes).await {
            return Ok(());
        }
        Code::Other.refuse("the choice is recorded, but the voters have not changed yet")
    }

    fn check_vote(&self, view: &View, node: &NodeRecord, votes: bool) -> Result<(), Failure> {
        let (number, live) = (node.number(), self.live(view));
        let others =
            || view.members().filter(|other| other.id != node.id && other.stage == Stage::Member);
        if votes && (node.stage != Stage::Member || !live.has(node.id)) {
            Code::Other.refuse(format!("node {number} cannot vote: it is not up, or is leaving"))
        } else if votes && chosen_voters(view).filter(|id| *id != node.id).count() >= MAX_VOTERS {
            Code::Other.refuse(format!(
                "{MAX_VOTERS} other nodes have been made voters, which is the limit"
            ))
        } else if !votes
            && (is_needed(node.id, &self.metadata.voters(), |voter| live.has(voter))
                || !others().any(|other| other.vote != Vote::Never && live.has(other.id)))
        {
            Code::CannotGoOffline
                .refuse(format!("the quorum of the metadata group needs node {number}"))
        } else {
            Ok(())
        }
    }
}

/// The nodes that an operator has made voters. One that is being replaced will vote again.
fn chosen_voters(view: &View) -> impl Iterator<Item = NodeId> {
    view.listed().filter(|node| node.vote == Vote::Always).map(|node| node.id)
}

/// Whether it came to hold within `time`.
pub(super) async fn wait_until(time: Duration, holds: impl Fn() -> bool) -> bool {
    let poll = async {
        while !holds() {
            sleep(POLL_INTERVAL).await;
        }
    };
    Deadline::after(time).limit(poll).await.is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::tests::Replica;

    #[test]
    fn a_chosen_voter_keeps_its_place_while_it_is_replaced() {
        let mut replica = Replica::founded(&["a", "b", "c"]);
        let known = replica.view().member(NodeId(3)).unwrap().clone();
        let reborn = NodeRecord { vote: Vote::Always, ..known }.reborn();
        replica.set_node(reborn.clone());
        assert_eq!(chosen_voters(&replica.view()).collect::<Vec<_>>(), [reborn.id]);
    }

    #[test]
    fn a_node_is_needed_only_where_a_failure_has_left_no_quorum_without_it() {
        let needed = |voters: &[u64], live: &[u64]| {
            let voters: Vec<_> = voters.iter().copied().map(NodeId).collect();
            is_needed(NodeId(1), &voters, |voter| live.contains(&voter.0))
        };
        assert!(needed(&[1, 2, 3], &[1, 2]) && needed(&[1, 2, 3], &[2]) && needed(&[1], &[2]));
        assert!(!needed(&[1, 2, 3], &[1, 2, 3]) && !needed(&[1, 2, 3], &[2, 3]));
        assert!(!needed(&[1], &[1]) && !needed(&[1, 2], &[1, 2]) && !needed(&[2, 3, 4], &[1, 2]));
    }
}
