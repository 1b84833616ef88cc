//! Creates users.

use super::{Code, Failure, deadline};
use crate::metadata::{Change, Profile, Refusal, User, UserId, View};
use crate::node::Node;

const MAX_USERS: usize = 100_000;

pub(crate) fn check_room_for_user(view: &View, id: &UserId) -> Result<(), Failure> {
    if view.users.len() >= MAX_USERS && !view.users.contains_key(id) {
        return Code::Other
            .refuse(format!("the cluster has {MAX_USERS} users, which is the limit"));
    }
    Ok(())
}

impl Node {
    pub(crate) async fn create_user(&self, profile: Profile) -> Result<User, Failure> {
        let create = |view: &View| {
            check_room_for_user(view, &profile.id)
                .map(|()| (Some(Change::CreateUser(profile.clone())), ()))
        };
        self.metadata.decide(deadline(), create).await?;
        let view = self.view_after_change().await?;
        Ok(view.users.get(&profile.id).ok_or(Refusal::NoUser)?.clone())
    }
}
