//! Creates, changes and deletes volumes.
//!
//! Creation and deletion then wait, so that the caller's next request, to any node, sees the result.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;
use raftstore::NodeId;
use raftstore_api::users::Unconfirmed;
use raftstore_api::{Code, UserId, VolumeName, Zone};
use tokio::sync::{Mutex, MutexGuard};
use tokio::task::block_in_place;

use super::users::check_room_for_user;
use super::{Failure, SETTLING_TIME, Users, refuse, unfinished, view_after_change};
use crate::base::deadline::Deadline;
use crate::node::peers::Peers;
use crate::node::{Locator, Metadata, Node, ReconcileStatus, deadline_for};
use crate::state::metadata::{
    Change, Creation, GrowthChange, InitialPlacement, MAX_REPLICAS_PER_NODE, NodeList, Placed,
    Profile, Refusal, SplitBytes, Stage, View, Volume, VolumeLimits, VolumeSettings, majority,
    number_of, numbers,
};
use crate::state::planner::{self, ClusterSize, Health, NodeInfo};

/// The replica count of a volume whose creator gives none. It is recorded even in a smaller cluster, so
/// that the volume grows to it as nodes join.
const DEFAULT_REPLICAS: u8 = 3;
const MAX_VOLUMES: usize = 10_000;

/// A request to create a volume.
pub(crate) struct NewVolume {
    pub(crate) settings: VolumeSettings,
    pub(crate) description: String,
    pub(crate) capacity_gib: u32,
    pub(crate) partitions: u32,
    pub(crate) replicas: Option<u8>,
    pub(crate) split_bytes: SplitBytes,
}

/// A request to change a volume. A field that is `None` leaves its setting as it is.
#[derive(Default)]
pub(crate) struct VolumeUpdate {
    pub(crate) description: Option<String>,
    /// The direction in which the capacity may change, and the capacity in GiB.
    pub(crate) capacity: Option<(CapacityChange, u32)>,
    pub(crate) replicas: Option<u8>,
    /// Whether to hand the partitions that an operator has placed back to the planner.
    pub(crate) unpin: bool,
    pub(crate) split_bytes: Option<SplitBytes>,
}

/// The direction in which a request may change a volume's capacity.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CapacityChange {
    Any,
    Expand,
    Shrink,
}

/// Finds a volume, and checks CubeFS's `authKey` for it, which is the MD5 of the owner's id. The key
/// guards against operator errors, not against attacks.
pub(crate) fn authorize<'a>(
    view: &'a View,
    name: &VolumeName,
    auth_key: &str,
) -> Result<&'a Volume, Failure> {
    let volume = view.volumes.get(name).ok_or(Refusal::NoVolume)?;
    if !auth_key.eq_ignore_ascii_case(&raftstore_api::volumes::auth_key(&volume.settings.owner)) {
        return refuse(Code::WrongAuthKey, "authKey is not the MD5 of the volume's owner");
    }
    Ok(volume)
}

/// How many members are not being drained.
fn staying_nodes(view: &View) -> usize {
    view.members().filter(|node| node.stage == Stage::Member).count()
}

fn check_replicas(view: &View, replicas: u8) -> Result<(), Failure> {
    match staying_nodes(view) {
        nodes if nodes < replicas.into() => refuse(
            Code::TooFewNodes,
            format!("{replicas} replicas need as many nodes, and the cluster has {nodes}"),
        ),
        _ => Ok(()),
    }
}

/// Refuses an initial placement that would take a node past [`MAX_REPLICAS_PER_NODE`].
pub(super) fn check_room(view: &View, initial: &InitialPlacement) -> Result<(), Failure> {
    let created = initial.slots().flat_map(|slot| initial.founders(slot));
    let counts: HashMap<&NodeId, _> =
        view.partitions().flat_map(Placed::nodes).chain(created).counts();
    let fullest = initial
        .pattern
        .iter()
        .flat_map(|nodes| nodes.iter())
        .map(|node| (counts[node], *node))
        .max();
    match fullest.filter(|&(replicas, _)| replicas > MAX_REPLICAS_PER_NODE as usize) {
        Some((replicas, node)) => refuse(
            Code::Other,
            format!(
                "node {} would hold {replicas} replicas, and the limit is {MAX_REPLICAS_PER_NODE}",
                number_of(node)
            ),
        ),
        None => Ok(()),
    }
}

