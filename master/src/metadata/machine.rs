//! The state machine of the metadata group: its records in the store, and a view of them in memory.
//!
//! Every change goes to both. A view is published only whole: never in the middle of a command or
//! of a restore.

use std::io::{self, Read};
use std::sync::Arc;

use itertools::Itertools;
use raftstore::{BoxError, Bytes, Command, Index, ReceiptChange, Snapshot, StateMachine};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{
    Birth, Change, Cluster, FIRST_DATA_PARTITION, Limits, METADATA_PARTITION, NodeRecord, Outcome,
    Placement, Refusal, RetiredVolume, Timestamp, View, Volume, VolumeId, VolumeSettings,
};
use crate::format::{self, Format};
use crate::kv::RouteEpoch;
use crate::store::{Space, Store, Table};

pub(crate) struct MetadataFsm {
    space: Space,
    view: Arc<View>,
    /// The latest view, to route by.
    pub(super) applied: watch::Sender<Arc<View>>,
    /// The latest view that syncing the store makes durable, to create and delete replicas by.
    pub(super) staged: watch::Sender<Arc<View>>,
}

impl MetadataFsm {
    pub(crate) fn open(store: &Store) -> io::Result<Self> {
        let space = Space::open(store, METADATA_PARTITION)?.reserved();
        let view = load(&space)?;
        let [applied, staged] = [(); 2].map(|()| watch::Sender::new(Arc::clone(&view)));
        Ok(Self { space, view, applied, staged })
    }

    fn change(&mut self, change: Change, index: Index, now: Timestamp) -> Result<Outcome, Refusal> {
        let (mut cluster, outcome) = match (change, self.view.cluster.clone()) {
            (Change::Found { name, nodes }, None) => (self.found(name, nodes, now), Outcome::Done),
            (Change::Found { .. }, Some(_)) => return Ok(Outcome::Done),
            (_, None) => return Err(Refusal::NotFounded),
            (Change::CreateVolume { settings, placement, limits }, Some(mut cluster)) => {
                let volume = self.create_volume(&mut cluster, settings, placement, limits, now)?;
                (cluster, Outcome::Created(volume))
            }
            (Change::DeleteVolume(id), Some(cluster)) => {
                self.delete_volume(id)?;
                (cluster, Outcome::Done)
            }
            (Change::Released { node, volumes }, Some(cluster)) => {
                for id in volumes {
                    if let Some(mut retired) = self.view.retired.get(&id).cloned() {
                        retired.holders.retain(|holder| *holder != node);
                        self.retire(retired);
                    }
                }
                (cluster, Outcome::Done)
            }
        };
        cluster.changed_at = index;
        self.space.put(Table::Cluster, &[], format::encode(&cluster));
        Arc::make_mut(&mut self.view).cluster = Some(cluster);
        Ok(outcome)
    }

    fn found(&mut self, name: String, nodes: Vec<NodeRecord>, created: Timestamp) -> Cluster {
        for node in nodes {
            self.space.put(Table::Nodes, &node.id.0.to_be_bytes(), format::encode(&node));
            Arc::make_mut(&mut self.view).nodes.insert(node.id, node);
        }
        Cluster {
            name,
            created,
            changed_at: Index(0),
            next_volume: VolumeId(1),
            next_partition: FIRST_DATA_PARTITION,
        }
    }

    fn create_volume(
        &mut self,
        cluster: &mut Cluster,
        settings: VolumeSettings,
        placement: Placement,
        limits: Limits,
        created: Timestamp,
    ) -> Result<Volume, Refusal> {
        if self.view.volumes.contains_key(&settings.name) {
            return Err(Refusal::DuplicateVolume);
        }
        if let Some(retired) =
            self.view.retired.values().find(|retired| retired.name == settings.name)
        {
            return Err(Refusal::NameRetired(retired.holders.clone()));
        }
        let birth = Birth { first: cluster.next_partition, placement };
        self.check_room(&birth, limits)?;
        let volume = Volume {
            id: cluster.next_volume,
            created,
            settings,
            route_epoch: RouteEpoch::FIRST,
            birth,
        };
        cluster.next_volume = VolumeId(volume.id.0 + 1);
        cluster.next_partition = volume.birth.id_range().end;
        self.space.put(Table::Volumes, &volume.id.0.to_be_bytes(), format::encode(&volume));
        Arc::make_mut(&mut self.view)
            .volumes
            .insert(volume.settings.name.clone(), Arc::new(volume.clone()));
        Ok(volume)
    }

