//! Makes this node's replicas, and the partitions that it leads, agree with the metadata.
//!
//! Every step compares what should be with what is, so a crash at any point needs no recovery of
//! its own. Whoever leads a partition next carries its move on.

mod deletion;
mod leaders;
mod losses;
mod moves;
mod rebuild;
mod replicas;
mod strays;

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use raftstore::{Event, Events};
use tokio::sync::{Mutex, watch};
use tokio::task::{JoinSet, spawn_blocking};

use crate::node::Node;
pub(crate) use rebuild::rebuild_metadata;

/// Held while replicas are opened or dropped, so that none is both at once.
type Turn = Arc<Mutex<()>>;

pub(crate) fn start(node: &Arc<Node>, duties: &mut JoinSet<Result<Infallible>>) {
    let (node, turn) = (|| Arc::clone(node), Turn::default());
    let (deleted, to_erase) = watch::channel(Default::default());
    let (strays, to_drop) = watch::channel(Vec::new());
    duties.spawn(replicas::follow_metadata(node(), Arc::clone(&turn), deleted, strays));
    duties.spawn(rebuild::rebuild_failed(node(), Arc::clone(&turn)));
    duties.spawn(rebuild::watch_for_contradictions(node()));
    duties.spawn(strays::drop_strays(node(), turn, to_drop));
    duties.spawn(deletion::erase_deleted(node(), to_erase));
    duties.spawn(deletion::report_retired(node()));
    duties.spawn(losses::write_off(node()));
    duties.spawn(moves::carry_out(node()));
    duties.spawn(leaders::return_to_preferred(node()));
}

async fn sync_store(node: &Node) -> Result<()> {
    let store = node.store.clone();
    Ok(spawn_blocking(move || store.sync()).await??)
}

/// Resolves when such an event comes, or may have been missed.
async fn next_event(mut events: Events, is_awaited: fn(&Event) -> bool) {
    while let Some(event) = events.next().await {
        if is_awaited(&event) || matches!(event, Event::Lagged(_)) {
            return;
        }
    }
    std::future::pending().await
}
