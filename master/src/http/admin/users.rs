//! The routes for users, their keys, and their rights to volumes.

use std::fmt::Display;
use std::str::FromStr;

use raftstore_api::users::*;
use raftstore_api::volumes::Search;
use raftstore_api::{AccessKey, Code, SecretKey, UserId};
use serde_json::Value;

use super::figures::date_and_time;
use super::{Answer, Context, Routes, description, json, parameters};
use crate::base::deadline::Deadline;
use crate::service::admin::{Failure, refuse};
use crate::state::metadata::{Change, Profile, ProfileUpdate, Refusal, User, UserKind, View};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(json(CREATE, create))
        .routes(parameters(GET, get))
        .routes(parameters(GET_BY_KEY, get_by_key))
        .routes(parameters(LIST, list))
        .routes(json(UPDATE, update))
        .routes(parameters(DELETE, delete))
        .routes(json(GRANT, grant))
        .routes(json(REVOKE, revoke))
        .routes(json(TRANSFER, transfer))
}

/// Parses a field of a body, and refuses a bad one with `code`.
fn required<T: FromStr<Err: Display>>(text: &str, code: Code) -> Answer<T> {
    text.parse().map_err(|error| Failure::new(code, error))
}

/// Parses a field of a body that may be left out. CubeFS's clients send an empty string for no value.
fn optional<T: FromStr<Err: Display>>(text: Option<String>, code: Code) -> Answer<Option<T>> {
    text.filter(|text| !text.is_empty()).map(|text| required(&text, code)).transpose()
}

/// Parses a user's type, given as a number or as its text. Type 1 is CubeFS's root user, which
/// cannot be created.
fn kind(given: &Value) -> Answer<UserKind> {
    match given.as_u64().or_else(|| given.as_str()?.parse().ok()).map(u8::try_from) {
        Some(Ok(ADMIN)) => Ok(UserKind::Admin),
        Some(Ok(NORMAL)) => Ok(UserKind::Normal),
        _ => refuse(Code::BadUserType, "type must be 2 for admin or 3 for normal"),
    }
}

fn show(User { profile, created }: &User, view: &View) -> UserInfo {
    let Profile { id, kind, access_key, secret_key, description } = profile.clone();
    let grants =
        view.grants_to(&id).map(|it| (it.volume.clone(), vec![it.permission.policy().to_owned()]));
    let own_vols = view.volumes_of(&id).map(|volume| volume.settings.name.clone()).collect();
    UserInfo {
        policy: Policy { own_vols, authorized_vols: grants.collect() },
        user_id: id,
        access_key,
        secret_key,
        user_type: if kind == UserKind::Admin { ADMIN } else { NORMAL },
        create_time: date_and_time(*created),
        description,
        unconfirmed_nodes: Unconfirmed::default(),
    }
}

/// Builds the reply to a change of access: the user after the change, and the nodes that have not
/// confirmed it.
fn show_changed(app: &Context, id: &UserId, unconfirmed_nodes: Unconfirmed) -> Answer<UserInfo> {
    let view = app.node.metadata.view();
    match view.users.get(id) {
        Some(user) => Ok(UserInfo { unconfirmed_nodes, ..show(user, &view) }),
        None => refuse(Code::OutcomeUnknown, "the change was made, and then the user was deleted"),
    }
}

async fn create(app: Context, new: NewUser) -> Answer<UserInfo> {
    let profile = Profile {
        id: required(&new.id, Code::BadUserId)?,
        kind: kind(&new.kind)?,
        access_key: optional(new.ak, Code::BadAccessKey)?.unwrap_or_else(AccessKey::random),
        secret_key: optional(new.sk, Code::BadSecretKey)?.unwrap_or_else(SecretKey::random),
        description: description(new.description)?.unwrap_or_default(),
    };
    Ok(show(&app.users.create(profile).await?, &app.node.metadata.view()))
}

async fn get(app: Context, WhichUser { user }: WhichUser) -> Answer<UserInfo> {
    let view = app.node.metadata.current_view(Deadline::standard()).await?;
    Ok(show(view.users.get(&user).ok_or(Refusal::NoUser)?, &view))
}

async fn get_by_key(app: Context, WhichKey { ak }: WhichKey) -> Answer<UserInfo> {
    let view = app.node.metadata.current_view(Deadline::standard()).await?;
    let unknown = || Failure::new(Code::NoAccessKey, "access key not exists");
    Ok(show(view.user_with(&ak).ok_or_else(unknown)?, &view))
}

async fn list(app: Context, Search { keywords }: Search) -> Answer<Vec<UserInfo>> {
    let keywords = keywords.unwrap_or_default();
    let view = app.node.metadata.current_view(Deadline::standard()).await?;
    let users = view.users.values().filter(|user| user.profile.id.as_str().contains(&keywords));
    Ok(users.map(|user| show(user, &view)).collect())
}

async fn update(app: Context, change: UserChange) -> Answer<UserInfo> {
    let id: UserId = required(&change.user_id, Code::BadUserId)?;
    let update = ProfileUpdate {
        kind: Some(&change.kind).filter(|it| !it.is_null() && **it != 0).map(kind).transpose()?,
        access_key: optional(change.access_key, Code::BadAccessKey)?,
        secret_key: optional(change.secret_key, Code::BadSecretKey)?,
        description: description(change.description.filter(|text| !text.is_empty()))?,
    };
    show_changed(&app, &id, app.users.change(Change::UpdateUser(id.clone(), update)).await?)
}

async fn delete(app: Context, WhichUser { user }: WhichUser) -> Answer<String> {
    let done = format!("deleted user {user}");
    Ok(app.users.change(Change::DeleteUser(user)).await?.after(done))
}

/// Grants a user a whole volume. A CubeFS policy for one folder or for single actions is refused,
/// since the grant would allow more than was asked.
async fn grant(
    app: Context,
    NewGrant { user_id, volume, policy, subdir }: NewGrant,
) -> Answer<UserInfo> {
    if !matches!(subdir.as_deref(), None | Some("" | "/")) {
        return refuse(
            Code::BadParameter,
            "subdir must be empty, since a grant covers the whole volume",
        );
    }
    let permissions: Option<Vec<_>> = policy.iter().map(|it| Permission::of_policy(it)).collect();
    let Some(permission) = permissions.into_iter().flatten().max() else {
        let [read, write] = [Permission::Read, Permission::Write].map(Permission::policy);
        return refuse(
            Code::BadParameter,
            format!("policy must hold {read} or {write}, and nothing else"),
        );
    };
    set_grant(&app, &user_id, &volume, Some(permission)).await
}

async fn revoke(app: Context, Revocation { user_id, volume }: Revocation) -> Answer<UserInfo> {
    set_grant(&app, &user_id, &volume, None).await
}

async fn set_grant(
    app: &Context,
    user: &str,
    volume: &str,
    permission: Option<Permission>,
) -> Answer<UserInfo> {
    let (user, volume) = (required(user, Code::BadUserId)?, required(volume, Code::BadParameter)?);
    show_changed(app, &user, app.users.set_grant(&user, &volume, permission).await?)
}

async fn transfer(app: Context, transfer: Transfer) -> Answer<UserInfo> {
    let name = required(&transfer.volume, Code::BadParameter)?;
    let owner: UserId = required(&transfer.user_dst, Code::BadUserId)?;
    let unconfirmed = app.users.set_owner(&name, &owner, |_, volume| {
        if !transfer.force && volume.settings.owner.as_str() != transfer.user_src {
            return refuse(Code::NotOwner, "user_src does not own the volume");
        }
        Ok(())
    });
    show_changed(&app, &owner, unconfirmed.await?)
}
