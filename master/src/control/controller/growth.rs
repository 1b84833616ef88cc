//! Splits the partitions that are too large or too busy, and merges again those that have become small and idle.
//!
//! The two conditions lie far apart, and all but size must last for a while, so nothing goes back and forth.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use itertools::Itertools;
use raftstore::PartitionId;
use tokio::task::block_in_place;
use tracing::debug;

use super::{Task, WeightsPoll};
use crate::node::Metadata;
use crate::service::admin::{Cut, Failure, Reshaping};
use crate::state::kv::Region;
use crate::state::kv::hand_over::Goal;
use crate::state::metadata::{View, Volume};
use crate::state::usage::Weight;

/// A partition with so many operations a second is busy, and one with fewer than the second figure is idle.
const BUSY_LOAD: u64 = 10_000;
const IDLE_LOAD: u64 = 100;
/// Load splits a volume only until it has so many partitions at work for each node. More would add nothing.
const WORKING_PER_NODE: usize = 2;
/// Two partitions are merged only if together they have less than this share of the size that is split.
const MERGED_SHARE: u64 = 4;
/// The most election timeouts between two tries at one wish.
const LONGEST_BACK_OFF: u32 = 256;

/// What is to be done with a partition, most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Wish {
    Shrink,
    Relieve,
    TakeInNext,
}

impl Wish {
    /// For how many election timeouts the wish must stand.
    fn wait(self) -> u32 {
        match self {
            Self::Shrink => 0,
            Self::Relieve => 30,
            Self::TakeInNext => 60,
        }
    }
}

/// A wish that has stood in every round so far.
struct Standing {
    due: Instant,
    /// How long the next try puts it off, in election timeouts.
    back_off: u32,
    /// The partition's region. Once that changes, a wish is a new one.
    region: Region,
}

/// The task that begins splits and merges.
pub(super) struct GrowthTask {
    reshaping: Reshaping,
    election_timeout: Duration,
    poll: WeightsPoll,
    standing: HashMap<(PartitionId, Wish), Standing>,
}

impl GrowthTask {
    pub(super) fn new(reshaping: Reshaping, election_timeout: Duration) -> Self {
        Self { reshaping, election_timeout, poll: WeightsPoll::default(), standing: HashMap::new() }
    }
}

impl Task for GrowthTask {
    async fn run_once(&mut self, metadata: &Metadata, view: &View) -> Result<(), Failure> {
        let Some(weights) = self.poll.next(metadata).await? else { return Ok(()) };
        let (mut room, mut before) = (room(view), std::mem::take(&mut self.standing));
        for (wish, volume, slot) in block_in_place(|| all_wishes(view, &weights)) {
            let (id, region) = (volume.partition(slot), volume.region(slot));
            let (now, unit) = (Instant::now(), self.election_timeout);
            let known = before.remove(&(id, wish)).filter(|known| known.region == region);
            let mut standing =
                known.unwrap_or(Standing { due: now + wish.wait() * unit, back_off: 2, region });
            let is_free =
                || !volume.is_handing_over(id) && view.placed(volume, id).pending_move().is_none();
            if room > 0 && standing.due <= now && is_free() {
                standing.due = now + standing.back_off * unit;
                standing.back_off = LONGEST_BACK_OFF.min(2 * standing.back_off);
                room -= 1;
                if let Err(failure) = grant(&self.reshaping, volume, id, wish).await {
                    debug!(partition = %id, "not split or merged: {}", failure.message);
                }
            }
            self.standing.insert((id, wish), standing);
        }
        Ok(())
    }
}

/// How many hand-overs may begin: as many as there are nodes, less those that are making progress.
fn room(view: &View) -> usize {
    let is_up = |id| view.partition(id).is_some_and(|placed| view.has_quorum_up(placed));
    let under_way = view.volumes.values().flat_map(|volume| volume.hand_overs());
    let going = under_way.filter(|it| is_up(it.transfer.from) && is_up(it.transfer.to));
    view.members().count().saturating_sub(going.count())
}

