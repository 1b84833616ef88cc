//! The route that gives one partition's members, and how far behind each is.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use itertools::Itertools;
use raftstore::{Index, NodeId, PartitionId};
use serde_json::{Value, json};

use crate::census::{ReplicaQuestion, Role};
use crate::http::parameters::Parameters;
use crate::http::{ApiError, Kind};
use crate::metadata::{Id, NodeNumber};
use crate::node::Node;

pub(super) async fn get(
    State(node): State<Arc<Node>>,
    parameters: Parameters,
) -> Result<Json<Value>, ApiError> {
    let (id, view) = (PartitionId(parameters.required("id")?), node.metadata.view());
    let placed = view
        .partition(id)
        .ok_or_else(|| ApiError::new(Kind::NoVolume, format!("no volume has a partition {id}")))?;
    let live = node.live(&view);
    let asked = placed.involved().iter().copied().filter(|&member| live.has(member)).collect();
    let answers = node.canvass(asked, ReplicaQuestion(Id(id))).await;

    // The leader, or with none the replica that has come furthest, is what the others lag behind.
    let foremost = answers
        .iter()
        .filter_map(|(&member, state)| Some((member, state.as_ref()?)))
        .max_by_key(|(_, state)| (state.term, state.leads, state.last));
    let leader = foremost.filter(|(_, state)| state.leads).map(|(member, _)| member);
    let foremost = foremost.map(|(_, state)| state);
    let lag = |ahead: Option<Index>, own: Option<Index>| Some(ahead?.0.saturating_sub(own?.0));

    let row = |member: NodeId| {
        let record = view.nodes.get(&NodeNumber::of(member));
        let own = answers.get(&member).and_then(Option::as_ref);
        let known = foremost.and_then(|state| state.members.iter().find(|it| it.node == member));
        let matched = known.map(|it| it.matched).filter(|&index| index > Index(0));
        let last = own.map(|state| state.last).or(matched);
        let applied = own.map(|state| state.applied);
        json!({
            "node": NodeNumber::of(member),
            "address": record.map(|record| &record.address),
            "zone": record.map(|record| &record.zone),
            "role": match known.map(|it| it.role) {
                _ if leader == Some(member) => "leader",
                Some(Role::Voter) => "voter",
                Some(Role::Learner) => "learner",
                None if foremost.is_none() => "unknown",
                None if placed.nodes().contains(&member) => "arriving",
                None => "leaving",
            },
            "state": match answers.get(&member) {
                None if live.has(member) => "silent",
                None => "down",
                Some(None) => "stopped",
                Some(Some(state)) if state.is_restoring => "restoring",
                _ if known.is_some_and(|it| it.needs_snapshot) => "restoring",
                _ => "up",
            },
            "last": last.map(|index| index.0),
            "applied": applied.map(|index| index.0),
            "log_lag": lag(foremost.map(|state| state.last), last),
            "apply_lag": lag(foremost.map(|state| state.committed), applied),
        })
    };
    let members = placed.involved().iter().copied().sorted_by_key(|&it| NodeNumber::of(it));
    let volume = placed.volume;
    Ok(Json(json!({
        "id": id.0,
        "volume": volume.settings.name,
        "description": volume.terms.description,
        "replicas": volume.terms.replicas,
        "moving": placed.journey().is_some(),
        "pinned": placed.is_pinned(),
        "leader": leader.map(NodeNumber::of),
        "term": foremost.map(|state| state.term),
        "committed": foremost.map(|state| state.committed.0),
        "members": members.map(row).collect_vec(),
    })))
}
