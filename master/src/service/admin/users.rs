//! Creates users, and changes who may use a volume: users' keys, owners and grants.
//!
//! Each node checks keys against its own copy of the metadata, which may be a moment behind. So a
//! change of access waits until the other nodes have applied it, and reports those that have not.

use std::time::Duration;

use futures_util::future::join_all;
use itertools::Itertools;
use raftstore::{Index, NodeId};
use raftstore_api::users::{Permission, Unconfirmed};
use raftstore_api::{Code, UserId, VolumeName};

use super::{Failure, refuse, view_after_change};
use crate::base::deadline::Deadline;
use crate::node::peers::{GroupStatus, Peers, STATUS_ROUTE};
use crate::node::{Metadata, Node};
use crate::state::metadata::{Change, Profile, Refusal, User, View, Volume};

const MAX_USERS: usize = 100_000;
const MAX_GRANTS: usize = 100_000;
/// How long the nodes are given to apply a change of access.
const CONFIRMATION_TIME: Duration = Duration::from_secs(3);

/// Refuses if user `id` does not exist and the cluster has as many users as it may.
pub(crate) fn check_room_for_user(view: &View, id: &UserId) -> Result<(), Failure> {
    if view.users.len() >= MAX_USERS && !view.users.contains_key(id) {
        return refuse(
            Code::Other,
            format!("the cluster has {MAX_USERS} users, which is the limit"),
        );
    }
    Ok(())
}

/// Refuses if `more` grants would take the cluster past its limit.
pub(crate) fn check_room_for_grants(view: &View, more: usize) -> Result<(), Failure> {
    if more > 0 && view.grants().count() + more > MAX_GRANTS {
        return refuse(Code::Other, format!("a cluster may have {MAX_GRANTS} grants at most"));
    }
    Ok(())
}

/// Changes users and their rights.
#[derive(Clone)]
pub(crate) struct Users {
    metadata: Metadata,
    peers: Peers,
}

impl Users {
    pub(crate) fn new(node: &Node) -> Self {
        Self { metadata: node.metadata.clone(), peers: node.peers.clone() }
    }

    pub(crate) async fn create(&self, profile: Profile) -> Result<User, Failure> {
        let create = |view: &View| {
            check_room_for_user(view, &profile.id)
                .map(|()| (Some(Change::CreateUser(profile.clone())), ()))
        };
        self.metadata.decide(Deadline::standard(), create).await?;
        let view = view_after_change(&self.metadata).await?;
        Ok(view.users.get(&profile.id).ok_or(Refusal::NoUser)?.clone())
    }

    /// Updates or deletes a user.
    pub(crate) async fn change(&self, change: Change) -> Result<Unconfirmed, Failure> {
        self.change_access(|_| Ok(change.clone())).await
    }

    /// Gives a volume another owner, unless `check` refuses. The change carries the volume's revision,
    /// so it applies only to the volume as `check` saw it.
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

    /// Commits the change that `decide` returns, and waits for the other members to apply it. Returns
    /// those that are down or did not confirm within [`CONFIRMATION_TIME`].
    async fn change_access(
        &self,
        decide: impl Fn(&View) -> Result<Change, Failure>,
    ) -> Result<Unconfirmed, Failure> {
        self.metadata
            .decide(Deadline::standard(), |view| decide(view).map(|change| (Some(change), ())))
            .await?;
        let view = view_after_change(&self.metadata).await?;
        let (index, live) = (self.metadata.partition().applied_index(), &self.peers.live(&view));
        let patience = Deadline::after(CONFIRMATION_TIME);
        let others = view.members().filter(|member| member.id != self.peers.own_id());
        let asked = others.map(|member| async move {
            let confirms =
                live.has(member.id) && self.await_applied(member.id, index, patience).await;
            (!confirms).then(|| member.number())
        });
        Ok(Unconfirmed(join_all(asked.collect_vec()).await.into_iter().flatten().collect()))
    }

    /// Polls another node until it has applied the metadata's log up to `index`. Returns whether it did
    /// so by the deadline.
    async fn await_applied(&self, other: NodeId, index: Index, deadline: Deadline) -> bool {
        let has_applied = || async {
            let answer: Option<GroupStatus> =
                self.peers.ask(other, STATUS_ROUTE, &GroupStatus::default()).await;
            answer.and_then(|it| it.parse()).filter(|status| status.applied >= index.0).ok_or(())
        };
        deadline.retry(has_applied).await.is_ok()
    }
}
