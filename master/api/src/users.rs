//! The admin routes for users, their keys, and their rights to volumes.
//!
//! The JSON bodies hold names as plain text, because CubeFS has a separate error code for each kind
//! of bad name. Its clients send an empty text for a field that they leave out.
#![allow(missing_docs, reason = "a field is documented where its name does not say what it holds")]

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::fmt;
use std::str::FromStr;
use utoipa::{IntoParams, ToSchema};

use crate::route::routes;
use crate::volumes::Search;
use crate::{AccessKey, BadName, NodeNumber, SecretKey, UserId, VolumeName};

routes! {
    /// Create a user
    CREATE: Change Json "/user/create" as "userCreate", NewUser => UserInfo;
    /// One user, with keys and volumes
    GET: Read Get "/user/info" as "userGetInfo", WhichUser => UserInfo;
    /// The user that has an access key
    GET_BY_KEY: Read Get "/user/akInfo" as "userGetAKInfo", WhichKey => UserInfo;
    /// The users, with keys and volumes
    LIST: Read Get "/user/list" as "userList", Search => Vec<UserInfo>;
    /// Change a user's keys, type or description. Keys that are replaced stop working
    UPDATE: Change Json "/user/update" as "userUpdate", UserChange => UserInfo;
    /// Delete a user who owns no volume
    DELETE: Change GetOrPost "/user/delete" as "userDelete", WhichUser => String;
    /// Let a user read, or read and write, a volume. It replaces the user's earlier grant on that volume
    GRANT: Change Json "/user/updatePolicy" as "userUpdatePolicy", NewGrant => UserInfo;
    /// Take a user's grant on a volume away
    REVOKE: Change Json "/user/removePolicy" as "userRemovePolicy", Revocation => UserInfo;
    /// Give a volume another owner. The old one loses its access
    TRANSFER: Change Json "/user/transferVol" as "userTransferVol", Transfer => UserInfo;
}

/// CubeFS's type of an administrator. A user's type is recorded, and gives no rights.
pub const ADMIN: u8 = 2;
/// CubeFS's type of an ordinary user.
pub const NORMAL: u8 = 3;

/// What a user may do with a volume's keys, locks and sequences. Writing includes reading.
// The server stores a permission by its position here, so a new one goes at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Permission {
    Read,
    Write,
}

impl Permission {
    /// The name of CubeFS's built-in policy that allows the same.
    pub fn policy(self) -> &'static str {
        match self {
            Self::Read => "perm:builtin:ReadOnly",
            Self::Write => "perm:builtin:Writable",
        }
    }

    /// The permission that a built-in policy stands for.
    pub fn of_policy(policy: &str) -> Option<Self> {
        [Self::Read, Self::Write].into_iter().find(|permission| permission.policy() == policy)
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Read { "read" } else { "write" })
    }
}

impl FromStr for Permission {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        let found = [Self::Read, Self::Write].into_iter().find(|it| it.to_string() == text);
        found.ok_or(BadName("a permission is read or write".into()))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct WhichUser {
    pub user: UserId,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct WhichKey {
    pub ak: AccessKey,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewUser {
    pub id: String,
    /// 2 for admin or 3 for normal, as a number or as text. It is recorded, and gives no rights
    #[schema(value_type = u8)]
    #[serde(rename = "type")]
    pub kind: Value,
    /// The access key: 16 letters or digits, random by default
    pub ak: Option<String>,
    /// The secret key: 32 letters or digits, random by default
    pub sk: Option<String>,
    pub description: Option<String>,
    /// CubeFS's password for its console. There is none here, so it opens nothing
    pub pwd: Option<String>,
}

/// What is left out, empty or 0 stays as it is
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct UserChange {
    pub user_id: String,
    #[serde(rename = "type", default)]
    #[schema(value_type = Option<u8>)]
    pub kind: Value,
    pub access_key: Option<String>,
    pub secret_key: Option<String>,
    pub description: Option<String>,
    /// CubeFS's password for its console. There is none here, so it opens nothing
    pub password: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewGrant {
    pub user_id: String,
    pub volume: String,
    /// `perm:builtin:ReadOnly` or `perm:builtin:Writable`
    pub policy: Vec<String>,
    /// It must be empty or `/`, since a grant covers the whole volume
    pub subdir: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Revocation {
    pub user_id: String,
    pub volume: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Transfer {
    pub volume: String,
    /// The present owner
    #[serde(default)]
    pub user_src: String,
    /// The new owner
    pub user_dst: String,
    /// Whoever the present owner is
    #[serde(default)]
    pub force: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct UserInfo {
    pub user_id: UserId,
    pub access_key: AccessKey,
    pub secret_key: SecretKey,
    pub user_type: u8,
    pub create_time: String,
    pub description: String,
    pub policy: Policy,
    #[serde(default, skip_serializing_if = "Unconfirmed::is_empty")]
    pub unconfirmed_nodes: Unconfirmed,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Policy {
    pub own_vols: Vec<VolumeName>,
    /// The policies that the user has on the volumes of others
    pub authorized_vols: BTreeMap<VolumeName, Vec<String>>,
}

/// The nodes that have not confirmed a change of access, and may still follow the old rules
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Unconfirmed(pub Vec<NodeNumber>);

impl Unconfirmed {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a warning to the message of a change, if some nodes have not confirmed it.
    pub fn after(&self, message: String) -> String {
        if self.is_empty() { message } else { format!("{message}; {self}") }
    }
}

impl fmt::Display for Unconfirmed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = Vec::from_iter(self.0.iter().map(NodeNumber::to_string)).join(", ");
        write!(
            formatter,
            "nodes {nodes} have not confirmed the change, and allow the old access until they hear of it"
        )
    }
}
