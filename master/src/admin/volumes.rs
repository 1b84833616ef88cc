//! Creates, changes and deletes volumes.
//!
//! Creation and deletion then wait, so that the caller's next request, to any node, sees the result.

use std::collections::HashMap;

use itertools::Itertools;
use raftstore::NodeId;
use tokio::task::block_in_place;

use super::users::check_room_for_user;
use super::{Code, Failure, SETTLING_TIME, deadline};
use crate::metadata::{
    Birth, Change, Creation, MAX_REPLICAS_PER_NODE, NodeList, NodeNumber, Placed, Profile, Refusal,
    Stage, Terms, View, Volume, VolumeName, VolumeSettings, majority, numbers,
};
use crate::node::Node;
use crate::planner::{self, ClusterSize, Health, Site};
use crate::survey::deadline_for;

pub(crate) const MAX_REPLICAS: u8 = 7;
pub(crate) const MAX_PARTITIONS: u32 = 100_000;
/// It is recorded even in a smaller cluster, so that the volume grows to it as nodes come.
const DEFAULT_REPLICAS: u8 = 3;
const MAX_VOLUMES: usize = 10_000;

pub(crate) struct NewVolume {
    pub(crate) settings: VolumeSettings,
    pub(crate) description: String,
    pub(crate) capacity_gib: u32,
    pub(crate) partitions: u32,
    pub(crate) replicas: Option<u8>,
}

/// What is `None` stays as it is.
#[derive(Default)]
pub(crate) struct VolumeUpdate {
    pub(crate) description: Option<String>,
    pub(crate) capacity: Option<(CapacityChange, u32)>,
    pub(crate) replicas: Option<u8>,
    pub(crate) unpin: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CapacityChange {
    Any,
    Expand,
    Shrink,
}

/// Finds a volume for a caller who shows CubeFS's key to it. That guards against slips, not attacks.
pub(crate) fn authorize<'a>(
    view: &'a View,
    name: &VolumeName,
    auth_key: &str,
) -> Result<&'a Volume, Failure> {
    let volume = view.volumes.get(name).ok_or(Refusal::NoVolume)?;
    let expected = md5::compute(volume.settings.owner.as_str());
    if !auth_key.eq_ignore_ascii_case(&format!("{expected:x}")) {
        return Code::WrongAuthKey.refuse("authKey is not the MD5 of the volume's owner");
    }
    Ok(volume)
}

fn staying_nodes(view: &View) -> usize {
    view.members().filter(|node| node.stage == Stage::Member).count()
}

fn check_replicas(view: &View, replicas: u8) -> Result<(), Failure> {
    match staying_nodes(view) {
        nodes if nodes < replicas.into() => Code::TooFewNodes
            .refuse(format!("{replicas} replicas need as many nodes, and the cluster has {nodes}")),
        _ => Ok(()),
    }
}

fn check_room(view: &View, birth: &Birth) -> Result<(), Failure> {
    let born = birth.slots().flat_map(|slot| birth.founders(slot));
    let counts: HashMap<&NodeId, _> =
        view.partitions().flat_map(Placed::nodes).chain(born).counts();
    let fullest =
        birth.pattern.iter().flat_map(|nodes| nodes.iter()).map(|node| (counts[node], *node)).max();
    match fullest.filter(|&(replicas, _)| replicas > MAX_REPLICAS_PER_NODE as usize) {
        Some((replicas, node)) => Code::Other.refuse(format!(
            "node {} would hold {replicas} replicas, and the limit is {MAX_REPLICAS_PER_NODE}",
            NodeNumber::of(node)
        )),
        None => Ok(()),
    }
}

impl Node {
    /// Resolves once every partition has a leader.
    pub(crate) async fn create_volume(&self, new: NewVolume) -> Result<(), Failure> {
        let turn = self.creating.lock().await;
        let create = |view: &View| {
            let creation = block_in_place(|| self.creation(view, &new))?;
            new.replicas.map_or(Ok(()), |replicas| check_replicas(view, replicas))?;
            Ok::<_, Failure>((Some(Change::CreateVolume(creation)), ()))
        };
        self.metadata.decide(deadline(), create).await?;
        drop(turn);
        self.await_leaders(&new.settings.name).await
    }

