//! The admin routes that show and steer the metadata group, whose voters are CubeFS's masters.
#![allow(missing_docs, reason = "a field is documented where its name does not say what it holds")]

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::route::routes;
use crate::{Address, NoParameters, NodeNumber};

routes! {
    /// The state of the metadata group on its leader, or on this node if the leader does not answer
    STATUS: Read GetOrPost "/get/raftStatus" as "raftStatus", WhoseStatus => RaftStatus;
    /// Make a node of the cluster a voter of the metadata group, for good
    ADD_VOTER: Change GetOrPost "/raftNode/add" as "addRaftNode", Voter => String;
    /// Take a node's vote in the metadata group away, for good. It keeps its replicas
    REMOVE_VOTER: Change GetOrPost "/raftNode/remove" as "removeRaftNode", Voter => String;
    /// Make the node that is asked the leader of the metadata group
    LEAD: Change GetOrPost "/master/changeleader" as "adminChangeMasterLeader", NoParameters => String;
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct WhoseStatus {
    /// This node's, even if another leads
    pub local: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct Voter {
    pub id: NodeNumber,
    pub addr: Address,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct RaftStatus {
    #[serde(rename = "ID")]
    pub id: u64,
    #[serde(rename = "NodeID")]
    pub node: NodeNumber,
    /// 0 for none
    pub leader: u64,
    pub term: u64,
    pub index: u64,
    pub commit: u64,
    pub applied: u64,
    /// 0 for none
    pub vote: u64,
    pub stopped: bool,
    pub restoring_snapshot: bool,
    /// `StateLeader` or `StateFollower`
    pub state: String,
    /// Each member by its id. Only a leader lists them
    pub replicas: BTreeMap<NodeNumber, MemberProgress>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct MemberProgress {
    #[serde(rename = "Match")]
    pub matched: u64,
    pub commit: u64,
    pub next: u64,
    pub active: bool,
    /// Left out for the leader itself
    #[serde(flatten)]
    pub follower: Option<FollowerProgress>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct FollowerProgress {
    pub inflight: usize,
    pub state: String,
    #[serde(rename = "Snapshoting")]
    pub needs_snapshot: bool,
    pub last_active: Option<String>,
}
