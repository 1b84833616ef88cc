//! The admin routes that create, show, change and delete volumes.
#![allow(missing_docs, reason = "a field is documented where its name does not say what it holds")]

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::limits::{MAX_PARTITIONS, MAX_REPLICAS, MAX_SPLIT_BYTES, MIN_SPLIT_BYTES};
use crate::parameters::{choice, optional, within};
use crate::route::routes;
use crate::{AccessKey, SecretKey, UserId, VolumeName};

const MAX_CAPACITY_GIB: u64 = u32::MAX as u64;

routes! {
    /// Create a volume, and its owner if there is no such user. It answers once every partition has a leader
    CREATE: Change GetOrPost "/admin/createVol" as "adminCreateVol", CreateVolume => String;
    /// One volume
    GET: Read Get "/admin/getVol" as "adminGetVol", WhichVolume => VolumeInfo;
    /// The volumes
    LIST: Read Get "/vol/list" as "adminListVols", Search => Vec<VolumeRow>;
    /// Change a volume. A new replica count is reached afterwards, by moves
    UPDATE: Change GetOrPost "/vol/update" as "adminUpdateVol", UpdateVolume => String;
    /// Raise a volume's capacity
    EXPAND: Change GetOrPost "/vol/expand" as "adminVolExpand", ResizeVolume => String;
    /// Lower a volume's capacity, to no less than 1.01 times what it holds
    SHRINK: Change GetOrPost "/vol/shrink" as "adminVolShrink", ResizeVolume => String;
    /// Delete a volume, for good
    DELETE: Change GetOrPost "/vol/delete" as "adminDeleteVol", OwnedVolume => String;
    /// Where a volume's partitions are, and who leads them. It answers without a quorum too
    PARTITIONS: Read Get "/client/partitions" as "clientDataPartitions", WhichVolume => VolumePartitions;
    /// A volume with its partitions and its owner's keys
    OPEN: Read GetOrPost "/client/vol" as "clientVol", OpenVolume => OpenedVolume;
    /// A volume's capacity, and the bytes of its keys and values
    STATISTICS: Read Get "/client/volStat" as "clientVolStat", WhichVolume => VolumeStatistics;
    /// A volume's meta partitions: none, since there is no file system
    META_PARTITIONS: Read Get "/client/metaPartitions" as "clientMetaPartitions", WhichVolume => Vec<u64>;
}

/// The `authKey` of a volume with this owner. It guards against mistakes, and is no secret.
pub fn auth_key(owner: &UserId) -> String {
    format!("{:x}", md5::compute(owner.as_str()))
}

fn split_bytes<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    let is_valid = |bytes: &u64| *bytes == 0 || (MIN_SPLIT_BYTES..=MAX_SPLIT_BYTES).contains(bytes);
    let rule =
        || format!("it must be 0, or a whole number from {MIN_SPLIT_BYTES} to {MAX_SPLIT_BYTES}");
    u64::deserialize(input)
        .ok()
        .filter(is_valid)
        .map(Some)
        .ok_or_else(|| serde::de::Error::custom(rule()))
}

choice! {
    /// How a volume's keys are shared among its partitions
    Layout {
        Hash = "hash",
        Range = "range",
    }
}

