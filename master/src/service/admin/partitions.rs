//! Lets an operator compare one partition's replicas, or place them or its leader by hand.
//!
//! A partition that is placed by hand is *pinned*, so that balancing does not undo the operator's choice.

use raftstore::{Error, NodeId, Partition, PartitionId, Verification};
use raftstore_api::limits::MAX_REPLICAS;
use raftstore_api::{Code, NodeName};

use super::{Failure, SETTLING_TIME, find_node, refuse, wait_until};
use crate::base::deadline::Deadline;
use crate::node::peers::Peers;
use crate::node::{Locator, Metadata, Node};
use crate::state::metadata::{
    Change, NodeList, NodeRecord, Placed, PlacementChange, REPORT_INTERVAL, Stage, View, majority,
    number_of,
};
use crate::state::planner;

/// A change to the nodes that hold a partition's replicas.
pub(crate) enum Relocation {
    Add(NodeName),
    Remove(NodeName),
    /// Moves a replica to another node. With no `to`, the planner chooses the node.
    Move {
        from: NodeName,
        to: Option<NodeName>,
    },
}

pub(crate) fn find_partition(view: &View, id: PartitionId) -> Result<Placed<'_>, Failure> {
    let missing = || {
        Failure::new(
            Code::NoPartition,
            format!("data partition not exists: no volume has partition {id}"),
        )
    };
    view.partition(id).ok_or_else(missing)
}

/// Compares a partition's replicas, and counts and logs what is found.
pub(crate) async fn compare_replicas(partition: &dyn Partition) -> Result<Verification, Error> {
    let found = partition.verify().await?;
    metrics::counter!("master_partitions_verified_total").increment(1);
    if !found.differing.is_empty() {
        metrics::counter!("master_partitions_differing_total").increment(1);
        let nodes: Vec<_> =
            found.differing.iter().map(|&node| number_of(node).to_string()).collect();
        let (partition, nodes) = (partition.id(), nodes.join(", "));
        tracing::error!(%partition, nodes, has_majority = found.has_majority, "the replicas on these nodes differ from the others");
    }
    Ok(found)
}

/// Finds a partition, and refuses if it has a pending move.
fn find_unmoving(view: &View, id: PartitionId) -> Result<Placed<'_>, Failure> {
    let placed = find_partition(view, id)?;
    match placed.pending_move() {
        Some(_) => {
            refuse(Code::Other, format!("partition {id} is moving: try again once it has arrived"))
        }
        None => Ok(placed),
    }
}

/// The position of the named node in the partition's list of nodes.
fn position(view: &View, placed: Placed, name: &NodeName) -> Result<usize, Failure> {
    let number = find_node(view, name)?.number();
    // Nodes are matched by number and not by id, so that a replica on a replaced disk can be named too.
    let found = placed.nodes().iter().position(|&node| number_of(node) == number);
    found.ok_or_else(|| {
        Failure::new(
            Code::Other,
            format!("node {number} has no replica of partition {}", placed.id()),
        )
    })
}

/// Builds the change that places the partition on `nodes` and pins it. The first node is to lead.
fn pin(view: &View, placed: Placed, nodes: Vec<NodeId>) -> Change {
    let (partition, revision) = (placed.id(), placed.revision());
    let order = PlacementChange { partition, revision, nodes: NodeList(nodes), is_pinned: true };
    Change::Place { nodes_revision: view.nodes_revision(), orders: vec![order] }
}

/// Moves a partition's replicas or its leader, as an operator asks.
pub(crate) struct Partitions {
    metadata: Metadata,
    peers: Peers,
    locator: Locator,
}

impl Partitions {
    pub(crate) fn new(node: &Node) -> Self {
        Self {
            metadata: node.metadata.clone(),
            peers: node.peers.clone(),
            locator: node.locator.clone(),
        }
    }

    /// Starts a move, or redirects one that is pending. It does not wait for the move to finish.
    pub(crate) async fn relocate(
        &self,
        id: PartitionId,
        relocation: Relocation,
    ) -> Result<(), Failure> {
        // The planner cancels a move to a node that is not recorded as up. A node that has just started
        // is heard a moment before it is recorded, so wait for the records to catch up.
        let is_recorded = || {
            let view = self.metadata.view();
            let live = self.peers.live(&view);
            view.members().all(|node| view.is_up(node.id) || !live.has(node.id))
        };
        wait_until(3 * REPORT_INTERVAL, is_recorded).await;
        let decide = |view: &View| {
            let placed = find_partition(view, id)?;
            let (nodes, live) = (self.relocated(view, placed, &relocation)?, self.peers.live(view));
            if !live.is_quorum_of(placed.last_known_members()) || !live.is_quorum_of(&nodes) {
                return refuse(
                    Code::CannotGoOffline,
                    format!(
                        "partition {id} needs a live majority of its nodes, both before and after"
                    ),
                );
            }
            let mut newcomers = nodes.iter().filter(|node| !placed.nodes().contains(node));
            if let Some(&starting) = newcomers.find(|&&node| !view.is_up(node)) {
                let number = number_of(starting);
                return refuse(Code::NoWritableNode, format!("node {number} is still starting"));
            }
            Ok((Some(pin(view, placed, nodes)), ()))
        };
        self.metadata.decide(Deadline::standard(), decide).await
    }

