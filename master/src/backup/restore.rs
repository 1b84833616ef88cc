//! A node's part in restoring a backup.
//!
//! A volume is born in an epoch above every number in the backup, and above any that an earlier
//! restore or a recovery can have given its name. It serves nothing until it is finished, and each
//! step can be repeated.

use futures_util::future::try_join_all;
use itertools::Itertools;
use raftstore::Bytes;
use tokio::task::block_in_place;

use super::contents::check_user;
use super::{Blueprint, Listing, MAX_BATCH_ITEMS, Piece, persist};
use crate::admin::{Code, Failure, NewVolume, check_room_for_user, deadline, staying_nodes};
use crate::format;
use crate::kv::{Action, Reply, Write};
use crate::metadata::{BackupId, Change, Creation, Profile, Refusal, View, Volume, VolumeId};
use crate::node::Node;

fn invalid(error: anyhow::Error) -> Failure {
    Failure::new(Code::BadParameter, error)
}

fn check_batch(items: usize) -> Result<(), Failure> {
    match items {
        ..=MAX_BATCH_ITEMS => Ok(()),
        _ => Code::BadParameter.refuse(format!("a request may have {MAX_BATCH_ITEMS} items")),
    }
}

impl Node {
    /// Resolves once every partition has a leader.
    pub(super) async fn begin_restore(
        &self,
        backup: BackupId,
        blueprint: Blueprint,
        owner: Profile,
    ) -> Result<Listing, Failure> {
        blueprint.check().and(check_user(&owner)).map_err(invalid)?;
        let name = &blueprint.settings.name;
        if owner.id != blueprint.settings.owner {
            return Code::BadParameter.refuse(format!("{} does not own volume {name}", owner.id));
        }
        let begun = |view: &View| {
            let listing = view.volumes.get(name).map(|volume| Listing::of(view, volume));
            listing.filter(|listing| listing.awaits == Some(backup))
        };
        let born_in =
            |view: &View| view.volumes.get(name).map(|it| it.settings.shape.version_epoch);
        let turn = self.creating.lock().await;
        let begin = |view: &View| {
            match begun(view) {
            Some(_) if born_in(view) > Some(blueprint.settings.shape.version_epoch) => Ok((None, ())),
            Some(_) => Code::Other.refuse(format!(
                "the restore of volume {name} was begun with a lower --past: delete the volume, and restore it again"
            )),
            None => block_in_place(|| self.rebirth(view, backup, &blueprint, &owner))
                .map(|change| (Some(change), ())),
        }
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
    ) -> Result<Change, Failure> {
        let Blueprint { mut settings, description, capacity_gib, replicas, partitions } =
            blueprint.clone();
        let earlier = view.restorations.get(&settings.name).map(|last| last.epoch);
        let known = settings.shape.version_epoch.max(earlier.unwrap_or_default());
        let epoch = known.after(view.most_recoveries()).and_then(|used| used.after(1));
        // A creation adds the metadata group's own recoveries.
        let Some(epoch) = epoch.filter(|it| it.after(view.revision().recoveries()).is_some())
        else {
            return Code::Other.refuse(format!(
                "volume {} has used all its epochs, and has no numbers left to jump to",
                settings.name
            ));
        };
        settings.shape.version_epoch = epoch;
        let replicas = Some(staying_nodes(view).clamp(1, replicas.into()) as u8);
        let new = NewVolume { settings, description, capacity_gib, partitions, replicas };
        let creation = Creation { owner: owner.clone(), ..self.creation(view, &new)? };
        Ok(Change::BeginRestore(creation, backup))
    }

    pub(super) async fn load_pieces(
        &self,
        backup: BackupId,
        volume: VolumeId,
        pieces: Vec<Piece>,
    ) -> Result<(), Failure> {
        check_batch(pieces.len())?;
        let view = self.metadata.current_view(deadline()).await?;
        let volume = view.volume(volume).filter(|it| view.awaited_backup(it) == Some(backup));
        let Some(volume) = volume else {
            return Code::NoVolume
                .refuse("the volume has been deleted, or another restore has finished it");
        };
        let shape = &volume.settings.shape;
        for piece in &pieces {
            piece.check(&shape.layout, volume.partitions()).map_err(invalid)?;
            if piece.parcel.epoch() >= Some(shape.version_epoch) {
                return Code::BadParameter.refuse("a number is not below the volume's epoch");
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
