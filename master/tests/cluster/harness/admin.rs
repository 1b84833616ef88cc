//! Typed calls of the admin routes, with which tests set a cluster up and observe it.

use raftstore_api::cluster::{self, ClusterStatus, Freeze};
use raftstore_api::nodes::{self, ReplaceNode};
use raftstore_api::partitions::{self, PartitionInfo, WhichPartition};
use raftstore_api::rate_limits::{self, SetRateLimit};
use raftstore_api::users::{self, NewUser, UserInfo, WhichUser};
use raftstore_api::volumes::{
    self, CreateVolume, OwnedVolume, PartitionRow, UpdateVolume, VolumeInfo, WhichVolume,
};
use raftstore_api::{NoParameters, NodeNumber, raft};

use super::{Client, wait_until};

/// The MD5 of `me`, who owns the tests' volumes.
pub(crate) const OWNER_KEY: &str = "ab86a1e1ef70dff97959067b723c5c24";

pub(crate) fn node_number(id: u16) -> NodeNumber {
    u64::from(id).try_into().unwrap()
}

pub(crate) fn which_volume(name: &str) -> WhichVolume {
    WhichVolume { name: name.parse().unwrap() }
}

/// A request for a volume of 1 GiB, which leaves every other choice to the cluster.
pub(crate) fn new_volume(name: &str, owner: &str) -> CreateVolume {
    CreateVolume::new(name.parse().unwrap(), owner.parse().unwrap(), 1)
}

/// An update of one of the tests' volumes that changes nothing.
pub(crate) fn volume_update(name: &str) -> UpdateVolume {
    UpdateVolume {
        name: name.parse().unwrap(),
        auth_key: OWNER_KEY.into(),
        owner: None,
        zone_name: None,
        capacity: None,
        description: None,
        replica_num: None,
        unpin: None,
        split_bytes: None,
    }
}

/// A request for an ordinary user with random keys.
pub(crate) fn new_user(id: &str) -> NewUser {
    NewUser { id: id.into(), kind: users::NORMAL.into(), ..NewUser::default() }
}

/// A user's keys, in the form that a request carries them.
pub(crate) fn credential(user: &UserInfo) -> String {
    format!("{}:{}", user.access_key, user.secret_key)
}

impl Client {
    #[track_caller]
    pub(crate) fn status(&self) -> ClusterStatus {
        self.call(cluster::STATUS, NoParameters {})
    }

    #[track_caller]
    pub(crate) fn freeze_cluster(&self, enable: bool) {
        self.call(cluster::FREEZE, Freeze { enable });
    }

    /// Asks this node to lead the metadata group, until it does.
    #[track_caller]
    pub(crate) fn take_the_metadata_lead(&self) {
        wait_until("the node to lead", || self.try_call(raft::LEAD, NoParameters {}).is_ok());
    }

    #[track_caller]
    pub(crate) fn remove_node(&self, id: u16) {
        self.call(nodes::REMOVE, node_number(id).into());
    }

    #[track_caller]
    pub(crate) fn replace_node(&self, id: u16) {
        self.call(
            nodes::REPLACE,
            ReplaceNode { addr: None, id: Some(node_number(id)), force: None },
        );
    }

    #[track_caller]
    pub(crate) fn create_volume(&self, name: &str, partitions: u32) {
        let volume = CreateVolume { dp_count: Some(partitions), ..new_volume(name, "me") };
        self.call(volumes::CREATE, volume);
    }

    #[track_caller]
    pub(crate) fn create_volume_with_replicas(&self, name: &str, partitions: u32, replicas: u8) {
        let (dp_count, replica_num) = (Some(partitions), Some(replicas));
        self.call(
            volumes::CREATE,
            CreateVolume { dp_count, replica_num, ..new_volume(name, "me") },
        );
    }

    #[track_caller]
    pub(crate) fn describe_volume(&self, name: &str, description: &str) {
        let description = Some(description.into());
        self.call(volumes::UPDATE, UpdateVolume { description, ..volume_update(name) });
    }

    #[track_caller]
    pub(crate) fn delete_volume(&self, name: &str) {
        let volume = OwnedVolume { name: name.parse().unwrap(), auth_key: OWNER_KEY.into() };
        self.call(volumes::DELETE, volume);
    }

    #[track_caller]
    pub(crate) fn volume(&self, name: &str) -> VolumeInfo {
        self.call(volumes::GET, which_volume(name))
    }

    /// The bytes of a volume's keys and values, if the cluster knows them.
    #[track_caller]
    pub(crate) fn used_bytes(&self, volume: &str) -> Option<u64> {
        self.call(volumes::STATISTICS, which_volume(volume)).used_size
    }

    #[track_caller]
    pub(crate) fn partitions(&self, volume: &str) -> Vec<PartitionRow> {
        self.call(volumes::PARTITIONS, which_volume(volume)).data_partitions
    }

    #[track_caller]
    pub(crate) fn partition(&self, id: u64) -> PartitionInfo {
        self.call(partitions::GET, WhichPartition { id, name: None })
    }

    #[track_caller]
    pub(crate) fn user(&self, id: &str) -> UserInfo {
        self.call(users::GET, WhichUser { user: id.parse().unwrap() })
    }

    #[track_caller]
    pub(crate) fn delete_user(&self, id: &str) {
        self.call(users::DELETE, WhichUser { user: id.parse().unwrap() });
    }

    /// Limits a route to `limit` requests a second, each of which may wait `timeout` seconds.
    #[track_caller]
    pub(crate) fn limit_rate(&self, route: &str, limit: u32, timeout: u64) {
        self.call(
            rate_limits::SET,
            SetRateLimit { name: route.into(), limit: Some(limit), timeout },
        );
    }
}
