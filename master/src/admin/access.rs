//! Changes who may use a volume: users' keys, owners and grants.
//!
//! Each node checks keys against its own copy of the metadata, which may be a moment behind. So each
//! of these changes then waits until the nodes have applied it, and reports those that have not.

use std::fmt;
use std::time::Duration;

use futures_util::future::join_all;
use itertools::Itertools;
use raftstore::{Index, NodeId};
use serde::{Deserialize, Serialize};

use super::{Code, Failure, deadline};
use crate::deadline::Deadline;
use crate::enrolment::{GroupStatus, STATUS_ROUTE};
use crate::metadata::{Change, NodeNumber, Permission, Refusal, UserId, View, Volume, VolumeName};
use crate::node::Node;

const MAX_GRANTS: usize = 100_000;
/// How long the nodes are given to apply a change of access.
const CONFIRMATION_TIME: Duration = Duration::from_secs(3);

/// The nodes that have not confirmed a change of access, and may still follow the old rules.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Unconfirmed(Vec<NodeNumber>);

impl Unconfirmed {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The message of a change, with a warning after it if there are such nodes.
    pub(crate) fn after(&self, message: String) -> String {
        if self.is_empty() { message } else { format!("{message}; {self}") }
    }
}

impl fmt::Display for Unconfirmed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = self.0.iter().join(", ");
        write!(
            formatter,
            "nodes {nodes} have not confirmed the change, and allow the old access until they hear of it"
        )
    }
}

/// The part of a node's [`GroupStatus`] that tells how far it has come.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Progress {
    applied: u64,
}

pub(crate) fn check_room_for_grants(view: &View, more: usize) -> Result<(), Failure> {
    if more > 0 && view.grants().count() + more > MAX_GRANTS {
        return Code::Other.refuse(format!("a cluster may have {MAX_GRANTS} grants at most"));
    }
    Ok(())
}

impl Node {
    /// Updates or deletes a user.
    pub(crate) async fn change_user(&self, change: Change) -> Result<Unconfirmed, Failure> {
        self.change_access(|_| Ok(change.clone())).await
    }

    /// `check` may refuse the volume as it stands, which is how it then is when the owner changes.
    pub(crate) async fn set_owner(
        &self,
        name: &VolumeName,
        owner: &UserId,
        check: impl Fn(&View, &Volume) -> Result<(), Failure>,
    ) -> Result<Unconfirmed, Failure> {
        self.change_access(|view| {
            let volume = view.volumes.get(name).ok_or(Refusal::NoVolume)?;
            check(view, volume)?;
            Ok(Change::SetOwner {
                volume: volume.id,
                revision: volume.revision,
                owner: owner.clone(),
            })
        })
        .await
    }

    /// Replaces the user's grant on the volume. `None` revokes it.
    pub(crate) async fn set_grant(
        &self,
        user: &UserId,
        name: &VolumeName,
        permission: Option<Permission>,
    ) -> Result<Unconfirmed, Failure> {
        self.change_access(|view| {
            let volume = view.volumes.get(name).ok_or(Refusal::NoVolume)?.id;
            let is_new = permission.is_some() && view.grant(user, name).is_none();
            check_room_for_grants(view, is_new.into())?;
            Ok(Change::SetGrants { volume, grants: vec![(user.clone(), permission)] })
        })
        .await
    }

    async fn change_access(
        &self,
        decide: impl Fn(&View) -> Result<Change, Failure>,
    ) -> Result<Unconfirmed, Failure> {
        self.metadata
            .decide(deadline(), |view| decide(view).map(|change| (Some(change), ())))
            .await?;
        let view = self.view_after_change().await?;
        let (index, live) = (self.metadata.partition().applied_index(), &self.live(&view));
        let patience = Deadline::after(CONFIRMATION_TIME);
        let others = view.members().filter(|member| member.id != self.id());
        let asked = others.map(|member| async move {
            let confirms =
                live.has(member.id) && self.await_applied(member.id, index, patience).await;
            (!confirms).then(|| member.number())
        });
        Ok(Unconfirmed(join_all(asked.collect_vec()).await.into_iter().flatten().collect()))
    }

    /// Whether another node has applied the metadata's log up to `index` by the deadline.
    async fn await_applied(&self, other: NodeId, index: Index, deadline: Deadline) -> bool {
        let question = GroupStatus::default();
        loop {
            if let Some(address) = self.book.address_of(other)
                && let Some(Ok(GroupStatus(json))) =
                    deadline.limit(self.caller.exchange(&address, STATUS_ROUTE, &question)).await
                && serde_json::from_str(&json).is_ok_and(|it: Progress| it.applied >= index.0)
            {
                return true;
            }
            if !deadline.pause().await {
                return false;
            }
        }
    }
}
