//! The controller: the tasks by which the metadata group's leader decides what the cluster should be.
//!
//! Every node runs these tasks, but they act only while it leads. In each round a task looks at the
//! metadata, and commits a change if one is due:
//!
//! - `health.rs` marks nodes as up, down, lost or full, from their silence and their reports.
//! - `placement.rs` runs the planner on those marks, and commits its moves.
//! - `voters.rs` adjusts the metadata group's own members and voters.
//! - `capacity.rs` marks volumes as full.
//! - `growth.rs` begins splits and merges.
//! - `routes.rs` rebuilds the routes of volumes after a recovery.
//!
//! The controller changes only the metadata group. Each node then
//! [reconciles](crate::control::reconcile) its own replicas with the metadata. The controller keeps
//! no state that the next leader would miss. Its view may be behind, or it may have lost the
//! leadership. That is safe because a change names the revisions that it was decided on, and is
//! refused if they are out of date.

mod capacity;
mod growth;
mod health;
mod placement;
mod routes;
mod voters;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use raftstore::PartitionId;
use tokio::time::sleep;
use tracing::debug;

use super::Tasks;
use crate::base::deadline::Deadline;
use crate::node::Metadata;
use crate::service::Services;
use crate::service::admin::Failure;
use crate::state::metadata::{Change, REPORT_INTERVAL, View};
use crate::state::usage::Weight;

/// The pause between two rounds of a task.
const INTERVAL: Duration = Duration::from_millis(250);

/// One of the controller's duties. A round that fails is simply followed by the next.
trait Task: Send + 'static {
    fn run_once(
        &mut self,
        metadata: &Metadata,
        view: &View,
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

/// Spawns the controller's tasks. Each runs by itself, so that one which waits delays no other.
pub(super) fn start(Services { node, reshaping, status, .. }: &Services, tasks: &mut Tasks) {
    let metadata = || node.metadata.clone();
    tasks.spawn(while_leading(metadata(), health::HealthTask::new(node)));
    tasks.spawn(while_leading(metadata(), voters::Voters));
    tasks.spawn(while_leading(metadata(), placement::PlacementTask::default()));
    tasks.spawn(while_leading(metadata(), capacity::CapacityTask));
    tasks.spawn(while_leading(
        metadata(),
        growth::GrowthTask::new(reshaping.clone(), node.settings.election_timeout),
    ));
    tasks.spawn(while_leading(metadata(), routes::RoutesTask(Arc::clone(node), status.clone())));
}

/// Runs `task` in rounds, whenever this node leads the metadata group of a founded cluster.
async fn while_leading(metadata: Metadata, mut task: impl Task) -> Result<Infallible> {
    loop {
        sleep(INTERVAL).await;
        let view = metadata.view();
        if metadata.partition().is_leader()
            && view.cluster.is_some()
            && let Err(failure) = task.run_once(&metadata, &view).await
        {
            debug!("the controller will try again: {}", failure.message);
        }
    }
}

/// Submits a change once. A refusal is not retried, since the next round decides on a fresh view.
async fn commit(metadata: &Metadata, change: &Change) -> Result<(), Failure> {
    Ok(metadata.change(change, Deadline::standard()).await??)
}

/// A short deadline for reading the nodes' reports, so that a round does not wait long for missing ones.
fn brief() -> Deadline {
    Deadline::after(INTERVAL)
}

/// Reads the partitions' weights now and then: the more of them there are, the less often.
#[derive(Default)]
struct WeightsPoll {
    due: Option<Instant>,
}

impl WeightsPoll {
    const TIME_PER_PARTITION: Duration = Duration::from_micros(200);

    /// Returns the weights if it is time to, and every node that is up has reported.
    async fn next(
        &mut self,
        metadata: &Metadata,
    ) -> Result<Option<HashMap<PartitionId, Weight>>, Failure> {
        if self.due.is_some_and(|due| Instant::now() < due)
            || !metadata.summary(brief()).await?.is_complete
        {
            return Ok(None);
        }
        let weights = metadata.weights(None, Deadline::standard()).await?;
        self.due = Some(
            Instant::now() + REPORT_INTERVAL + Self::TIME_PER_PARTITION * weights.len() as u32,
        );
        Ok(Some(weights.into_iter().collect()))
    }
}
