//! The record of a user, with the keys that it authenticates by.

use raftstore_api::{AccessKey, SecretKey, UserId};
use serde::{Deserialize, Serialize};

use crate::base::format::versioned;
use crate::base::timestamp::Timestamp;

/// CubeFS's types of user. They are recorded, and give no rights.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum UserKind {
    Admin,
    Normal,
}

/// The parts of a user's record that its creator chooses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Profile {
    pub(crate) id: UserId,
    pub(crate) kind: UserKind,
    pub(crate) access_key: AccessKey,
    pub(crate) secret_key: SecretKey,
    pub(crate) description: String,
}

impl Profile {
    pub(crate) fn with_random_keys(id: UserId) -> Self {
        Self {
            id,
            kind: UserKind::Normal,
            access_key: AccessKey::random(),
            secret_key: SecretKey::random(),
            description: String::new(),
        }
    }
}

/// A change to a profile. A field that is `None` stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProfileUpdate {
    pub(crate) kind: Option<UserKind>,
    pub(crate) access_key: Option<AccessKey>,
    pub(crate) secret_key: Option<SecretKey>,
    pub(crate) description: Option<String>,
}

impl ProfileUpdate {
    pub(crate) fn applied_to(self, profile: Profile) -> Profile {
        Profile {
            id: profile.id,
            kind: self.kind.unwrap_or(profile.kind),
            access_key: self.access_key.unwrap_or(profile.access_key),
            secret_key: self.secret_key.unwrap_or(profile.secret_key),
            description: self.description.unwrap_or(profile.description),
        }
    }
}

/// A user's stored record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct User {
    pub(crate) profile: Profile,
    pub(crate) created: Timestamp,
}

versioned!(User, "user record", 1);
