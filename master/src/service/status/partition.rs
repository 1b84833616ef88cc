//! One partition's members, and how far behind each is, as the status page shows them.

use itertools::Itertools;
use raftstore::{Index, NodeId};
use raftstore_api::{Address, NodeNumber, VolumeName, Zone};
use serde::Serialize;

use super::Status;
use super::replica::{ReplicaQuestion, Role};
use crate::state::metadata::{Placed, View, number_of};

/// One partition, as it is sent to the status page.
#[derive(Serialize)]
pub(crate) struct PartitionDetails<'a> {
    id: u64,
    volume: &'a VolumeName,
    description: &'a str,
    replicas: u8,
    moving: bool,
    pinned: bool,
    leader: Option<NodeNumber>,
    term: Option<u64>,
    committed: Option<u64>,
    members: Vec<MemberDetails<'a>>,
}

/// One row of the partition's table of members. A figure is `None` if no node could give it.
#[derive(Serialize)]
struct MemberDetails<'a> {
    node: NodeNumber,
    address: Option<&'a Address>,
    zone: Option<&'a Zone>,
    role: &'static str,
    state: &'static str,
    last: Option<u64>,
    applied: Option<u64>,
    /// How many entries the member's log is short of the leader's, or of the foremost replica's.
    log_lag: Option<u64>,
    /// How many committed entries the member has yet to apply.
    apply_lag: Option<u64>,
}

/// Asks each of the partition's nodes that is up for the state of its replica.
pub(crate) async fn partition_details<'a>(
    status: &Status,
    view: &'a View,
    placed: Placed<'a>,
) -> PartitionDetails<'a> {
    let (id, live) = (placed.id(), status.peers.live(view));
    let asked = placed.involved().iter().copied().filter(|&member| live.has(member)).collect();
    let answers = status.ask_all(asked, ReplicaQuestion(id)).await;

    // Lags are measured from the leader, or with no leader from the replica that has come furthest.
    let foremost = answers
        .iter()
        .filter_map(|(&member, state)| Some((member, state.as_ref()?)))
        .max_by_key(|(_, state)| (state.term, state.leads, state.last));
    let leader = foremost.filter(|(_, state)| state.leads).map(|(member, _)| member);
    let foremost = foremost.map(|(_, state)| state);
    let lag = |ahead: Option<Index>, own: Option<Index>| Some(ahead?.0.saturating_sub(own?.0));

    let row = |member: NodeId| {
        let record = view.nodes.get(&number_of(member));
        let own = answers.get(&member).and_then(Option::as_ref);
        let known = foremost.and_then(|state| state.members.iter().find(|it| it.node == member));
        let matched = known.map(|it| it.matched).filter(|&index| index > Index(0));
        let last = own.map(|state| state.last).or(matched);
        let applied = own.map(|state| state.applied);
        MemberDetails {
            node: number_of(member),
            address: record.map(|record| &record.address),
            zone: record.map(|record| &record.zone),
            role: match known.map(|it| it.role) {
                _ if leader == Some(member) => "leader",
                Some(Role::Voter) => "voter",
                Some(Role::Learner) => "learner",
                None if foremost.is_none() => "unknown",
                None if placed.nodes().contains(&member) => "arriving",
                None => "leaving",
            },
            state: match answers.get(&member) {
                None if live.has(member) => "silent",
                None => "down",
                Some(None) => "stopped",
                Some(Some(state)) if state.is_restoring => "restoring",
                _ if known.is_some_and(|it| it.needs_snapshot) => "restoring",
                _ => "up",
            },
            last: last.map(|index| index.0),
            applied: applied.map(|index| index.0),
            log_lag: lag(foremost.map(|state| state.last), last),
            apply_lag: lag(foremost.map(|state| state.committed), applied),
        }
    };
    let members = placed.involved().iter().copied().sorted_by_key(|&it| number_of(it));
    let volume = placed.volume;
    PartitionDetails {
        id: id.0,
        volume: &volume.settings.name,
        description: &volume.limits.description,
        replicas: volume.limits.replicas,
        moving: placed.pending_move().is_some(),
        pinned: placed.is_pinned(),
        leader: leader.map(number_of),
        term: foremost.map(|state| state.term),
        committed: foremost.map(|state| state.committed.0),
        members: members.map(row).collect_vec(),
    }
}
