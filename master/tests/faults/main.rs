//! The fault runner: five real nodes under load, random faults, splits and merges, judged for
//! linearizability, by a bank's total, and by what watchers are told.
//!
//! `FAULTS_SEED` and `FAULTS_DURATION` choose the run, and `FAULTS_READS=stale` makes it fail. It
//! needs root. See docs/internals/testing.md.

mod audit;
mod bank;
mod clients;
#[path = "../cluster/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the cluster tests use the rest")]
mod harness;
mod history;
mod nemesis;
mod network;
mod nodes;
mod requests;
mod reshaper;
mod watcher;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, panic, thread};

use fastrand::Rng;
use raftstore_api::data::Consistency;

use bank::Bank;
use clients::Clients;
use history::History;
use nemesis::{Fault, Nemesis};
use network::Network;
use nodes::Nodes;
use reshaper::Reshaper;
use watcher::Watchers;

#[test]
#[ignore = "needs root"]
fn clients_see_one_copy_of_each_key_through_every_fault() {
    let setting = |name, default: &str| env::var(name).unwrap_or_else(|_| default.to_owned());
    let run = Run {
        seed: setting("FAULTS_SEED", "1").parse().expect("FAULTS_SEED is a number"),
        duration: humantime::parse_duration(&setting("FAULTS_DURATION", "15s"))
            .expect("FAULTS_DURATION is a time, such as 30m"),
        faults: Fault::ALL,
        consistency: setting("FAULTS_READS", "linearizable").try_into().unwrap(),
    };
    let violations = run.violations().0.len();
    assert!(violations == 0, "{violations} keys are not linearizable: see {:?}", run.folder());
}

#[test]
#[ignore = "needs root"]
fn stale_reads_are_caught() {
    let (faults, duration) = (&[Fault::FullPartition], Duration::from_secs(5));
    let run = |seed| Run { seed, duration, faults, consistency: Consistency::Stale }.violations();
    // On a slow machine, a short run makes so few reads that none of them need be stale.
    let violations = (0..6).map(run).find(|it| !it.0.is_empty()).expect("no stale read is caught");
    // The `once` keys are read only by the audit, whose reads are not stale.
    assert!(violations.0.keys().all(|key| !key.name.starts_with("once")), "{violations}");
}

struct Run {
    seed: u64,
    duration: Duration,
    faults: &'static [Fault],
    /// The consistency of the clients' reads.
    consistency: Consistency,
}

impl Run {
    /// This folder keeps the nodes' logs, and the histories of the keys that are not linearizable.
    fn folder(&self) -> PathBuf {
        let name = format!("faults-{}-{}", self.seed, self.consistency.as_str());
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
    }

    fn violations(&self) -> History {
        _ = fs::remove_dir_all(self.folder());
        fs::create_dir_all(self.folder()).unwrap();
        // The run has a thread of its own, since that thread leaves the machine's network for good.
        let history = thread::scope(|scope| scope.spawn(|| self.record()).join());
        let history = history.unwrap_or_else(|failure| panic::resume_unwind(failure));
        let (keys, violations) = (history.0.len(), history.violations());
        println!("verdict: {} of {keys} keys are not linearizable", violations.0.len());
        fs::write(self.folder().join("violations.txt"), violations.to_string()).unwrap();
        violations
    }

    fn record(&self) -> History {
        let mut nodes = Nodes::found(Network::enter(), self.folder());
        let (mut rng, started) = (Rng::with_seed(self.seed), Instant::now());
        let now = humantime::format_rfc3339_millis(SystemTime::now());
        println!("seed {} starts at {now}, with its logs in {:?}", self.seed, self.folder());

        let watchers = Watchers::start();
        let clients = Clients::start(&mut rng, started, self.consistency);
        let bank = Bank::open(&mut rng, self.folder());
        let reshaper =
            Reshaper::start(rng.fork(), [&clients::VOLUMES[..], &[bank::VOLUME]].concat());
        clients.wait_for_a_write_through_every_node();
        Nemesis { rng, started, nodes: &mut nodes, clients: &clients }
            .run(self.faults, self.duration);
        reshaper.finish();
        let mut history = clients.finish();
        audit::read_everything(&mut history, started);
        watchers.check(&history);
        bank.close();
        nodes.assert_none_has_failed();
        history
    }
}
