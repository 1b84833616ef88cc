//! Whole clusters in one thread, on a simulated clock, network and disk.
//!
//! `harness` hosts the code that ships and checks Raft's safety after every turn. `scripts` walks it
//! through known faults, one story each, and `seeded` through random ones.
//!
//! ```text
//! SIMULATOR_SEEDS=0..100000 cargo test --release -p raftstore-consensus --test simulator seeds_
//! SIMULATOR_SEEDS=7 SIMULATOR_TRACE=1 cargo test -p raftstore-consensus --test simulator seeds_
//! ```

mod harness;
mod scripts;
mod seeded;
