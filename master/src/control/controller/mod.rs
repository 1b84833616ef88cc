//! What the leader of the metadata group does to keep the cluster right.
//!
//! It only writes the metadata, and the nodes [reconcile](crate::control::reconcile) themselves with that. It
//! keeps nothing that the next leader would miss. Its view may be behind, or it may no longer lead:
//! then its commands are refused for their revisions.

mod capacity;
mod health;
mod placement;
mod voters;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;
use tracing::debug;

use super::Tasks;
use crate::base::deadline::Deadline;
use crate::node::{Metadata, Node};
use crate::service::admin::Failure;
use crate::state::metadata::{Change, View};

const INTERVAL: Duration = Duration::from_millis(250);

trait Task: Send + 'static {
    fn run_once(
        &mut self,
        metadata: &Metadata,
        view: &View,
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

/// Each duty runs by itself, so that one which waits delays no other.
pub(super) fn start(node: &Node, tasks: &mut Tasks) {
    let metadata = || node.metadata.clone();
    tasks.spawn(while_leading(metadata(), health::Watch::new(node)));
    tasks.spawn(while_leading(metadata(), voters::Voters));
    tasks.spawn(while_leading(metadata(), placement::Planning::default()));
    tasks.spawn(while_leading(metadata(), capacity::Quotas));
}

async fn while_leading(metadata: Metadata, mut task: impl Task) -> Result<Infallible> {
    loop {
        sleep(INTERVAL).await;
        let view = metadata.view();
        if metadata.partition().is_leader()
            && view.cluster.is_some()
            && let Err(failure) = task.run_once(&metadata, &view).await
        {
            debug!("the steward will try again: {}", failure.message);
        }
    }
}

async fn commit(metadata: &Metadata, change: &Change) -> Result<(), Failure> {
    Ok(metadata.change(change, Deadline::standard()).await??)
}

/// For a look at the nodes' reports, which does not wait for those that are missing.
fn brief() -> Deadline {
    Deadline::after(INTERVAL)
}
