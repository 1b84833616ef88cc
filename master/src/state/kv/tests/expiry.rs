//! Tests keys that expire.

use super::*;
use Condition::Always;

const TTL: Duration = Duration::from_millis(1000);

fn expiring(key: &str) -> Operation<'_> {
    Operation::PutExpiring(key, Always, b"1", TTL)
}

#[test]
fn a_key_expires_at_the_first_tick_after_its_time_whatever_the_wall_clock_says() {
    for engine in ENGINES {
        let mut replica = Replica::new(engine);
        replica.operate_at(10, expiring("k"));
        let mut replica = replica.copied();
        replica.tick((1010, u32::MAX.into()));
        assert_eq!((replica.keys().len(), replica.wake_ms()), (1, Some(1011)));
        replica.tick((1011, 0));
        assert_eq!((replica.keys().len(), replica.wake_ms()), (0, None));
    }
}

#[test]
fn a_touch_renews_an_expiry_and_an_increment_keeps_it_and_a_put_or_a_delete_clears_it() {
    for engine in ENGINES {
        let mut replica = Replica::new(engine);
        for key in ["deleted", "incremented", "put", "ranged", "touched"] {
            replica.operate_at(10, expiring(key));
        }
        for operation in [
            Operation::Delete("deleted", Always),
            Operation::Increment("deleted", Always, 1),
            Operation::Increment("incremented", Always, 1),
            Operation::Put("put", Always, b""),
            Operation::DeleteRange(Span::of_prefix("r")),
            Operation::Increment("ranged", Always, 1),
        ] {
            replica.operate_at(500, operation);
        }
        let touches = ["touched", "none"]
            .map(|key| replica.operate_at(500, Operation::Touch(key, Always, TTL)));
        assert_eq!(touches, [Outcome::Written(Version(FIRST + 4)), Outcome::NoKey]);
        replica.tick((1500, 0));
        assert_eq!(replica.keys(), ["deleted", "put", "ranged", "touched"]);
        replica.tick((1501, 0));
        assert_eq!(replica.keys(), ["deleted", "put", "ranged"]);
        assert_eq!(replica.wake_ms(), None);
    }
}

#[test]
fn an_aborted_batch_sets_no_expiry() {
    let mut replica = Replica::new(Engine::Memory);
    replica.operate_at(10, Operation::Put("k", Always, b""));
    let operations =
        vec![Operation::Touch("k", Always, TTL), Operation::Check("k", Condition::Absent)];
    let reply = replica.act_at((20, 0), Action::Batch(batch(Mode::Atomic, operations)));
    assert!(matches!(reply, Reply::Aborted(1, _)));
    assert_eq!(replica.wake_ms(), None);
}

#[test]
fn a_key_that_a_transaction_has_checked_expires_only_after_the_decision_and_holds_up_no_other() {
    let mut replica = Replica::new(Engine::Memory);
    for key in ["checked", "other"] {
        replica.operate_at(10, expiring(key));
    }
    let work = Work::Batch(share(batch(
        Mode::Atomic,
        vec![Operation::Check("checked", Condition::Present)],
    )));
    let proposal = Proposal {
        decider: PartitionId(9),
        others: vec![],
        patience: TTL * 9,
        request: None,
        work,
    };
    replica.act_at((20, 0), Action::Transaction(aged(1), Step::Prepare(proposal)));
    replica.tick((2000, 0));
    assert_eq!(replica.keys(), ["checked"]);
    replica.act_at((2001, 0), Action::Transaction(aged(1), Step::Abort));
    replica.tick((3000, 0));
    assert_eq!(replica.keys(), [""; 0]);
}

#[test]
fn many_keys_that_expire_at_once_go_in_several_ticks() {
    let (mut replica, keys) =
        (Replica::new(Engine::Disk), (0..9000).map(|it| it.to_string()).collect_vec());
    replica.act_at(
        (10, 0),
        Action::Batch(batch(Mode::Separate, keys.iter().map(|key| expiring(key)).collect())),
    );
    let after_a_tick = |_| {
        replica.tick((2000, 0));
        (replica.keys().len(), replica.wake_ms())
    };
    assert_eq!([1, 2, 3].map(after_a_tick), [(5000, Some(1011)), (1000, Some(1011)), (0, None)]);
}
