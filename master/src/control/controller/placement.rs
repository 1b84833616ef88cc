//! Commits the [planner]'s moves, and removes a leaving node once nothing is left on it.

use std::time::{Duration, Instant};

use itertools::Itertools;
use tokio::task::block_in_place;
use tracing::{debug, info};

use super::{Task, WeightsPoll, commit};
use crate::node::Metadata;
use crate::service::admin::Failure;
use crate::state::metadata::{
    Change, MAX_REPLICAS_PER_NODE, NodeList, NodeRecord, Placed, PlacementChange, Revision, Stage,
    View,
};
use crate::state::planner::{self, Health, Move, Pace};

/// The limits within which the planner works, unless moves are finishing quickly.
const PACE: Pace = Pace {
    moves_per_node: 64,
    moves: 1024,
    leader_changes: 4096,
    replicas_per_node: MAX_REPLICAS_PER_NODE,
    balance: true,
};

/// A node may have as many moves under way as the cluster has lately finished in this time. So small
/// replicas move thousands at a time, and large ones no more than [`PACE`] allows.
const WINDOW_TIME: Duration = Duration::from_secs(2);
const MAX_MOVES_PER_NODE: usize = 4096;
/// Bytes and load are evened out at most this often, so that the reports show what the last exchange has done.
const WEIGHING_INTERVAL: Duration = Duration::from_secs(5);

/// The task that runs the planner and commits its moves.
#[derive(Default)]
pub(super) struct PlacementTask {
    /// The revision of the last view that called for no move. A plan depends on nothing but the
    /// view, so the planner need not run again until the revision changes.
    settled_at: Revision,
    /// When the planner last ran, and how many moves were under way after that.
    last_plan: Option<(Instant, usize)>,
    poll: WeightsPoll,
    /// When bytes and load may next be evened out.
    next_weighing: Option<Instant>,
}

impl PlacementTask {
    /// The pace for a plan at `now`, with so many moves under way.
    fn pace(&self, now: Instant, under_way: usize) -> Pace {
        let Some((then, before)) = self.last_plan else { return PACE };
        let finished = before.saturating_sub(under_way) as f64;
        let window = (finished * WINDOW_TIME.div_duration_f64(now - then)) as usize;
        let moves_per_node = window.clamp(PACE.moves_per_node, MAX_MOVES_PER_NODE);
        Pace { moves_per_node, moves: PACE.moves.max(moves_per_node), ..PACE }
    }

    /// Evens out bytes and load, in a cluster whose counts are even.
    async fn weigh(&mut self, metadata: &Metadata, view: &View) -> Result<(), Failure> {
        if !view.moving.is_empty()
            || !may_balance(view)
            || self.next_weighing > Some(Instant::now())
        {
            return Ok(());
        }
        let Some(weights) = self.poll.next(metadata).await?.filter(|it| !it.is_empty()) else {
            return Ok(());
        };
        let started = Instant::now();
        let weigh = |placed: Placed<'_>| weights.get(&placed.id()).copied().unwrap_or_default();
        let moves = block_in_place(|| {
            let weights = view.partitions().map(weigh).collect_vec();
            planner::exchange(
                &view.node_infos(),
                view.partitions().map(Placed::planner_state),
                &weights,
                PACE,
            )
        });
        // This takes at most a five-hundredth of a core, however many partitions there are.
        self.next_weighing = Some(started + WEIGHING_INTERVAL.max(500 * started.elapsed()));
        if moves.is_empty() { Ok(()) } else { place(metadata, view, to_orders(view, moves)).await }
    }
}

impl Task for PlacementTask {
    async fn run_once(&mut self, metadata: &Metadata, view: &View) -> Result<(), Failure> {
        if self.settled_at != view.revision() {
            let now = Instant::now();
            let orders = block_in_place(|| orders(view, self.pace(now, view.moving.len())));
            let adds_replica = |order: &&PlacementChange| {
                let before =
                    view.partition(order.partition).filter(|it| it.pending_move().is_none());
                before.is_some_and(|it| order.nodes.0.iter().any(|node| !it.nodes().contains(node)))
            };
            self.last_plan =
                Some((now, view.moving.len() + orders.iter().filter(adds_replica).count()));
            if orders.is_empty() {
                self.settled_at = view.revision();
            } else {
                place(metadata, view, orders).await?;
            }
        } else {
            self.weigh(metadata, view).await?;
        }
        remove_drained(metadata, view).await
    }
}

async fn place(
    metadata: &Metadata,
    view: &View,
    orders: Vec<PlacementChange>,
) -> Result<(), Failure> {
    debug!(partitions = orders.len(), "placing partitions again");
    metrics::counter!("master_placements_total").increment(orders.len() as u64);
    commit(metadata, &Change::Place { nodes_revision: view.nodes_revision(), orders }).await
}

/// Balancing pauses while a node is down, as in a rolling restart, since there is no telling which nodes the
/// replicas should be balanced over.
fn may_balance(view: &View) -> bool {
    !view.is_frozen() && view.members().all(|node| node.info().health != Health::Down)
}

/// Runs the planner.
fn orders(view: &View, pace: Pace) -> Vec<PlacementChange> {
    let pace = Pace { balance: may_balance(view), ..pace };
    to_orders(
        view,
        planner::plan(&view.node_infos(), view.partitions().map(Placed::planner_state), pace),
    )
}

/// Turns each move into an order for the partition's current revision.
fn to_orders(view: &View, moves: Vec<Move>) -> Vec<PlacementChange> {
    let order = |Move { partition, nodes }| {
        let placed = view.partition(partition)?;
        let (revision, is_pinned) = (placed.revision(), placed.is_pinned());
        Some(PlacementChange { partition, revision, nodes: NodeList(nodes), is_pinned })
    };
    moves.into_iter().filter_map(order).collect()
}

/// Marks each leaving node as removed once it holds no replica and no vote in the metadata group.
async fn remove_drained(metadata: &Metadata, view: &View) -> Result<(), Failure> {
    let voters = metadata.voters();
    let is_drained = |record: &&NodeRecord| {
        record.stage == Stage::Leaving
            && !voters.contains(&record.id)
            && !view.partitions().any(|placed| placed.involved().contains(&record.id))
    };
    let remove = |record: &NodeRecord| NodeRecord { stage: Stage::Removed, ..record.clone() };
    let nodes = block_in_place(|| view.members().filter(is_drained).map(remove).collect_vec());
    if !nodes.is_empty() {
        let numbers = nodes.iter().map(NodeRecord::number).join(", ");
        commit(metadata, &Change::SetNodes { nodes_revision: view.nodes_revision(), nodes })
            .await?;
        info!(nodes = numbers, "drained and removed");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_moves_that_finish_quickly_raise_the_pace() {
        let then = Instant::now();
        let task = PlacementTask { last_plan: Some((then, 3000)), ..PlacementTask::default() };
        let pace = |left| task.pace(then + Duration::from_secs(1), left).moves_per_node;
        assert_eq!([3000, 2990, 2500, 0].map(pace), [64, 64, 1000, 4096]);
    }
}
