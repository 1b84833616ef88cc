//! `master user`: manages users, their keys and their grants on volumes.

use anyhow::Result;
use clap::Subcommand;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use itertools::Itertools;
use raftstore_api::users::{
    self, NORMAL, NewGrant, NewUser, Permission, Revocation, UserChange, UserInfo, WhichUser,
};
use raftstore_api::volumes::Search;
use raftstore_api::{AccessKey, SecretKey};

use super::connection::Connection;
use crate::cli::output::{Output, facts, or_dash, plain, table};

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
        #[arg(value_parser = PossibleValuesParser::new(["read", "write"]).try_map(|it| it.parse::<Permission>()))]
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

pub(super) fn run(action: Action, connection: &Connection, output: Output) -> Result<()> {
    match action {
        Action::Create { name, description } => {
            let new = NewUser {
                id: name,
                kind: NORMAL.into(),
                description: Some(description),
                ..NewUser::default()
            };
            output.show(&connection.call(users::CREATE, new)?, describe)
        }
        Action::List { keyword } => {
            let header = ["NAME", "ACCESS KEY", "VOLUMES", "DESCRIPTION", "GRANTS"];
            let users = connection.call(users::LIST, Search { keywords: keyword })?;
            output.show(&users, |users| table(header, users.iter().map(row)))
        }
        Action::Info { name } => {
            output.show(&connection.call(users::GET, WhichUser { user: name.parse()? })?, describe)
        }
        Action::RotateKeys { name } => {
            let access_key = Some(AccessKey::random().to_string());
            let secret_key = Some(SecretKey::random().to_string());
            let change =
                UserChange { user_id: name, access_key, secret_key, ..UserChange::default() };
            output.show(&connection.call(users::UPDATE, change)?, describe)
        }
        Action::Grant { name, volume, permission } => {
            let fact = format!("may {permission} volume {volume}");
            let policy = vec![permission.policy().to_owned()];
            let grant = NewGrant { user_id: name, volume, policy, subdir: None };
            output.show(&connection.call(users::GRANT, grant)?, |user| confirm(user, &fact))
        }
        Action::Revoke { name, volume } => {
            let fact = format!("has no grant on volume {volume}");
            let user = connection.call(users::REVOKE, Revocation { user_id: name, volume })?;
            output.show(&user, |user| confirm(user, &fact))
        }
        Action::Delete { name } => {
            output.say(&connection.call(users::DELETE, WhichUser { user: name.parse()? })?)
        }
    }
}

fn row(user: &UserInfo) -> [String; 5] {
    let mut grants = user.policy.authorized_vols.iter().filter_map(|(volume, policies)| {
        let permission = policies.iter().filter_map(|it| Permission::of_policy(it)).max()?;
        Some(format!("{volume}:{permission}"))
    });
    let (name, access_key) = (user.user_id.to_string(), user.access_key.to_string());
    [
        name,
        access_key,
        user.policy.own_vols.iter().join(" "),
        user.description.clone(),
        grants.join(" "),
    ]
    .map(|text| or_dash(Some(text).filter(|text| !text.is_empty())))
}

fn describe(user: &UserInfo) -> String {
    let [name, access_key, volumes, description, grants] = row(user);
    let unconfirmed = Some(&user.unconfirmed_nodes).filter(|nodes| !nodes.is_empty());
    let known = [
        ("Name", name),
        ("Access key", access_key),
        ("Secret key", user.secret_key.to_string()),
        ("Volumes", volumes),
        ("Description", description),
        ("Grants", grants),
    ];
    facts(known.into_iter().chain(unconfirmed.map(|nodes| ("Warning", nodes.to_string()))))
}

/// Builds the sentence that reports a changed grant. It leaves the user's keys out.
fn confirm(user: &UserInfo, fact: &str) -> String {
    plain(&user.unconfirmed_nodes.after(format!("user {} {fact}", user.user_id)))
}
