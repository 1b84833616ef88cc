//! Puts into words what needs attention in a cluster that works as it was set up.

use itertools::Itertools;
use raftstore::NodeId;

use super::EXAMPLES;
use crate::state::metadata::{View, Volume, numbers};
use crate::state::planner::FEWEST_TOLERANT;

/// Lists the cluster's warnings. `voters` are those of the metadata group.
pub(super) fn list(view: &View, voters: &[NodeId]) -> Vec<String> {
    let mut warnings = Vec::new();
    if !view.size().can_bear_a_failure() {
        warnings.push(format!(
            "a cluster of fewer than {FEWEST_TOLERANT} nodes cannot bear a failure: add nodes"
        ));
    } else if voters.len() < FEWEST_TOLERANT {
        warnings.push(format!(
            "the metadata group cannot bear a failure, since its only voters are nodes [{}]",
            numbers(voters)
        ));
    }
    warnings.extend(of_volumes(view.fragile_volumes(), "have too few replicas", |volume| {
        let (name, replicas) = (&volume.settings.name, volume.limits.replicas);
        format!(
            "volume {name} cannot bear a failure with a replica count of {replicas}: run `master volume update {name} --replicas {FEWEST_TOLERANT}`"
        )
    }));
    let full = view.volumes.values().map(|volume| &**volume).filter(|volume| volume.is_full());
    warnings.extend(of_volumes(full, "have reached their capacity", |volume| {
        format!("volume {} has reached its capacity", volume.settings.name)
    }));
    warnings
}

/// Describes the first few volumes, and counts the rest.
fn of_volumes<'a>(
    mut volumes: impl Iterator<Item = &'a Volume>,
    of_the_rest: &str,
    describe: impl Fn(&Volume) -> String,
) -> Vec<String> {
    let mut warnings = volumes.by_ref().take(EXAMPLES).map(describe).collect_vec();
    let rest = volumes.count();
    warnings.extend((rest > 0).then(|| format!("{rest} more volumes {of_the_rest}")));
    warnings
}
