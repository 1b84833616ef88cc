//! Finds the point at which to split a partition, from samples of its records or of its requests.

use std::io;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::Cursor;
use super::names::walk;
use crate::state::kv::Scheme;
use crate::state::kv::records::Summary;
use crate::state::kv::region::Scope;
use crate::state::kv::storage::Storage;
use crate::store::{Direction, Table};

/// The most samples that one step of a walk gives.
const STEP_SAMPLES: usize = 32;
/// With fewer samples than this, their order says nothing about the order of the inserts.
const FEWEST_FOR_ORDER: usize = 16;

/// Some neighbouring records, or one request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sample {
    /// The point of the lowest name.
    pub(crate) point: String,
    pub(crate) weight: u64,
    /// That key's version, or else 0.
    pub(crate) version: u64,
}

/// What a split is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Goal {
    /// Two halves, however uneven the names make them.
    Halves,
    /// To stay below this many bytes.
    Size(u64),
    /// Two halves of the load.
    Load,
}

/// Samples the next records by their bytes, from the highest name down. A caller may stop early, and then
/// splits a bounded part off the top of a very large partition.
pub(in crate::state::kv) fn sample(
    storage: &dyn Storage,
    owned: Scope,
    from: &Cursor,
) -> io::Result<(Vec<Sample>, Option<Cursor>)> {
    let mut all = Vec::new();
    let next = walk(storage, (&[owned.span()], Direction::Reverse), from, |table, name, head| {
        let (bytes, version) = match table {
            Table::Keys => Summary::of(head).map(|it| (it.value_bytes, it.version.0))?,
            Table::Locks | Table::Sequences => (head.len(), 0),
            _ => return Ok(()),
        };
        let (point, weight) = (owned.scheme.point(name.as_bytes()), (name.len() + bytes) as u64);
        all.extend(owned.region.contains(&point).then(|| Sample {
            point: point.text(),
            weight,
            version,
        }));
        Ok(())
    })?;
    let join = |group: &[Sample]| Sample {
        weight: group.iter().map(|sample| sample.weight).sum(),
        ..group[group.len() - 1].clone()
    };
    Ok((all.chunks(all.len().div_ceil(STEP_SAMPLES).max(1)).map(join).collect(), next))
}

/// Chooses the first point of the upper part. Returns `None` if no point divides the samples well enough, as when
/// nearly all are of one key or one tag.
pub(crate) fn split_point(mut samples: Vec<Sample>, scheme: Scheme, goal: Goal) -> Option<String> {
    samples.sort_by(|one, other| one.point.cmp(&other.point));
    let total: u64 = samples.iter().map(|sample| sample.weight).sum();
    let lower_weight = match goal {
        // The lower part will grow no more, so it stays nearly full, and little is copied.
        Goal::Size(most) if scheme == Scheme::Range && are_inserted_in_order(&samples) => {
            (most - most / 8).clamp(total / 2, total - total / 8)
        }
        _ => total / 2,
    };
    let least = if goal == Goal::Halves { 0 } else { total / 16 };
    let cuts = samples.iter().tuple_windows().scan(0, |below, (last, next)| {
        *below += last.weight;
        Some((*below, &last.point, &next.point))
    });
    let (_, last, next) = cuts
        .filter(|&(below, last, next)| last < next && below.min(total - below) >= least)
        .min_by_key(|&(below, ..)| below.abs_diff(lower_weight))?;
    // The routes hold the point for good, so of a key they get only as much as it takes.
    let mut starts = (1..next.len()).filter_map(|length| next.get(..length));
    let shortest = starts.find(|start| scheme == Scheme::Range && *start > last.as_str());
    Some(shortest.unwrap_or(next).to_owned())
}

/// Whether the versions in the upper half rise with the keys, but for writers that overtake each other.
fn are_inserted_in_order(samples: &[Sample]) -> bool {
    let upper = &samples[samples.len() / 2..];
    let pairs = upper.iter().zip(&upper[upper.len() / 2..]);
    let rising = pairs.clone().filter(|(lower, higher)| lower.version < higher.version).count();
    samples.len() >= FEWEST_FOR_ORDER && rising * 10 >= pairs.count() * 9
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A hundred keys of ten bytes each.
    fn keys(version: impl Fn(u64) -> u64) -> Vec<Sample> {
        let key = |at| Sample { point: format!("{at:02}/long"), weight: 10, version: version(at) };
        (0..100).rev().map(key).collect()
    }

    #[test]
    fn a_partition_is_halved_unless_its_keys_come_in_order() {
        let point = |samples, goal| split_point(samples, Scheme::Range, goal).unwrap();
        assert_eq!(point(keys(|at| at * 37 % 100), Goal::Size(960)), "5");
        assert_eq!(point(keys(|at| at), Goal::Size(960)), "84");
        assert_eq!(point(keys(|at| at), Goal::Size(100)), "5");
        assert_eq!(point(keys(|at| at), Goal::Halves), "5");
    }

    #[test]
    fn one_heavy_point_is_not_split_around_again_and_again() {
        let mut samples = keys(|_| 0);
        samples.extend(vec![Sample { point: "50/long".into(), weight: 10_000, version: 0 }; 9]);
        assert_eq!(split_point(samples.clone(), Scheme::Hash, Goal::Size(1000)), None);
        assert_eq!(split_point(samples, Scheme::Hash, Goal::Halves).unwrap(), "50/long");
    }
}