/// The wishes of all volumes, each with its partition's slot, most urgent first.
fn all_wishes<'a>(
    view: &'a View,
    weights: &HashMap<PartitionId, Weight>,
) -> Vec<(Wish, &'a Volume, u32)> {
    let weighed: HashSet<_> =
        weights.keys().filter_map(|&id| Some(view.partition(id)?.volume.id)).collect();
    let is_open = |volume: &&Volume| !view.is_frozen() && !volume.is_full();
    let may_wish = |volume: &&Volume| weighed.contains(&volume.id) || volume.table().is_some();
    let (volumes, nodes) = (view.volumes.values().map(|volume| &**volume), view.members().count());
    let all = volumes.filter(is_open).filter(may_wish).flat_map(|volume| {
        wishes(volume, weights, nodes).into_iter().map(move |(wish, slot)| (wish, volume, slot))
    });
    let bytes = |volume: &Volume, slot| weights.get(&volume.partition(slot)).map(|it| it.bytes);
    all.sorted_by_cached_key(|&(wish, volume, slot)| (wish, Reverse(bytes(volume, slot)))).collect()
}

async fn grant(
    reshaping: &Reshaping,
    volume: &Volume,
    id: PartitionId,
    wish: Wish,
) -> Result<(), Failure> {
    match wish {
        Wish::Shrink => reshaping.split(id, Cut::For(Goal::Size(volume.split_bytes().0))).await,
        Wish::Relieve => reshaping.split(id, Cut::For(Goal::Load)).await,
        Wish::TakeInNext => reshaping.merge(id).await.map(drop),
    }
}

/// What the present weights call for in one volume, by slot.
fn wishes(
    volume: &Volume,
    weights: &HashMap<PartitionId, Weight>,
    nodes: usize,
) -> Vec<(Wish, u32)> {
    let most = volume.split_bytes().0;
    let all = volume.routed().map(|id| weights.get(&id).copied().unwrap_or_default()).collect_vec();
    let working = all.iter().filter(|weight| weight.load >= BUSY_LOAD / 4).count();
    let is_mergeable = |slot: u32, own: Weight| {
        all.get(slot as usize + 1).is_some_and(|next| {
            own.bytes + next.bytes < most / MERGED_SHARE
                && own.load.max(next.load) < IDLE_LOAD
                && volume.birth(volume.partition(slot + 1)).is_some_and(|birth| birth.is_automatic)
        })
    };
    let wish = |(slot, &own): (u32, &Weight)| match own {
        _ if most == 0 => None,
        Weight { bytes, .. } if bytes >= most => Some((Wish::Shrink, slot)),
        Weight { load: BUSY_LOAD.., .. } if working < WORKING_PER_NODE * nodes => {
            Some((Wish::Relieve, slot))
        }
        _ => is_mergeable(slot, own).then_some((Wish::TakeInNext, slot)),
    };
    (0..).zip(&all).filter_map(wish).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::metadata::tests::Replica;

    #[test]
    fn only_what_is_large_or_busy_is_split_and_only_what_the_cluster_has_split_is_merged() {
        const MIB: u64 = 1 << 20;
        let mut replica = Replica::founded(&["a"]);
        replica.create("vol", &[&[1]], 1).unwrap();
        replica.split(2, "4000000000000000", true);
        replica.split(3, "8000000000000000", false);
        let view = replica.view();
        let volume = view.volumes.values().next().unwrap();
        let ids = [2, 3, 4].map(PartitionId);
        let wished = |weights: [(u64, u64); 3]| {
            let weights =
                ids.into_iter().zip(weights.map(|(mib, load)| Weight { bytes: mib * MIB, load }));
            wishes(volume, &weights.collect(), 1)
        };
        assert_eq!(wished([(128, 0), (255, 9_999), (0, 0)]), []);
        assert_eq!(
            wished([(256, 0), (0, 10_000), (0, 0)]),
            [(Wish::Shrink, 0), (Wish::Relieve, 1)]
        );
        assert_eq!(wished([(0, 10_000), (0, 10_000), (0, 0)]), []);
        assert_eq!(wished([(31, 99), (32, 0), (0, 0)]), [(Wish::TakeInNext, 0)]);
        assert_eq!(
            [wished([(32, 0), (32, 0), (0, 0)]), wished([(0, 100), (0, 0), (0, 0)])],
            [[], []]
        );
    }
}