    fn check_room(&self, birth: &Birth, limits: Limits) -> Result<(), Refusal> {
        let Placement { partitions, replicas, nodes, .. } = &birth.placement;
        let are_members = nodes.iter().all_unique()
            && nodes.iter().all(|node| self.view.nodes.contains_key(node));
        if *partitions == 0 || !(1..=nodes.len()).contains(&usize::from(*replicas)) || !are_members
        {
            return Err(Refusal::BadPlacement);
        }
        if self.view.volumes.len() + self.view.retired.len() >= limits.volumes as usize {
            return Err(Refusal::TooManyVolumes { limit: limits.volumes });
        }
        for &node in nodes {
            let births = self.view.volumes.values().map(|volume| &volume.birth).chain([birth]);
            let replicas = births.map(|birth| u64::from(birth.replicas_on(node))).sum();
            if replicas > u64::from(limits.replicas_per_node) {
                return Err(Refusal::TooManyReplicas {
                    node,
                    replicas,
                    limit: limits.replicas_per_node,
                });
            }
        }
        Ok(())
    }

    fn delete_volume(&mut self, id: VolumeId) -> Result<(), Refusal> {
        let volume =
            self.view.volumes.values().find(|volume| volume.id == id).ok_or(Refusal::NoVolume)?;
        let (name, birth) = (volume.settings.name.clone(), volume.birth.clone());
        self.space.remove(Table::Volumes, &id.0.to_be_bytes());
        Arc::make_mut(&mut self.view).volumes.remove(&name);
        self.retire(RetiredVolume { id, name, holders: birth.placement.nodes.clone(), birth });
        Ok(())
    }

    /// Keeps the record for as long as the volume can serve.
    fn retire(&mut self, retired: RetiredVolume) {
        let (key, view) = (retired.id.0.to_be_bytes(), Arc::make_mut(&mut self.view));
        if retired.can_serve() {
            self.space.put(Table::RetiredVolumes, &key, format::encode(&retired));
            view.retired.insert(retired.id, retired);
        } else {
            self.space.remove(Table::RetiredVolumes, &key);
            view.retired.remove(&retired.id);
        }
    }

    fn publish(&self, to: &watch::Sender<Arc<View>>) {
        if !Arc::ptr_eq(&to.borrow(), &self.view) {
            to.send_replace(Arc::clone(&self.view));
        }
    }
}

fn load(space: &Space) -> io::Result<Arc<View>> {
    fn all<T: Format + DeserializeOwned>(space: &Space, table: Table) -> io::Result<Vec<T>> {
        space.values(table)?.iter().map(|bytes| Ok(format::decode(bytes)?)).collect()
    }
    let volumes = all::<Volume>(space, Table::Volumes)?.into_iter();
    Ok(Arc::new(View {
        cluster: all(space, Table::Cluster)?.pop(),
        nodes: all::<NodeRecord>(space, Table::Nodes)?
            .into_iter()
            .map(|node| (node.id, node))
            .collect(),
        volumes: volumes.map(|volume| (volume.settings.name.clone(), Arc::new(volume))).collect(),
        retired: all::<RetiredVolume>(space, Table::RetiredVolumes)?
            .into_iter()
            .map(|retired| (retired.id, retired))
            .collect(),
    }))
}

impl StateMachine for MetadataFsm {
    fn apply(&mut self, command: &Command) -> Result<Bytes, BoxError> {
        let outcome = self.change(
            format::decode(command.data())?,
            command.index(),
            Timestamp::of(command.time()),
        );
        self.publish(&self.applied);
        Ok(format::encode(&outcome.unwrap_or_else(Outcome::Refused)).into())
    }

    /// It is copied, not frozen: nothing may keep a staged view from becoming durable.
    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        Ok(self.space.copy()?)
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
        self.space.restore(snapshot)?;
        self.view = load(&self.space)?;
        self.publish(&self.applied);
        metrics::counter!("master_snapshots_restored_total", "machine" => "metadata").increment(1);
        Ok(())
    }

    fn durable_index(&self) -> Option<Index> {
        Some(self.space.durable_index())
    }

    fn stage(&mut self, index: Index, receipts: &[ReceiptChange]) -> Result<(), BoxError> {
        self.space.stage(index, receipts)?;
        self.publish(&self.staged);
        Ok(())
    }

    fn receipts(&mut self) -> Result<Vec<Bytes>, BoxError> {
        Ok(self.space.values(Table::Receipts)?)
    }

    fn flush(&mut self) -> Result<(), BoxError> {
        Ok(self.space.flush()?)
    }

    fn destroy(&mut self) -> Result<(), BoxError> {
        self.view = Arc::default();
        Ok(self.space.destroy()?)
    }
}
