//! `master user`.

use anyhow::Result;
use clap::Subcommand;
use serde::Deserialize;
use serde_json::json;

use super::admin::Call;
use super::connection::Connection;
use super::output::{Output, facts, or_dash, table};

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
}

#[derive(Deserialize)]
struct Policy {
    own_vols: Vec<String>,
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
                table(["NAME", "ACCESS KEY", "VOLUMES", "DESCRIPTION"], users.iter().map(User::row))
            })
        }
        Action::Info { name } => {
            let user = Call::read("/user/info").with("user", name).send(connection)?;
            output.show(&user, User::describe)
        }
        Action::Delete { name } => {
            output.say(&Call::change("/user/delete").with("user", name).message(connection)?)
        }
    }
}

impl User {
    fn row(&self) -> [String; 4] {
        let given = |text: String| or_dash(Some(text).filter(|text| !text.is_empty()));
        let (volumes, description) = (self.policy.own_vols.join(" "), self.description.clone());
        [self.user_id.clone(), self.access_key.clone(), given(volumes), given(description)]
    }

    fn describe(&self) -> String {
        let [name, access_key, volumes, description] = self.row();
        facts([
            ("Name", name),
            ("Access key", access_key),
            ("Secret key", self.secret_key.clone()),
            ("Volumes", volumes),
            ("Description", description),
        ])
    }
}
