//! Begins splits and merges, for an operator or for the controller. The giver's leader then carries them out.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use raftstore::PartitionId;
use raftstore_api::limits::{MAX_HAND_OVERS, MAX_PARTITIONS};
use raftstore_api::{Code, VolumeName};
use tokio::task::block_in_place;
use tokio::time::sleep;

use super::volumes::check_room;
use super::{Failure, Volumes, find_partition, refuse};
use crate::base::deadline::Deadline;
use crate::node::Node;
use crate::service::crew::NodeCrew;
use crate::state::kv::hand_over::{Cursor, Goal, Sample, split_point};
use crate::state::kv::{MAX_POINT_BYTES, Query, Region, Reply, Scheme};
use crate::state::metadata::{
    Birth, Change, GrowthChange, InitialPlacement, Placed, Refusal, SplitBytes, View, Volume,
};

/// How long a busy partition's requests are sampled.
const SAMPLING_TIME: Duration = Duration::from_millis(500);

/// Where a partition is to be split.
#[derive(Clone, Copy)]
pub(crate) enum Cut<'a> {
    /// At this key, or in a hash volume at its hash.
    At(&'a str),
    For(Goal),
}

/// Begins splits and merges.
#[derive(Clone)]
pub(crate) struct Reshaping {
    node: Arc<Node>,
    volumes: Volumes,
}

/// Finds a partition that can begin a hand-over, with its slot.
fn find_ready(view: &View, id: PartitionId) -> Result<(Placed<'_>, u32), Failure> {
    let placed = find_partition(view, id)?;
    let (volume, name) = (placed.volume, &placed.volume.settings.name);
    let problem = match volume.slot(id).filter(|_| !volume.is_handing_over(id)) {
        None => format!("partition {id} is being split or merged"),
        _ if placed.pending_move().is_some() => format!("partition {id} is moving"),
        _ if !view.has_quorum_up(placed) => format!("most of partition {id}'s nodes are down"),
        _ if view.awaited_backup(volume).is_some() => format!("volume {name} is being restored"),
        _ if view.doubts_routes(volume) => format!("the routes of volume {name} are being rebuilt"),
        _ if volume.hand_overs().len() >= MAX_HAND_OVERS as usize => {
            format!("volume {name} has {MAX_HAND_OVERS} splits and merges under way")
        }
        Some(slot) => return Ok((placed, slot)),
    };
    refuse(Code::Other, format!("{problem}: try again when that has ended"))
}

impl Reshaping {
    pub(crate) fn new(node: Arc<Node>, volumes: Volumes) -> Self {
        Self { node, volumes }
    }

    /// Begins to split a partition. The upper part goes to a new one.
    pub(crate) async fn split(&self, id: PartitionId, cut: Cut<'_>) -> Result<(), Failure> {
        let view = self.node.metadata.current_view(Deadline::standard()).await?;
        let (Placed { volume, .. }, slot) = find_ready(&view, id)?;
        let point = match cut {
            Cut::At(key) => volume.layout().scheme().point(key.as_bytes()).text(),
            Cut::For(goal) => self.choose_point(volume, slot, goal).await?,
        };
        let is_automatic = matches!(cut, Cut::For(Goal::Size(_) | Goal::Load));
        let _turn = self.volumes.lock_creation().await;
        let decide = |view: &View| {
            let (placed, slot) = find_ready(view, id)?;
            let (volume, own) = (placed.volume, placed.volume.region(slot));
            if !own.contains(point.as_bytes()) || own.start() == point {
                return refuse(
                    Code::BadParameter,
                    format!(
                        "parameter key: it must lie within partition {id}, and not at its start"
                    ),
                );
            }
            let has_room = volume.partitions() + MAX_HAND_OVERS < MAX_PARTITIONS
                && volume.layout().point_bytes() + point.len() * MAX_HAND_OVERS as usize
                    <= MAX_POINT_BYTES;
            if !has_room {
                return refuse(
                    Code::Other,
                    "the volume is at its limit of partitions, or of split keys",
                );
            }
            let birth = block_in_place(|| self.birth(view, placed, is_automatic))?;
            let split =
                GrowthChange::Split { from: id, region: Region::new(&point, own.end()), birth };
            Ok((Some(Change::Grow(volume.id, split)), ()))
        };
        self.node.metadata.decide(Deadline::standard(), decide).await
    }

