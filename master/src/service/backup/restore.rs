//! A node's part in restoring a backup.
//!
//! A volume is created with a [floor](super::floor) above every number in the backup, and is then
//! loaded chunk by chunk. It serves nothing until the restore is finished, and each step can be
//! repeated.

use std::sync::Arc;

use futures_util::future::try_join_all;
use itertools::Itertools;

use raftstore_api::Code;
use tokio::task::block_in_place;

use super::contents::check_user;
use super::{Backups, MAX_BATCH_ITEMS, PartitionChunk, SavedGrant, UsedNumbers, VolumeSpec, retry};
use crate::base::deadline::Deadline;

use crate::base::timestamp::Timestamp;
use crate::service::admin::{
    Failure, NewVolume, check_room_for_grants, check_room_for_user, refuse,
};
use crate::state::kv::{Action, EpochNumber, NumberBound, Reply, Write};
use crate::state::metadata::{
    BackupId, Change, Creation, Profile, Refusal, SplitBytes, View, Volume, VolumeId,
};

fn invalid(error: anyhow::Error) -> Failure {
    Failure::new(Code::BadParameter, error)
}

fn check_batch(items: usize) -> Result<(), Failure> {
    match items {
        ..=MAX_BATCH_ITEMS => Ok(()),
        _ => refuse(Code::BadParameter, format!("a request may have {MAX_BATCH_ITEMS} items")),
    }
}

/// Finds the volume, provided that it is still being restored from this backup.
fn unfinished(view: &View, volume: VolumeId, backup: BackupId) -> Result<&Volume, Failure> {
    match view.volume(volume).filter(|it| view.awaited_backup(it) == Some(backup)) {
        Some(volume) => Ok(volume),
        None => refuse(
            Code::NoVolume,
            "the volume has been deleted, or another restore has finished it",
        ),
    }
}

impl Backups {
    /// Creates the volume, unless a restore of this backup has done so already, and waits until each of
    /// its partitions has a leader.
    pub(super) async fn begin_restore(
        &self,
        backup: BackupId,
        (spec, split_bytes): (VolumeSpec, SplitBytes),
        owner: Profile,
        past: UsedNumbers,
    ) -> Result<Arc<Volume>, Failure> {
        spec.check().and(check_user(&owner)).map_err(invalid)?;
        let name = &spec.settings.name;
        if owner.id != spec.settings.owner {
            return refuse(Code::BadParameter, format!("{} does not own volume {name}", owner.id));
        }
        let begun = |view: &View| {
            view.volumes.get(name).filter(|it| view.awaited_backup(it) == Some(backup)).cloned()
        };
        let lower_past = format!(
            "the restore of volume {name} was begun with a lower --past: delete the volume, and restore it again"
        );
        let turn = self.volumes.lock_creation().await;
        let begin = |view: &View| match begun(view) {
            Some(volume) if volume.floor() >= past.highest => Ok((None, ())),
            Some(_) => refuse(Code::Other, &lower_past),
            None => block_in_place(|| {
                self.restore_command(view, backup, (&spec, split_bytes), &owner, past)
            })
            .map(|change| (Some(change), ())),
        };
        self.metadata.decide(Deadline::standard(), begin).await?;
        drop(turn);
        let in_doubt = |failure: Failure| Failure { code: Code::OutcomeUnknown, ..failure };
        self.volumes.await_leaders(name).await.map_err(in_doubt)?;
        Ok(begun(&self.metadata.view()).ok_or(Refusal::NoVolume)?)
    }

