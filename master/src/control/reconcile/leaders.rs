//! Hands each partition that this node leads to its preferred leader, once that node is up and has
//! applied the partition's log. It also mends a membership that differs from the placement though
//! no move is pending.
//!
//! The task acts only on what two rounds in a row have found. A node that is stopping hands its
//! leaderships over while it still seems to be up, and must not be given them back.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use itertools::Itertools;
use raftstore::{Event, MemberType, NodeId, PartitionId, RaftServer};
use tokio::task::block_in_place;
use tokio::time::sleep;
use tracing::debug;

use super::moves::settle_members;
use crate::node::Metadata;
use crate::service::status::{Status, stragglers};
use crate::state::metadata::{Placed, View, are_same_nodes};

const CONCURRENT_FIXES: usize = 256;

/// What a partition that this node leads needs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Fix {
    /// Its members must be changed to match the placement.
    Members,
    /// Its leadership must go to this node.
    Leader(NodeId),
}

pub(super) async fn return_to_preferred(
    server: RaftServer,
    metadata: Metadata,
    status: Status,
    election_timeout: Duration,
) -> Result<Infallible> {
    let mut earlier = HashSet::new();
    loop {
        let (view, events) = (metadata.view(), server.events());
        let needed: HashSet<_> = block_in_place(|| {
            view.partitions()
                .filter_map(|placed| Some((placed.id(), diagnose(&server, &view, placed)?)))
                .collect()
        });
        let confirmed = needed.intersection(&earlier).copied().collect_vec();
        stream::iter(without_early_handovers(&server, &status, confirmed).await)
            .for_each_concurrent(CONCURRENT_FIXES, |(id, fix)| mend(&server, &metadata, id, fix))
            .await;
        if needed.is_empty() {
            tokio::select! {
                _ = metadata.wait_for(|later| later.revision() != view.revision()) => {}
                () = super::next_event(events, changes_a_role) => {}
            }
        }
        earlier = needed;
        sleep(2 * election_timeout).await;
    }
}

/// Returns the fix that a partition needs, if this node leads it and no move is pending. The preferred
/// leader is the first node of the placement whose disk has room, or else the first of all.
fn diagnose(server: &RaftServer, view: &View, placed: Placed) -> Option<Fix> {
    let replica = server.partition(placed.id())?;
    if !replica.is_leader() || placed.pending_move().is_some() {
        return None;
    }
    let members = replica.members();
    let voters = members.iter().filter(|member| member.member_type == MemberType::Active);
    let voters = voters.map(|member| member.node).collect_vec();
    if voters.len() != members.len() || !are_same_nodes(&voters, placed.nodes()) {
        return Some(Fix::Members);
    }
    // A leader whose disk is full refuses writes that its followers have room for.
    let has_room = |&&id: &&NodeId| view.member(id).is_some_and(|record| !record.is_full);
    let preferred = *placed.nodes().iter().find(has_room).unwrap_or(&placed.nodes()[0]);
    (preferred != server.node_id() && view.is_up(preferred)).then_some(Fix::Leader(preferred))
}

/// Removes from `fixes` each handover to a replica that has not stored and applied the log. As
/// leader, that replica would answer nothing until it had. The next round finds the handover again.
async fn without_early_handovers(
    server: &RaftServer,
    status: &Status,
    mut fixes: Vec<(PartitionId, Fix)>,
) -> Vec<(PartitionId, Fix)> {
    let handovers = fixes.iter().filter_map(|&(id, fix)| match fix {
        Fix::Leader(successor) => Some((id, successor)),
        Fix::Members => None,
    });
    let mut ready: HashSet<_> = handovers.collect();
    if !ready.is_empty() {
        match stragglers(server, |lag| ready.contains(&(lag.partition, lag.node))).await {
            Some(unstored) => unstored.iter().for_each(|replica| _ = ready.remove(replica)),
            None => ready.clear(),
        }
        let successors = ready.iter().map(|&(_, successor)| successor).unique().collect();
        let unapplied = status.unapplied_on(successors).await;
        ready.retain(|(_, successor)| unapplied.contains_key(successor));
        for (&successor, ids) in &unapplied {
            ids.ids().for_each(|id| _ = ready.remove(&(id, successor)));
        }
    }
    fixes.retain(|&(id, fix)| match fix {
        Fix::Leader(successor) => ready.contains(&(id, successor)),
        Fix::Members => true,
    });
    fixes
}

async fn mend(server: &RaftServer, metadata: &Metadata, id: PartitionId, fix: Fix) {
    let Some(replica) = server.partition(id).filter(|replica| replica.is_leader()) else {
        return;
    };
    let result = match fix {
        Fix::Members => settle_members(metadata, &*replica).await.map(drop),
        Fix::Leader(preferred) => replica.transfer_leader(preferred).await,
    };
    if let Err(error) = result {
        debug!(partition = %id, %error, "a partition is not yet as placed");
    }
}

fn changes_a_role(event: &Event) -> bool {
    matches!(event, Event::Leader { .. } | Event::Membership { .. })
}
