//! Works out what a restore will do. The plan is read from a backup, and is compared with the
//! cluster before anything changes.

use std::collections::{HashMap, HashSet};
use std::fs::File;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use raftstore_api::VolumeName;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_128;

use super::read;
use crate::cli::commands::backup::Report;
use crate::cli::commands::progress;
use crate::service::backup::{Catalog, Frame, Header, SavedGrant, UsedNumbers, VolumeSpec};
use crate::state::kv::{EpochNumber, NumberBound};
use crate::state::metadata::{BackupId, Profile, SplitBytes, User};

/// What is to be restored from a file that has been checked.
pub(super) struct Plan {
    pub(super) header: Header,
    /// What the cluster knows this restore by, so that only the same command can resume it.
    pub(super) id: BackupId,
    pub(super) users: Vec<Profile>,
    pub(super) volumes: Vec<PlannedVolume>,
    pub(super) report: Report,
}

/// One volume to restore, and what the file says about the numbers (versions, tokens and ids) that
/// it has used.
pub(super) struct PlannedVolume {
    pub(super) spec: VolumeSpec,
    pub(super) name_in_file: VolumeName,
    pub(super) grants: Vec<SavedGrant>,
    pub(super) split_bytes: SplitBytes,
    /// The highest number that the volume had reserved. A file of version 1 has no ceilings.
    ceiling: Option<NumberBound>,
    /// The highest number in the volume's chunks.
    highest_stored: NumberBound,
    /// The number given with `--past` plus one epoch, which covers all that its volume can have
    /// given out.
    highest_elsewhere: NumberBound,
}

impl PlannedVolume {
    pub(super) fn name(&self) -> &VolumeName {
        &self.spec.settings.name
    }

    /// Returns what the restored volume's numbers must start above. With no ceiling in the file,
    /// the end of the latest epoch that the file shows stands in for it.
    pub(super) fn past(&self, header: &Header) -> UsedNumbers {
        let ceiling = self.ceiling.unwrap_or_else(|| {
            let named = self.spec.settings.shape.version_epoch;
            named.max(EpochNumber::containing(self.highest_stored)).floor().plus_epochs(1)
        });
        let highest = ceiling.max(self.highest_stored).max(self.highest_elsewhere);
        UsedNumbers { highest, time: header.begun }
    }
}

impl Plan {
    /// Reads and checks the whole file, and plans to restore the volumes in `names`, or all if it
    /// is empty.
    pub(super) fn of(file: &File, names: &[VolumeName], past: Option<NumberBound>) -> Result<Self> {
        let bar = progress::bar("checking the file".to_owned(), file.metadata()?.len(), "bytes");
        let (mut reader, header) = read(file)?;
        let (mut users, mut volumes) = (Vec::new(), Vec::<PlannedVolume>::new());
        let (mut report, mut is_wanted) = (Report::default(), false);
        while let Some(frame) = reader.next_frame()? {
            match (frame, volumes.last_mut().filter(|_| is_wanted)) {
                (Frame::User(user), _) => users.push(user),
                (Frame::Volume(spec), _) => {
                    is_wanted = names.is_empty() || names.contains(&spec.settings.name);
                    volumes.extend(is_wanted.then(|| PlannedVolume {
                        name_in_file: spec.settings.name.clone(),
                        spec,
                        grants: Vec::new(),
                        split_bytes: SplitBytes::default(),
                        ceiling: None,
                        highest_stored: NumberBound::default(),
                        highest_elsewhere: past.map(|it| it.plus_epochs(1)).unwrap_or_default(),
                    }));
                }
                (Frame::Ceiling(ceiling), Some(volume)) => volume.ceiling = Some(ceiling),
                (Frame::SplitBytes(bytes), Some(volume)) => volume.split_bytes = bytes,
                (Frame::Grant(grant), Some(volume)) => volume.grants.push(grant),
                (Frame::PartitionChunk(part), Some(volume)) => {
                    volume.highest_stored = volume.highest_stored.max(part.chunk.highest_number());
                    report.totals.count(&part);
                }
                _ => {}
            }
            bar.set_position(reader.offset());
        }
        for name in names {
            ensure!(volumes.iter().any(|volume| volume.name() == name), "it has no volume {name}");
        }
        if !names.is_empty() {
            users.retain(|user| volumes.iter().any(|it| it.spec.settings.owner == user.id));
        }
        (report.totals.users, report.totals.volumes) = (users.len(), volumes.len());
        report.bytes = reader.offset();
        Ok(Self { id: header.id, header, users, volumes, report })
    }

    /// Gives the plan's only volume another name. The id then depends on the old name, since another
    /// volume of the same file must not finish what this one has begun.
    pub(super) fn rename(&mut self, name: VolumeName) {
        let volume = &mut self.volumes[0];
        let old_name = xxh3_128(volume.name_in_file.as_str().as_bytes());
        self.id = BackupId(Uuid::from_u128(self.header.id.0.as_u128() ^ old_name));
        volume.spec.settings.name = name;
    }

