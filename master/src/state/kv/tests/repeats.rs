//! Tests that a command with a request id is applied once.

use raftstore::RequestId;

use super::*;

const MINUTE: Duration = Duration::from_secs(60);

impl Replica {
    fn at(&self, elapsed: Duration, data: Vec<u8>) -> Command {
        Command::new(self.index() + 1, self.now, data.into()).with_elapsed(elapsed)
    }

    pub(super) fn keyed(&mut self, id: u128, elapsed: Duration, write: &Write) -> Reply {
        let command = self.at(elapsed, format::encode(write)).with_request_id(RequestId::from(id));
        self.log.push(command.clone());
        let reply = self.machine.apply(&command).unwrap();
        self.stage(command.index());
        format::decode(&reply).unwrap()
    }

    /// Runs the ticks that are due by `elapsed`, and returns how many that took.
    fn tick_until(&mut self, elapsed: Duration) -> usize {
        let mut ticks = 0;
        while self.machine.next_wake().is_some_and(|wake| wake <= elapsed) {
            self.machine.on_tick(&self.at(elapsed, Vec::new())).unwrap();
            ticks += 1;
        }
        ticks
    }
}

fn advance(name: &str) -> Write<'_> {
    Write { epoch: EPOCH, action: Action::Advance { name, count: 1 } }
}

#[test]
fn a_repeat_gets_the_first_reply_for_ten_minutes_at_least_even_through_a_snapshot() {
    for engine in ENGINES {
        let (mut original, first_use) = (Replica::new(engine), 10 * MINUTE - MINUTE / 60);
        assert_eq!(original.keyed(1, first_use, &advance("a")), Reply::Advanced(FIRST));
        let mut replica = Replica::new(engine);
        replica.machine.restore(&mut &original.snapshot_bytes()[..]).unwrap();

        let later = first_use + 10 * MINUTE;
        assert_eq!(replica.tick_until(later), 0);
        assert_eq!(replica.keyed(1, later, &advance("a")), Reply::Advanced(FIRST));
        assert_eq!(replica.keyed(1, later, &advance("b")), Reply::IdReused);
        assert_eq!(replica.keyed(1, 20 * MINUTE, &advance("a")), Reply::Advanced(FIRST + 1));
    }
}

#[test]
fn a_refusal_of_the_route_is_not_kept() {
    let mut replica = Replica::new(Engine::Disk);
    assert_eq!(replica.keyed(1, MINUTE, &advance("x")), Reply::WrongRoute);
    assert_eq!(replica.keyed(1, MINUTE, &advance("a")), Reply::Advanced(FIRST));
}

#[test]
fn one_tick_removes_all_replies_of_a_period_and_then_ticks_stop() {
    for engine in ENGINES {
        let mut replica = Replica::new(engine);
        let claim = Write { epoch: EPOCH, action: Action::Claim { point: "", hash: [0; 16] } };
        let empty = replica.snapshot_bytes();
        (0..20_001).for_each(|id| _ = replica.keyed(id, MINUTE, &claim));
        replica.keyed(30_000, 11 * MINUTE, &claim);
        assert_eq!([11, 12, 21].map(|minutes| replica.tick_until(minutes * MINUTE)), [0, 1, 0]);
        assert_eq!(replica.keyed(30_000, 21 * MINUTE, &advance("a")), Reply::IdReused);
        assert_eq!(replica.tick_until(22 * MINUTE), 1);
        replica.stage(replica.index() + 1);
        assert_eq!((replica.machine.next_wake(), replica.snapshot_bytes()), (None, empty));
    }
}

#[test]
fn new_ids_are_refused_while_the_replies_are_over_their_limit() {
    let value = vec![7; 4 << 20];
    let batch = |operation| {
        let batch = Batch { mode: Mode::Atomic, allowance: u32::MAX, operations: vec![operation] };
        Write { epoch: EPOCH, action: Action::Batch(batch) }
    };
    for (engine, kept) in [(Engine::Memory, 32), (Engine::Disk, 34)] {
        let mut replica = Replica::new(engine);
        replica.write(&batch(Operation::Put("a", Condition::Always, &value)));
        let get = batch(Operation::Get("a", Condition::Always));
        let is_kept = |id: &u128| replica.keyed(*id, MINUTE, &get) != Reply::TooManyIds;
        assert_eq!((0..34).filter(is_kept).count(), kept);
        assert!(matches!(replica.keyed(0, MINUTE, &get), Reply::Outcomes(_)));
        assert_eq!(replica.tick_until(20 * MINUTE), 1);
        assert!(matches!(replica.keyed(99, 20 * MINUTE, &get), Reply::Outcomes(_)));
    }
}

#[test]
fn a_repeat_is_recognised_in_the_periods_before_and_after_a_restart() {
    let mut replica = Replica::new(Engine::Disk);
    assert_eq!(replica.keyed(1, MINUTE, &advance("a")), Reply::Advanced(FIRST));
    replica.machine.flush().unwrap();
    let mut replica = replica.restarted();
    assert_eq!(replica.keyed(2, MINUTE, &advance("a")), Reply::Advanced(FIRST + 1));
    assert_eq!(replica.keyed(3, 11 * MINUTE, &advance("a")), Reply::Advanced(FIRST + 2));
    for id in 1..=3 {
        let first = Reply::Advanced(FIRST + id - 1);
        assert_eq!(replica.keyed(id.into(), 11 * MINUTE, &advance("a")), first);
    }
}
