//! Takes a node from its start until it is first ready, and then logs when its readiness changes.
//!
//! A node normally becomes ready by catching up with the metadata group and opening its replicas.
//! If it cannot reach that group, it may still become ready to serve keys.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;
use tracing::{debug, info, warn};
use uuid::Uuid;

use crate::base::deadline::Deadline;
use crate::node::Node;
use crate::node::peers::Contact;
use crate::service::admin::Failure;
use crate::service::status::{GRACE_TIMEOUTS, LagWatch, LocalStatus};
use crate::state::metadata::{Change, NodeRecord, Revision, View};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// How often a node looks for replicas that stay behind, and for a change in its readiness.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// Makes the node ready by whichever way succeeds first, and keeps its knowledge of its own health
/// up to date.
pub(super) async fn become_ready(node: Arc<Node>, local: Arc<LocalStatus>) -> Result<Infallible> {
    let (with, without) =
        (start_with_metadata(&node, &local), start_without_metadata(&node, &local));
    tokio::join!(with, without, watch_over(&local)).2
}

/// Marks the node ready once it has caught up with the metadata, and has opened every replica that
/// this gives it.
async fn start_with_metadata(node: &Node, local: &LocalStatus) {
    let revision = loop {
        match catch_up(node, Deadline::standard()).await {
            Ok(revision) => break revision,
            Err(failure) => debug!("not caught up with the metadata group: {}", failure.message),
        }
        sleep(RETRY_INTERVAL).await;
    };
    node.reconciled.wait_for(|last| last.revision >= revision && last.unopened.is_none()).await;
    local.mark_ready();
}

/// Marks the node ready without the metadata group, if it can serve keys. It serves them from its
/// own copy of the metadata, so it need not wait for a group that it cannot reach. It first gives
/// its peers time to be heard.
async fn start_without_metadata(node: &Node, local: &LocalStatus) {
    sleep(GRACE_TIMEOUTS * node.settings.election_timeout).await;
    while !local.has_been_ready() {
        node.reconciled.wait_for(|last| last.unopened.is_none()).await;
        if local.can_serve_only_keys() {
            local.mark_ready();
        }
        sleep(RETRY_INTERVAL).await;
    }
}

/// Looks for lagging replicas, and logs each change in the node's readiness.
async fn watch_over(local: &LocalStatus) -> Result<Infallible> {
    let (mut watch, mut was_ready) = (LagWatch::default(), true);
    loop {
        watch.look(local).await;
        if local.has_been_ready() {
            let obstacle = local.obstacle();
            match (std::mem::replace(&mut was_ready, obstacle.is_none()), obstacle) {
                (true, Some(obstacle)) => warn!("no longer ready: {obstacle}"),
                (false, None) => info!("ready again"),
                _ => {}
            }
        }
        sleep(LOOK_INTERVAL).await;
    }
}

/// Founds the cluster if nobody has, and records this node's address and zone if they are new.
/// Returns the metadata's current revision.
async fn catch_up(node: &Node, deadline: Deadline) -> Result<Revision, Failure> {
    if node.metadata.current_view(deadline).await?.cluster.is_none() {
        let record = |Contact { id, address }| NodeRecord::founder(id, address);
        let nodes = node.identity.directory.contacts.iter().cloned().map(record).collect();
        let (name, uuid) = (node.identity.cluster_name.clone(), Uuid::new_v4());
        node.metadata.change(&Change::Found { name, uuid, nodes }, deadline).await??;
    }
    let announce = |view: &View| {
        let (address, zone) = (node.settings.address.clone(), node.settings.zone.clone());
        let known = view.member(node.identity.id);
        let own = known.map(|known| NodeRecord { address, zone, ..known.clone() });
        let news = own.filter(|own| Some(own) != known);
        let change = news.map(|own| Change::SetNodes {
            nodes_revision: view.nodes_revision(),
            nodes: vec![own],
        });
        Ok((change, view.revision()))
    };
    node.metadata.decide(deadline, announce).await
}
