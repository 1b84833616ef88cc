//! Opens the replicas that this node should have, and finds those that it should not.
//!
//! A pass acts only on a view that is durable here: after a restart the node knows every replica
//! that it has, with or without a quorum, and reopens none that it has begun to erase.

use std::collections::HashSet;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;
use raftstore::{Error, Event, PartitionConfig, PartitionId};
use tokio::sync::watch;
use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::sleep;
use tracing::{debug, error, info};

use super::deletion::delete_replicas;
use super::{Turn, losses, sync_store};
use crate::deadline::Deadline;
use crate::kv;
use crate::metadata::{Deleted, METADATA_PARTITION, Placed, View};
use crate::node::Node;
use crate::readiness::Reconciled;

/// How many replicas are opened at once: enough to share their syncs, and a bound on memory.
const BULK: usize = 4096;
const CLOSING_TIME: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub(super) async fn follow_metadata(
    node: Arc<Node>,
    turn: Turn,
    deleted: watch::Sender<Deleted>,
    strays: watch::Sender<Vec<PartitionId>>,
) -> Result<Infallible> {
    losses::written_off(&node).await;
    let mut views = node.metadata.staged_views();
    // Any other stored replica that is not running has failed, and waits to be rebuilt.
    let mut to_reopen: HashSet<_> = stored_replicas(&node).collect();
    let mut unfilled = Vec::new();
    block_in_place(|| erase_leftovers(&node, &node.metadata.view(), &to_reopen))?;
    loop {
        let (view, events) = (Arc::clone(&views.borrow_and_update()), node.server.events());
        sync_store(&node).await?;
        let turn = turn.lock().await;
        let now_deleted = view.deleted_partitions();
        if now_deleted != *deleted.borrow() {
            delete_replicas(&node, &now_deleted).await?;
            deleted.send_replace(now_deleted);
        }
        let mut survey = block_in_place(|| Survey::take(&node, &view, &to_reopen));
        let failures = open_replicas(&node, &view, &survey.to_open).await?;
        drop(turn);

        to_reopen.retain(|&id| id >= view.next_partition());
        to_reopen.extend(failures.iter().map(|&(id, _)| id));
        survey.failed.extend(&to_reopen);
        strays.send_replace(survey.strays);
        unfilled.extend(survey.to_open);
        block_in_place(|| unfilled.retain(|&id| node.is_unfilled(&view, id)));
        publish(&node, &view, &failures, survey.failed, unfilled.clone());
        tokio::select! {
            () = sleep(RETRY_INTERVAL), if !failures.is_empty() => {}
            Ok(()) = views.changed() => {}
            () = super::next_event(events, ends_a_replica) => {}
        }
    }
}

fn stored_replicas(node: &Node) -> impl Iterator<Item = PartitionId> {
    node.server.stored_partitions().into_iter().filter(|&id| id != METADATA_PARTITION)
}

pub(super) fn only(id: PartitionId) -> Range<PartitionId> {
    id..PartitionId(id.0 + 1)
}

/// Erases what a crash has left in the store of replicas that had moved away.
fn erase_leftovers(node: &Node, view: &View, stored: &HashSet<PartitionId>) -> Result<()> {
    let once_placed_again = view.partitions().filter(|placed| placed.has_left_its_birth());
    let elsewhere = once_placed_again.map(Placed::id).filter(|id| !stored.contains(id)).map(only);
    let runs = elsewhere.coalesce(|this, next| match this.end == next.start {
        true => Ok(this.start..next.end),
        false => Err((this, next)),
    });
    node.store.erase(runs).context("cannot erase replicas that have moved away")?;
    Ok(())
}

/// Where this node's replicas differ from a view.
#[derive(Default)]
struct Survey {
    to_open: Vec<PartitionId>,
    /// Stored here, and placed elsewhere.
    strays: Vec<PartitionId>,
    failed: Vec<PartitionId>,
}

impl Survey {
    fn take(node: &Node, view: &View, to_reopen: &HashSet<PartitionId>) -> Self {
        let (mut survey, stored) = (Self::default(), stored_replicas(node).collect_vec());
        let all_run = node.server.status().partitions > stored.len();
        for placed in view.partitions() {
            let (id, is_wanted) = (placed.id(), placed.involved().contains(&node.id()));
            let is_stored = stored.binary_search(&id).is_ok();
            if (is_wanted && !is_stored) || (is_stored && to_reopen.contains(&id)) {
                survey.to_open.push(id);
            } else if is_wanted && !all_run && node.server.partition(id).is_none() {
                survey.failed.push(id);
            }
            if is_stored && !is_wanted {
                survey.strays.push(id);
            }
        }
        survey
    }
}