/// Creates, changes and deletes volumes.
#[derive(Clone)]
pub(crate) struct Volumes {
    metadata: Metadata,
    peers: Peers,
    locator: Locator,
    reconciled: ReconcileStatus,
    users: Users,
    creating: Arc<Mutex<()>>,
}

impl Volumes {
    pub(crate) fn new(node: &Node) -> Self {
        Self {
            metadata: node.metadata.clone(),
            peers: node.peers.clone(),
            locator: node.locator.clone(),
            reconciled: node.reconciled.clone(),
            users: Users::new(node),
            creating: Arc::default(),
        }
    }

    /// Serialises volume creation on this node. Concurrent creations would claim the same partition
    /// ids, and all but one would have to retry.
    pub(crate) async fn lock_creation(&self) -> MutexGuard<'_, ()> {
        self.creating.lock().await
    }

    /// Checks CubeFS's `zoneName` parameter, which is a list of zones.
    ///
    /// A volume cannot be confined to some zones, so the list must name all of the cluster's. The zones
    /// that the volume is in are accepted too, since `cfs-cli` sends those back with each update.
    pub(crate) async fn check_zones(
        &self,
        name: &VolumeName,
        given: Option<&str>,
    ) -> Result<(), Failure> {
        let Some(given) = given else { return Ok(()) };
        let given = given.split(',').sorted().dedup().collect_vec();
        let view = self.metadata.current_view(Deadline::standard()).await?;
        let all = view.members().map(|member| &member.zone).sorted().dedup().collect_vec();
        let is_given =
            |zones: &[&Zone]| zones.iter().map(|zone| zone.as_str()).eq(given.iter().copied());
        if is_given(&all) || view.volumes.get(name).is_some_and(|it| is_given(&view.zones_of(it))) {
            return Ok(());
        }
        let all = all.iter().join(",");
        refuse(
            Code::BadParameter,
            format!(
                "parameter zoneName: a volume is spread over all zones, so it must be empty or {all}"
            ),
        )
    }

    /// Creates a volume, and waits until each of its partitions has a leader.
    pub(crate) async fn create(&self, new: NewVolume) -> Result<(), Failure> {
        let turn = self.lock_creation().await;
        let create = |view: &View| {
            let creation = block_in_place(|| self.creation(view, &new))?;
            new.replicas.map_or(Ok(()), |replicas| check_replicas(view, replicas))?;
            Ok::<_, Failure>((Some(Change::CreateVolume(creation, new.split_bytes)), ()))
        };
        self.metadata.decide(Deadline::standard(), create).await?;
        drop(turn);
        self.await_leaders(&new.settings.name).await
    }

    /// Waits until this node has opened its replicas of a volume that was just created, and until each
    /// partition has a leader. It fails if some partition has none in time.
    pub(crate) async fn await_leaders(&self, name: &VolumeName) -> Result<(), Failure> {
        let view = view_after_change(&self.metadata).await?;
        let volume = view.volumes.get(name).ok_or(Refusal::NoVolume)?;
        let reconciled = self.reconciled.wait_for(|pass| pass.revision >= view.revision());
        deadline_for(volume, SETTLING_TIME).limit(reconciled).await;
        let found = self.locator.survey(&view, volume, SETTLING_TIME).await;
        let leaderless = found.iter().filter(|found| found.is_none()).count();
        if leaderless == 0 {
            return Ok(());
        }
        let live = self.peers.live(&view);
        let silent = view.members().map(|node| node.id).filter(|&node| !live.has(node));
        unfinished(format!(
            "the volume was created, but {leaderless} of its {} partitions have no leader yet; silent nodes: [{}]",
            volume.partitions(),
            numbers(&silent.collect_vec())
        ))
    }

    /// Checks a request against `view`, and plans the volume's initial placement. A replica count that
    /// the cluster lacks the nodes for is still recorded, and is reached as nodes join.
    pub(crate) fn creation(&self, view: &View, new: &NewVolume) -> Result<Creation, Failure> {
        let NewVolume { settings, partitions, .. } = new;
        if view.volumes.contains_key(&settings.name) {
            return Err(Refusal::DuplicateVolume.into());
        }
        if view.is_frozen() {
            return refuse(
                Code::Other,
                "the cluster is frozen: thaw it with /cluster/freeze?enable=false",
            );
        }
        if view.volumes.len() + view.retired.len() >= MAX_VOLUMES {
            return refuse(
                Code::Other,
                format!("the cluster has {MAX_VOLUMES} volumes, which is the limit"),
            );
        }
        check_room_for_user(view, &settings.owner)?;
        let replicas = new.replicas.unwrap_or(DEFAULT_REPLICAS);
        let pattern = self.founders(view, *partitions, replicas)?;
        let initial =
            InitialPlacement { first: view.next_partition(), partitions: *partitions, pattern };
        check_room(view, &initial)?;
        let (description, capacity_gib) = (new.description.clone(), new.capacity_gib);
        Ok(Creation {
            nodes_revision: view.nodes_revision(),
            settings: settings.clone(),
            limits: VolumeLimits { description, capacity_gib, replicas, is_full: false },
            initial,
            owner: Profile::with_random_keys(settings.owner.clone()),
        })
    }

    /// Chooses the founders of a volume's partitions, as a pattern that repeats over them.
    ///
    /// A partition starts only once its founders have all met. So nodes that are down are left out
    /// whenever some member may not have met all the others. If too few nodes are left, or the cluster
    /// is too small anyway, the partitions start with fewer replicas than `wanted` and grow later.
    pub(super) fn founders(
        &self,
        view: &View,
        partitions: u32,
        wanted: u8,
    ) -> Result<Vec<NodeList>, Failure> {
        let mut node_infos = self.peers.live(view).node_infos(view);
        if view.members().any(|node| node.is_new) {
            node_infos.retain(|info| info.health == Health::Up);
        }
        let initial_placement = |node_infos: &[NodeInfo], replicas| {
            planner::initial_placement(
                node_infos,
                view.partitions().map(Placed::planner_state),
                partitions,
                replicas,
            )
        };
        // A lone replica that waits for more nodes goes to a voter of the metadata group. A cluster of
        // two then depends on one node only, as it did before the second joined.
        let voters = planner::voters(&view.node_infos(), &self.metadata.voters());
        let voting =
            node_infos.iter().filter(|info| voters.contains(&info.id)).cloned().collect_vec();
        let pattern = |replicas| match replicas {
            1 if wanted > 1 => {
                initial_placement(&voting, 1).or_else(|| initial_placement(&node_infos, 1))
            }
            _ => initial_placement(&node_infos, replicas),
        };
        let most = view.size().replicas(wanted);
        let fewest = majority(ClusterSize(staying_nodes(view)).replicas(wanted).into()) as u8;
        match (fewest..=most).rev().find_map(pattern) {
            Some(pattern) => Ok(pattern.into_iter().map(NodeList).collect()),
            None => refuse(
                Code::NoWritableNode,
                format!("{most} replicas need {fewest} nodes that are up and have room"),
            ),
        }
    }

    /// Changes a volume's description, capacity, size of splits or replica count. Another replica count unpins the
    /// volume's partitions, and is reached afterwards by moves.
    pub(crate) async fn update(
        &self,
        name: &VolumeName,
        auth_key: &str,
        update: VolumeUpdate,
    ) -> Result<(), Failure> {
        let summary = self.metadata.summary(Deadline::standard()).await?;
        let decide = |view: &View| {
            let volume = authorize(view, name, auth_key)?;
            let mut limits = volume.limits.clone();
            if let Some((change, capacity_gib)) = update.capacity {
                resize(&mut limits, change, capacity_gib, summary.used_bytes(volume))?;
            }
            if let Some(replicas) = update.replicas.filter(|&replicas| replicas != limits.replicas)
            {
                check_replicas(view, replicas)?;
                limits.replicas = replicas;
            }
            limits.description = update.description.clone().unwrap_or(limits.description);
            let unpin = update.unpin || limits.replicas != volume.limits.replicas;
            let (nodes_revision, name, revision) =
                (view.nodes_revision(), name.clone(), volume.revision);
            Ok((
                Some(Change::UpdateVolume { nodes_revision, name, revision, limits, unpin }),
                volume.id,
            ))
        };
        let id = self.metadata.decide::<_, Failure>(Deadline::standard(), decide).await?;
        let Some(split_bytes) = update.split_bytes else { return Ok(()) };
        super::commit(&self.metadata, Change::Grow(id, GrowthChange::SetSplitBytes(split_bytes)))
            .await
            .map_err(|failure| {
                let message = format!(
                    "the volume was updated, but perhaps not its splitBytes: {}",
                    failure.message
                );
                Failure::new(Code::OutcomeUnknown, message)
            })
    }

    /// Updates a volume, and then gives it another owner.
    ///
    /// The owner changes last, since `auth_key` is the old owner's. That the next owner exists is
    /// checked first, so only a concurrent change or a failure of the metadata group leaves the request
    /// half done.
    pub(crate) async fn update_with_owner(
        &self,
        name: &VolumeName,
        auth_key: &str,
        update: VolumeUpdate,
        owner: &UserId,
    ) -> Result<Unconfirmed, Failure> {
        let view = self.metadata.current_view(Deadline::standard()).await?;
        view.volumes.get(name).ok_or(Refusal::NoVolume)?;
        view.users.get(owner).ok_or(Refusal::NoUser)?;
        self.update(name, auth_key, update).await?;
        let changed =
            self.users.set_owner(name, owner, |view, _| authorize(view, name, auth_key).map(drop));
        changed.await.map_err(|failure| {
            let message =
                format!("the volume was updated, but perhaps not its owner: {}", failure.message);
            Failure::new(Code::OutcomeUnknown, message)
        })
    }

    /// Deletes a volume, and waits until so many nodes have stopped its replicas that none of its
    /// partitions can have a quorum again.
    pub(crate) async fn delete(&self, name: &VolumeName, auth_key: &str) -> Result<(), Failure> {
        let delete = |view: &View| {
            authorize(view, name, auth_key)
                .map(|volume| (Some(Change::DeleteVolume(volume.id)), volume.clone()))
        };
        let volume = self.metadata.decide(Deadline::standard(), delete).await?;
        let revision = view_after_change(&self.metadata).await?.revision();
        let settled = async {
            self.reconciled.wait_for(|pass| pass.revision >= revision).await;
            self.metadata.wait_for(|view| !view.retired.contains_key(&volume.id)).await
        };
        deadline_for(&volume, SETTLING_TIME).limit(settled).await;
        match self.metadata.view().retired.get(&volume.id) {
            None => Ok(()),
            Some(retired) => unfinished(format!(
                "the volume was deleted, but nodes {} have not heard: they may still serve it, and its name stays taken until they have",
                numbers(&retired.holders)
            )),
        }
    }
}

