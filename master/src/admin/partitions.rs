//! Places one partition by hand. It is then pinned, so that balancing does not undo it.

use raftstore::{NodeId, PartitionId};

use super::nodes::wait_until;
use super::{Code, Failure, MAX_REPLICAS, NodeName, SETTLING_TIME, deadline};
use crate::deadline::Deadline;
use crate::metadata::{
    Change, NodeList, NodeNumber, NodeRecord, Order, Placed, REPORT_INTERVAL, Stage, View, majority,
};
use crate::node::Node;
use crate::planner;

pub(crate) enum Relocation {
    Add(NodeName),
    Remove(NodeName),
    /// With no `to`, the planner chooses.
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

fn find_settled(view: &View, id: PartitionId) -> Result<Placed<'_>, Failure> {
    let placed = find_partition(view, id)?;
    match placed.journey() {
        Some(_) => {
            Code::Other.refuse(format!("partition {id} is moving: try again once it has arrived"))
        }
        None => Ok(placed),
    }
}

/// The position of a node among a partition's.
fn position(view: &View, placed: Placed, name: &NodeName) -> Result<usize, Failure> {
    let number = name.find(view)?.number();
    // By number, so that the replica on a replaced disk can be named too.
    let found = placed.nodes().iter().position(|&node| NodeNumber::of(node) == number);
    found.ok_or_else(|| {
        Failure::new(
            Code::Other,
            format!("node {number} has no replica of partition {}", placed.id()),
        )
    })
}

fn pin(view: &View, placed: Placed, nodes: Vec<NodeId>) -> Change {
    let (partition, revision) = (placed.id(), placed.revision());
    let order = Order { partition, revision, nodes: NodeList(nodes), is_pinned: true };
    Change::Place { roster: view.roster(), orders: vec![order] }
}

impl Node {
    /// Starts the move, or aims one that is under way elsewhere, and does not wait for it.
    pub(crate) async fn relocate(
        &self,
        id: PartitionId,
        relocation: Relocation,
    ) -> Result<(), Failure> {
        // The planner calls off a move to a node that is not recorded as up, and one that has just
        // come is heard a moment before that.
        let is_recorded = || {
            let view = self.metadata.view();
            let live = self.live(&view);
            view.members().all(|node| view.is_up(node.id) || !live.has(node.id))
        };
        wait_until(3 * REPORT_INTERVAL, is_recorded).await;
        let decide = |view: &View| {
            let placed = find_partition(view, id)?;
            let (nodes, live) = (self.relocated(view, placed, &relocation)?, self.live(view));
            if !live.is_quorum_of(placed.settled_nodes()) || !live.is_quorum_of(&nodes) {
                return Code::CannotGoOffline.refuse(format!(
                    "partition {id} needs a live majority of its nodes, both before and after"
                ));
            }
            let mut newcomers = nodes.iter().filter(|node| !placed.nodes().contains(node));
            if let Some(&starting) = newcomers.find(|&&node| !view.is_up(node)) {
                let number = NodeNumber::of(starting);
                return Code::NoWritableNode.refuse(format!("node {number} is still starting"));
            }
            Ok((Some(pin(view, placed, nodes)), ()))
        };
        self.metadata.decide(deadline(), decide).await
    }

    fn relocated(
        &self,
        view: &View,
        placed: Placed,
        relocation: &Relocation,
    ) -> Result<Vec<NodeId>, Failure> {
        let (id, mut nodes) = (placed.id(), placed.nodes().to_vec());
        match relocation {
            Relocation::Add(_) if nodes.len() >= MAX_REPLICAS.into() => {
                return Code::Other.refuse(format!(
                    "partition {id} has {MAX_REPLICAS} replicas, which is the limit"
                ));
            }
            Relocation::Add(to) => nodes.push(self.newcomer(view, placed, to.find(view)?)?),
            Relocation::Remove(from) => {
                nodes.remove(position(view, placed, from)?);
                let fewest = majority(view.size().replicas(placed.volume.terms.replicas).into());
                if nodes.len() < fewest {
                    return Code::TooFewReplicas
                        .refuse(format!("partition {id} must keep {fewest} replicas, a majority of its volume's replicaNum"));
                }
            }
            Relocation::Move { from, to } => {
                let at = position(view, placed, from)?;
                nodes[at] = match to {
                    Some(to) => self.newcomer(view, placed, to.find(view)?)?,
                    None => {
                        let (sites, all) =
                            (self.live(view).sites(view), view.partitions().map(Placed::standing));
                        planner::replacement(&sites, all, placed.standing(), nodes[at]).ok_or_else(
                            || {
                                Failure::new(
                                    Code::NoWritableNode,
                                    format!("no other node can take a replica of partition {id}"),
                                )
                            },
                        )?
                    }
                };
            }
        }
        Ok(nodes)
    }

    fn newcomer(&self, view: &View, placed: Placed, node: &NodeRecord) -> Result<NodeId, Failure> {
        let number = node.number();
        if placed.nodes().contains(&node.id) {
            Code::Other
                .refuse(format!("node {number} has a replica of partition {} already", placed.id()))
        } else if node.stage != Stage::Member || node.is_full || !self.live(view).has(node.id) {
            Code::NoWritableNode.refuse(format!(
                "node {number} takes no replicas: it is down, leaving or out of disk"
            ))
        } else {
            Ok(node.id)
        }
    }

    /// Resolves once the node leads the partition, and is recorded as the one that should.
    pub(crate) async fn change_leader(
        &self,
        id: PartitionId,
        to: &NodeName,
    ) -> Result<(), Failure> {
        let view = self.metadata.current_view(deadline()).await?;
        let placed = find_settled(&view, id)?;
        let successor = placed.nodes()[position(&view, placed, to)?];
        if !self.live(&view).has(successor) {
            return Code::Other.refuse(format!("node {} is down", to.find(&view)?.number()));
        }
        let patience = Deadline::after(SETTLING_TIME);
        loop {
            let transfer = self.handle(placed.volume, placed.slot).transfer_leader(successor);
            match patience.limit(transfer).await {
                Some(Ok(())) => break,
                Some(Err(_)) if patience.pause().await => {}
                Some(Err(error)) if !error.is_outcome_unknown() => {
                    return Code::Other.refuse(error);
                }
                _ => {
                    return Code::OutcomeUnknown.refuse(
                        "the partition did not say in time whether its leader has changed",
                    );
                }
            }
        }
        let prefer = |view: &View| {
            let placed = find_settled(view, id)?;
            let mut nodes = placed.nodes().to_vec();
            nodes.swap(0, position(view, placed, to)?);
            Ok((Some(pin(view, placed, nodes)), ()))
        };
        self.metadata.decide(deadline(), prefer).await.map_err(|failure: Failure| {
            let message =
                format!("the leader has changed, but may change back: {}", failure.message);
            Failure::new(Code::OutcomeUnknown, message)
        })
    }
}
