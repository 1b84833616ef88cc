//! Keeps the metadata's records in the store and their [`View`] in memory in step.
//!
//! A record enters a view only through [`Record::enter`], whether a command has just written it or it
//! is being loaded. So a node that has restarted or restored a snapshot has the same view as one that
//! has not.

use std::io;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{
    Cluster, Grant, Growth, NodeRecord, Numbering, Placement, RateLimit, Restoration,
    RetiredVolume, User, View, Volume,
};
use crate::base::format::{self, Format};
use crate::store::{MetadataSpace, Table};

/// The metadata's tables in the store, and the view that mirrors them.
pub(super) struct Records {
    pub(super) space: MetadataSpace,
    pub(super) view: Arc<View>,
}

impl Records {
    pub(super) fn open(space: MetadataSpace) -> io::Result<Self> {
        let mut records = Self { space, view: Arc::default() };
        records.reload()?;
        Ok(records)
    }

    /// Rebuilds the view from the store.
    pub(super) fn reload(&mut self) -> io::Result<()> {
        self.view = Arc::default();
        self.load::<Cluster>()?;
        self.load::<NodeRecord>()?;
        // A volume takes its floor from its numbering, which must therefore enter first.
        self.load::<Numbering>()?;
        self.load::<Volume>()?;
        self.load::<Growth>()?;
        self.load::<RetiredVolume>()?;
        self.load::<Placement>()?;
        self.load::<User>()?;
        self.load::<Grant>()?;
        self.load::<Restoration>()?;
        self.load::<RateLimit>()
    }

    fn load<R: Record>(&mut self) -> io::Result<()> {
        for bytes in self.space.values(R::TABLE)? {
            format::decode::<R>(&bytes)?.enter(Arc::make_mut(&mut self.view));
        }
        Ok(())
    }

    /// Adds or replaces a record, in the store and in the view. A view that is shared, as a published
    /// one is, is copied first and so never changes.
    pub(super) fn put<R: Record>(&mut self, record: R) {
        self.space.put(R::TABLE, &record.key(), format::encode(&record));
        record.enter(Arc::make_mut(&mut self.view));
    }

    pub(super) fn remove<R: Removable>(&mut self, record: &R) {
        self.space.remove(R::TABLE, &record.key());
        record.leave(Arc::make_mut(&mut self.view));
    }
}

/// A kind of metadata record: where it is stored, and how it appears in a view.
pub(super) trait Record: Format + Serialize + DeserializeOwned {
    const TABLE: Table;
    /// The record's key within its table.
    fn key(&self) -> Vec<u8>;
    /// Adds the record to the view and its indexes, in place of any record with the same key.
    fn enter(self, view: &mut View);
}

/// A kind of record that can be deleted.
pub(super) trait Removable: Record {
    /// Removes the record from the view and its indexes.
    fn leave(&self, view: &mut View);
}

impl Record for Cluster {
    const TABLE: Table = Table::Cluster;

    fn key(&self) -> Vec<u8> {
        Vec::new()
    }

    fn enter(self, view: &mut View) {
        view.cluster = Some(self);
    }
}

impl Record for NodeRecord {
    const TABLE: Table = Table::Nodes;

    fn key(&self) -> Vec<u8> {
        self.number().get().to_be_bytes().into()
    }

    fn enter(self, view: &mut View) {
        view.nodes.insert(self.number(), self);
    }
}

impl Record for Volume {
    const TABLE: Table = Table::Volumes;

    fn key(&self) -> Vec<u8> {
        self.id.0.to_be_bytes().into()
    }

    fn enter(self, view: &mut View) {
        let own_floor = view.numbering(&self).map(|numbering| numbering.floor);
        let volume = Arc::new(Self { own_floor, ..self });
        view.volumes_by_first_partition.insert(volume.initial.first, Arc::clone(&volume));
        view.volumes.insert(volume.settings.name.clone(), volume);
    }
}

