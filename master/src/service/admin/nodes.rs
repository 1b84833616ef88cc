//! Adds, replaces and removes nodes, and says which of them vote in the metadata group.

use raftstore::NodeId;
use raftstore_api::{Address, Code, NodeName, NodeNumber, Zone};

use super::{Failure, SETTLING_TIME, refuse, unfinished, wait_until};
use crate::base::deadline::Deadline;
use crate::node::peers::Peers;
use crate::node::{Metadata, Node};
use crate::state::metadata::{
    Change, NodeRecord, Placed, Stage, Summary, View, first_incarnation, majority,
};
use crate::state::planner::{MAX_VOTERS, Vote};

const MAX_NODES: usize = 1000;

/// Finds a node that has not been removed, by number or by address. An address that two nodes share is
/// refused.
pub(crate) fn find_node<'a>(view: &'a View, name: &NodeName) -> Result<&'a NodeRecord, Failure> {
    let mut named = view.listed().filter(|node| match name {
        NodeName::Number(number) => node.number() == *number,
        NodeName::Address(address) => node.address == *address,
    });
    let found = named.next();
    if let Some((one, other)) = found.zip(named.next()) {
        let (one, other) = (one.number(), other.number());
        return refuse(
            Code::Other,
            format!(
                "nodes {one} and {other} have had that address: remove or replace by id the one that is gone"
            ),
        );
    }
    found.ok_or_else(|| {
        let message = match name {
            NodeName::Number(number) => {
                format!("data node not exists: the cluster has no node {number}")
            }
            NodeName::Address(address) => {
                format!("data node not exists: no node has the address {address}")
            }
        };
        Failure::new(Code::NoNode, message)
    })
}

/// Refuses if another node has this address, or the cluster has no room for another node.
pub(crate) fn check_room_for_node(
    view: &View,
    number: NodeNumber,
    address: &Address,
) -> Result<(), Failure> {
    let others = || view.listed().filter(|node| node.number() != number);
    if let Some(holder) = others().find(|node| node.address == *address) {
        return refuse(
            Code::Other,
            format!("{address} is the address of node {}", holder.number()),
        );
    }
    if others().count() >= MAX_NODES {
        return refuse(
            Code::Other,
            format!("the cluster has {MAX_NODES} nodes, which is the limit"),
        );
    }
    Ok(())
}

/// Whether `node` is one of the voters, and the others that work are no quorum without it.
///
/// This is false while all voters work. The node is then needed only because the voters are so few, and
/// it can hand its place over before it goes.
fn is_needed(node: NodeId, voters: &[NodeId], works: impl Fn(NodeId) -> bool) -> bool {
    let working = || voters.iter().filter(|&&voter| works(voter));
    let others = working().filter(|&&voter| voter != node).count();
    voters.contains(&node) && others < majority(voters.len()) && working().count() < voters.len()
}

/// Changes the cluster's list of nodes.
pub(crate) struct Nodes {
    metadata: Metadata,
    peers: Peers,
}

impl Nodes {
    pub(crate) fn new(node: &Node) -> Self {
        Self { metadata: node.metadata.clone(), peers: node.peers.clone() }
    }

    /// Rewrites one node's record, unless `edit` leaves it as it is.
    async fn edit_node(
        &self,
        name: &NodeName,
        edit: impl Fn(&View, &NodeRecord) -> Result<NodeRecord, Failure>,
    ) -> Result<NodeRecord, Failure> {
        let decide = |view: &View| {
            let known = find_node(view, name)?;
            let edited = edit(view, known)?;
            let change = Change::SetNodes {
                nodes_revision: view.nodes_revision(),
                nodes: vec![edited.clone()],
            };
            Ok(((edited != *known).then_some(change), edited))
        };
        self.metadata.decide(Deadline::standard(), decide).await
    }

    /// Names a group whose quorum needs the node, if there is one, for use in a message.
    fn group_that_needs(&self, view: &View, summary: &Summary, node: NodeId) -> Option<String> {
        let (live, stopped) = (self.peers.live(view), summary.stopped_replicas(view));
        if is_needed(node, &self.metadata.voters(), |voter| live.has(voter)) {
            return Some("the metadata group".to_owned());
        }
        let needy = view.partitions().find(|placed| {
            let works = |voter| live.has(voter) && !stopped.contains(&(placed.id(), voter));
            let voter_sets = placed.voter_sets();
            // A move to this node may have arrived before it was redirected, so the node may be a voter
            // though neither set lists it.
            let is_in_doubt =
                placed.involved().contains(&node) && !voter_sets.concat().contains(&node);
            voter_sets.iter().any(|voters| is_needed(node, voters, works))
                || (is_in_doubt && !live.has(node))
        })?;
        Some(format!("partition {} of volume {}", needy.id(), needy.volume.settings.name))
    }

