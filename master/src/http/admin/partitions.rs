//! The route that shows where a volume's partitions are, and who leads them.

use std::sync::Arc;

use axum::extract::State;
use serde::Serialize;

use super::envelope::{Answer, success};
use super::{best_view, deadline};
use crate::http::parameters::Parameters;
use crate::metadata::{Refusal, VolumeName};
use crate::node::Node;

/// CubeFS's statuses of a partition.
const READ_WRITE: i8 = 2;
const UNAVAILABLE: i8 = -1;

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Partitions<'a> {
    data_partitions: Vec<Row<'a>>,
    vol_read_only: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Row<'a> {
    #[serde(rename = "PartitionID")]
    id: u64,
    status: i8,
    replica_num: u8,
    hosts: Vec<&'a str>,
    leader_addr: &'a str,
    epoch: u64,
    is_recover: bool,
    is_discard: bool,
}

pub(super) async fn list(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let name: VolumeName = parameters.required("name")?;
    let mut view = best_view(&node).await;
    if !view.volumes.contains_key(&name) {
        view = node.metadata.current_view(deadline()).await?;
    }
    let volume = view.volumes.get(&name).ok_or(Refusal::NoVolume)?;
    let rows = volume.birth.slots().zip(node.survey(volume).await).map(|(slot, found)| {
        let leader = found.as_ref().map(|found| found.leader);
        let mut members =
            found.map_or_else(|| volume.birth.founders(slot).collect(), |found| found.members);
        members.sort_unstable();
        Row {
            id: volume.birth.id(slot).0,
            status: if leader.is_some() { READ_WRITE } else { UNAVAILABLE },
            replica_num: volume.birth.placement.replicas,
            hosts: members.into_iter().map(|member| view.address(Some(member))).collect(),
            leader_addr: view.address(leader),
            epoch: volume.route_epoch.0,
            is_recover: false,
            is_discard: false,
        }
    });
    success(Partitions { data_partitions: rows.collect(), vol_read_only: false })
}
