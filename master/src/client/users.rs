//! `master user`.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Subcommand;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::json;

use super::admin::Call;
use super::connection::Connection;
use super::output::{Output, facts, or_dash, plain, table};
use crate::admin::Unconfirmed;
use crate::metadata::{AccessKey, Permission, SecretKey};

/// CubeFS's type of an ordinary user.
const NORMAL: u8 = 3;

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// Create a user, and print its keys
    Create {
        /// The user's name
        name: String,
        /// A note for people
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        description: String,
    },
    /// List the users. Only --json shows their secret keys
    List {
        /// Only those with this in their name
        keyword: Option<String>,
    },
    /// Show a user and its keys
    Info {
        /// The user's name
        name: String,
    },
    /// Give a user new keys, and print them. The old ones stop working
    RotateKeys {
        /// The user's name
        name: String,
    },
    /// Let a user read, or read and write, a volume that it does not own
    Grant {
        /// The user's name
        name: String,
        /// The volume's name
        volume: String,
        /// It replaces any earlier grant on the volume
        permission: Permission,
    },
    /// Take a user's grant on a volume away
    Revoke {
        /// The user's name
        name: String,
        /// The volume's name
        volume: String,
    },
    /// Delete a user that owns no volume
    Delete {
        /// The user's name
        name: String,
    },
}

#[derive(Deserialize)]
struct User {
    user_id: String,
    access_key: String,
    secret_key: String,
    description: String,
    policy: Policy,
    #[serde(default)]
    unconfirmed_nodes: Unconfirmed,
}

#[derive(Deserialize)]
struct Policy {
    own_vols: Vec<String>,
    authorized_vols: BTreeMap<String, Vec<String>>,
}

pub(super) fn run(action: Action, connection: &Connection, output: Output) -> Result<()> {
    match action {
        Action::Create { name, description } => {
            let user = json!({ "id": name, "type": NORMAL, "description": description });
            let user = Call::change("/user/create").with_body(&user).send(connection)?;
            output.show(&user, User::describe)
        }
        Action::List { keyword } => {
            let users = Call::read("/user/list").with_some("keywords", keyword).send(connection)?;
            output.show(&users, |users: &Vec<User>| {
                table(
                    ["NAME", "ACCESS KEY", "VOLUMES", "DESCRIPTION", "GRANTS"],
                    users.iter().map(User::row),
                )
            })
        }
        Action::Info { name } => {
            let user = Call::read("/user/info").with("user", name).send(connection)?;
            output.show(&user, User::describe)
        }
        Action::RotateKeys { name } => {
            let (access_key, secret_key) = (AccessKey::random(), SecretKey::random());
            let keys =
                json!({ "user_id": name, "access_key": access_key, "secret_key": secret_key });
            let user = Call::change("/user/update").with_body(&keys).send(connection)?;
            output.show(&user, User::describe)
        }
        Action::Grant { name, volume, permission } => {
            let grant =
                json!({ "user_id": name, "volume": volume, "policy": [permission.policy()] });
            let user = Call::change("/user/updatePolicy").with_body(&grant).send(connection)?;
            output.show(&user, |user: &User| {
                user.confirm(format!("may {permission} volume {volume}"))
            })
        }
        Action::Revoke { name, volume } => {
            let grant = json!({ "user_id": name, "volume": volume });
            let user = Call::change("/user/removePolicy").with_body(&grant).send(connection)?;
            output
                .show(&user, |user: &User| user.confirm(format!("has no grant on volume {volume}")))
        }
        Action::Delete { name } => {
            output.say(&Call::change("/user/delete").with("user", name).message(connection)?)
        }
    }
}

impl Policy {
    /// Each grant as `volume:read` or `volume:write`.
    fn grants(&self) -> String {
        let grants = self.authorized_vols.iter().filter_map(|(volume, policies)| {
            let permission = policies.iter().filter_map(|it| Permission::of_policy(it)).max()?;
            Some(format!("{volume}:{permission}"))
        });
        grants.collect_vec().join(" ")
    }
}

impl User {
    fn row(&self) -> [String; 5] {
        let (name, access_key) = (self.user_id.clone(), self.access_key.clone());
        let (volumes, grants) = (self.policy.own_vols.join(" "), self.policy.grants());
        [name, access_key, volumes, self.description.clone(), grants]
            .map(|text| or_dash(Some(text).filter(|text| !text.is_empty())))
    }

    fn describe(&self) -> String {
        let [name, access_key, volumes, description, grants] = self.row();
        let unconfirmed = Some(&self.unconfirmed_nodes).filter(|nodes| !nodes.is_empty());
        let known = [
            ("Name", name),
            ("Access key", access_key),
            ("Secret key", self.secret_key.clone()),
            ("Volumes", volumes),
            ("Description", description),
            ("Grants", grants),
        ];
        facts(known.into_iter().chain(unconfirmed.map(|nodes| ("Warning", nodes.to_string()))))
    }

    /// The sentence that reports a changed grant. It leaves the user's keys out.
    fn confirm(&self, fact: String) -> String {
        plain(&self.unconfirmed_nodes.after(format!("user {} {fact}", self.user_id)))
    }
}