    /// Reserves a number for the node at `address`, which must then join with it. If a node with that
    /// address is listed already, this returns its number.
    pub(crate) async fn expect(&self, address: Address, zone: Zone) -> Result<NodeNumber, Failure> {
        let decide = |view: &View| {
            if let Ok(known) = find_node(view, &NodeName::Address(address.clone())) {
                return Ok((None, known.number()));
            }
            let next = view.nodes.get_max().map_or(1, |(number, _)| number.get() + 1);
            let number =
                NodeNumber::try_from(next).map_err(|error| Failure::new(Code::Other, error))?;
            check_room_for_node(view, number, &address)?;
            let record = NodeRecord {
                zone: zone.clone(),
                ..NodeRecord::expected(first_incarnation(number), address.clone())
            };
            Ok((
                Some(Change::SetNodes {
                    nodes_revision: view.nodes_revision(),
                    nodes: vec![record],
                }),
                number,
            ))
        };
        self.metadata.decide(Deadline::standard(), decide).await
    }

    /// Gives a node's disk up for good, so that an empty folder may join with its number. With `force`,
    /// it does so even if a group has no quorum without that disk.
    pub(crate) async fn replace(
        &self,
        name: &NodeName,
        force: bool,
    ) -> Result<NodeNumber, Failure> {
        // A node that has just been stopped seems to run for an election timeout, or two if it led.
        let has_stopped = || {
            let view = self.metadata.view();
            !find_node(&view, name).is_ok_and(|node| self.is_running(&view, node.id))
        };
        wait_until(4 * self.peers.election_timeout, has_stopped).await;
        let summary = self.metadata.summary(Deadline::standard()).await?;
        let replace = |view: &View, known: &NodeRecord| match known.stage {
            Stage::Expected => Ok(known.clone()),
            _ => self.replacement_record(view, &summary, known, force),
        };
        Ok(self.edit_node(name, replace).await?.number())
    }

    /// Returns the record that ends a node's incarnation and expects the next. It refuses if the node
    /// is running, or, without `force`, if a group's quorum needs the node.
    pub(crate) fn replacement_record(
        &self,
        view: &View,
        summary: &Summary,
        known: &NodeRecord,
        force: bool,
    ) -> Result<NodeRecord, Failure> {
        let number = known.number();
        if self.is_running(view, known.id) {
            return refuse(
                Code::CannotGoOffline,
                format!(
                    "node {number} is running on its data folder, so it has nothing to be replaced for"
                ),
            );
        }
        match self.group_that_needs(view, summary, known.id).filter(|_| !force) {
            Some(group) => refuse(
                Code::CannotGoOffline,
                format!(
                    "{group} has no quorum without node {number}'s old data folder: bring that or its other nodes back, or give it up with force"
                ),
            ),
            None => Ok(known.next_incarnation()),
        }
    }

    /// Whether the node is recorded as up, or this node hears it.
    fn is_running(&self, view: &View, id: NodeId) -> bool {
        view.is_up(id) || self.peers.live(view).has(id)
    }

