//! The commands of the metadata group, and their outcomes. New operations are new variants.

use raftstore::NodeId;
use serde::{Deserialize, Serialize};

use super::{NodeRecord, Placement, Volume, VolumeId, VolumeSettings};
use crate::format::{self, Format};

/// What a cluster may hold. A command carries them, so that every release applies it alike.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Limits {
    pub(crate) volumes: u32,
    pub(crate) replicas_per_node: u32,
}

impl Limits {
    pub(crate) const CURRENT: Self = Self { volumes: 10_000, replicas_per_node: 120_000 };
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Change {
    /// Any founder may propose it. The first one counts, and the rest change nothing.
    Found {
        name: String,
        nodes: Vec<NodeRecord>,
    },
    CreateVolume {
        settings: VolumeSettings,
        placement: Placement,
        limits: Limits,
    },
    DeleteVolume(VolumeId),
    /// The node has stopped its replicas of these deleted volumes, and will never start them again.
    Released {
        #[serde(with = "format::node_id")]
        node: NodeId,
        volumes: Vec<VolumeId>,
    },
}

impl Format for Change {
    const NAME: &'static str = "metadata command";
    const VERSION: u8 = 1;
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Refused(Refusal),
    Done,
    Created(Volume),
}

impl Format for Outcome {
    const NAME: &'static str = "metadata reply";
    const VERSION: u8 = 1;
}

/// Why a command changed nothing.
#[derive(Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the cluster has not been founded yet")]
    NotFounded,
    #[error("duplicate vol: a volume of that name exists")]
    DuplicateVolume,
    #[error("vol not exists")]
    NoVolume,
    #[error(
        "the placement needs a partition, a replica, and a distinct node of the cluster for each replica"
    )]
    BadPlacement,
    #[error("the cluster has {limit} volumes, which is the limit")]
    TooManyVolumes { limit: u32 },
    #[error("node {node} would hold {replicas} replicas, and the limit is {limit}")]
    TooManyReplicas {
        #[serde(with = "format::node_id")]
        node: NodeId,
        replicas: u64,
        limit: u32,
    },
    #[error("a deleted volume keeps that name until more of nodes {:?} have heard of its deletion", .0.iter().map(|node| node.0).collect::<Vec<_>>())]
    NameRetired(#[serde(with = "format::node_ids")] Vec<NodeId>),
}
