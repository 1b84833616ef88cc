//! The reconciler's pass: it reopens and founds the replicas that this node should have, deletes those of
//! deleted volumes, and finds those that have failed or are placed elsewhere.
//!
//! A pass acts only on a view that is durable on this node. So after a restart the node knows every
//! replica that it has, with or without a quorum, and reopens none that it has begun to erase.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;
use raftstore::{Error, Event, PartitionId};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::sleep;
use tracing::error;

use super::local::{LocalReplicas, range_of};
use super::{Reconciler, losses};
use crate::node::{ReconcileStatus, Reconciled};
use crate::state::metadata::{Deleted, Placed, View};
use crate::store::Store;

/// How soon a pass is repeated if some replica did not open.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Runs a pass whenever the metadata changes or a replica ends. It sends the ids of deleted
/// partitions to the task that erases them, and the strays to the task that drops them.
pub(super) async fn follow_metadata(
    shared: Arc<Reconciler>,
    deleted: watch::Sender<Deleted>,
    strays: watch::Sender<Vec<PartitionId>>,
) -> Result<Infallible> {
    let Reconciler { replicas, metadata, locator, status, turn } = &*shared;
    losses::written_off(&replicas.server.lost_nodes(), metadata).await;
    replicas.host().await?;
    let mut views = metadata.staged_views();
    // These are the stored replicas that still have to be opened. Any other stored replica that is
    // not running has failed, and waits to be rebuilt.
    let mut to_reopen: HashSet<_> = replicas.stored().collect();
    let mut rebuilding = Vec::new();
    block_in_place(|| erase_leftovers(&replicas.store, &metadata.view(), &to_reopen))?;
    loop {
        let (view, events) = (Arc::clone(&views.borrow_and_update()), replicas.server.events());
        replicas.sync_metadata().await?;
        let turn = turn.lock().await;
        replicas.set_view(&view);
        // Each pass looks for these, since one may have been opening during the pass before.
        let now_deleted = view.deleted_partitions();
        if replicas.delete_all(&now_deleted).await || now_deleted != *deleted.borrow() {
            deleted.send_replace(now_deleted);
        }
        let mut survey = block_in_place(|| Survey::take(replicas, &view, &to_reopen));
        let failures = replicas.open(&view, &survey.to_open).await;
        drop(turn);

        to_reopen.retain(|&id| id >= view.next_partition());
        to_reopen.extend(failures.iter().map(|&(id, _)| id));
        survey.failed.extend(&to_reopen);
        strays.send_replace(survey.strays);
        rebuilding =
            rebuilding.into_iter().chain(survey.to_open).chain(survey.awaited).unique().collect();
        block_in_place(|| rebuilding.retain(|&id| locator.is_rebuilding(&view, id)));
        publish(status, &view, &failures, survey.failed, rebuilding.clone());
        tokio::select! {
            () = sleep(RETRY_INTERVAL), if !failures.is_empty() => {}
            Ok(()) = views.changed() => {}
            () = super::next_event(events, ends_a_replica) => {}
        }
    }
}

/// Erases any data that a crash has left in the store for replicas that had moved away.
fn erase_leftovers(store: &Store, view: &View, stored: &HashSet<PartitionId>) -> Result<()> {
    let once_placed_again = view.partitions().filter(|placed| placed.has_been_placed_again());
    let elsewhere =
        once_placed_again.map(Placed::id).filter(|id| !stored.contains(id)).map(range_of);
    let runs = elsewhere.coalesce(|this, next| match this.end == next.start {
        true => Ok(this.start..next.end),
        false => Err((this, next)),
    });
    store.erase(runs).context("cannot erase replicas that have moved away")?;
    Ok(())
}

/// The differences between this node's replicas and a view.
#[derive(Default)]
struct Survey {
    to_open: Vec<PartitionId>,
    /// The replicas that belong here, and that the library opens once their leader asks.
    awaited: Vec<PartitionId>,
    /// The replicas that are stored here, but placed elsewhere.
    strays: Vec<PartitionId>,
    /// The replicas that belong here and have been opened, but are not running.
    failed: Vec<PartitionId>,
}

impl Survey {
    fn take(replicas: &LocalReplicas, view: &View, to_reopen: &HashSet<PartitionId>) -> Self {
        let (mut survey, stored) = (Self::default(), replicas.stored().collect_vec());
        let all_run = replicas.server.status().partitions > stored.len();
        for placed in view.partitions() {
            let (id, is_wanted) =
                (placed.id(), placed.involved().contains(&replicas.server.node_id()));
            let is_stored = stored.binary_search(&id).is_ok();
            if is_wanted && !is_stored && !replicas.is_founder(placed) {
                survey.awaited.push(id);
            } else if (is_wanted && !is_stored) || (is_stored && to_reopen.contains(&id)) {
                survey.to_open.push(id);
            } else if is_wanted && !all_run && replicas.server.partition(id).is_none() {
                survey.failed.push(id);
            }
            if is_stored && !is_wanted {
                survey.strays.push(id);
            }
        }
        survey.strays.sort_unstable();
        survey
    }
}

/// Publishes the result of a pass, and logs a failure to open replicas unless it was just logged.
fn publish(
    status: &ReconcileStatus,
    view: &View,
    failures: &[(PartitionId, Error)],
    stopped: Vec<PartitionId>,
    rebuilding: Vec<PartitionId>,
) {
    // These failures do not stop the node. The other replicas serve the partitions, and this node
    // forwards to them.
    let unopened = failures.first().map(|(id, cause)| {
        format!("{} replicas did not open, such as that of partition {id}: {cause}", failures.len())
    });
    let pass =
        Reconciled { revision: view.revision(), unopened: unopened.clone(), stopped, rebuilding };
    let before = status.publish(pass).and_then(|last| last.unopened);
    if let Some(unopened) = unopened.filter(|unopened| before.as_ref() != Some(unopened)) {
        error!("{unopened}");
    }
}

fn ends_a_replica(event: &Event) -> bool {
    matches!(event, Event::Removed { .. } | Event::Fatal { .. })
}
