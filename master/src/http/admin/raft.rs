//! The routes that show and steer the metadata group, whose voters are CubeFS's masters.

use std::time::SystemTime;

use raftstore::{Availability, Error, MemberStatus, PartitionStatus, PeerStatus, ReplicationMode};
use raftstore_api::raft::*;
use raftstore_api::{Code, NoParameters};

use super::figures::number;
use super::{Answer, Context, Routes, brief, parameters};
use crate::base::deadline::Deadline;
use crate::node::Node;
use crate::node::peers::{GroupStatus, STATUS_ROUTE};
use crate::service::admin::refuse;
use crate::state::metadata::number_of;

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(parameters(ADD_VOTER, add_voter))
        .routes(parameters(REMOVE_VOTER, remove_voter))
        .routes(parameters(LEAD, lead))
        .routes(parameters(STATUS, status))
}

async fn add_voter(app: Context, Voter { id, addr }: Voter) -> Answer<String> {
    app.nodes.set_vote(id, &addr, true).await?;
    Ok(format!("node {id} votes in the metadata group"))
}

async fn remove_voter(app: Context, Voter { id, addr }: Voter) -> Answer<String> {
    app.nodes.set_vote(id, &addr, false).await?;
    Ok(format!("node {id} does not vote in the metadata group"))
}

async fn lead(app: Context, _: NoParameters) -> Answer<String> {
    let number = number_of(app.node.identity.id);
    match Deadline::standard().limit(app.node.metadata.partition().try_to_leader()).await {
        Some(Ok(())) => Ok(format!("node {number} leads the metadata group")),
        // This must not be the code for no leader. CubeFS's SDK would then repeat the request on
        // the next node, and make that one lead.
        Some(Err(error)) if !error.is_outcome_unknown() => {
            refuse(Code::Other, format!("node {number} cannot lead the metadata group: {error}"))
        }
        _ => Err(Error::OutcomeUnknown.into()),
    }
}

/// Shows the metadata group as its leader sees it, since only the leader knows each member's
/// progress. It shows this node's own replica if `local` is set, or if the leader does not answer.
async fn status(app: Context, WhoseStatus { local }: WhoseStatus) -> Answer<RaftStatus> {
    let (node, question) = (&*app.node, GroupStatus::default());
    if let Some(leader) =
        node.metadata.leader().filter(|&it| it != node.identity.id && local != Some(true))
        && let Some(Some(answer)) =
            brief().limit(node.peers.ask(leader, STATUS_ROUTE, &question)).await
        && let Some(status) = GroupStatus::parse(&answer)
    {
        return Ok(status);
    }
    Ok(group_status(node).await?)
}

/// Describes this node's replica of the metadata group, in CubeFS's form.
pub(in crate::http) async fn group_status(node: &Node) -> Result<RaftStatus, Error> {
    let status = node.metadata.partition().status().await?;
    let peers = node.server.status().peers;
    let leads = status.leader == Some(status.node);
    let members = status.members.iter().filter(|_| leads);
    Ok(RaftStatus {
        id: status.id.0,
        node: number_of(status.node),
        leader: number(status.leader),
        term: status.term.0,
        index: status.last_index.0,
        commit: status.committed_index.0,
        applied: status.applied_index.0,
        vote: number(status.vote),
        stopped: false,
        restoring_snapshot: status.restoring,
        state: if leads { "StateLeader" } else { "StateFollower" }.to_owned(),
        replicas: members.map(|it| (number_of(it.node), progress(&status, it, &peers))).collect(),
    })
}

/// Describes a member's replication progress, as its leader sees it.
fn progress(
    leader: &PartitionStatus,
    member: &MemberStatus,
    peers: &[PeerStatus],
) -> MemberProgress {
    let Some(progress) = member.progress else {
        let (matched, commit) = (leader.last_index.0, leader.committed_index.0);
        return MemberProgress { matched, commit, next: matched + 1, active: true, follower: None };
    };
    let silence =
        peers.iter().find(|peer| peer.node == member.node).and_then(|peer| peer.silent_for);
    let last_heard =
        silence.map(|silence| humantime::format_rfc3339_millis(SystemTime::now() - silence));
    let state = match progress.mode {
        ReplicationMode::Replicate => "ReplicaStateReplicate",
        ReplicationMode::Snapshot => "ReplicaStateSnapshot",
        _ => "ReplicaStateProbe",
    };
    MemberProgress {
        matched: progress.matched_index.0,
        commit: progress.committed_index.0,
        next: progress.next_index.0,
        active: member.availability == Availability::Available,
        follower: Some(FollowerProgress {
            inflight: progress.in_flight,
            state: state.to_owned(),
            needs_snapshot: progress.mode == ReplicationMode::Snapshot,
            last_active: last_heard.map(|time| time.to_string()),
        }),
    }
}
