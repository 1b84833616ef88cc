//! A seeded fuzzer that runs inside ordinary tests, so it needs no nightly compiler and reaches private
//! parsers.
//!
//! A test gives [`Fuzzer`] some valid samples and a parser. `mutate` derives inputs from the samples,
//! and the test fails if the parser panics, takes memory out of proportion to its input, or hangs,
//! which `watchdog` detects. The fuzzer has no coverage feedback. Instead it keeps an input for further
//! mutation if the parser accepts it, or refuses it with a message that has not been seen yet.
//!
//! The variable `FUZZ_CASES` sets how many inputs each parser gets, and `FUZZ_SEED` seeds them. A test
//! binary that uses this crate gets a counting allocator.

mod mutate;
#[cfg(test)]
mod tests;
mod watchdog;

use std::collections::HashSet;
use std::env;
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use fastrand::Rng;

use watchdog::Watchdog;

const DEFAULT_CASES: u64 = 2000;
/// How many inputs are kept for further mutation.
const MAX_BRED: usize = 512;
/// A parser may hold this much for each byte of its input, beyond its allowance.
const BYTES_PER_BYTE: usize = 64;

/// Fuzzes one parser. Make it with [`new`](Self::new), adjust it, and call [`run`](Self::run).
#[must_use]
pub struct Fuzzer {
    name: String,
    samples: Vec<Vec<u8>>,
    mend: fn(&mut [u8]),
    allowance: usize,
    /// How often the watchdog looks for a hang.
    patience: Duration,
}

impl Fuzzer {
    /// Prepares to fuzz the parser that failures will call `name`. The parser must accept each of the
    /// `samples`.
    pub fn new(name: &str, samples: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Self {
        Self {
            name: name.to_owned(),
            samples: samples.into_iter().map(Into::into).collect(),
            mend: |_| {},
            allowance: 16 << 10,
            patience: Duration::from_secs(60),
        }
    }

    /// Sets a function that corrects the length recorded in a mutated input. It is applied to three
    /// inputs in four. Checksums are left to the parser's closure, which should add them so that every
    /// input gets past them.
    pub fn mending(self, mend: fn(&mut [u8])) -> Self {
        Self { mend, ..self }
    }

    /// Sets the memory that the parser may hold whatever its input: 16 KiB by default.
    pub fn allowing(self, allowance: usize) -> Self {
        Self { allowance, ..self }
    }

    /// Gives `parse` each sample, and then the mutated inputs.
    ///
    /// # Panics
    ///
    /// Panics with the input if the parser panics or takes too much memory. It also panics if the
    /// mutated inputs were all accepted or all refused, since they then say nothing about the parser.
    pub fn run<E: Display>(self, mut parse: impl FnMut(&[u8]) -> Result<(), E>) {
        let (cases, seed) = (setting("FUZZ_CASES", DEFAULT_CASES), setting("FUZZ_SEED", 0));
        let watchdog = Watchdog::start(self.name.clone(), self.patience);
        let mut refusal_of = |input: &[u8]| {
            watchdog.begin(input);
            self.attempt(input, &mut parse).err().map(|error| error.to_string())
        };
        for sample in &self.samples {
            assert_eq!(refusal_of(sample), None, "{} refuses {}", self.name, literal(sample));
        }

        let mut rng = Rng::with_seed(seed);
        let (mut bred, mut refusals, mut accepted) = (self.samples.clone(), HashSet::new(), 0);
        for _ in 0..cases {
            let input = self.mutant(&bred, &mut rng);
            let is_worth_breeding = match refusal_of(&input) {
                Some(refusal) => refusals.insert(refusal.replace(char::is_numeric, "")),
                None if self.samples.contains(&input) => false,
                None => {
                    accepted += 1;
                    true
                }
            };
            if is_worth_breeding {
                if bred.len() >= MAX_BRED {
                    bred.swap_remove(rng.usize(..bred.len()));
                }
                bred.push(input);
            }
        }
        println!("fuzzed {}: {cases} cases, {accepted} accepted", self.name);
        assert!(accepted > 0, "{} refused every mutant", self.name);
        assert!(!refusals.is_empty(), "{} accepted every mutant", self.name);
    }

    fn mutant(&self, bred: &[Vec<u8>], rng: &mut Rng) -> Vec<u8> {
        let pick = |rng: &mut Rng| {
            let pool = if rng.bool() { &self.samples } else { bred };
            &pool[rng.usize(..pool.len())]
        };
        let mut input = pick(rng).clone();
        for _ in 0..[1, 1, 2, 4][rng.usize(..4)] {
            mutate::mutate(&mut input, pick(rng), rng);
        }
        if rng.u8(..4) != 0 {
            (self.mend)(&mut input);
        }
        input
    }

    /// Runs the parser on one input, and panics if the parser does or exceeds its memory bound.
    fn attempt<T>(&self, input: &[u8], parse: impl FnOnce(&[u8]) -> T) -> T {
        let mut outcome = None;
        let memory = allocation_counter::measure(|| {
            outcome = panic::catch_unwind(AssertUnwindSafe(|| parse(input))).ok();
        });
        let Some(outcome) = outcome else { panic!("{} panics on {}", self.name, literal(input)) };
        let (peak, bound) = (memory.bytes_max, self.allowance + BYTES_PER_BYTE * input.len());
        assert!(peak <= bound as u64, "{} allocates {peak} bytes on {}", self.name, literal(input));
        outcome
    }
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("bad {name}")))
}

/// Formats `input` as a Rust byte string, to be pasted into a test.
fn literal(input: &[u8]) -> String {
    format!("b\"{}\"", input.escape_ascii())
}