choice! {
    /// Where a volume's replicas keep their keys. Both engines are durable
    Engine {
        Disk = "disk",
        Memory = "memory",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct WhichVolume {
    pub name: VolumeName,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
pub struct Search {
    /// A part of the name
    pub keywords: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct OwnedVolume {
    pub name: VolumeName,
    /// The hex MD5 of the volume's owner
    pub auth_key: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct OpenVolume {
    pub name: VolumeName,
    /// The hex MD5 of the volume's owner. With the header Skip-Owner-Validation it is not needed
    pub auth_key: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct CreateVolume {
    pub name: VolumeName,
    pub owner: UserId,
    /// GiB
    #[serde(deserialize_with = "within::<_, _, 1, MAX_CAPACITY_GIB>")]
    pub capacity: u32,
    /// The partitions that it starts with
    #[serde(default, deserialize_with = "optional::<_, _, 1, { MAX_PARTITIONS as u64 }>")]
    pub dp_count: Option<u32>,
    /// CubeFS's client sends 0 for no choice
    #[serde(default, deserialize_with = "optional::<_, _, 0, { MAX_REPLICAS as u64 }>")]
    pub replica_num: Option<u8>,
    pub description: Option<String>,
    pub layout: Option<Layout>,
    /// Where a range volume is split, with commas between
    pub split_keys: Option<String>,
    pub engine: Option<Engine>,
    /// The size at which a partition is split. With 0, the cluster splits and merges nothing by itself
    #[serde(default, deserialize_with = "split_bytes")]
    pub split_bytes: Option<u64>,
    /// It must name every zone, with commas between
    pub zone_name: Option<String>,
}

impl CreateVolume {
    /// A request that leaves every other choice to the cluster.
    pub fn new(name: VolumeName, owner: UserId, capacity: u32) -> Self {
        let (dp_count, replica_num, description, layout, split_keys, engine, zone_name) =
            Default::default();
        Self {
            name,
            owner,
            capacity,
            dp_count,
            replica_num,
            description,
            layout,
            split_keys,
            engine,
            split_bytes: None,
            zone_name,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct UpdateVolume {
    pub name: VolumeName,
    /// The hex MD5 of the volume's owner
    pub auth_key: String,
    /// A user that exists. The old owner loses its access
    pub owner: Option<UserId>,
    /// It must name every zone, or those that the volume is in
    pub zone_name: Option<String>,
    /// GiB
    #[serde(default, deserialize_with = "optional::<_, _, 1, MAX_CAPACITY_GIB>")]
    pub capacity: Option<u32>,
    pub description: Option<String>,
    /// CubeFS's client sends 0 for no choice
    #[serde(default, deserialize_with = "optional::<_, _, 0, { MAX_REPLICAS as u64 }>")]
    pub replica_num: Option<u8>,
    /// Hand partitions that were placed by hand back to the planner
    pub unpin: Option<bool>,
    /// The size at which a partition is split. With 0, the cluster splits and merges nothing by itself
    #[serde(default, deserialize_with = "split_bytes")]
    pub split_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct ResizeVolume {
    pub name: VolumeName,
    /// The hex MD5 of the volume's owner
    pub auth_key: String,
    /// GiB
    #[serde(deserialize_with = "within::<_, _, 1, MAX_CAPACITY_GIB>")]
    pub capacity: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct VolumeInfo {
    #[serde(rename = "ID")]
    pub id: u64,
    pub name: VolumeName,
    pub owner: UserId,
    pub description: String,
    pub create_time: String,
    /// GiB
    pub capacity: u32,
    pub dp_replica_num: u8,
    pub dp_cnt: u32,
    /// How many partitions take writes
    pub rw_dp_cnt: usize,
    /// The replica count of the partition that has the fewest
    pub fewest_replicas: Option<usize>,
    pub used_size: Option<u64>,
    #[serde(rename = "MaxDataPartitionID")]
    pub max_data_partition_id: u64,
    pub zone_name: String,
    pub cross_zone: bool,
    pub layout: Layout,
    /// The split keys of a range volume. Under --public-reads, only while they are those that an operator gave it
    #[serde(skip_serializing_if = "Option::is_none")]
    pub split_keys: Option<Vec<String>>,
    pub split_bytes: u64,
    pub engine: Engine,
    #[serde(flatten)]
    pub unused: UnusedVolumeFields,
}

/// What CubeFS says of a volume's file system. Each field is zero or false
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct UnusedVolumeFields {
    pub status: u8,
    pub follower_read: bool,
    pub forbidden: bool,
    pub vol_type: u8,
    pub mp_cnt: u32,
    pub mp_replica_num: u8,
    #[serde(rename = "MaxMetaPartitionID")]
    pub max_meta_partition_id: u64,
    pub inode_count: u64,
    pub dentry_count: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct VolumeRow {
    pub name: VolumeName,
    pub owner: UserId,
    pub create_time: u64,
    pub status: u8,
    pub total_size: u64,
    pub used_size: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct VolumeStatistics {
    pub name: VolumeName,
    pub total_size: u64,
    pub used_size: Option<u64>,
    pub used_ratio: Option<String>,
    pub inode_count: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct VolumePartitions {
    pub data_partitions: Vec<PartitionRow>,
    pub vol_read_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct PartitionRow {
    #[serde(rename = "PartitionID")]
    pub id: u64,
    /// 2 if the partition takes writes, 1 if its volume is full, and -1 if it has no leader
    pub status: i8,
    pub replica_num: usize,
    pub hosts: Vec<String>,
    /// Empty if the partition has no leader
    pub leader_addr: String,
    pub epoch: u64,
    /// Whether the partition is moving
    pub is_recover: bool,
    pub is_discard: bool,
    pub partition_type: u8,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct OpenedVolume {
    pub data_partitions: Vec<PartitionRow>,
    pub name: VolumeName,
    pub owner: UserId,
    pub status: u8,
    pub follower_read: bool,
    pub meta_partitions: Vec<u64>,
    #[serde(rename = "OSSSecure")]
    pub owner_keys: Option<OwnerKeys>,
    pub create_time: u64,
    pub vol_type: u8,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct OwnerKeys {
    pub access_key: AccessKey,
    pub secret_key: SecretKey,
}
