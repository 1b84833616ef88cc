//! The admin routes for the cluster as a whole.
#![allow(missing_docs, reason = "a field is documented where its name does not say what it holds")]

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use utoipa::{IntoParams, ToSchema};

use crate::nodes::NodeRow;
use crate::parameters::choice;
use crate::route::routes;
use crate::volumes::VolumeStatistics;
use crate::{Address, NoParameters, NodeNumber, Zone};

routes! {
    /// What is wrong with the cluster, how many more failures it can bear, and each node's load
    STATUS: Read Get "/admin/clusterStatus" as "adminClusterStatus", NoParameters => ClusterStatus;
    /// The cluster, its nodes and its volumes. It answers without a quorum too
    GET: Read Get "/admin/getCluster" as "adminGetCluster", NoParameters => ClusterInfo;
    /// The cluster's name, and the caller's IP address
    CALLER: Read Get "/admin/getIp" as "adminGetIp", NoParameters => CallerInfo;
    /// The disks of the cluster, and of each zone
    STATISTICS: Read Get "/cluster/stat" as "adminClusterStat", NoParameters => ClusterStatistics;
    /// The zones, and whether each has an active node. It answers without a quorum too
    ZONES: Read Get "/zone/list" as "getAllZones", NoParameters => Vec<ZoneInfo>;
    /// The zones and their nodes. It answers without a quorum too
    TOPOLOGY: Read Get "/topo/get" as "getTopologyView", NoParameters => Topology;
    /// Stop or resume the creation of volumes, and balancing. Repair and draining go on
    FREEZE: Change GetOrPost "/cluster/freeze" as "adminClusterFreeze", Freeze => String;
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct Freeze {
    pub enable: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ClusterStatus {
    pub name: String,
    pub healthy: bool,
    pub problems: Vec<String>,
    /// How many more nodes may fail, whichever they are, and leave every quorum
    pub failures_tolerated: usize,
    pub survives_zone_loss: bool,
    #[serde(default)]
    pub warnings: Vec<String>,
    /// The leader of the metadata group, or 0 for none
    pub leader: u64,
    pub frozen: bool,
    pub volumes: usize,
    pub partitions: usize,
    pub moving: usize,
    pub under_replicated: usize,
    pub without_quorum: usize,
    pub nodes: Vec<NodeStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NodeStatus {
    #[serde(rename = "ID")]
    pub id: NodeNumber,
    pub addr: Address,
    pub zone: Zone,
    pub state: NodeState,
    /// Whether the node votes in the metadata group
    pub voter: bool,
    /// How many replicas are placed on the node
    pub replicas: usize,
    pub moving: usize,
    /// How many replicas run on the node, by its last report
    pub running: Option<u32>,
    pub leaders: Option<u32>,
    pub total_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
}

choice! {
    NodeState {
        Up = "up",
        Down = "down",
        Lost = "lost",
        Draining = "draining",
        Expected = "expected",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ClusterInfo {
    pub name: String,
    pub create_time: String,
    pub leader_addr: String,
    /// Whether the cluster is frozen
    pub disable_auto_alloc: bool,
    pub applied: u64,
    #[serde(rename = "MaxDataPartitionID")]
    pub max_data_partition_id: u64,
    #[serde(rename = "MaxMetaPartitionID")]
    pub max_meta_partition_id: u64,
    #[serde(rename = "MaxMetaNodeID")]
    pub max_meta_node_id: u64,
    pub data_node_stat_info: DisksIfKnown,
    pub meta_node_stat_info: DiskStatistics,
    pub vol_stat_info: Vec<VolumeStatistics>,
    #[serde(rename = "BadPartitionIDs")]
    pub leaving_replicas: Vec<LeavingReplicas>,
    /// The voters of the metadata group
    pub master_nodes: Vec<NodeRow>,
    pub data_nodes: Vec<NodeRow>,
    pub meta_nodes: Vec<NodeRow>,
}

/// CubeFS's client needs an object here, so it is empty while the disks are not known
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DisksIfKnown {
    #[serde(flatten)]
    pub known: Option<DiskStatistics>,
}

/// The disks of some nodes, in whole GiB
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DiskStatistics {
    #[serde(rename = "TotalGB")]
    pub total_gib: u64,
    #[serde(rename = "UsedGB")]
    pub used_gib: u64,
    #[serde(rename = "AvailGB")]
    pub free_gib: u64,
    #[serde(rename = "UsedRatio")]
    pub used_ratio: String,
}

/// The partitions that are moving off one node
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LeavingReplicas {
    #[serde(rename = "Path")]
    pub address: String,
    #[serde(rename = "PartitionIDs")]
    pub partitions: Vec<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct CallerInfo {
    pub cluster: String,
    #[schema(value_type = String)]
    pub ip: IpAddr,
    pub ebs_addr: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ClusterStatistics {
    pub data_node_stat_info: DiskStatistics,
    pub meta_node_stat_info: DiskStatistics,
    pub zone_stat_info: BTreeMap<Zone, ZoneStatistics>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ZoneStatistics {
    pub data_node_stat: ZoneDisks,
    pub meta_node_stat: ZoneDisks,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ZoneDisks {
    #[serde(rename = "TotalGB")]
    pub total_gib: f64,
    #[serde(rename = "UsedGB")]
    pub used_gib: f64,
    #[serde(rename = "AvailGB")]
    pub free_gib: f64,
    pub used_ratio: f64,
    pub total_nodes: usize,
    pub writable_nodes: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ZoneInfo {
    pub name: Zone,
    /// `available` or `unavailable`
    pub status: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Topology {
    pub zones: Vec<ZoneTopology>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ZoneTopology {
    #[serde(flatten)]
    pub zone: ZoneInfo,
    /// CubeFS groups a zone's nodes into sets. Here each zone has one
    pub node_set: BTreeMap<u64, NodeSet>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NodeSet {
    pub data_node_len: usize,
    pub meta_node_len: usize,
    pub data_nodes: Vec<NodeRow>,
    pub meta_nodes: Vec<NodeRow>,
}
