//! The admin routes that show, add, replace and remove nodes.
#![allow(missing_docs, reason = "a field is documented where its name does not say what it holds")]

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::route::routes;
use crate::{Address, NoParameters, NodeNumber, Zone};

routes! {
    /// Every node. It answers without a quorum too
    LIST: Read Get "/admin/cluster/getAllDataNodes" as "adminGetClusterDataNodes", NoParameters => Vec<NodeRow>;
    /// One node, with its disk and the partitions that are placed on it
    GET: Read Get "/dataNode/get" as "getDataNode", WhichNode => NodeInfo;
    /// CubeFS's settings for nodes. Only the cap on replicas applies here, and 0 is its word for unset
    SETTINGS: Read GetOrPost "/admin/getNodeInfo" as "adminGetNodeInfo", NoParameters => BTreeMap<String, String>;
    /// Whether every partition and the metadata group have a caught-up quorum without a node
    SAFE_TO_STOP: Read Get "/dataNode/safeToStop" as "safeToStopDataNode", WhichNode => SafeToStop;
    /// The id of the node at an address. A new one is expected to join with that id
    ADD: Change GetOrPost "/dataNode/add" as "addDataNode", AddNode => NodeNumber;
    /// Give a node's disk up, so that an empty folder may join with its id
    REPLACE: Change GetOrPost "/dataNode/replace" as "replaceDataNode", ReplaceNode => String;
    /// Start to move everything off a node, which is then removed
    REMOVE: Change GetOrPost "/dataNode/decommission" as "decommissionDataNode", WhichNode => String;
    /// Keep a node that is being drained
    KEEP: Change GetOrPost "/dataNode/cancelDecommission" as "cancelDecommissionDataNode", WhichNode => String;
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct WhichNode {
    /// The node's host:port
    pub addr: Option<Address>,
    /// The node's id, in place of addr
    pub id: Option<NodeNumber>,
}

impl From<NodeNumber> for WhichNode {
    fn from(id: NodeNumber) -> Self {
        Self { addr: None, id: Some(id) }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct AddNode {
    pub addr: Address,
    pub zone_name: Option<Zone>,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct ReplaceNode {
    /// The node's host:port
    pub addr: Option<Address>,
    /// The node's id, in place of addr
    pub id: Option<NodeNumber>,
    /// Even if a partition has no quorum without it
    pub force: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NodeRow {
    #[serde(rename = "ID")]
    pub id: NodeNumber,
    pub addr: Address,
    #[serde(rename = "Status")]
    pub is_active: bool,
    pub is_writable: bool,
    pub domain_addr: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NodeInfo {
    #[serde(rename = "ID")]
    pub id: NodeNumber,
    pub addr: Address,
    pub zone: Zone,
    /// The size of the node's disk, in bytes
    pub total_weight: Option<u64>,
    pub used_weight: Option<u64>,
    pub available_space: Option<u64>,
    pub usage_ratio: Option<f64>,
    pub report_time: Option<String>,
    pub is_active: bool,
    pub is_write_able: bool,
    /// Whether the node is being drained
    pub to_be_offline: bool,
    pub can_alloc_partition: bool,
    #[serde(rename = "maxDpCntLimit")]
    pub max_replicas: u32,
    pub data_partition_count: usize,
    pub persistence_data_partitions: Vec<u64>,
    #[serde(rename = "NodeSetID")]
    pub node_set: u64,
    pub raft_heartbeat_port: String,
    pub raft_replica_port: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct SafeToStop {
    #[serde(rename = "ID")]
    pub id: NodeNumber,
    pub safe: bool,
    pub reasons: Vec<String>,
}
