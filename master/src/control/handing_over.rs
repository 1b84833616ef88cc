//! Drives the [hand-overs](crate::state::kv::hand_over) whose giver this node leads.
//!
//! A new leader finds the taker opened by another driver, and so settles the hand-over. If that calls it off,
//! whoever asked for it may ask again.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use raftstore::Partition;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::{debug, info, warn};
use uuid::Uuid;

use crate::base::deadline::Deadline;
use crate::node::Node;
use crate::service::crew::NodeCrew;
use crate::state::kv::hand_over::{Driver, Setback};
use crate::state::kv::{HandOverId, Transfer};
use crate::state::metadata::{GrowthChange, HandOver, REPORT_INTERVAL, View, Volume};

const ROUND: Duration = Duration::from_millis(50);

fn under_way(view: &View) -> impl Iterator<Item = (&Volume, &HandOver)> {
    let volumes =
        view.volumes.values().filter(|it| !it.hand_overs().is_empty() && !view.doubts_routes(it));
    volumes.flat_map(|volume| volume.hand_overs().iter().map(move |it| (&**volume, it)))
}

pub(super) async fn drive_all(node: Arc<Node>) -> Result<Infallible> {
    let (mut drivers, mut driven) = (JoinSet::new(), HashSet::new());
    loop {
        let view = node
            .metadata
            .wait_for(|view| under_way(view).next().is_some() || !driven.is_empty())
            .await;
        for (volume, hand_over) in under_way(&view) {
            let giver = node.server.partition(hand_over.transfer.from).filter(|it| it.is_leader());
            if let Some(giver) = giver.filter(|_| driven.insert(hand_over.transfer.id)) {
                let crew = NodeCrew::new(&node, volume.id);
                drivers.spawn(drive(Arc::clone(&node), crew, giver, hand_over.clone()));
            }
        }
        sleep(ROUND).await;
        while let Some(ended) = drivers.try_join_next() {
            driven.remove(&ended?);
        }
    }
}

async fn drive(
    node: Arc<Node>,
    crew: NodeCrew,
    giver: Arc<dyn Partition>,
    hand_over: HandOver,
) -> HandOverId {
    let id = hand_over.transfer.id;
    match finish_or_call_off(&crew, &*giver, &hand_over).await {
        // This node's view may still have the hand-over for a moment.
        Ok(()) => {
            let has_ended = |view: &View| under_way(view).all(|(_, it)| it.transfer.id != id);
            Deadline::standard().limit(node.metadata.wait_for(has_ended)).await;
        }
        Err(setback) => {
            debug!(partition = %giver.id(), %setback, "a hand-over will be settled later");
            sleep(node.settings.election_timeout).await;
        }
    }
    id
}

async fn finish_or_call_off(
    crew: &NodeCrew,
    giver: &dyn Partition,
    hand_over: &HandOver,
) -> Result<(), Setback> {
    let &HandOver { ref transfer, is_merge, is_routed } = hand_over;
    let (&Transfer { id, from, to, .. }, driver) = (transfer, Driver { transfer, is_merge, crew });
    let copied = if is_routed { Ok(()) } else { copy(&driver, giver).await };
    let kind = if is_merge { "merge" } else { "split" };
    let Some(swept) = driver.settle(copied.is_ok()).await? else {
        let reason = copied.err().unwrap_or(Setback::Overtaken).to_string();
        crew.commit(GrowthChange::End(id, reason.clone())).await?;
        warn!(%from, %to, reason, "a {kind} was called off");
        metrics::counter!("master_hand_overs_called_off_total").increment(1);
        return Ok(());
    };
    // The controller must not act on the sizes from before. And the requests that are on their way to the giver
    // of a merge must be refused by it before it is deleted, or their outcome would be unknown.
    while !is_merge && crew.is_measured(from, swept).await == Some(false) {
        sleep(4 * ROUND).await;
    }
    sleep(2 * REPORT_INTERVAL).await;
    crew.commit(GrowthChange::End(id, String::new())).await?;
    info!(%from, %to, "a {kind} has ended");
    metrics::counter!("master_hand_overs_total", "kind" => kind).increment(1);
    Ok(())
}

async fn copy(driver: &Driver<'_, NodeCrew>, giver: &dyn Partition) -> Result<(), Setback> {
    // The library's receipts cannot follow the keys, so a repeat would be applied again by the taker.
    giver.read_barrier().await?;
    if giver.status().await?.has_receipts {
        return Err(Setback::OldReceipts);
    }
    driver.hand_over(Uuid::new_v4()).await
}