impl Removable for Volume {
    fn leave(&self, view: &mut View) {
        view.volumes_by_first_partition.remove(&self.initial.first);
        view.volumes.remove(&self.settings.name);
    }
}

impl Record for Growth {
    const TABLE: Table = Table::Growths;

    fn key(&self) -> Vec<u8> {
        self.name.as_str().into()
    }

    fn enter(self, view: &mut View) {
        let Some(volume) = view.volumes.get(&self.name).cloned() else { return };
        volume.growth.iter().for_each(|earlier| earlier.leave(view));
        view.born.extend(self.born.keys().map(|&id| (id, self.name.clone())));
        Volume { growth: Some(self.into()), ..Volume::clone(&volume) }.enter(view);
    }
}

impl Removable for Growth {
    fn leave(&self, view: &mut View) {
        self.born.keys().for_each(|id| _ = view.born.remove(id));
    }
}

impl Record for RetiredVolume {
    const TABLE: Table = Table::RetiredVolumes;

    fn key(&self) -> Vec<u8> {
        self.id.0.to_be_bytes().into()
    }

    fn enter(self, view: &mut View) {
        view.retired.insert(self.id, self);
    }
}

impl Removable for RetiredVolume {
    fn leave(&self, view: &mut View) {
        view.retired.remove(&self.id);
    }
}

impl Record for Placement {
    const TABLE: Table = Table::Placements;

    fn key(&self) -> Vec<u8> {
        self.partition.0.to_be_bytes().into()
    }

    fn enter(self, view: &mut View) {
        match self.pending_move {
            Some(_) => view.moving.insert(self.partition),
            None => view.moving.remove(&self.partition),
        };
        view.placements.insert(self.partition, self);
    }
}

impl Removable for Placement {
    fn leave(&self, view: &mut View) {
        view.moving.remove(&self.partition);
        view.placements.remove(&self.partition);
    }
}

impl Record for User {
    const TABLE: Table = Table::Users;

    fn key(&self) -> Vec<u8> {
        self.profile.id.as_str().into()
    }

    fn enter(self, view: &mut View) {
        view.users_by_key.insert(self.profile.access_key.clone(), self.profile.id.clone());
        view.users.insert(self.profile.id.clone(), self);
    }
}

impl Removable for User {
    fn leave(&self, view: &mut View) {
        view.users_by_key.remove(&self.profile.access_key);
        view.users.remove(&self.profile.id);
    }
}

impl Record for Grant {
    const TABLE: Table = Table::Grants;

    fn key(&self) -> Vec<u8> {
        format!("{}/{}", self.user, self.volume).into()
    }

    fn enter(self, view: &mut View) {
        view.grants.entry(self.user.clone()).or_default().insert(self.volume.clone(), self);
    }
}

impl Removable for Grant {
    fn leave(&self, view: &mut View) {
        let others = view.grants.remove(&self.user).unwrap_or_default().without(&self.volume);
        if !others.is_empty() {
            view.grants.insert(self.user.clone(), others);
        }
    }
}

impl Record for Numbering {
    const TABLE: Table = Table::Numberings;

    fn key(&self) -> Vec<u8> {
        self.name.as_str().into()
    }

    fn enter(self, view: &mut View) {
        view.numberings.insert(self.name.clone(), self);
    }
}

impl Record for Restoration {
    const TABLE: Table = Table::Restorations;

    fn key(&self) -> Vec<u8> {
        self.name.as_str().into()
    }

    fn enter(self, view: &mut View) {
        view.restorations.insert(self.name.clone(), self);
    }
}

impl Record for RateLimit {
    const TABLE: Table = Table::RateLimits;

    fn key(&self) -> Vec<u8> {
        self.route.as_str().into()
    }

    fn enter(self, view: &mut View) {
        view.rate_limits.insert(self.route.clone(), self);
    }
}

impl Removable for RateLimit {
    fn leave(&self, view: &mut View) {
        view.rate_limits.remove(&self.route);
    }
}
