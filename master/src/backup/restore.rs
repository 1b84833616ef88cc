//! A node's part in restoring a backup.
//!
//! A volume is born with a [floor](super::floor) above every number in the backup. It serves nothing
//! until it is finished, and each step can be repeated.

use std::sync::Arc;

use futures_util::future::try_join_all;
use itertools::Itertools;
use raftstore::Bytes;
use tokio::task::block_in_place;

use super::contents::check_user;
use super::{Blueprint, MAX_BATCH_ITEMS, Past, Piece, SavedGrant, persist};
use crate::admin::{
    Code, Failure, NewVolume, check_room_for_grants, check_room_for_user, deadline,
};
use crate::format;
use crate::kv::{Action, EpochNumber, Reply, Watermark, Write};
use crate::metadata::{BackupId, Change, Creation, Profile, Refusal, View, Volume, VolumeId};
use crate::node::Node;
use crate::timestamp::Timestamp;

fn invalid(error: anyhow::Error) -> Failure {
    Failure::new(Code::BadParameter, error)
}

fn check_batch(items: usize) -> Result<(), Failure> {
    match items {
        ..=MAX_BATCH_ITEMS => Ok(()),
        _ => Code::BadParameter.refuse(format!("a request may have {MAX_BATCH_ITEMS} items")),
    }
}

/// The volume, for as long as it is being filled from this backup.
fn unfinished(view: &View, volume: VolumeId, backup: BackupId) -> Result<&Volume, Failure> {
    match view.volume(volume).filter(|it| view.awaited_backup(it) == Some(backup)) {
        Some(volume) => Ok(volume),
        None => {
            Code::NoVolume.refuse("the volume has been deleted, or another restore has finished it")
        }
    }
}

impl Node {
    /// Resolves once every partition has a leader.
    pub(super) async fn begin_restore(
        &self,
        backup: BackupId,
        blueprint: Blueprint,
        owner: Profile,
        past: Past,
    ) -> Result<Arc<Volume>, Failure> {
        blueprint.check().and(check_user(&owner)).map_err(invalid)?;
        let name = &blueprint.settings.name;
        if owner.id != blueprint.settings.owner {
            return Code::BadParameter.refuse(format!("{} does not own volume {name}", owner.id));
        }
        let begun = |view: &View| {
            view.volumes.get(name).filter(|it| view.awaited_backup(it) == Some(backup)).cloned()
        };
        let lower_past = format!(
            "the restore of volume {name} was begun with a lower --past: delete the volume, and restore it again"
        );
        let turn = self.creating.lock().await;
        let begin = |view: &View| match begun(view) {
            Some(volume) if volume.floor() >= past.highest => Ok((None, ())),
            Some(_) => Code::Other.refuse(&lower_past),
            None => block_in_place(|| self.rebirth(view, backup, &blueprint, &owner, past))
                .map(|change| (Some(change), ())),
        };
        self.metadata.decide(deadline(), begin).await?;
        drop(turn);
        let in_doubt = |failure: Failure| Failure { code: Code::OutcomeUnknown, ..failure };
        self.await_leaders(name).await.map_err(in_doubt)?;
        Ok(begun(&self.metadata.view()).ok_or(Refusal::NoVolume)?)
    }

    fn rebirth(
        &self,
        view: &View,
        backup: BackupId,
        blueprint: &Blueprint,
        owner: &Profile,
        past: Past,
    ) -> Result<Change, Failure> {
        let Blueprint { mut settings, description, capacity_gib, replicas, partitions } =
            blueprint.clone();
        let mut floor = past.floor(Timestamp::now());
        if let Some(cluster) = view.cluster.as_ref().filter(|cluster| cluster.recoveries() > 0)
            && !view.numberings.contains_key(&settings.name)
        {
            // Release 0.1 kept no record of a volume that it deleted. Each recovery raised the epoch
            // that such a volume was born in, or else the one that it went on in.
            floor = floor.max(Watermark::default().plus_epochs(cluster.recoveries() + 1));
        }
        settings.shape.version_epoch = EpochNumber::default();
        let replicas = Some(replicas);
        let new = NewVolume { settings, description, capacity_gib, partitions, replicas };
        let creation = Creation { owner: owner.clone(), ..self.creation(view, &new)? };
        Ok(Change::BeginRestore { creation, backup, floor })
    }

    pub(super) async fn load_pieces(
        &self,
        backup: BackupId,
        volume: VolumeId,
        pieces: Vec<Piece>,
    ) -> Result<(), Failure> {
        check_batch(pieces.len())?;
        let view = self.metadata.current_view(deadline()).await?;
        let volume = unfinished(&view, volume, backup)?;
        let shape = &volume.settings.shape;
        for piece in &pieces {
            piece.check(&shape.layout, volume.partitions()).map_err(invalid)?;
            if piece.parcel.highest_number() > volume.floor() {
                return Code::BadParameter.refuse("a number is above the volume's floor");
            }
        }
        if !pieces.iter().map(|piece| piece.slot).all_unique() {
            return Code::BadParameter.refuse("two pieces are of one partition");
        }
        try_join_all(pieces.into_iter().map(|piece| self.load(volume, piece))).await.map(drop)
    }

    async fn load(&self, volume: &Volume, Piece { slot, parcel }: Piece) -> Result<(), Failure> {
        let write = Write { epoch: volume.route_epoch, action: Action::Load(parcel) };
        let command = Bytes::from(format::encode(&write));
        drop(write);
        let submit = |options| self.handle(volume, slot).submit_with(command.clone(), options);
        match persist(volume, slot, submit).await? {
            Reply::Done => Ok(()),
            _ => Code::Other.refuse(format!(
                "partition {} lacks what was loaded before this",
                volume.partition(slot)
            )),
        }
    }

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
        self.metadata.decide(deadline(), add).await
    }

    pub(super) async fn add_users(&self, users: Vec<Profile>) -> Result<(), Failure> {
        check_batch(users.len())?;
        users.iter().try_for_each(check_user).map_err(invalid)?;
        let add = async |user: &Profile| {
            let create = |view: &View| {
                check_room_for_user(view, &user.id)?;
                let is_new = !view.users.contains_key(&user.id);
                Ok::<_, Failure>((is_new.then(|| Change::CreateUser(user.clone())), ()))
            };
            match self.metadata.decide(deadline(), create).await {
                Err(Failure { code: Code::DuplicateUser, .. }) => Ok(()),
                outcome => outcome,
            }
        };
        try_join_all(users.iter().map(add).collect_vec()).await.map(drop)
    }
}
