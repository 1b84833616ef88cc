//! Random runs: each seed picks a cluster and a mix of faults, and the cluster must then heal and
//! settle.
//!
//! `plan.rs` turns a seed into a plan, and `chaos.rs` carries the plan out on the harness, which does
//! the checking. `operator_errors.rs` adds an operator's error to such a run.

mod chaos;
mod operator_errors;
mod plan;

use std::ops::Range;
use std::panic::catch_unwind;

use crate::harness::{Coverage, Path};

const DEFAULT_SEEDS: Range<u64> = 0..3000;
const DEFAULT_OPERATOR_ERROR_SEEDS: Range<u64> = 0..300;

/// The seeds in `SIMULATOR_SEEDS`: one, or a range such as `0..100000`.
fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("SIMULATOR_SEEDS").ok()?;
    let number = |text: &str| text.parse::<u64>().expect("SIMULATOR_SEEDS is like 7 or 0..100000");
    Some(match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

/// Runs one seed, and prints how to replay it if it fails.
fn run_or_explain(run: fn(u64) -> Coverage, seed: u64) -> Coverage {
    catch_unwind(|| run(seed)).unwrap_or_else(|_| {
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        panic!(
            "seed {seed} failed. Replay it with:\n  SIMULATOR_SEEDS={seed} SIMULATOR_TRACE=1 \
             cargo test -p raftstore-consensus --test simulator {test}"
        )
    })
}

/// Runs the chosen seeds, or else the `default` ones, which must then reach each path of `wanted`.
fn run_all(run: fn(u64) -> Coverage, default: Range<u64>, wanted: &[Path]) -> Coverage {
    let chosen = chosen_seeds();
    let mut total = Coverage::new();
    for seed in chosen.clone().unwrap_or(default) {
        let coverage = run_or_explain(run, seed);
        for &path in Path::ALL {
            total.note_many(path, coverage.count(path));
        }
    }
    for &path in wanted {
        let count = total.count(path);
        println!("{count:>12} {path:?}");
        assert!(chosen.is_some() || count >= 10, "the seeds hardly reach {path:?}");
    }
    total
}

#[test]
fn seeds_stay_safe_and_then_settle() {
    let (alarms, ordinary): (Vec<_>, Vec<_>) =
        Path::ALL.iter().partition(|it| it.follows_an_operator_error());
    let total = run_all(chaos::run, DEFAULT_SEEDS, &ordinary);
    for alarm in alarms {
        assert_eq!(
            total.count(alarm),
            0,
            "ordinary faults were taken for an operator error: {alarm:?}"
        );
    }
}

#[test]
fn operator_error_of_wrong_founders_never_mixes_histories() {
    run_all(operator_errors::wrong_founders, DEFAULT_OPERATOR_ERROR_SEEDS, &[Path::Conflict]);
}

#[test]
fn operator_error_of_an_older_disk_is_caught() {
    run_all(operator_errors::older_disk, DEFAULT_OPERATOR_ERROR_SEEDS, &[Path::Rollback]);
}

#[test]
fn operator_error_in_a_recovery_never_revives_a_group_twice() {
    run_all(operator_errors::recovery, DEFAULT_OPERATOR_ERROR_SEEDS, &[Path::Superseded]);
}

#[test]
fn a_seed_runs_the_same_way_each_time() {
    for seed in 0..20 {
        let run = || run_or_explain(chaos::run, seed);
        assert_eq!(run(), run(), "seed {seed}");
    }
}
