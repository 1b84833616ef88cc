//! The admin routes that show partitions, split or merge them, and place one by hand.
#![allow(missing_docs, reason = "a field is documented where its name does not say what it holds")]

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::limits::MAX_HAND_OVERS;
use crate::parameters::optional;
use crate::route::routes;
use crate::volumes::{Layout, WhichVolume};
use crate::{Address, NoParameters, NodeNumber, VolumeName, Zone};

routes! {
    /// One partition, with its members and its leader. It answers without a quorum too
    GET: Read Get "/dataPartition/get" as "adminGetDataPartition", WhichPartition => PartitionInfo;
    /// The partitions that have no quorum, too few or too many replicas, or one that has stopped
    DIAGNOSE: Read GetOrPost "/dataPartition/diagnose" as "adminDiagnoseDataPartition", NoParameters => Diagnosis;
    /// Compare a partition's replicas. One that differs from most voters is then set aside and rebuilt
    VERIFY: Read GetOrPost "/dataPartition/verify" as "adminVerifyDataPartition", WhichPartition => Comparison;
    /// The discarded partitions: none, since a partition is deleted as soon as it is given up
    DISCARDED: Read Get "/admin/getDiscardDp" as "adminGetDiscardDp", NoParameters => Discarded;
    /// A volume's partitions in order, with their ranges, sizes and load, and the splits and merges under way
    RANGES: Read Get "/dataPartition/list" as "adminListDataPartitions", WhichVolume => VolumeRanges;
    /// Start to split a partition in two
    SPLIT: Change GetOrPost "/dataPartition/split" as "adminSplitDataPartition", SplitPartition => String;
    /// Start to merge the next partition into this one
    MERGE: Change GetOrPost "/dataPartition/merge" as "adminMergeDataPartition", WhichPartition => String;
    /// Give a volume more partitions: start to split its largest
    CREATE: Change GetOrPost "/dataPartition/create" as "adminCreateDataPartition", CreatePartitions => String;
    /// Start to move a partition's replica off a node
    MOVE: Change GetOrPost "/dataPartition/decommission" as "adminDecommissionDataPartition", MoveReplica => String;
    /// Start to give a partition one more replica
    ADD_REPLICA: Change GetOrPost "/dataReplica/add" as "adminAddDataReplica", WhichReplica => String;
    /// Start to take a replica away from a partition
    REMOVE_REPLICA: Change GetOrPost "/dataReplica/delete" as "adminDeleteDataReplica", WhichReplica => String;
    /// Make a node a partition's leader. It answers once that has happened
    CHANGE_LEADER: Change GetOrPost "/dataPartition/changeleader" as "adminDataPartitionChangeLeader", WhichReplica => String;
    /// Always refused: there are no meta partitions
    GET_META: Read Get "/metaPartition/get" as "clientMetaPartition", WhichMetaPartition => String;
    /// Always refused: there are no meta partitions
    CHANGE_META_LEADER: Change GetOrPost "/metaPartition/changeleader" as "adminChangeMetaPartitionLeader", WhichMetaReplica => String;
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct WhichPartition {
    pub id: u64,
    /// The volume that must hold it
    pub name: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct WhichReplica {
    /// The partition
    pub id: u64,
    /// The node's host:port
    pub addr: Address,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct MoveReplica {
    /// The partition
    pub id: u64,
    /// The host:port of the node that has the replica
    pub addr: Address,
    /// The node that takes it
    pub to_addr: Option<Address>,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct CreatePartitions {
    pub name: VolumeName,
    /// How many partitions are split. The default is 1
    #[serde(default, deserialize_with = "optional::<_, _, 1, { MAX_HAND_OVERS as u64 }>")]
    pub count: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct SplitPartition {
    pub id: u64,
    /// The first key of the upper part, or in a hash volume a key with its first hash. The default halves the bytes
    pub key: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct WhichMetaPartition {
    pub id: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct WhichMetaReplica {
    pub id: u64,
    pub addr: Option<Address>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct PartitionInfo {
    #[serde(rename = "PartitionID")]
    pub id: u64,
    pub vol_name: VolumeName,
    #[serde(rename = "VolID")]
    pub vol_id: u64,
    pub replica_num: usize,
    /// 2 if the partition takes writes, 1 if its volume is full, and -1 if it has no leader
    pub status: i8,
    /// Whether the partition is moving
    pub is_recover: bool,
    /// Whether an operator has placed it, so that balancing leaves it alone
    pub is_pinned: bool,
    pub leader_addr: String,
    pub hosts: Vec<String>,
    /// The zones of the hosts, in their order
    pub zones: Vec<Zone>,
    pub node_sets: Vec<u64>,
    pub peers: Vec<Peer>,
    pub replicas: Vec<ReplicaInfo>,
    /// The hosts whose replica does not work, each with the time of its last report
    pub missing_nodes: BTreeMap<String, Option<u64>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Peer {
    pub id: NodeNumber,
    pub addr: Address,
    #[serde(rename = "raftHeartbeat")]
    pub heartbeat_port: String,
    #[serde(rename = "raftReplica")]
    pub replica_port: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ReplicaInfo {
    pub addr: String,
    #[serde(rename = "NodeID")]
    pub node: NodeNumber,
    pub is_leader: bool,
    pub status: i8,
    pub report_time: Option<u64>,
    pub used_size: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Diagnosis {
    pub inactive_data_nodes: Vec<Address>,
    #[serde(rename = "CorruptDataPartitionIDs")]
    pub without_quorum: Vec<u64>,
    #[serde(rename = "LackReplicaDataPartitionIDs")]
    pub under_replicated: Vec<u64>,
    #[serde(rename = "BadReplicaDataPartitionIDs")]
    pub with_stopped_replica: Vec<u64>,
    #[serde(rename = "ExcessReplicaDpIDs")]
    pub over_replicated: Vec<u64>,
    pub bad_data_partition_infos: Vec<u64>,
}

/// What a comparison of a partition's replicas has found. Each replica is named by its node's address.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Comparison {
    #[serde(rename = "PartitionID")]
    pub id: u64,
    /// The index of the log at which the replicas were compared
    pub index: u64,
    /// The replicas that have the state which the most voters share
    pub agreeing: Vec<String>,
    pub differing: Vec<String>,
    /// The replicas that could not be compared, each with the reason
    pub unchecked: BTreeMap<String, String>,
    /// Whether the agreeing replicas are a majority of the voters. Only then are the others rebuilt
    pub has_majority: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Discarded {
    pub discard_dps: Vec<u64>,
}

/// How a volume is divided. In a hash volume, a start or an end is a hash as 16 hex digits.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct VolumeRanges {
    pub layout: Layout,
    /// The size at which a partition is split, or 0
    pub split_bytes: u64,
    pub ranges: Vec<PartitionRange>,
    pub hand_overs: Vec<HandOverInfo>,
    /// The last split or merge that was called off
    pub called_off: Option<CalledOff>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct PartitionRange {
    #[serde(rename = "PartitionID")]
    pub id: u64,
    /// Empty for the first partition
    pub start: String,
    /// The next partition's start
    pub end: Option<String>,
    pub used_size: Option<u64>,
    /// Operations a second
    pub load: Option<u64>,
}

/// A split or a merge that is under way. One partition gives all its keys from a start on to another.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct HandOverInfo {
    pub from: u64,
    pub to: u64,
    pub start: String,
    pub is_merge: bool,
    /// Whether the keys have arrived, and only tidying up is left
    pub is_routed: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct CalledOff {
    pub from: u64,
    pub to: u64,
    pub reason: String,
}