/// Opens replicas that are not running. Returns those that did not open, with the cause.
pub(super) async fn open_replicas(
    node: &Arc<Node>,
    view: &Arc<View>,
    ids: &[PartitionId],
) -> Result<Vec<(PartitionId, Error)>> {
    let mut failures = Vec::new();
    for bulk in ids.chunks(BULK) {
        let (removed, failed): (Vec<_>, Vec<_>) = open_bulk(node, view, bulk.to_vec(), as_born)
            .await?
            .into_iter()
            .partition(|(_, cause)| *cause == Error::Removed);
        failures.extend(failed);
        // These were founders once, and come back as newcomers.
        let removed = removed.into_iter().map(|(id, _)| id).collect();
        failures.extend(
            open_bulk(node, view, removed, |_, placed| PartitionConfig::join(placed.id())).await?,
        );
    }
    match ids.len() - failures.len() {
        0 => {}
        replicas if view.moving.is_empty() => info!(replicas, "opened replicas"),
        replicas => debug!(replicas, "opened replicas"),
    }
    Ok(failures)
}

/// Only a founder starts with a membership. Any other replica starts blank, or as it was stored.
fn as_born(node: &Node, placed: Placed) -> PartitionConfig {
    let founders = placed.volume.birth.founders(placed.slot);
    if !founders.contains(&node.id()) {
        return PartitionConfig::join(placed.id());
    }
    PartitionConfig::bootstrap(placed.id(), founders.iter().copied()).first_leader(founders[0])
}

/// A partition that comes back as soon as it has left must wait for its last replica to close.
async fn open_bulk(
    node: &Arc<Node>,
    view: &Arc<View>,
    mut ids: Vec<PartitionId>,
    config: fn(&Node, Placed) -> PartitionConfig,
) -> Result<Vec<(PartitionId, Error)>> {
    let (mut failures, deadline) = (Vec::new(), Deadline::after(CLOSING_TIME));
    loop {
        let (busy, failed): (Vec<_>, Vec<_>) = try_to_open(node, view, ids, config)
            .await?
            .into_iter()
            .partition(|(_, cause)| *cause == Error::Busy);
        failures.extend(failed);
        if busy.is_empty() || !deadline.pause().await {
            failures.extend(busy);
            return Ok(failures);
        }
        ids = busy.into_iter().map(|(id, _)| id).collect();
    }
}

async fn try_to_open(
    node: &Arc<Node>,
    view: &Arc<View>,
    ids: Vec<PartitionId>,
    config: fn(&Node, Placed) -> PartitionConfig,
) -> Result<Vec<(PartitionId, Error)>> {
    let (node, view) = (Arc::clone(node), Arc::clone(view));
    let start_all = move || {
        let start =
            |placed: Placed| kv::start(&node, placed.volume, placed.slot, config(&node, placed));
        ids.into_iter().filter_map(|id| Some((id, start(view.partition(id)?)))).collect_vec()
    };
    let mut failures = Vec::new();
    for (id, starting) in spawn_blocking(start_all).await? {
        let failure = match starting {
            Ok(pending) => pending.await.err(),
            Err(error) => Some(Error::Failed(error.to_string())),
        };
        failures.extend(failure.map(|cause| (id, cause)));
    }
    Ok(failures)
}

fn publish(
    node: &Node,
    view: &View,
    failures: &[(PartitionId, Error)],
    stopped: Vec<PartitionId>,
    unfilled: Vec<PartitionId>,
) {
    // The other replicas serve these partitions, and this node forwards to them.
    let unopened = failures.first().map(|(id, cause)| {
        format!("{} replicas did not open, such as that of partition {id}: {cause}", failures.len())
    });
    let pass =
        Reconciled { revision: view.revision(), unopened: unopened.clone(), stopped, unfilled };
    let before = node.readiness.replicas.send_replace(Some(pass)).and_then(|last| last.unopened);
    if let Some(unopened) = unopened.filter(|unopened| before.as_ref() != Some(unopened)) {
        error!("{unopened}");
    }
}

fn ends_a_replica(event: &Event) -> bool {
    matches!(event, Event::Removed { .. } | Event::Fatal { .. })
}