    /// Starts to drain a node, which is removed once nothing is left on it. A node that is expected and
    /// has not joined is removed at once.
    pub(crate) async fn remove(&self, name: &NodeName) -> Result<NodeNumber, Failure> {
        let summary = self.metadata.summary(Deadline::standard()).await?;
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

    /// Refuses unless the cluster can do without the node. No quorum may need it, another live node
    /// must be able to vote in the metadata group, and its partitions must have enough other nodes.
    fn check_dispensable(
        &self,
        view: &View,
        summary: &Summary,
        node: &NodeRecord,
    ) -> Result<(), Failure> {
        let (number, live) = (node.number(), self.peers.live(view));
        if let Some(group) = self.group_that_needs(view, summary, node.id) {
            return refuse(
                Code::CannotGoOffline,
                format!(
                    "the quorum of {group} needs node {number}: bring its other nodes back first"
                ),
            );
        }
        let is_successor = |other: &&NodeRecord| {
            other.id != node.id && other.stage == Stage::Member && live.has(other.id)
        };
        let successors = || view.members().filter(is_successor);
        if successors().all(|successor| successor.vote == Vote::Never) {
            return refuse(
                Code::CannotGoOffline,
                format!(
                    "no other live node could vote in the metadata group in place of node {number}"
                ),
            );
        }
        let (full, roomy): (Vec<_>, Vec<_>) = successors().partition(|successor| successor.is_full);
        // A full node takes no more replicas, but it still counts for those that it has.
        let homes = |placed: Placed| {
            roomy.len()
                + full.iter().filter(|successor| placed.nodes().contains(&successor.id)).count()
        };
        let size = view.size();
        let needed = |placed: Placed| {
            size.replicas_keeping(placed.planner_state().wanted, placed.nodes().len())
        };
        let mut held = view.partitions().filter(|placed| placed.involved().contains(&node.id));
        match held.find(|&placed| needed(placed) > homes(placed)) {
            Some(placed) => refuse(
                Code::CannotGoOffline,
                format!(
                    "volume {} needs {} nodes, and without node {number} there would be {} live ones with room: add a node, or lower its replicaNum",
                    placed.volume.settings.name,
                    needed(placed),
                    homes(placed)
                ),
            ),
            None => Ok(()),
        }
    }

    /// Stops draining a node, if it has not been removed yet.
    pub(crate) async fn keep(&self, name: &NodeName) -> Result<NodeNumber, Failure> {
        let keep = |_: &View, known: &NodeRecord| {
            let stage = if known.stage == Stage::Leaving { Stage::Member } else { known.stage };
            Ok(NodeRecord { stage, ..known.clone() })
        };
        Ok(self.edit_node(name, keep).await?.number())
    }

    /// Records that a node always or never votes in the metadata group, and waits for the voters to
    /// change. `address` must be the node's.
    pub(crate) async fn set_vote(
        &self,
        number: NodeNumber,
        address: &Address,
        votes: bool,
    ) -> Result<(), Failure> {
        let set = |view: &View, known: &NodeRecord| {
            if known.address != *address {
                return refuse(
                    Code::BadParameter,
                    format!("parameter addr: node {number} is at {}", known.address),
                );
            }
            self.check_vote(view, known, votes)?;
            Ok(NodeRecord { vote: if votes { Vote::Always } else { Vote::Never }, ..known.clone() })
        };
        let id = self.edit_node(&NodeName::Number(number), set).await?.id;
        if wait_until(SETTLING_TIME, || self.metadata.voters().contains(&id) == votes).await {
            return Ok(());
        }
        unfinished("the choice is recorded, but the voters have not changed yet")
    }

    /// Refuses to make a voter of a node that is down or leaving, or to pass [`MAX_VOTERS`]. It also
    /// refuses to take away a vote that the metadata group needs.
    fn check_vote(&self, view: &View, node: &NodeRecord, votes: bool) -> Result<(), Failure> {
        let (number, live) = (node.number(), self.peers.live(view));
        let others =
            || view.members().filter(|other| other.id != node.id && other.stage == Stage::Member);
        if votes && (node.stage != Stage::Member || !live.has(node.id)) {
            refuse(Code::Other, format!("node {number} cannot vote: it is not up, or is leaving"))
        } else if votes && chosen_voters(view).filter(|id| *id != node.id).count() >= MAX_VOTERS {
            refuse(
                Code::Other,
                format!("{MAX_VOTERS} other nodes have been made voters, which is the limit"),
            )
        } else if !votes
            && (is_needed(node.id, &self.metadata.voters(), |voter| live.has(voter))
                || !others().any(|other| other.vote != Vote::Never && live.has(other.id)))
        {
            refuse(
                Code::CannotGoOffline,
                format!("the quorum of the metadata group needs node {number}"),
            )
        } else {
            Ok(())
        }
    }
}

/// The nodes that an operator has made voters. One that is being replaced counts, since its next
/// incarnation will vote again.
fn chosen_voters(view: &View) -> impl Iterator<Item = NodeId> {
    view.listed().filter(|node| node.vote == Vote::Always).map(|node| node.id)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::metadata::tests::Replica;

    #[test]
    fn a_chosen_voter_keeps_its_place_while_it_is_replaced() {
        let mut replica = Replica::founded(&["a", "b", "c"]);
        let known = replica.view().member(NodeId(3)).unwrap().clone();
        let next_incarnation = NodeRecord { vote: Vote::Always, ..known }.next_incarnation();
        replica.set_node(next_incarnation.clone());
        assert_eq!(chosen_voters(&replica.view()).collect::<Vec<_>>(), [next_incarnation.id]);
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
