//! Tests of the library as a whole, on real servers that are linked over loopback.
//!
//! Most tests start a cluster from `world`, whose replicas run the state machine in `ledger`. They
//! inject faults, and then check that the replicas agree with what the callers were told. The servers
//! use real threads, clocks and temporary folders.
//!
//! A test that needs its leader to stay uses `steady` timings, whose election timeout is too long to
//! expire. A test that waits for a failover uses `quick` timings, and must pass even if other elections
//! happen.

mod batches;
mod clock;
mod compaction;
mod disk_faults;
mod first_state;
mod histories;
mod hosting;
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
mod seeds;
mod server;
mod sessions;
mod simulation;
mod snapshots;
mod tailing;
mod testkit;
mod typed;
mod verifying;
mod world;

#[test]
fn the_examples_stay_short() {
    assert!(include_str!("../../examples/counter.rs").lines().count() <= 55);
    assert!(include_str!("../../examples/sharded_log.rs").lines().count() <= 200);
}
