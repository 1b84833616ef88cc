//! Follows the changes in one region of a volume for its hub, whichever partitions come to own that region.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use raftstore_api::data::Consistency;
use tokio::sync::SetOnce;
use tokio::task::AbortHandle;
use tokio::time::sleep;

use super::WatchError;
use super::hub::Hub;
use crate::service::keys::{Call, HistoryRequest, Part, Tail};
use crate::state::kv::{ChangeScan, HISTORY_INTERVAL, Region, Reply, Span};

/// After so long with no entry, the feed makes sure that it can still reach the partition's leader.
const SILENCE: Duration = Duration::from_secs(2);
const PAGE_WEIGHT: usize = 256 << 10;

/// The task that follows a region. Dropping this ends it.
pub(super) struct Feed {
    task: AbortHandle,
    started: Arc<SetOnce<Result<(), WatchError>>>,
}

impl Feed {
    pub(super) fn start(hub: Arc<Hub>, region: Region) -> Self {
        let started = Arc::new(SetOnce::new());
        let outcome = Arc::clone(&started);
        let task = tokio::spawn(async move {
            let Err(error) = run(&hub, &region, &outcome).await;
            hub.fail(&region, &error);
            _ = outcome.set(Err(error));
        });
        Self { task: task.abort_handle(), started }
    }

    pub(super) async fn wait_for_start(&self) -> Result<(), WatchError> {
        self.started.wait().await.clone()
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn run(
    hub: &Hub,
    region: &Region,
    started: &SetOnce<Result<(), WatchError>>,
) -> Result<Infallible, WatchError> {
    for Part { region, reply } in turn_history_on(hub, region).await? {
        let Reply::Position(last) = reply else { return Err(WatchError::Expired) };
        hub.publish(&region, Vec::new(), last);
    }
    _ = started.set(Ok(()));
    let keep_history_on = async {
        loop {
            sleep(HISTORY_INTERVAL).await;
            turn_history_on(hub, region).await?;
        }
    };
    let follow_parts = async {
        let mut followers = FuturesUnordered::from_iter([follow(hub, region.clone())]);
        loop {
            let parts =
                followers.next().await.expect("a follower ends only to make way for others")?;
            followers.extend(parts.into_iter().map(|part| follow(hub, part)));
        }
    };
    tokio::select! {
        failure = keep_history_on => failure,
        failure = follow_parts => failure,
    }
}

async fn turn_history_on(hub: &Hub, region: &Region) -> Result<Vec<Part>, WatchError> {
    let call = hub.common.call(&hub.volume, Consistency::Linearizable).await?;
    Ok(call.ask_all(region, &HistoryRequest::Watch).await?)
}

/// Follows a region for as long as one partition has all of it. Then returns its parts.
async fn follow(hub: &Hub, region: Region) -> Result<Vec<Region>, WatchError> {
    let (mut tail, mut consistency) = (Tail::default(), Consistency::Linearizable);
    loop {
        let call = hub.common.call(&hub.volume, consistency).await?;
        let parts: Vec<_> = call.parts(&region).collect();
        let [(partition, _)] = parts[..] else {
            return Ok(parts.into_iter().map(|(_, part)| part).collect());
        };
        consistency = match publish_some(hub, &call, &region).await {
            Ok(true) => tail.next(&hub.common.router, partition, SILENCE).await,
            Ok(false) => consistency,
            // The local replica may be behind, and only the leader can tell.
            Err(_) if consistency == Consistency::Stale => Consistency::Linearizable,
            Err(error) => return Err(error),
        };
    }
}

/// Publishes a page of changes for each piece of the region. Returns whether that was all.
async fn publish_some(hub: &Hub, call: &Call<'_>, region: &Region) -> Result<bool, WatchError> {
    let (mut rest, mut is_all) = (region.clone(), true);
    while let Some((piece, after)) = hub.first_piece(&rest) {
        let scan = ChangeScan { span: Span::new(None, None), after, max_weight: PAGE_WEIGHT };
        let Part { region, reply } = call.ask_first(&piece, &HistoryRequest::Changes(scan)).await?;
        let Reply::Changes(page) = reply else { return Err(WatchError::Expired) };
        hub.publish(&region, page.changes, page.through);
        (rest, is_all) = (rest.after(&region), is_all && page.is_last);
    }
    Ok(is_all)
}