    /// Builds the change that creates the volume, with its floor and its initial placement.
    fn restore_command(
        &self,
        view: &View,
        backup: BackupId,
        (spec, split_bytes): (&VolumeSpec, SplitBytes),
        owner: &Profile,
        past: UsedNumbers,
    ) -> Result<Change, Failure> {
        let VolumeSpec { mut settings, description, capacity_gib, replicas, partitions } =
            spec.clone();
        let mut floor = past.floor(Timestamp::now());
        if let Some(cluster) = view.cluster.as_ref().filter(|cluster| cluster.recoveries() > 0)
            && !view.numberings.contains_key(&settings.name)
        {
            // Release 0.1 kept no record of a volume that it deleted, so the floor must clear every
            // epoch that such a volume may have used. Each recovery raised the epoch that the volume
            // was created in, or else the one that it went on in.
            floor = floor.max(NumberBound::default().plus_epochs(cluster.recoveries() + 1));
        }
        settings.shape.version_epoch = EpochNumber::default();
        let replicas = Some(replicas);
        let new =
            NewVolume { settings, description, capacity_gib, partitions, replicas, split_bytes };
        let creation = Creation { owner: owner.clone(), ..self.volumes.creation(view, &new)? };
        Ok(Change::BeginRestore { creation, backup, floor, split_bytes })
    }

    /// Checks all the chunks, and then submits them to their partitions at once.
    pub(super) async fn load_chunks(
        &self,
        backup: BackupId,
        volume: VolumeId,
        chunks: Vec<PartitionChunk>,
    ) -> Result<(), Failure> {
        check_batch(chunks.len())?;
        let view = self.metadata.current_view(Deadline::standard()).await?;
        let volume = unfinished(&view, volume, backup)?;
        let shape = &volume.settings.shape;
        for part in &chunks {
            part.check(&shape.layout, volume.partitions()).map_err(invalid)?;
            if part.chunk.highest_number() > volume.floor() {
                return refuse(Code::BadParameter, "a number is above the volume's floor");
            }
        }
        if !chunks.iter().map(|part| part.slot).all_unique() {
            return refuse(Code::BadParameter, "two chunks belong to one partition");
        }
        try_join_all(chunks.into_iter().map(|part| self.load(volume, part))).await.map(drop)
    }

    async fn load(
        &self,
        volume: &Volume,
        PartitionChunk { slot, chunk }: PartitionChunk,
    ) -> Result<(), Failure> {
        let (id, command) = (volume.partition(slot), Write::encode(Action::Load(chunk)));
        let submit = |options| self.locator.handle(id).submit_with(command.clone(), options);
        match retry(volume, id, submit).await? {
            Reply::Done => Ok(()),
            _ => refuse(Code::Other, format!("partition {id} lacks what was loaded before this")),
        }
    }

    /// Adds the grants whose user the cluster has, unless that user has a permission on the volume
    /// already.
    pub(super) async fn add_grants(
        &self,
        backup: BackupId,
        volume: VolumeId,
        grants: &[SavedGrant],
    ) -> Result<(), Failure> {
        check_batch(grants.len())?;
        let add = |view: &View| {
            let found = unfinished(view, volume, backup)?;
            let is_due = |grant: &&SavedGrant| {
                view.users.get(&grant.user).is_some_and(|user| grant.is_for(user))
                    && view.permission(&grant.user, found).is_none()
            };
            let due = grants.iter().filter(is_due);
            let grants =
                due.map(|grant| (grant.user.clone(), Some(grant.permission))).collect_vec();
            check_room_for_grants(view, grants.len())?;
            Ok((Some(Change::SetGrants { volume, grants }), ()))
        };
        self.metadata.decide(Deadline::standard(), add).await
    }

    /// Creates the users whose ids are free, and leaves existing users as they are.
    pub(super) async fn add_users(&self, users: Vec<Profile>) -> Result<(), Failure> {
        check_batch(users.len())?;
        users.iter().try_for_each(check_user).map_err(invalid)?;
        let add = async |user: &Profile| {
            let create = |view: &View| {
                check_room_for_user(view, &user.id)?;
                let is_new = !view.users.contains_key(&user.id);
                Ok::<_, Failure>((is_new.then(|| Change::CreateUser(user.clone())), ()))
            };
            match self.metadata.decide(Deadline::standard(), create).await {
                Err(Failure { code: Code::DuplicateUser, .. }) => Ok(()),
                outcome => outcome,
            }
        };
        try_join_all(users.iter().map(add).collect_vec()).await.map(drop)
    }
}
