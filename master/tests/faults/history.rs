//! What the clients saw, and whether one copy of each key could have shown it.
//!
//! The search is porcupine's. This file gives it the model: a register whose versions only grow.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use itertools::Itertools;
use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};

use crate::network::Host;

/// A key that is not judged in this time fails the run.
const SEARCH_TIME: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub(crate) volume: &'static str,
    pub(crate) name: String,
}

/// No two writes of a run have the same value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Value(pub(crate) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Item {
    pub(crate) value: Value,
    pub(crate) version: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Condition {
    Always,
    /// Compare-and-swap: the key must still be as the client last saw it.
    Unchanged(Option<Item>),
}

/// An operation and its answer. One that was said not to be applied is left out of the history, so
/// nothing explains its value if that is ever read.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    Read(Option<Item>),
    Wrote(Condition, Item),
    ConditionFailed(Condition),
    Deleted { existed: bool },
    MayWrite(Condition, Value),
    MayDelete,
}

impl Step {
    /// A step whose outcome is unknown may take effect at any time after its call, or never.
    pub(crate) fn is_unknown(self) -> bool {
        matches!(self, Self::MayWrite(..) | Self::MayDelete)
    }
}

/// Times are since the start of the run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    pub(crate) called: Duration,
    pub(crate) returned: Duration,
    pub(crate) host: Host,
    pub(crate) step: Step,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Register {
    value: Option<Value>,
    /// The highest version that the key has shown.
    version: u64,
    /// The value's writer got no answer, so its version is known only to be higher.
    is_unversioned: bool,
}

impl Register {
    fn holding(Item { value, version }: Item) -> Self {
        Self { value: Some(value), version, is_unversioned: false }
    }

    fn emptied(self) -> Self {
        Self { value: None, version: self.version, is_unversioned: false }
    }

    fn meets(self, condition: Condition) -> bool {
        match condition {
            Condition::Always => true,
            Condition::Unchanged(seen) => self.value == seen.map(|item| item.value),
        }
    }

    fn shows(self, item: Item) -> bool {
        self.value == Some(item.value)
            && match self.is_unversioned {
                true => item.version > self.version,
                false => item.version == self.version,
            }
    }
}

impl Model for Register {
    type State = Self;
    type Op = Step;
    type Metadata = ();

    fn init() -> Self {
        Self::default()
    }

    fn step(&now: &Self, &step: &Step) -> (bool, Self) {
        match step {
            Step::Read(None) => (now.value.is_none(), now),
            Step::Read(Some(item)) => (now.shows(item), Self::holding(item)),
            Step::Wrote(condition, item) => {
                (now.meets(condition) && item.version > now.version, Self::holding(item))
            }
            Step::ConditionFailed(condition) => (!now.meets(condition), now),
            Step::Deleted { existed } => (existed == now.value.is_some(), now.emptied()),
            Step::MayWrite(condition, value) if now.meets(condition) => {
                (true, Self { value: Some(value), is_unversioned: true, ..now })
            }
            Step::MayWrite(..) => (true, now),
            Step::MayDelete => (true, now.emptied()),
        }
    }
}

fn is_linearizable(events: &[Event]) -> bool {
    let operation = |event: &Event| Operation::<Register> {
        client_id: None,
        call_time: event.called.as_nanos() as i64,
        // A step that takes effect after all others is the same as one that never does.
        return_time: match event.step.is_unknown() {
            true => i64::MAX,
            false => event.returned.as_nanos() as i64,
        },
        op: event.step,
        metadata: None,
    };
    let verdict =
        check_operations_timeout(&events.iter().map(operation).collect_vec(), SEARCH_TIME);
    assert_ne!(verdict, CheckResult::Unknown, "the checker gave up on {events:#?}");
    verdict == CheckResult::Ok
}

#[derive(Default)]
pub(crate) struct History(pub(crate) BTreeMap<Key, Vec<Event>>);

