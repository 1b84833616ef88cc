//! Tests the metadata's formats, its state machine and the node reports, with no Raft. This file has
//! the helpers that those tests share.

mod formats;
mod growth;
mod machine;
mod numbers;
mod reports;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use raftstore::{Command, Index, StateMachine};
use tempfile::TempDir;
use uuid::Uuid;

use super::*;
use crate::base::format;
use crate::state::kv::Shape;
use crate::store::Store;

fn list(nodes: &[u64]) -> NodeList {
    nodes.iter().copied().map(NodeId).collect()
}

fn node(id: u64) -> NodeRecord {
    NodeRecord::founder(NodeId(id), format!("h:{id}").parse().unwrap())
}

fn profile(id: &str) -> Profile {
    Profile {
        access_key: format!("{id:A<16}").parse().unwrap(),
        secret_key: "S".repeat(32).parse().unwrap(),
        ..Profile::with_random_keys(id.parse().unwrap())
    }
}

fn settings(name: &str) -> VolumeSettings {
    VolumeSettings {
        name: name.parse().unwrap(),
        owner: "o".parse().unwrap(),
        shape: Shape::default(),
    }
}

fn limits(replicas: u8) -> VolumeLimits {
    VolumeLimits { description: "d".into(), capacity_gib: 10, replicas, is_full: false }
}

/// A state machine in a store of its own.
pub(crate) struct Replica {
    machine: MetadataFsm,
    index: Index,
    folder: TempDir,
}

impl Replica {
    fn open(folder: TempDir) -> Self {
        let machine = MetadataFsm::open(&Store::open(folder.path()).unwrap()).unwrap();
        Self { index: machine.durable_index().unwrap(), machine, folder }
    }

    /// Founds a cluster with one node for each entry of `zones`, numbered from 1.
    pub(crate) fn founded(zones: &[&str]) -> Self {
        let mut replica = Self::open(TempDir::new().unwrap());
        let in_zone =
            |(zone, id): (&&str, _)| NodeRecord { zone: zone.parse().unwrap(), ..node(id) };
        let nodes = zones.iter().zip(1..).map(in_zone).collect();
        replica.apply(Change::Found { name: "c".into(), uuid: Uuid::nil(), nodes }).unwrap();
        replica
    }

    fn apply(&mut self, change: Change) -> Outcome {
        self.index = self.index + 1;
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(7);
        let command = Command::new(self.index, time, format::encode(&change).into());
        let reply = self.machine.apply(&command).unwrap();
        self.machine.stage(self.index, &[]).unwrap();
        format::decode(&reply).unwrap()
    }

    pub(crate) fn view(&self) -> Arc<View> {
        self.machine.staged.borrow().clone()
    }

    /// Builds the command that creates a volume, from the current view, without applying it.
    fn creation(&self, name: &str, pattern: &[&[u64]], partitions: u32) -> Change {
        let (view, replicas) = (self.view(), pattern[0].len() as u8);
        let pattern = pattern.iter().map(|nodes| list(nodes)).collect();
        Change::CreateVolume(
            Creation {
                nodes_revision: view.nodes_revision(),
                settings: settings(name),
                limits: limits(replicas),
                initial: InitialPlacement { first: view.next_partition(), partitions, pattern },
                owner: profile("o"),
            },
            SplitBytes::default(),
        )
    }

    pub(crate) fn create(&mut self, name: &str, pattern: &[&[u64]], partitions: u32) -> Outcome {
        self.apply(self.creation(name, pattern, partitions))
    }

    /// Builds the command that pins a partition to `nodes`, from the current view, without applying it.
    fn placing(&self, partition: u64, nodes: &[u64]) -> Change {
        let (view, partition) = (self.view(), PartitionId(partition));
        let revision = view.partition(partition).unwrap().revision();
        let order = PlacementChange { partition, revision, nodes: list(nodes), is_pinned: true };
        Change::Place { nodes_revision: view.nodes_revision(), orders: vec![order] }
    }

    fn place(&mut self, partition: u64, nodes: &[u64]) {
        self.apply(self.placing(partition, nodes)).unwrap();
    }

    pub(crate) fn set_node(&mut self, record: NodeRecord) {
        self.apply(Change::SetNodes {
            nodes_revision: self.view().nodes_revision(),
            nodes: vec![record],
        })
        .unwrap();
    }
}