    /// Chooses the founders of the partition that splits off `giver`.
    fn birth(&self, view: &View, giver: Placed, is_automatic: bool) -> Result<Birth, Failure> {
        let wanted = giver.volume.limits.replicas;
        let pattern = self.volumes.founders(view, 1, wanted)?;
        let founders = pattern[0].clone();
        check_room(
            view,
            &InitialPlacement { first: view.next_partition(), partitions: 1, pattern },
        )?;
        // Keys must never pass to fewer disks than they are on.
        let needed = giver.nodes().len().min(wanted.into());
        if founders.iter().filter(|&&node| view.is_up(node)).count() < needed {
            return refuse(
                Code::NoWritableNode,
                format!("a split needs {needed} nodes that are up and have room"),
            );
        }
        Ok(Birth { founders, is_automatic })
    }

    async fn choose_point(
        &self,
        volume: &Volume,
        slot: u32,
        goal: Goal,
    ) -> Result<String, Failure> {
        let (id, scheme) = (volume.partition(slot), volume.layout().scheme());
        let samples = self.sample(volume, id, goal).await.map_err(|error| {
            Failure::new(Code::NoLeader, format!("partition {id} cannot be read: {error}"))
        })?;
        let middle = || {
            volume
                .region(slot)
                .middle_hash()
                .filter(|_| scheme == Scheme::Hash && goal == Goal::Halves)
        };
        split_point(samples, scheme, goal).or_else(middle).ok_or_else(|| {
            Failure::new(
                Code::Other,
                format!("partition {id} has no key at which it would be divided: name one"),
            )
        })
    }

    /// Samples a partition's requests, or up to twice as much of it as one partition is meant to hold.
    async fn sample(
        &self,
        volume: &Volume,
        id: PartitionId,
        goal: Goal,
    ) -> Result<Vec<Sample>, raftstore::Error> {
        let (crew, mut samples) = (NodeCrew::new(&self.node, volume.id), Vec::new());
        let mut next = Some(Query::Samples(Cursor::default()));
        if goal == Goal::Load {
            crew.ask(id, Query::Requests).await?;
            sleep(SAMPLING_TIME).await;
            next = Some(Query::Requests);
        }
        let mut left = 2 * volume.split_bytes().0.max(SplitBytes::default().0);
        while let Some(query) = next.filter(|_| left > 0)
            && let Reply::Samples(more, cursor) = crew.ask(id, query).await?
        {
            left = left.saturating_sub(more.iter().map(|sample| sample.weight).sum());
            samples.extend(more);
            next = cursor.map(Query::Samples);
        }
        Ok(samples)
    }

    /// Begins to split a volume's largest partitions, and returns them.
    pub(crate) async fn split_largest(
        &self,
        name: &VolumeName,
        count: u32,
    ) -> Result<Vec<PartitionId>, Failure> {
        let view = self.node.metadata.current_view(Deadline::standard()).await?;
        let volume = view.volumes.get(name).ok_or(Refusal::NoVolume)?;
        let weights = self.node.metadata.weights(Some(volume.id), Deadline::standard()).await?;
        let sizes: HashMap<_, _> =
            weights.into_iter().map(|(id, weight)| (id, weight.bytes)).collect();
        let free = volume.routed().filter(|&id| !volume.is_handing_over(id));
        let largest = free
            .k_smallest_by_key(count as usize, |&id| (Reverse(sizes.get(&id)), id))
            .collect_vec();
        if largest.len() < count as usize {
            let free = largest.len();
            return refuse(
                Code::BadParameter,
                format!("parameter count: only {free} partitions can be split now"),
            );
        }
        for (begun, &id) in largest.iter().enumerate() {
            self.split(id, Cut::For(Goal::Halves)).await.map_err(|failure| match begun {
                0 => failure,
                _ => Failure {
                    applied: true,
                    message: format!("{begun} splits have begun, but {}", failure.message),
                    ..failure
                },
            })?;
        }
        Ok(largest)
    }

    /// Begins to merge the next partition into this one, and returns the next.
    pub(crate) async fn merge(&self, id: PartitionId) -> Result<PartitionId, Failure> {
        let decide = |view: &View| {
            let (taker, slot) = find_ready(view, id)?;
            let volume = taker.volume;
            if slot + 1 == volume.partitions() {
                return refuse(
                    Code::Other,
                    format!(
                        "partition {id} is its volume's last, so it has no next one to take in"
                    ),
                );
            }
            let (giver, _) = find_ready(view, volume.partition(slot + 1))?;
            let needed = giver.nodes().len().min(volume.limits.replicas.into());
            if taker.nodes().iter().filter(|&&node| view.is_up(node)).count() < needed {
                return refuse(
                    Code::NoWritableNode,
                    format!("partition {id} needs {needed} replicas that are up"),
                );
            }
            let merge = GrowthChange::Merge { from: giver.id(), to: id };
            Ok((Some(Change::Grow(volume.id, merge)), giver.id()))
        };
        self.node.metadata.decide(Deadline::standard(), decide).await
    }
}
