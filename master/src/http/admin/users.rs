//! The routes that create, show and delete users.

use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::State;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::envelope::{Answer, success};
use super::figures::date_and_time;
use super::{Routes, description};
use crate::admin::{Code, Failure, deadline};
use crate::http::parameters::Parameters;
use crate::metadata::{
    AccessKey, Change, Profile, Refusal, SecretKey, User, UserId, UserKind, View,
};
use crate::node::Node;

const MAX_BODY_BYTES: usize = 64 << 10;
/// CubeFS's numbers. Its 1 is the root user, which cannot be made.
const KINDS: [(u8, UserKind); 2] = [(2, UserKind::Admin), (3, UserKind::Normal)];

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(create))
        .routes(routes!(get))
        .routes(routes!(list))
        .routes(routes!(delete))
}

#[derive(Deserialize, ToSchema)]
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
}

impl NewUser {
    async fn read(body: Body) -> Result<Self, Failure> {
        let Some(Ok(bytes)) = deadline().limit(to_bytes(body, MAX_BODY_BYTES)).await else {
            return Code::BadParameter
                .refuse(format!("the body is late, cut short or over {MAX_BODY_BYTES} bytes"));
        };
        serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)).map_err(
            |error| Failure::new(Code::BadParameter, format!("the body is not a user: {error}")),
        )
    }

    fn profile(self) -> Result<Profile, Failure> {
        fn parse<T: FromStr<Err: Display>>(
            text: Option<String>,
            code: Code,
        ) -> Result<Option<T>, Failure> {
            let parsed = text.filter(|text| !text.is_empty()).map(|text| text.parse());
            parsed.transpose().map_err(|error| Failure::new(code, error))
        }
        let given = self.kind.as_u64().or_else(|| self.kind.as_str()?.parse().ok());
        let kind = KINDS.iter().find(|(number, _)| given == Some(u64::from(*number)));
        Ok(Profile {
            id: self.id.parse().map_err(|error| Failure::new(Code::BadUserId, error))?,
            kind: kind
                .ok_or_else(|| {
                    Failure::new(Code::BadUserType, "type must be 2 for admin or 3 for normal")
                })?
                .1,
            access_key: parse(self.ak, Code::BadAccessKey)?.unwrap_or_else(AccessKey::random),
            secret_key: parse(self.sk, Code::BadSecretKey)?.unwrap_or_else(SecretKey::random),
            description: description(self.description.as_deref())?.unwrap_or_default(),
        })
    }
}

fn show(user: &User, view: &View) -> Value {
    let profile = &user.profile;
    json!({
        "user_id": profile.id,
        "access_key": profile.access_key,
        "secret_key": profile.secret_key,
        "user_type": KINDS.iter().find(|(_, kind)| *kind == profile.kind).map(|(number, _)| number),
        "create_time": date_and_time(user.created),
        "description": profile.description,
        "policy": {
            "own_vols": view.volumes_of(&profile.id).map(|volume| &volume.settings.name).collect_vec(),
            "authorized_vols": {},
        },
    })
}

/// Create a user
#[utoipa::path(post, path = "/user/create", operation_id = "userCreate", tag = "users", request_body = NewUser)]
async fn create(State(node): State<Arc<Node>>, body: Body) -> Answer {
    let user = node.create_user(NewUser::read(body).await?.profile()?).await?;
    success(show(&user, &node.metadata.view()))
}

/// One user, with keys and volumes
#[utoipa::path(get, path = "/user/info", operation_id = "userGetInfo", tag = "users", params(("user" = String, Query)))]
async fn get(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let id: UserId = parameters.required("user")?;
    let view = node.metadata.current_view(deadline()).await?;
    success(show(view.users.get(&id).ok_or(Refusal::NoUser)?, &view))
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
    node.commit(Change::DeleteUser(id)).await?;
    success(done)
}