    /// Returns the partition's nodes as they are to be after the relocation.
    fn relocated(
        &self,
        view: &View,
        placed: Placed,
        relocation: &Relocation,
    ) -> Result<Vec<NodeId>, Failure> {
        let (id, mut nodes) = (placed.id(), placed.nodes().to_vec());
        match relocation {
            Relocation::Add(_) if nodes.len() >= MAX_REPLICAS.into() => {
                return refuse(
                    Code::Other,
                    format!("partition {id} has {MAX_REPLICAS} replicas, which is the limit"),
                );
            }
            Relocation::Add(to) => nodes.push(self.newcomer(view, placed, find_node(view, to)?)?),
            Relocation::Remove(from) => {
                nodes.remove(position(view, placed, from)?);
                let fewest = majority(view.size().replicas(placed.volume.limits.replicas).into());
                if nodes.len() < fewest {
                    return refuse(
                        Code::TooFewReplicas,
                        format!(
                            "partition {id} must keep {fewest} replicas, a majority of its volume's replicaNum"
                        ),
                    );
                }
            }
            Relocation::Move { from, to } => {
                let at = position(view, placed, from)?;
                nodes[at] = match to {
                    Some(to) => self.newcomer(view, placed, find_node(view, to)?)?,
                    None => {
                        let (node_infos, all) = (
                            self.peers.live(view).node_infos(view),
                            view.partitions().map(Placed::planner_state),
                        );
                        planner::replacement(&node_infos, all, placed.planner_state(), nodes[at])
                            .ok_or_else(|| {
                                Failure::new(
                                    Code::NoWritableNode,
                                    format!("no other node can take a replica of partition {id}"),
                                )
                            })?
                    }
                };
            }
        }
        Ok(nodes)
    }

    /// Returns the node's id, if the node can take a replica of the partition.
    fn newcomer(&self, view: &View, placed: Placed, node: &NodeRecord) -> Result<NodeId, Failure> {
        let number = node.number();
        if placed.nodes().contains(&node.id) {
            refuse(
                Code::Other,
                format!("node {number} has a replica of partition {} already", placed.id()),
            )
        } else if node.stage != Stage::Member || node.is_full || !self.peers.live(view).has(node.id)
        {
            refuse(
                Code::NoWritableNode,
                format!("node {number} takes no replicas: it is down, leaving or out of disk"),
            )
        } else {
            Ok(node.id)
        }
    }

    /// Transfers a partition's leadership to a node, and then records that node as the one that should
    /// lead. Without the record, the leadership could be handed back.
    pub(crate) async fn change_leader(
        &self,
        id: PartitionId,
        to: &NodeName,
    ) -> Result<(), Failure> {
        let view = self.metadata.current_view(Deadline::standard()).await?;
        let placed = find_unmoving(&view, id)?;
        let successor = placed.nodes()[position(&view, placed, to)?];
        if !self.peers.live(&view).has(successor) {
            return refuse(Code::Other, format!("node {} is down", find_node(&view, to)?.number()));
        }
        let transfer = || self.locator.handle(placed.id()).transfer_leader(successor);
        match Deadline::after(SETTLING_TIME).retry(transfer).await {
            Ok(()) => {}
            Err(Some(error)) if !error.is_outcome_unknown() => return refuse(Code::Other, error),
            Err(_) => {
                let reason = "the partition did not say in time whether its leader has changed";
                return refuse(Code::OutcomeUnknown, reason);
            }
        }
        let prefer = |view: &View| {
            let placed = find_unmoving(view, id)?;
            let mut nodes = placed.nodes().to_vec();
            nodes.swap(0, position(view, placed, to)?);
            Ok((Some(pin(view, placed, nodes)), ()))
        };
        self.metadata.decide(Deadline::standard(), prefer).await.map_err(|failure: Failure| {
            let message =
                format!("the leader has changed, but may change back: {}", failure.message);
            Failure::new(Code::OutcomeUnknown, message)
        })
    }
}