    /// For a volume that has just been created.
    pub(crate) async fn await_leaders(&self, name: &VolumeName) -> Result<(), Failure> {
        let view = self.view_after_change().await?;
        let volume = view.volumes.get(name).ok_or(Refusal::NoVolume)?;
        let reconciled = self.readiness.wait_for(|pass| pass.revision >= view.revision());
        deadline_for(volume, SETTLING_TIME).limit(reconciled).await;
        let found = self.survey(&view, volume, SETTLING_TIME).await;
        let leaderless = found.iter().filter(|found| found.is_none()).count();
        if leaderless == 0 {
            return Ok(());
        }
        let live = self.live(&view);
        let silent = view.members().map(|node| node.id).filter(|&node| !live.has(node));
        Code::Other.refuse(format!(
            "the volume was created, but {leaderless} of its {} partitions have no leader yet; silent nodes: [{}]",
            volume.partitions(),
            numbers(&silent.collect_vec())
        ))
    }

    /// A replica count that the cluster lacks the nodes for is recorded, and reached as they come.
    pub(crate) fn creation(&self, view: &View, new: &NewVolume) -> Result<Creation, Failure> {
        let NewVolume { settings, partitions, .. } = new;
        if view.volumes.contains_key(&settings.name) {
            return Err(Refusal::DuplicateVolume.into());
        }
        if view.is_frozen() {
            return Code::Other
                .refuse("the cluster is frozen: thaw it with /cluster/freeze?enable=false");
        }
        if view.volumes.len() + view.retired.len() >= MAX_VOLUMES {
            return Code::Other
                .refuse(format!("the cluster has {MAX_VOLUMES} volumes, which is the limit"));
        }
        check_room_for_user(view, &settings.owner)?;
        let replicas = new.replicas.unwrap_or(DEFAULT_REPLICAS);
        let pattern = self.founders(view, *partitions, replicas)?;
        let birth = Birth { first: view.next_partition(), partitions: *partitions, pattern };
        check_room(view, &birth)?;
        let (description, capacity_gib) = (new.description.clone(), new.capacity_gib);
        Ok(Creation {
            roster: view.roster(),
            settings: settings.clone(),
            terms: Terms { description, capacity_gib, replicas, is_full: false },
            birth,
            owner: Profile::with_random_keys(settings.owner.clone()),
        })
    }

    /// A partition starts only once its founders have all met. So where a node that is down may not have
    /// met the others, or there are too few anyway, it is born with fewer replicas, and grows later.
    fn founders(&self, view: &View, partitions: u32, wanted: u8) -> Result<Vec<NodeList>, Failure> {
        let mut sites = self.live(view).sites(view);
        if view.members().any(|node| node.is_new) {
            sites.retain(|site| site.health == Health::Up);
        }
        let births = |sites: &[Site], replicas| {
            planner::births(sites, view.partitions().map(Placed::standing), partitions, replicas)
        };
        // A lone replica that waits for more nodes goes where the metadata's vote is. The cluster
        // then depends on one node, as it did before the second came.
        let voters = planner::voters(&view.sites(), &self.metadata.voters());
        let voting = sites.iter().filter(|site| voters.contains(&site.id)).cloned().collect_vec();
        let pattern = |replicas| match replicas {
            1 if wanted > 1 => births(&voting, 1).or_else(|| births(&sites, 1)),
            _ => births(&sites, replicas),
        };
        let most = view.size().replicas(wanted);
        let fewest = majority(ClusterSize(staying_nodes(view)).replicas(wanted).into()) as u8;
        match (fewest..=most).rev().find_map(pattern) {
            Some(pattern) => Ok(pattern.into_iter().map(NodeList).collect()),
            None => Code::NoWritableNode
                .refuse(format!("{most} replicas need {fewest} nodes that are up and have room")),
        }
    }

