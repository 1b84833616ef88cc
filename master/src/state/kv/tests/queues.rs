//! Tests the queue of those who wait for a lock.

use raftstore_api::limits::MAX_WAITERS_PER_LOCK;

use super::*;

const NAME: &str = "lock";
const LEASE: Duration = Duration::from_secs(60);

/// The first waiter of a line of its own.
fn waiter(line: u64) -> Waiter {
    Waiter { ticket: Ticket { line: LineId(line), number: 0 }, leads_line: true, may_undo: true }
}

impl Replica {
    /// Has `owner` ask for the lock, and returns whether it holds it then.
    fn bid(&mut self, at_ms: u64, owner: &str, waiter: Option<Waiter>) -> bool {
        let (name, lease) = (NAME, LEASE);
        let action = waiter.map_or(Action::Acquire { name, owner, lease }, |waiter| {
            Action::Await { name, owner, lease, waiter }
        });
        matches!(self.act_at((at_ms, 0), action), Reply::Held(holder) if holder.owner == owner)
    }

    fn release(&mut self, at_ms: u64, owner: &str) {
        assert_eq!(self.act_at((at_ms, 0), Action::Release { name: NAME, owner }), Reply::Done);
    }
}

/// A replica where `ann` holds the lock, and `bob` and then `cat` wait for it.
fn contended(engine: Engine) -> Replica {
    let mut replica = Replica::new(engine);
    let bids = [("ann", None), ("bob", Some(waiter(1))), ("cat", Some(waiter(2)))];
    assert_eq!(bids.map(|(owner, waiter)| replica.bid(10, owner, waiter)), [true, false, false]);
    replica
}

#[test]
fn a_free_lock_is_kept_for_the_first_waiter() {
    for engine in ENGINES {
        let mut replica = contended(engine).copied();
        assert!(replica.bid(15, "ann", None), "the holder renews whoever waits");
        replica.release(20, "ann");
        let turns = [1, 2].map(|line| replica.ask(&Query::IsTurnOf(NAME, waiter(line))));
        assert_eq!(turns, [Reply::IsTurn(true), Reply::IsTurn(false)]);
        let bids = [("ann", None), ("cat", Some(waiter(2))), ("bob", Some(waiter(1)))];
        assert_eq!(
            bids.map(|(owner, waiter)| replica.bid(30, owner, waiter)),
            [false, false, true]
        );
        replica.release(40, "bob");
        assert!(replica.bid(50, "cat", Some(waiter(2))));
    }
}

#[test]
fn a_waiter_that_leaves_or_falls_silent_does_not_keep_the_lock_from_the_next() {
    let mut replica = contended(Engine::Memory);
    replica.release(20, "ann");
    let mut silent = replica.copied();
    assert_eq!([4010, 4011].map(|at_ms| silent.bid(at_ms, "cat", Some(waiter(2)))), [false, true]);

    let leave = || Action::Leave { name: NAME, ticket: waiter(1).ticket };
    let mut granted = replica.copied();
    assert!(granted.bid(30, "bob", Some(waiter(1))));
    for mut replica in [replica, granted] {
        replica.act_at((40, 0), leave());
        assert!(replica.bid(50, "cat", Some(waiter(2))));
    }
}

#[test]
fn a_leave_that_an_election_has_delayed_still_gives_the_lock_back() {
    let mut replica = Replica::new(Engine::Memory);
    assert!(replica.bid(29_000, "bob", Some(waiter(1))));
    replica.tick((58_000, 0));
    replica.act_at((59_000, 0), Action::Leave { name: NAME, ticket: waiter(1).ticket });
    assert!(replica.bid(59_001, "cat", None));
}

#[test]
fn a_lock_that_a_waiter_has_taken_and_released_leaves_no_record() {
    let sizes = [None, Some(waiter(1))].map(|waiter| {
        let mut replica = Replica::new(Engine::Memory);
        assert!(replica.bid(10, "bob", waiter));
        replica.release(20, "bob");
        replica.snapshot_bytes().len()
    });
    assert_eq!(sizes[0], sizes[1]);
}

#[test]
fn a_late_leave_does_not_free_a_lock_that_its_owner_has_since_been_told_it_holds() {
    let mut replica = Replica::new(Engine::Memory);
    assert!(replica.bid(10, "bob", Some(waiter(1))) && replica.bid(20, "bob", None));
    replica.act_at((30, 0), Action::Leave { name: NAME, ticket: waiter(1).ticket });
    assert!(!replica.bid(40, "cat", None));
}

#[test]
fn a_queue_has_a_limit_and_goes_by_itself() {
    let mut replica = Replica::new(Engine::Memory);
    replica.bid(10, "ann", None);
    let before = replica.snapshot_bytes().len();
    let mut join = |line| {
        replica.act_at(
            (10, 0),
            Action::Await { name: NAME, owner: "bob", lease: LEASE, waiter: waiter(line) },
        )
    };
    assert!((0..MAX_WAITERS_PER_LOCK as u64).all(|line| matches!(join(line), Reply::Queued(_))));
    assert_eq!(join(u64::MAX), Reply::QueueFull);
    assert_eq!(replica.wake_ms(), Some(4011));
    replica.tick((4011, 0));
    assert!(replica.snapshot_bytes().len() < before + 10);
}

#[test]
fn a_token_of_an_earlier_tenure_neither_renews_nor_releases() {
    let (mut replica, owner) = (Replica::new(Engine::Memory), "ann");
    replica.bid(10, owner, None);
    replica.release(20, owner);
    let renew = |token| Action::Renew { name: NAME, owner, lease: LEASE, token: Version(token) };
    let release = |token| Action::ReleaseToken { name: NAME, owner, token: Version(token) };
    assert_eq!(replica.act_at((30, 0), renew(FIRST)), Reply::WrongToken);
    replica.bid(40, owner, None);
    let replies =
        [renew(FIRST), release(FIRST), release(FIRST + 1)].map(|it| replica.act_at((50, 0), it));
    assert_eq!(replies, [Reply::WrongToken, Reply::WrongToken, Reply::Done]);
}
