//! Carries out pending moves: it changes the members of each partition that this node leads to
//! match the placement, and then reports the *arrival* to the metadata group, which ends the move.
//!
//! The library does the hard part. Newcomers catch up as passive members, and are swapped in
//! through a joint membership only when a quorum of the old voters and of the new has the log.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use raftstore::{Error, MemberChange, MemberType, Partition, PartitionId, RaftServer};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::debug;

use crate::base::deadline::Deadline;
use crate::node::Metadata;
use crate::state::metadata::{Arrival, Change};

/// How often finished attempts are collected. The arrivals of one round share an entry of the
/// metadata's log.
const ROUND: Duration = Duration::from_millis(50);

/// Keeps one attempt running for each moving partition that this node leads.
pub(super) async fn carry_out(
    server: RaftServer,
    metadata: Metadata,
    retry_interval: Duration,
) -> Result<Infallible> {
    let (mut attempts, mut under_way) = (JoinSet::new(), HashSet::new());
    loop {
        let view = metadata.wait_for(|view| !view.moving.is_empty() || !under_way.is_empty()).await;
        let replicas = view.moving.iter().filter_map(|&id| server.partition(id));
        for replica in
            replicas.filter(|replica| replica.is_leader() && under_way.insert(replica.id()))
        {
            attempts.spawn(attempt(metadata.clone(), replica, retry_interval));
        }
        sleep(ROUND).await;
        let mut arrivals = Vec::new();
        while let Some(ended) = attempts.try_join_next() {
            let (id, arrival) = ended?;
            under_way.remove(&id);
            arrivals.extend(arrival);
        }
        if !arrivals.is_empty() {
            // If this report is lost, the next attempt finds nothing left to change, and reports
            // the arrival again.
            _ = metadata.change(&Change::Arrived(arrivals), Deadline::standard()).await;
        }
    }
}

async fn attempt(
    metadata: Metadata,
    replica: Arc<dyn Partition>,
    retry_interval: Duration,
) -> (PartitionId, Option<Arrival>) {
    match settle_members(&metadata, &*replica).await {
        Ok(arrival) => (replica.id(), arrival),
        Err(error) => {
            debug!(partition = %replica.id(), %error, "a move will be tried again");
            sleep(retry_interval).await;
            (replica.id(), None)
        }
    }
}

/// Changes a partition's members to match its current placement. Returns the arrival to report, if
/// a move was pending.
pub(super) async fn settle_members(
    metadata: &Metadata,
    replica: &dyn Partition,
) -> Result<Option<Arrival>, Error> {
    // The view must be current, since a change decided on an old one could undo a later move.
    let view = metadata.current_view(Deadline::standard()).await?;
    let Some(placed) = view.partition(replica.id()) else {
        return Ok(None);
    };
    let members = replica.members().into_iter().map(|member| member.node).collect_vec();
    let concerned = members.iter().chain(placed.involved()).copied().unique();
    // Every node is named, so the result is the same whatever the members have become meanwhile.
    let changes =
        concerned.map(|one| match (placed.nodes().contains(&one), members.contains(&one)) {
            (true, true) => MemberChange::Promote(one),
            (true, false) => MemberChange::Add(one, MemberType::Active),
            (false, _) => MemberChange::Remove(one),
        });
    if let Err(error) = replica.change_member(&changes.collect_vec()).await {
        if let Error::NotCaughtUp(stuck) = error
            && replica
                .members()
                .iter()
                .any(|one| one.node == stuck && one.member_type == MemberType::Passive)
        {
            // The newcomer may be stuck because its node has dropped the replica. Once it is
            // removed, the next attempt adds it afresh.
            replica.change_member(&[MemberChange::Remove(stuck)]).await?;
        }
        return Err(error);
    }
    Ok(placed
        .pending_move()
        .map(|_| Arrival { partition: placed.id(), revision: placed.revision() }))
}