/// Sets a volume's capacity, and works out again whether the volume is full. The capacity can be
/// lowered only if `used_bytes` is known, and only to 1% above it. After an error, discard `limits`.
fn resize(
    limits: &mut VolumeLimits,
    change: CapacityChange,
    capacity_gib: u32,
    used_bytes: Option<u64>,
) -> Result<(), Failure> {
    let before = std::mem::replace(&mut limits.capacity_gib, capacity_gib);
    let problem = if change == CapacityChange::Expand && capacity_gib <= before {
        format!("it must be more than the present {before} GiB")
    } else if change == CapacityChange::Shrink && capacity_gib >= before {
        format!("it must be less than the present {before} GiB")
    } else if capacity_gib < before && used_bytes.is_none() {
        "it cannot be lowered while the volume's size is not known".to_owned()
    } else if let Some(used) = used_bytes
        .filter(|used| capacity_gib < before && limits.capacity_bytes() < used + used / 100)
    {
        format!("it must be at least 1.01 times the {used} bytes in use")
    } else {
        limits.is_full = used_bytes.is_some_and(|used| used >= limits.capacity_bytes());
        return Ok(());
    };
    refuse(Code::BadParameter, format!("parameter capacity: {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_shrinks_only_to_a_hundredth_above_its_use_and_has_room_once_expanded() {
        let full = VolumeLimits {
            description: String::new(),
            capacity_gib: 200,
            replicas: 3,
            is_full: true,
        };
        let resized = |change, capacity_gib, used_gib: u64| {
            let mut limits = full.clone();
            resize(&mut limits, change, capacity_gib, Some(used_gib << 30))
                .ok()
                .map(|()| limits.is_full)
        };
        assert_eq!(resized(CapacityChange::Shrink, 101, 100), Some(false));
        assert_eq!(resized(CapacityChange::Shrink, 100, 100), None);
        assert_eq!(resized(CapacityChange::Any, 100, 100), None);
        assert_eq!(resized(CapacityChange::Expand, 201, 200), Some(false));
        assert_eq!(resized(CapacityChange::Expand, 201, 201), Some(true));
    }
}
