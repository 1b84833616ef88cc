//! Random runs: each seed picks a cluster and a mix of faults, and then must heal and settle.

mod chaos;
mod plan;

use std::ops::Range;
use std::panic::catch_unwind;

use crate::harness::{Coverage, Path};

const DEFAULT_SEEDS: Range<u64> = 0..3000;

/// The seeds in `SIMULATOR_SEEDS`: one, or a range such as `0..100000`.
fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("SIMULATOR_SEEDS").ok()?;
    let number = |text: &str| text.parse::<u64>().expect("SIMULATOR_SEEDS is like 7 or 0..100000");
    Some(match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

fn run_or_explain(seed: u64) -> Coverage {
    catch_unwind(|| chaos::run(seed)).unwrap_or_else(|_| {
        panic!(
            "seed {seed} failed. Replay it with:\n  SIMULATOR_SEEDS={seed} SIMULATOR_TRACE=1 \
             cargo test -p raftstore-consensus --test simulator seeds_"
        )
    })
}

#[test]
fn seeds_stay_safe_and_then_settle() {
    let chosen = chosen_seeds();
    let mut total = Coverage::new();
    for seed in chosen.clone().unwrap_or(DEFAULT_SEEDS) {
        let coverage = run_or_explain(seed);
        for &path in Path::ALL {
            total.note_many(path, coverage.count(path));
        }
    }
    for &path in Path::ALL {
        let count = total.count(path);
        println!("{count:>12} {path:?}");
        assert!(chosen.is_some() || count >= 10, "the seeds hardly reach {path:?}");
    }
}

#[test]
fn a_seed_runs_the_same_way_each_time() {
    for seed in 0..20 {
        assert_eq!(run_or_explain(seed), run_or_explain(seed), "seed {seed}");
    }
}
