//! The record of a user's right to use a volume that it does not own.

use raftstore_api::users::Permission;
use raftstore_api::{UserId, VolumeName};
use serde::{Deserialize, Serialize};

use super::{View, Volume};
use crate::base::format::versioned;

/// One user's permission on one volume. A grant is removed with its user or its volume, so it never
/// passes to a later one of the same name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) user: UserId,
    pub(crate) volume: VolumeName,
    pub(crate) permission: Permission,
}

versioned!(Grant, "grant record", 1);

impl View {
    pub(crate) fn grants(&self) -> impl Iterator<Item = &Grant> {
        self.grants.values().flat_map(|of_user| of_user.values())
    }

    pub(crate) fn grants_to<'a>(
        &'a self,
        user: &UserId,
    ) -> impl Iterator<Item = &'a Grant> + use<'a> {
        self.grants.get(user).into_iter().flat_map(|of_user| of_user.values())
    }

    pub(crate) fn grant(&self, user: &UserId, volume: &VolumeName) -> Option<&Grant> {
        self.grants.get(user)?.get(volume)
    }

    /// What the user may do with the volume, as its owner or by a grant.
    pub(crate) fn permission(&self, user: &UserId, volume: &Volume) -> Option<Permission> {
        if volume.settings.owner == *user {
            return Some(Permission::Write);
        }
        self.grant(user, &volume.settings.name).map(|grant| grant.permission)
    }
}
