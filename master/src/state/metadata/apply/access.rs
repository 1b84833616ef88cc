//! Applies the commands that change users, volume owners and grants.

use raftstore_api::users::Permission;
use raftstore_api::{UserId, VolumeName};

use super::{Edit, expect};
use crate::state::metadata::{
    Grant, Outcome, Profile, ProfileUpdate, Refusal, Revision, User, Volume, VolumeId,
};

impl Edit<'_> {
    pub(super) fn create_user(&mut self, profile: Profile) -> Outcome {
        if self.records.view.users.contains_key(&profile.id) {
            return Err(Refusal::DuplicateUser);
        }
        if self.records.view.user_with(&profile.access_key).is_some() {
            return Err(Refusal::DuplicateAccessKey);
        }
        self.records.put(User { profile, created: self.now });
        Ok(())
    }

    pub(super) fn update_user(&mut self, id: &UserId, update: ProfileUpdate) -> Outcome {
        let view = self.records.view.clone();
        let user = view.users.get(id).ok_or(Refusal::NoUser)?;
        let profile = update.applied_to(user.profile.clone());
        if view.user_with(&profile.access_key).is_some_and(|holder| holder.profile.id != *id) {
            return Err(Refusal::DuplicateAccessKey);
        }
        // Removing the user first frees its old access key.
        self.records.remove(user);
        self.records.put(User { profile, created: user.created });
        Ok(())
    }

    pub(super) fn delete_user(&mut self, id: &UserId) -> Outcome {
        let view = self.records.view.clone();
        let user = view.users.get(id).ok_or(Refusal::NoUser)?;
        if let Some(owned) = view.volumes_of(id).next() {
            return Err(Refusal::UserOwnsVolume(owned.settings.name.clone()));
        }
        view.grants_to(id).for_each(|grant| self.records.remove(grant));
        self.records.remove(user);
        Ok(())
    }

    pub(super) fn set_owner(&mut self, id: VolumeId, expected: Revision, owner: UserId) -> Outcome {
        let mut volume = Volume::clone(self.records.view.volume(id).ok_or(Refusal::NoVolume)?);
        expect(expected, volume.revision)?;
        if !self.records.view.users.contains_key(&owner) {
            return Err(Refusal::NoUser);
        }
        // The new owner needs no grant. One that stayed would take effect again when the volume next
        // changes hands.
        self.revoke(&owner, &volume.settings.name);
        (volume.revision, volume.settings.owner) = (self.cluster.revision, owner);
        self.records.put(volume);
        Ok(())
    }

    pub(super) fn set_grants(
        &mut self,
        id: VolumeId,
        grants: Vec<(UserId, Option<Permission>)>,
    ) -> Outcome {
        let view = self.records.view.clone();
        let settings = &view.volume(id).ok_or(Refusal::NoVolume)?.settings;
        if grants.iter().any(|(user, _)| !view.users.contains_key(user)) {
            return Err(Refusal::NoUser);
        }
        if grants.iter().any(|(user, _)| *user == settings.owner) {
            return Err(Refusal::IsOwner);
        }
        for (user, permission) in grants {
            match permission {
                Some(permission) => {
                    self.records.put(Grant { user, volume: settings.name.clone(), permission });
                }
                None => self.revoke(&user, &settings.name),
            }
        }
        Ok(())
    }

    fn revoke(&mut self, user: &UserId, volume: &VolumeName) {
        if let Some(grant) = self.records.view.grant(user, volume).cloned() {
            self.records.remove(&grant);
        }
    }
}
