//! The test kit's simulated cluster passes sound machines, and catches planted flaws by seed.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::ledger::{Kind, Ledger, Probe, padded};
use super::typed::Words;
use crate::testkit::{Coverage, Divergence, simulate};
use crate::{BoxError, Bytes, Command, NodeId, Snapshot, StateMachine, Term, Typed};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    ForgetsInSnapshots,
    MergesOnRestore,
    DependsOnLeader,
    DependsOnBatches,
    Panics,
}

/// A sum that has one flaw.
struct Sum(u64, Flaw);

impl StateMachine for Sum {
    fn apply(&mut self, command: &Command) -> Result<Bytes, BoxError> {
        assert!(self.1 != Flaw::Panics || command.data()[0] != 7, "a planted panic");
        self.0 += u64::from(command.data()[0]);
        Ok(Bytes::new())
    }

    fn apply_batch(
        &mut self,
        commands: &[Command],
        replies: &mut Vec<Bytes>,
    ) -> Result<(), BoxError> {
        self.0 += u64::from(self.1 == Flaw::DependsOnBatches);
        commands.iter().try_for_each(|command| self.apply(command).map(|it| replies.push(it)))
    }

    fn query(&self, _: &[u8]) -> Result<Bytes, BoxError> {
        Ok(self.0.to_string().into())
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        let kept = if self.1 == Flaw::ForgetsInSnapshots { self.0 & !1 } else { self.0 };
        Ok(kept.to_string().into_bytes().into())
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
        let old = if self.1 == Flaw::MergesOnRestore { self.0 } else { 0 };
        self.0 = old + std::io::read_to_string(snapshot)?.parse::<u64>()?;
        Ok(())
    }

    fn on_leader_change(&mut self, leader: Option<NodeId>, _: Term) {
        self.0 += u64::from(self.1 == Flaw::DependsOnLeader && leader.is_none());
    }
}

fn run(seeds: std::ops::Range<u64>, flaw: Flaw) -> Result<Coverage, Divergence> {
    simulate(seeds, |_| Ok(Sum(0, flaw)), |number| vec![number as u8], &[b""])
}

#[test]
fn sound_machines_pass_through_every_kind_of_fault_and_a_seed_repeats_its_run() {
    // A ledger's probe stands for its folder.
    let probes = Mutex::new(BTreeMap::<PathBuf, Arc<Probe>>::new());
    for kind in [Kind::Inline, Kind::OnDisk] {
        let open = |folder: &Path| {
            Ok(Ledger::open(kind, 0, Arc::clone(probes.lock().entry(folder.into()).or_default())))
        };
        let run = |seeds| simulate(seeds, open, |number| padded(number, 8), &[]).unwrap();
        let Coverage { commands, crashes, cuts, restores, moves } = run(0..12);
        assert!(
            commands > 1200 && [crashes, cuts, restores, moves].iter().all(|count| *count > 12)
        );
        assert_eq!(run(3..4), run(3..4));
    }
    let word = |number: u64| Typed::<Words>::encode(&(number % 9).to_string()).unwrap();
    simulate(0..2, |_| Ok(Words::default()), word, &[]).unwrap();
}

#[test]
fn each_planted_flaw_is_reported_with_a_seed_that_shows_it_again() {
    use Flaw::*;
    for flaw in [ForgetsInSnapshots, MergesOnRestore, DependsOnLeader, DependsOnBatches, Panics] {
        let Divergence { seed, cause } = run(0..10, flaw).expect_err(&format!("{flaw:?}"));
        assert_eq!(run(seed..seed + 1, flaw).unwrap_err().cause, cause);
        assert!(
            cause.contains(if flaw == Panics { "panicked" } else { "queries[0] gave" }),
            "{cause}"
        );
    }
}
