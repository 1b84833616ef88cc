//! What the leader of the metadata group does to keep the cluster right.
//!
//! It only writes the metadata, and the nodes [reconcile](crate::reconcile) themselves with that. It
//! keeps nothing that the next leader would miss. Its view may be behind, or it may no longer lead:
//! then its commands are refused for their revisions.

mod capacity;
mod health;
mod placement;
mod voters;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::debug;

use crate::admin::{Failure, deadline};
use crate::deadline::Deadline;
use crate::metadata::{Change, View};
use crate::node::Node;

const INTERVAL: Duration = Duration::from_millis(250);

trait Duty: Send + 'static {
    fn perform(
        &mut self,
        node: &Node,
        view: &View,
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

/// Each duty runs by itself, so that one which waits delays no other.
pub(crate) fn start(node: &Arc<Node>, duties: &mut JoinSet<Result<Infallible>>) {
    let node = || Arc::clone(node);
    duties.spawn(while_leading(node(), health::Watch::default()));
    duties.spawn(while_leading(node(), voters::Electorate));
    duties.spawn(while_leading(node(), placement::Planning::default()));
    duties.spawn(while_leading(node(), capacity::Quotas));
}

async fn while_leading(node: Arc<Node>, mut duty: impl Duty) -> Result<Infallible> {
    loop {
        sleep(INTERVAL).await;
        let view = node.metadata.view();
        if node.metadata.partition().is_leader()
            && view.cluster.is_some()
            && let Err(failure) = duty.perform(&node, &view).await
        {
            debug!("the steward will try again: {}", failure.message);
        }
    }
}

async fn commit(node: &Node, change: &Change) -> Result<(), Failure> {
    Ok(node.metadata.change(change, deadline()).await??)
}

/// For a look at the nodes' reports, which does not wait for those that are missing.
fn glance() -> Deadline {
    Deadline::after(INTERVAL)
}
