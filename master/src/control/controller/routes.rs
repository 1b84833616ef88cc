//! Rebuilds the routes of volumes after a recovery, and names what was lost.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use raftstore::{Index, NodeId};
use tokio::time::sleep;
use tracing::{error, warn};

use super::Task;
use crate::base::deadline::Deadline;
use crate::node::{Metadata, Node};
use crate::service::admin::Failure;
use crate::service::crew::NodeCrew;
use crate::service::status::{ReplicaQuestion, Status};
use crate::state::kv::Region;
use crate::state::kv::hand_over::{Candidate, Rebuild, Setback};
use crate::state::metadata::{GrowthChange, Placed, View, Volume, VolumeId};

/// How many volumes, or partitions of one, are worked on at once.
const AT_ONCE: usize = 64;

/// The task that has the partitions of each volume in doubt agree again.
pub(super) struct RoutesTask(pub(super) Arc<Node>, pub(super) Status);

impl Task for RoutesTask {
    async fn run_once(&mut self, _: &Metadata, view: &View) -> Result<(), Failure> {
        let (node, status) = (&*self.0, &self.1);
        // Until the loss is recorded, no replica runs.
        if !node.server.lost_nodes().iter().all(|id| view.lost_nodes().contains(id)) {
            return Ok(());
        }
        let doubted: Vec<_> =
            view.volumes.values().filter(|it| view.doubts_routes(it)).cloned().collect();
        let attend = |volume: Arc<Volume>| async move {
            // The first try gives each partition the time to elect a leader, however short its log is.
            if rebuild(node, None, volume.id).await.is_err()
                && let Err(setback) = rebuild(node, Some(status), volume.id).await
            {
                warn!(volume = %volume.settings.name, %setback, "the routes cannot be checked yet");
                sleep(node.settings.election_timeout).await;
            }
        };
        stream::iter(doubted).for_each_concurrent(AT_ONCE, attend).await;
        Ok(())
    }
}

/// With `status`, the nodes are asked which partitions have never started.
async fn rebuild(node: &Node, status: Option<&Status>, id: VolumeId) -> Result<(), Setback> {
    let crew = NodeCrew::new(node, id);
    crew.commit(GrowthChange::BeginRebuild).await?;
    let view = node.metadata.current_view(Deadline::standard()).await?;
    let volume = view.volume(id).ok_or(Setback::Overtaken)?;
    let (id, recoveries) =
        volume.growth.as_ref().and_then(|it| it.rebuilding).ok_or(Setback::Overtaken)?;
    let rebuild = Rebuild {
        id,
        scheme: volume.layout().scheme(),
        candidates: candidates(status, &view, volume).await,
        recoveries: recoveries.try_into().unwrap_or(u8::MAX),
        has_handed_over: volume.table().is_some(),
    };
    let name_loss = |region: Region| {
        let (volume, start, end) = (&volume.settings.name, region.start(), region.end());
        error!(%volume, start, end, "the recovery has undone a split or a merge, and keys between these points may be lost");
    };
    let table = rebuild.run(&crew, name_loss).await?;
    crew.commit(GrowthChange::EndRebuild(id, table.clone())).await?;
    rebuild.tidy(&table, &crew).await;
    Ok(())
}

async fn candidates(status: Option<&Status>, view: &View, volume: &Volume) -> Vec<Candidate> {
    let start = |slot| volume.layout().start(slot, volume.partitions());
    let mut all: Vec<_> =
        volume.routed().zip(0..).map(|(id, slot)| (id, start(slot), true)).collect();
    let spares = volume.hand_overs().iter().filter(|it| it.has_unrouted_spare());
    all.extend(spares.map(|it| (it.spare(), it.transfer.region.start().to_owned(), false)));
    let candidate = |(id, start, is_routed)| async move {
        Candidate {
            id,
            start,
            is_routed,
            is_extinct: is_extinct(status, view, view.placed(volume, id)).await,
        }
    };
    stream::iter(all).map(candidate).buffered(AT_ONCE).collect().await
}

/// Whether a partition can never have a leader again. A founder that had yet to open it when the others were lost
/// opens it now, and then waits for them for ever.
async fn is_extinct(status: Option<&Status>, view: &View, placed: Placed<'_>) -> bool {
    let is_lost = |node: &NodeId| view.lost_nodes().contains(node);
    let survivors: Vec<_> =
        placed.involved().iter().copied().filter(|node| !is_lost(node)).collect();
    let Some(status) = status.filter(|_| placed.founders().iter().any(is_lost)) else {
        return survivors.is_empty();
    };
    let answers = status.ask_all(survivors.clone(), ReplicaQuestion(placed.id())).await;
    let has_only_founded =
        |node| answers.get(node).and_then(Option::as_ref).is_some_and(|it| it.last <= Index(1));
    survivors.iter().all(|node| placed.founders().contains(node) && has_only_founded(node))
}