impl History {
    /// The part of the history whose keys are not linearizable.
    pub(crate) fn violations(mut self) -> Self {
        self.0.retain(|_, events| !is_linearizable(events));
        self
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (Key { volume, name }, events) in &self.0 {
            writeln!(f, "{volume}/{name}")?;
            for event in events.iter().sorted_by_key(|event| event.called) {
                let [from, to] = [event.called, event.returned].map(|time| time.as_secs_f64());
                writeln!(f, "  {from:.4} to {to:.4} s, node {}: {:?}", event.host, event.step)?;
            }
        }
        Ok(())
    }
}

mod tests {
    use super::Condition::{Always, Unchanged};
    use super::Step::*;
    use super::*;

    const A: Item = Item { value: Value(1), version: 10 };
    const B: Item = Item { value: Value(2), version: 20 };
    const C: Item = Item { value: Value(3), version: 30 };

    fn event(called: u64, returned: u64, step: Step) -> Event {
        let [called, returned] = [called, returned].map(Duration::from_secs);
        Event { called, returned, host: 1, step }
    }

    /// Each step ends before the next begins.
    fn passes(steps: &[Step]) -> bool {
        let events = (0..).zip(steps).map(|(at, &step)| event(2 * at, 2 * at + 1, step));
        is_linearizable(&events.collect_vec())
    }

    #[test]
    fn the_checker_rejects_a_stale_read_and_a_lost_write() {
        assert!(passes(&[Wrote(Always, A), Wrote(Always, B), Read(Some(B))]));
        assert!(!passes(&[Wrote(Always, A), Wrote(Always, B), Read(Some(A))]));
        assert!(!passes(&[Wrote(Always, A), Read(None)]));
        assert!(!passes(&[Wrote(Always, A), Deleted { existed: false }]));
        assert!(!passes(&[Wrote(Always, A), Deleted { existed: true }, Read(Some(A))]));
    }

    #[test]
    fn the_checker_rejects_a_value_that_was_said_not_to_be_applied() {
        assert!(!passes(&[Wrote(Always, A), Read(Some(B))]));
    }

    #[test]
    fn the_checker_lets_reads_during_a_write_go_forward_but_not_back() {
        let reading = |first, second| {
            let writes = [event(0, 1, Wrote(Always, A)), event(2, 9, Wrote(Always, B))];
            let reads = [event(3, 4, Read(Some(first))), event(5, 6, Read(Some(second)))];
            is_linearizable(&[writes, reads].concat())
        };
        assert!(reading(A, A) && reading(A, B) && reading(B, B));
        assert!(!reading(B, A));
    }

    #[test]
    fn the_checker_lets_one_swap_win() {
        let (first, seen) = (Wrote(Always, A), Unchanged(Some(A)));
        assert!(passes(&[first, Wrote(seen, B), ConditionFailed(seen)]));
        assert!(!passes(&[first, Wrote(seen, B), Wrote(seen, C)]));
        assert!(!passes(&[first, ConditionFailed(seen)]));
        assert!(!passes(&[first, MayWrite(Unchanged(None), B.value), Read(Some(B))]));
    }

    #[test]
    fn the_checker_lets_an_unknown_write_apply_late_or_never_but_not_twice() {
        let unknown = MayWrite(Always, B.value);
        assert!(passes(&[unknown, Wrote(Always, A), Read(Some(A))]));
        assert!(passes(&[unknown, Wrote(Always, A), Read(Some(A)), Read(Some(B))]));
        let again = Item { version: 40, ..B };
        assert!(!passes(&[unknown, Read(Some(B)), Wrote(Always, C), Read(Some(again))]));
        assert!(!passes(&[unknown, Read(Some(B)), Read(Some(again))]));
    }

    #[test]
    fn the_checker_rejects_a_version_that_goes_back() {
        assert!(!passes(&[Wrote(Always, B), Deleted { existed: true }, Wrote(Always, A)]));
    }
}
