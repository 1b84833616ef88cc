//! Runs whole clusters in one thread, on a simulated clock, network and disk.
//!
//! `harness` runs the same hosts as a real node, and checks Raft's safety after every flush. `scripts`
//! leads it through known races, one for each test, and `seeded` through random faults. A run depends
//! only on its seed, so any failure can be replayed:
//!
//! ```text
//! SIMULATOR_SEEDS=0..100000 cargo test --release -p raftstore-consensus --test simulator seeds_
//! SIMULATOR_SEEDS=7 SIMULATOR_TRACE=1 cargo test -p raftstore-consensus --test simulator seeds_
//! ```

mod harness;
mod scripts;
mod seeded;