    /// A changed replica count is reached afterwards, by moves.
    pub(crate) async fn update_volume(
        &self,
        name: &VolumeName,
        auth_key: &str,
        update: VolumeUpdate,
    ) -> Result<(), Failure> {
        let summary = self.metadata.summary(deadline()).await?;
        let decide = |view: &View| {
            let volume = authorize(view, name, auth_key)?;
            let mut terms = volume.terms.clone();
            if let Some((change, capacity_gib)) = update.capacity {
                resize(&mut terms, change, capacity_gib, summary.used_bytes(volume))?;
            }
            if let Some(replicas) = update.replicas.filter(|&replicas| replicas != terms.replicas) {
                check_replicas(view, replicas)?;
                terms.replicas = replicas;
            }
            terms.description = update.description.clone().unwrap_or(terms.description);
            let unpin = update.unpin || terms.replicas != volume.terms.replicas;
            let (roster, name, revision) = (view.roster(), name.clone(), volume.revision);
            Ok((Some(Change::UpdateVolume { roster, name, revision, terms, unpin }), ()))
        };
        self.metadata.decide(deadline(), decide).await
    }

    /// Resolves once the volume is deleted and none of its partitions can have a quorum again.
    pub(crate) async fn delete_volume(
        &self,
        name: &VolumeName,
        auth_key: &str,
    ) -> Result<(), Failure> {
        let delete = |view: &View| {
            authorize(view, name, auth_key)
                .map(|volume| (Some(Change::DeleteVolume(volume.id)), volume.clone()))
        };
        let volume = self.metadata.decide(deadline(), delete).await?;
        let revision = self.view_after_change().await?.revision();
        let settled = async {
            self.readiness.wait_for(|pass| pass.revision >= revision).await;
            self.metadata.wait_for(|view| !view.retired.contains_key(&volume.id)).await
        };
        deadline_for(&volume, SETTLING_TIME).limit(settled).await;
        match self.metadata.view().retired.get(&volume.id) {
            None => Ok(()),
            Some(retired) => Code::Other.refuse(format!(
                "the volume was deleted, but nodes {} have not heard: they may still serve it, and its name stays taken until they have",
                numbers(&retired.holders)
            )),
        }
    }
}

fn resize(
    terms: &mut Terms,
    change: CapacityChange,
    capacity_gib: u32,
    used_bytes: Option<u64>,
) -> Result<(), Failure> {
    let before = std::mem::replace(&mut terms.capacity_gib, capacity_gib);
    let problem = if change == CapacityChange::Expand && capacity_gib <= before {
        format!("it must be more than the present {before} GiB")
    } else if change == CapacityChange::Shrink && capacity_gib >= before {
        format!("it must be less than the present {before} GiB")
    } else if capacity_gib < before && used_bytes.is_none() {
        "it cannot be lowered while the volume's size is not known".to_owned()
    } else if let Some(used) = used_bytes
        .filter(|used| capacity_gib < before && terms.capacity_bytes() < used + used / 100)
    {
        format!("it must be at least 1.01 times the {used} bytes in use")
    } else {
        terms.is_full = used_bytes.is_some_and(|used| used >= terms.capacity_bytes());
        return Ok(());
    };
    Code::BadParameter.refuse(format!("parameter capacity: {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_shrinks_only_to_a_hundredth_above_its_use_and_has_room_once_expanded() {
        let full =
            Terms { description: String::new(), capacity_gib: 200, replicas: 3, is_full: true };
        let resized = |change, capacity_gib, used_gib: u64| {
            let mut terms = full.clone();
            resize(&mut terms, change, capacity_gib, Some(used_gib << 30))
                .ok()
                .map(|()| terms.is_full)
        };
        assert_eq!(resized(CapacityChange::Shrink, 101, 100), Some(false));
        assert_eq!(resized(CapacityChange::Shrink, 100, 100), None);
        assert_eq!(resized(CapacityChange::Any, 100, 100), None);
        assert_eq!(resized(CapacityChange::Expand, 201, 200), Some(false));
        assert_eq!(resized(CapacityChange::Expand, 201, 201), Some(true));
    }
}
