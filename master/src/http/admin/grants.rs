//! The routes that give a volume to another user, or let another user use it.

use std::sync::Arc;

use axum::extract::State;
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use super::envelope::Answer;
use super::json::{JsonBody, required};
use super::users::show_changed;
use crate::admin::{Code, Failure};
use crate::metadata::{Permission, UserId};
use crate::node::Node;

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(grant)).routes(routes!(revoke)).routes(routes!(transfer))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewGrant {
    user_id: String,
    volume: String,
    /// `perm:builtin:ReadOnly` or `perm:builtin:Writable`
    policy: Vec<String>,
    /// It must be empty or `/`, since a grant covers the whole volume
    subdir: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Revocation {
    user_id: String,
    volume: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Transfer {
    volume: String,
    /// The present owner
    #[serde(default)]
    user_src: String,
    /// The new owner
    user_dst: String,
    /// Whoever the present owner is
    #[serde(default)]
    force: bool,
}

impl NewGrant {
    /// A policy for a folder or for single actions is refused, since a grant would allow more.
    fn permission(&self) -> Result<Permission, Failure> {
        if !matches!(self.subdir.as_deref(), None | Some("" | "/")) {
            return Code::BadParameter
                .refuse("subdir must be empty, since a grant covers the whole volume");
        }
        let permissions: Option<Vec<_>> =
            self.policy.iter().map(|it| Permission::of_policy(it)).collect();
        permissions.into_iter().flatten().max().ok_or_else(|| {
            let [read, write] = [Permission::Read, Permission::Write].map(Permission::policy);
            Failure::new(
                Code::BadParameter,
                format!("policy must hold {read} or {write}, and nothing else"),
            )
        })
    }
}

/// Let a user read, or read and write, a volume. It replaces the user's earlier grant on that volume
#[utoipa::path(post, path = "/user/updatePolicy", operation_id = "userUpdatePolicy", tag = "users", request_body = NewGrant)]
async fn grant(State(node): State<Arc<Node>>, JsonBody(grant): JsonBody<NewGrant>) -> Answer {
    set_grant(&node, &grant.user_id, &grant.volume, Some(grant.permission()?)).await
}

/// Take a user's grant on a volume away
#[utoipa::path(post, path = "/user/removePolicy", operation_id = "userRemovePolicy", tag = "users", request_body = Revocation)]
async fn revoke(State(node): State<Arc<Node>>, JsonBody(grant): JsonBody<Revocation>) -> Answer {
    set_grant(&node, &grant.user_id, &grant.volume, None).await
}

async fn set_grant(
    node: &Node,
    user: &str,
    volume: &str,
    permission: Option<Permission>,
) -> Answer {
    let (user, volume) = (required(user, Code::BadUserId)?, required(volume, Code::BadParameter)?);
    let unconfirmed = node.set_grant(&user, &volume, permission).await?;
    show_changed(node, &user, unconfirmed)
}

/// Give a volume another owner. The old one loses its access
#[utoipa::path(post, path = "/user/transferVol", operation_id = "userTransferVol", tag = "users", request_body = Transfer)]
async fn transfer(State(node): State<Arc<Node>>, JsonBody(transfer): JsonBody<Transfer>) -> Answer {
    let name = required(&transfer.volume, Code::BadParameter)?;
    let owner: UserId = required(&transfer.user_dst, Code::BadUserId)?;
    let unconfirmed = node.set_owner(&name, &owner, |_, volume| {
        if !transfer.force && volume.settings.owner.as_str() != transfer.user_src {
            return Code::NotOwner.refuse("user_src does not own the volume");
        }
        Ok(())
    });
    show_changed(&node, &owner, unconfirmed.await?)
}
