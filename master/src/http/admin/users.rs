//! The routes that create, show, change and delete users.

use std::sync::Arc;

use axum::extract::State;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::envelope::{Answer, success};
use super::figures::date_and_time;
use super::json::{JsonBody, optional, required};
use super::{Routes, description};
use crate::admin::{Code, Failure, Unconfirmed, deadline};
use crate::http::parameters::Parameters;
use crate::metadata::{
    AccessKey, Change, Profile, ProfileUpdate, Refusal, SecretKey, User, UserId, UserKind, View,
};
use crate::node::Node;

/// CubeFS's numbers. Its 1 is the root user, which cannot be made.
const KINDS: [(u8, UserKind); 2] = [(2, UserKind::Admin), (3, UserKind::Normal)];

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(create))
        .routes(routes!(get))
        .routes(routes!(get_by_key))
        .routes(routes!(update))
        .routes(routes!(list))
        .routes(routes!(delete))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewUser {
    id: String,
    /// 2 for admin or 3 for normal. It is recorded, and gives no rights
    #[serde(rename = "type")]
    #[schema(value_type = u8)]
    kind: Value,
    /// The access key: 16 letters or digits, random by default
    ak: Option<String>,
    /// The secret key: 32 letters or digits, random by default
    sk: Option<String>,
    description: Option<String>,
    /// CubeFS's password for its console. There is none here, so it opens nothing
    #[serde(rename = "pwd")]
    _password: Option<String>,
}

/// What is left out, empty or 0 stays as it is
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct UserChange {
    user_id: String,
    #[serde(rename = "type", default)]
    #[schema(value_type = Option<u8>)]
    kind: Value,
    access_key: Option<String>,
    secret_key: Option<String>,
    description: Option<String>,
    /// CubeFS's password for its console. There is none here, so it opens nothing
    #[serde(rename = "password")]
    _password: Option<String>,
}

/// A type may be given as a number or as its text.
fn kind(given: &Value) -> Result<UserKind, Failure> {
    let given = given.as_u64().or_else(|| given.as_str()?.parse().ok());
    match KINDS.iter().find(|(number, _)| given == Some(u64::from(*number))) {
        Some(&(_, kind)) => Ok(kind),
        None => Code::BadUserType.refuse("type must be 2 for admin or 3 for normal"),
    }
}

impl NewUser {
    fn profile(self) -> Result<Profile, Failure> {
        Ok(Profile {
            id: required(&self.id, Code::BadUserId)?,
            kind: kind(&self.kind)?,
            access_key: optional(self.ak.as_deref(), Code::BadAccessKey)?
                .unwrap_or_else(AccessKey::random),
            secret_key: optional(self.sk.as_deref(), Code::BadSecretKey)?
                .unwrap_or_else(SecretKey::random),
            description: description(self.description.as_deref())?.unwrap_or_default(),
        })
    }
}

impl UserChange {
    fn update(self) -> Result<ProfileUpdate, Failure> {
        Ok(ProfileUpdate {
            kind: Some(&self.kind).filter(|it| !it.is_null() && **it != 0).map(kind).transpose()?,
            access_key: optional(self.access_key.as_deref(), Code::BadAccessKey)?,
            secret_key: optional(self.secret_key.as_deref(), Code::BadSecretKey)?,
            description: description(self.description.as_deref().filter(|text| !text.is_empty()))?,
        })
    }
}

fn show(user: &User, view: &View) -> Value {
    let profile = &user.profile;
    let grants = view
        .grants_to(&profile.id)
        .map(|it| (it.volume.to_string(), json!([it.permission.policy()])));
    json!({
        "user_id": profile.id,
        "access_key": profile.access_key,
        "secret_key": profile.secret_key,
        "user_type": KINDS.iter().find(|(_, kind)| *kind == profile.kind).map(|(number, _)| number),
        "create_time": date_and_time(user.created),
        "description": profile.description,
        "policy": {
            "own_vols": view.volumes_of(&profile.id).map(|volume| &volume.settings.name).collect_vec(),
            "authorized_vols": grants.collect::<Map<_, _>>(),
        },
    })
}

/// Answers a change of access with the user as it now is.
pub(super) fn show_changed(node: &Node, id: &UserId, unconfirmed: Unconfirmed) -> Answer {
    let view = node.metadata.view();
    let gone =
        || Failure::new(Code::OutcomeUnknown, "the change was made, and then the user was deleted");
    let mut user = show(view.users.get(id).ok_or_else(gone)?, &view);
    if !unconfirmed.is_empty() {
        user["unconfirmed_nodes"] = json!(unconfirmed);
    }
    success(user)
}

/// Create a user
#[utoipa::path(post, path = "/user/create", operation_id = "userCreate", tag = "users", request_body = NewUser)]
async fn create(State(node): State<Arc<Node>>, JsonBody(new): JsonBody<NewUser>) -> Answer {
    let user = node.create_user(new.profile()?).await?;
    success(show(&user, &node.metadata.view()))
}

/// One user, with keys and volumes
#[utoipa::path(get, path = "/user/info", operation_id = "userGetInfo", tag = "users", params(("user" = String, Query)))]
async fn get(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let id: UserId = parameters.required("user")?;
    let view = node.metadata.current_view(deadline()).await?;
    success(show(view.users.get(&id).ok_or(Refusal::NoUser)?, &view))
}

/// The user that has an access key
#[utoipa::path(get, path = "/user/akInfo", operation_id = "userGetAKInfo", tag = "users", params(("ak" = String, Query)))]
async fn get_by_key(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let key: AccessKey = parameters.required("ak")?;
    let view = node.metadata.current_view(deadline()).await?;
    match view.user_with(&key) {
        Some(user) => success(show(user, &view)),
        None => Code::NoAccessKey.refuse("access key not exists"),
    }
}

/// Change a user's keys, type or description. Keys that are replaced stop working
#[utoipa::path(post, path = "/user/update", operation_id = "userUpdate", tag = "users", request_body = UserChange)]
async fn update(State(node): State<Arc<Node>>, JsonBody(change): JsonBody<UserChange>) -> Answer {
    let id: UserId = required(&change.user_id, Code::BadUserId)?;
    let unconfirmed = node.change_user(Change::UpdateUser(id.clone(), change.update()?)).await?;
    show_changed(&node, &id, unconfirmed)
}

/// The users, with keys and volumes
#[utoipa::path(get, path = "/user/list", operation_id = "userList", tag = "users",
    params(("keywords" = Option<String>, Query, description = "A part of the id")))]
async fn list(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let keywords = parameters.text("keywords").unwrap_or_default();
    let view = node.metadata.current_view(deadline()).await?;
    let users = view.users.values().filter(|user| user.profile.id.as_str().contains(keywords));
    success(users.map(|user| show(user, &view)).collect_vec())
}

/// Delete a user who owns no volume
#[utoipa::path(method(get, post), path = "/user/delete", operation_id = "userDelete", tag = "users", params(("user" = String, Query)))]
async fn delete(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let id: UserId = parameters.required("user")?;
    let done = format!("deleted user {id}");
    success(node.change_user(Change::DeleteUser(id)).await?.after(done))
}
