//! Tests the history of changes that watches read.

use super::*;
use Condition::Always;

const MINUTE_MS: u64 = 60_000;

impl Replica {
    /// Turns history on, or keeps it on, and returns the partition's last version.
    fn watch(&mut self, elapsed_ms: u64) -> Version {
        match self.act_at((elapsed_ms, 0), Action::Watch(owned())) {
            Reply::Position(last) => last,
            other => panic!("{other:?}"),
        }
    }

    /// The changes after a version, read one at a time: `+key` for a write and `-key` for a deletion.
    fn changes(&self, mut after: Version) -> Option<String> {
        let mut all = Vec::new();
        loop {
            let scan = ChangeScan { span: Span::new(None, None), after, max_weight: 1 };
            let Reply::Changes(page) = self.ask(&Query::Changes(owned(), scan)) else {
                return None;
            };
            assert!(page.changes.iter().all(|it| after < it.version && it.version <= page.through));
            all.extend(
                page.changes
                    .iter()
                    .map(|it| format!("{}{}", if it.value.is_some() { '+' } else { '-' }, it.key)),
            );
            if page.is_last {
                return Some(all.join(" "));
            }
            after = page.through;
        }
    }
}

fn put(key: &str) -> Operation<'_> {
    Operation::Put(key, Always, b"")
}

#[test]
fn history_has_every_write_and_deletion_in_order_and_no_touch() {
    for engine in ENGINES {
        let (mut replica, ttl) = (Replica::new(engine), Duration::from_secs(1));
        let start = replica.watch(10);
        let operations = vec![
            put("a"),
            put("a"),
            Operation::Delete("a", Always),
            Operation::Delete("absent", Always),
            Operation::Increment("b", Always, 1),
            put("c"),
            Operation::DeleteRange(Span::new(None, None)),
            put("d"),
            Operation::Touch("d", Always, ttl),
        ];
        replica.act_at((20, 0), Action::Batch(batch(Mode::Separate, operations)));
        let aborted = vec![put("e"), Operation::Check("e", Condition::Absent)];
        replica.act_at((30, 0), Action::Batch(batch(Mode::Atomic, aborted)));
        replica.tick((2000, 0));
        assert_eq!(replica.copied().changes(start).unwrap(), "+a +a -a +b +c -b -c +d -d");
    }
}

#[test]
fn a_partition_that_nobody_watches_keeps_nothing_and_its_deletions_take_no_version() {
    let mut replica = Replica::new(Engine::Memory);
    let sizes = (0..3).map(|round| {
        assert_eq!(replica.operate_at(10, put("k")), Outcome::Written(Version(FIRST + round)));
        replica.operate_at(10, Operation::Delete("k", Always));
        replica.snapshot_bytes().len()
    });
    assert!(sizes.collect_vec().iter().all_equal());
    assert_eq!((replica.changes(Version(FIRST + 2)), replica.wake_ms()), (None, None));
}

#[test]
fn a_position_is_good_for_over_five_minutes_and_is_refused_once_its_changes_have_gone() {
    for engine in ENGINES {
        let (mut replica, mut positions, mut sizes) =
            (Replica::new(engine), Vec::new(), Vec::new());
        for now in (1..30).map(|minute| minute * MINUTE_MS) {
            positions.push(replica.watch(now));
            replica.operate_at(now, Operation::Put("k", Always, &[0; 1000]));
            replica.tick((now, 0));
            for (age, &position) in positions.iter().rev().enumerate() {
                let changes = replica.changes(position).map(|it| it.split(' ').count());
                assert_eq!(changes, (age < 6).then_some(age + 1), "{age} minutes old");
            }
            sizes.push(replica.snapshot_bytes().len());
        }
        assert!(sizes.iter().all(|&size| size < 10_000), "{sizes:?}");
    }
}

#[test]
fn history_goes_off_when_nobody_watches_and_an_old_position_stays_refused_when_it_is_on_again() {
    let mut replica = Replica::new(Engine::Memory);
    replica.watch(10);
    replica.operate_at(20, Operation::Put("k", Always, &[0; 1000]));
    let last = replica.watch(30);
    (1..10).for_each(|minute| replica.tick((minute * MINUTE_MS, 0)));
    replica.operate_at(10 * MINUTE_MS, Operation::Delete("k", Always));
    assert_eq!(replica.wake_ms(), None);
    assert!(replica.snapshot_bytes().len() < 200);

    let again = replica.watch(11 * MINUTE_MS);
    assert_eq!([last, again].map(|it| replica.changes(it)), [None, Some(String::new())]);
}

#[test]
fn a_position_that_the_partition_has_not_reached_is_refused() {
    let mut replica = Replica::new(Engine::Memory);
    let Version(last) = replica.watch(10);
    assert_eq!(replica.changes(Version(last + 1)), None);
}

#[test]
fn a_history_over_its_limit_loses_its_oldest_changes_and_refuses_their_positions() {
    let (mut replica, value) = (Replica::new(Engine::Memory), vec![0; 4 << 20]);
    let Version(start) = replica.watch(10);
    (0..70).for_each(|_| _ = replica.operate_at(20, Operation::Put("k", Always, &value)));
    let is_kept = |puts| {
        replica.ask(&Query::Position(owned(), Some(Version(start + puts)))) != Reply::NoHistory
    };
    assert_eq!([0, 7, 8, 70].map(is_kept), [false, false, true, true]);
    assert_eq!(replica.changes(Version(start + 68)).unwrap(), "+k +k");
}

#[test]
fn hand_overs_that_are_called_off_do_not_keep_history_on() {
    let mut replica = Replica::new(Engine::Memory);
    let start = replica.watch(10);
    for minute in 1..10 {
        let (id, region) = (HandOverId(minute), Region::new("m", Some("x")));
        let transfer = Transfer { id, from: PARTITION, to: PartitionId(3), region };
        for step in [hand_over::Step::Freeze(transfer), hand_over::Step::Thaw] {
            replica.act_at((minute * MINUTE_MS, 0), Action::HandOver(id, step));
        }
        replica.tick((minute * MINUTE_MS, 0));
        assert_eq!(replica.changes(start).is_some(), minute < 8, "after {minute} minutes");
    }
}