    /// Compares the plan with the cluster, and refuses now what the cluster would refuse halfway.
    /// It also adds notes to the report: whom the restore gives access, and where the result will
    /// differ from the backup.
    pub(super) fn compare(&mut self, cluster: &Catalog) -> Result<()> {
        let is_resumed = self.compare_volumes(cluster)?;
        self.compare_users(cluster, is_resumed)?;
        self.compare_grants(cluster);
        if self
            .volumes
            .iter()
            .any(|it| it.past(&self.header).floor_by_clock(cluster.time).is_none())
        {
            self.report.notes.push(format!(
                "the node's clock reads {}, which cannot put this restore's numbers above those of one into another cluster: if there was one, restore again with --past",
                cluster.time.rfc3339()
            ));
        }
        Ok(())
    }

    /// Refuses a volume whose name is taken. Returns whether an earlier run of this restore has
    /// begun some of the volumes.
    fn compare_volumes(&self, cluster: &Catalog) -> Result<bool> {
        let awaited: HashMap<_, _> =
            cluster.volumes.iter().map(|it| (&it.spec.settings.name, it.awaits)).collect();
        for name in self.volumes.iter().map(PlannedVolume::name) {
            match awaited.get(name) {
                Some(None) => {
                    bail!("volume {name} exists: delete it, name others with --volume, or add --as")
                }
                Some(&Some(backup)) if backup != self.id => {
                    bail!("volume {name} exists, half restored from another backup: delete it")
                }
                _ => {}
            }
        }
        Ok(self.volumes.iter().any(|volume| awaited.contains_key(volume.name())))
    }

    /// Refuses a user whose access key another user has. It notes the users who are brought back,
    /// those who keep other keys, and the volumes that go to existing users.
    fn compare_users(&mut self, cluster: &Catalog, is_resumed: bool) -> Result<()> {
        let profiles = || cluster.users.iter().map(|user| &user.profile);
        let by_id: HashMap<_, _> = profiles().map(|it| (&it.id, it)).collect();
        let by_key: HashMap<_, _> = profiles().map(|it| (&it.access_key, it)).collect();
        let mut returning = Vec::new();
        for Profile { id, access_key, secret_key, .. } in &self.users {
            match (by_id.get(id), by_key.get(access_key)) {
                (Some(own), _)
                    if (&own.access_key, &own.secret_key) != (access_key, secret_key) =>
                {
                    let note =
                        format!("user {id} exists, and keeps keys that are not the backup's");
                    self.report.notes.push(note);
                }
                (None, Some(other)) => {
                    bail!("user {} has the access key that user {id} has in the backup", other.id)
                }
                // The user exists with the backup's keys, which needs no note. But in a resumed restore
                // it gets one, since a run that was killed may have brought it back without saying so.
                (Some(_), _) if !is_resumed => {}
                _ => returning.push(id),
            }
        }
        // Since the backup, a volume may have been given to another owner to shut this one out. The
        // restore gives it back, so the operator is told.
        let owners = self.volumes.iter().map(|it| (it.name(), &it.spec.settings.owner));
        let present = owners.filter(|(_, owner)| by_id.contains_key(owner));
        let list = present.map(|(volume, owner)| format!("{volume} ({owner})")).join(", ");
        if !list.is_empty() {
            self.report.notes.push(format!("volumes that go to users who exist: {list}"));
        }
        if !returning.is_empty() {
            let users = returning.iter().join(", ");
            self.report
                .notes
                .push(format!("users brought back, with the keys in the backup: {users}"));
        }
        Ok(())
    }

    /// Drops each grant whose user is gone, or has been replaced by another of the same id.
    fn compare_grants(&mut self, cluster: &Catalog) {
        let present: HashMap<_, &User> =
            cluster.users.iter().map(|it| (&it.profile.id, it)).collect();
        let saved: HashSet<_> = self.users.iter().map(|user| &user.id).collect();
        let has_user = |grant: &SavedGrant| match present.get(&grant.user) {
            Some(user) => grant.is_for(user),
            None => saved.contains(&grant.user),
        };
        for volume in &mut self.volumes {
            let dropped = volume.grants.extract_if(.., |grant| !has_user(grant)).collect_vec();
            for (grants, fate) in [
                (&volume.grants, "brought back"),
                (&dropped, "left out, since the cluster has no such user or another of that id"),
            ] {
                let list =
                    grants.iter().map(|it| format!("{} ({})", it.user, it.permission)).join(", ");
                if !list.is_empty() {
                    self.report
                        .notes
                        .push(format!("grants on volume {} {fate}: {list}", volume.name()));
                }
            }
        }
    }
}
