//! Keeps every node a member of the metadata group, and makes the nodes that the planner chooses
//! its voters. The other nodes are passive members.

use itertools::Itertools;
use raftstore::{MemberChange, MemberType, NodeId};
use tracing::info;

use super::Task;
use crate::base::deadline::Deadline;
use crate::node::Metadata;
use crate::service::admin::Failure;
use crate::state::metadata::{NodeRecord, Stage, View, are_same_nodes, numbers};
use crate::state::planner::{self, Vote};

/// The task that changes the metadata group's membership.
pub(super) struct Voters;

impl Task for Voters {
    async fn run_once(&mut self, metadata: &Metadata, view: &View) -> Result<(), Failure> {
        if changes(metadata, view).is_empty() {
            return Ok(());
        }
        // A membership change carries no revision, so nothing would refuse one that was decided on
        // a stale view. It is therefore decided again, on the current view.
        let view = metadata.current_view(Deadline::standard()).await?;
        let before = metadata.voters();
        metadata.partition().change_member(&changes(metadata, &view)).await?;
        let voters = metadata.voters();
        if voters != before {
            info!(voters = numbers(&voters), "the metadata group's voters have changed");
        }
        Ok(())
    }
}

/// Returns the next membership change, which is empty if none is due. Passive members are added and
/// removed first and by themselves, because a change of voters may have to wait.
fn changes(metadata: &Metadata, view: &View) -> Vec<MemberChange> {
    let members = metadata.partition().members().into_iter().map(|one| one.node).collect_vec();
    let voters = metadata.voters();
    let ended = members.iter().filter(|&&id| view.has_ended(id) && !voters.contains(&id));
    let newcomers = view.members().filter(|record| !members.contains(&record.id));
    let passive_changes = ended
        .map(|&id| MemberChange::Remove(id))
        .chain(newcomers.map(|record| MemberChange::Add(record.id, MemberType::Passive)))
        .collect_vec();
    let wanted = wanted_voters(view, &voters);
    if !passive_changes.is_empty() || are_same_nodes(&wanted, &voters) {
        return passive_changes;
    }
    let demoted =
        voters.iter().filter(|id| !wanted.contains(id)).map(|&id| MemberChange::Demote(id));
    wanted.iter().map(|&id| MemberChange::Promote(id)).chain(demoted).collect()
}

/// Returns the voters that the planner chooses, with one exception. While one of three voters is
/// being replaced, its place is left vacant and the other two go on voting. Shrinking to one voter
/// would leave each change on a single disk until the third is back.
fn wanted_voters(view: &View, voters: &[NodeId]) -> Vec<NodeId> {
    let planned = planner::voters(&view.node_infos(), voters);
    let stays = |&id: &NodeId| {
        view.member(id).is_some_and(|it| it.stage == Stage::Member && it.vote != Vote::Never)
    };
    let staying = voters.iter().copied().filter(stays).collect_vec();
    // A replacement is on its way if it is expected to join, or has joined and is still being filled.
    let is_on_its_way = |record: &NodeRecord| {
        record.stage == Stage::Expected
            || (stays(&record.id) && !view.is_up(record.id) && !voters.contains(&record.id))
    };
    let has_vacancy = view.listed().any(is_on_its_way);
    if has_vacancy && planned.len() == 1 && staying.len() == 2 { staying } else { planned }
}
