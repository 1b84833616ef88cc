//! The record of a user's right to use a volume that it does not own.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{UserId, View, Volume, VolumeName};
use crate::format::Format;

/// What a user may do with a volume's keys, locks and sequences. Writing includes reading.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
pub(crate) enum Permission {
    Read,
    Write,
}

impl Permission {
    /// The name of CubeFS's built-in policy that allows the same.
    pub(crate) fn policy(self) -> &'static str {
        match self {
            Self::Read => "perm:builtin:ReadOnly",
            Self::Write => "perm:builtin:Writable",
        }
    }

    pub(crate) fn of_policy(policy: &str) -> Option<Self> {
        [Self::Read, Self::Write].into_iter().find(|permission| permission.policy() == policy)
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Read => "read",
            Self::Write => "write",
        })
    }
}

/// A grant is removed with its user or its volume, so it never passes to a later one of that name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) user: UserId,
    pub(crate) volume: VolumeName,
    pub(crate) permission: Permission,
}

impl Format for Grant {
    const NAME: &'static str = "grant record";
    const VERSION: u8 = 1;
}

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
