//! The library under test as a whole: real servers, linked over loopback.
//!
//! A test that needs its leader to stay uses steady timings, whose election timeout never expires.
//! One that waits for a failover uses quick timings, and must hold through any other election too.

mod batches;
mod clock;
mod compaction;
mod disk_faults;
mod first_state;
mod histories;
mod identity;
mod lags;
mod large_replies;
mod large_snapshot;
mod leadership;
mod ledger;
mod machine_faults;
mod membership;
mod misuse;
mod node_budgets;
mod recovery;
mod requests;
mod server;
mod snapshots;
mod testkit;
mod world;

#[test]
fn the_counter_example_has_at_most_100_lines() {
    assert!(include_str!("../../examples/counter.rs").lines().count() <= 100);
}
