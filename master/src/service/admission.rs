//! The cluster's side of a join: decides whether to admit a node, and gives it its identity.
//!
//! Any member can answer. An admission is one entry in the metadata group, which records the folder's
//! ticket so that a repeated request gets the same answer. `control::join` is the joining node's side.

use std::time::Duration;

use raftstore_api::{Address, Code};

use super::admin::{Failure, Nodes, check_room_for_node};
use crate::base::deadline::Deadline;
use crate::node::peers::{Directory, JoinReply, JoinRequest, NodeIdentity};
use crate::node::{Metadata, Node};
use crate::state::metadata::{Change, NodeRecord, Stage, Summary, View, first_incarnation};
use crate::state::planner::Vote;

/// How long an admission may take. This is less than the joining node waits for its answer.
const DECISION_TIME: Duration = Duration::from_secs(2);

/// Answers the requests of empty data folders to join the cluster.
pub(crate) struct Admission {
    metadata: Metadata,
    nodes: Nodes,
    /// This node's own identity and address.
    identity: NodeIdentity,
    address: Address,
}

impl Admission {
    pub(crate) fn new(node: &Node) -> Self {
        Self {
            metadata: node.metadata.clone(),
            nodes: Nodes::new(node),
            identity: node.identity.clone(),
            address: node.settings.address.clone(),
        }
    }

    /// Answers a join request. A founder that has not seen its cluster founded says so instead.
    pub(crate) async fn admit(&self, request: &JoinRequest) -> JoinReply {
        let known = self.metadata.view();
        if known.cluster.is_none() && self.identity.founders.contains(&self.identity.id) {
            return JoinReply::Founding { cluster_id: self.identity.cluster_id() };
        }
        match self.identity_for(request).await {
            Ok(identity) => JoinReply::Admitted(identity),
            // With no quorum, the local view may still give a reason that tells the operator more.
            Err(failure) if matches!(failure.code, Code::NoLeader | Code::OutcomeUnknown) => {
                JoinReply::Refused(
                    self.judge(&known, request, None).err().unwrap_or(failure).message,
                )
            }
            Err(failure) => JoinReply::Refused(failure.message),
        }
    }

    /// Commits the node's admission, unless it is a member already, and returns its identity.
    async fn identity_for(&self, request: &JoinRequest) -> Result<NodeIdentity, Failure> {
        let deadline = Deadline::after(DECISION_TIME);
        let summary = match request.replaces {
            Some(_) => Some(self.metadata.summary(deadline).await?),
            None => None,
        };
        let decide = |view: &View| {
            let record = self.judge(view, request, summary.as_ref())?;
            let (id, is_new) = (record.id, view.member(record.id).is_none());
            let change =
                Change::SetNodes { nodes_revision: view.nodes_revision(), nodes: vec![record] };
            Ok::<_, Failure>((is_new.then_some(change), id))
        };
        let id = self.metadata.decide(deadline, decide).await?;
        let directory = Directory::of(&*self.metadata.current_view(deadline).await?);
        Ok(NodeIdentity { id, directory, ..self.identity.clone() })
    }

    /// Returns the record that the joining node has once it is admitted, or the reason to refuse it. A
    /// request for a replacement is refused without the `summary` of the node reports.
    fn judge(
        &self,
        view: &View,
        request: &JoinRequest,
        summary: Option<&Summary>,
    ) -> Result<NodeRecord, Failure> {
        let JoinRequest { ticket, number, address, zone, cluster_name, replaces } = request;
        let refuse = |reason: String| Err(Failure::new(Code::Other, reason));
        if *cluster_name != self.identity.cluster_name {
            let ours = &self.identity.cluster_name;
            return refuse(format!("its cluster is named {ours:?}: pass that as --cluster-name"));
        }
        let vacancy = match view.nodes.get(number) {
            None => NodeRecord::expected(first_incarnation(*number), address.clone()),
            // This folder has been admitted already, and is asking again.
            Some(known) if known.takes_part() && known.tickets.last() == Some(ticket) => {
                return Ok(known.clone());
            }
            // A ticket is good for one incarnation only. Otherwise an old request that was sent again
            // could begin another.
            Some(known) if known.tickets.contains(ticket) => {
                return refuse(format!(
                    "this data folder of node {number} has been removed or replaced: empty it"
                ));
            }
            Some(known) if known.stage == Stage::Expected => known.clone(),
            Some(known) if known.stage == Stage::Member && *replaces == Some(known.id) => {
                let Some(summary) = summary else {
                    return refuse("the metadata group has no quorum without it".to_owned());
                };
                self.nodes.replacement_record(view, summary, known, false)?
            }
            Some(known) if known.stage == Stage::Leaving && replaces.is_some() => {
                return refuse(format!("node {number} is being removed, and is not filled again"));
            }
            Some(_) if replaces.is_some() => {
                return refuse(format!(
                    "node {number} has been removed or replaced since: stop it"
                ));
            }
            Some(known) if known.stage == Stage::Removed && replaces.is_none() => {
                NodeRecord { vote: Vote::Auto, ..known.next_incarnation() }
            }
            Some(_) => {
                return refuse(format!(
                    "the cluster knows node {number} by another data folder. Start it on that one; if that is lost, \
                     run `master node replace {number} --addr {}`; if this is a new node, give it another --id",
                    self.address
                ));
            }
        };
        check_room_for_node(view, *number, address)?;
        let (address, zone) = (address.clone(), zone.clone());
        let tickets = [&vacancy.tickets[..], &[*ticket]].concat();
        Ok(NodeRecord { address, zone, stage: Stage::Member, tickets, ..vacancy })
    }
}
