//! Tests leases under the partition clock, and the change to that clock from the wall clock of format
//! version 1.

use super::*;
use crate::base::timestamp::Timestamp;

const YEAR_MS: u64 = 365 * 86_400_000;
const LEASE: Duration = Duration::from_millis(1000);

impl Replica {
    fn holder(&self) -> Option<String> {
        match self.ask(&Query::Lock("lock")) {
            Reply::Held(holder) => Some(holder.owner),
            _ => None,
        }
    }
}

fn acquire(owner: &str) -> Action<'_> {
    Action::Acquire { name: "lock", owner, lease: LEASE }
}

#[test]
fn a_lease_ends_by_the_partition_clock_and_only_at_an_entry() {
    for engine in ENGINES {
        let mut replica = Replica::new(engine);
        replica.tick((5, YEAR_MS));
        assert_eq!(replica.wake_ms(), None);
        replica.act_at((10, 50 * YEAR_MS), acquire("ann"));
        let refused = replica.act_at((1010, 99 * YEAR_MS), acquire("bob"));
        assert!(matches!(refused, Reply::Held(holder) if holder.owner == "ann"));

        let mut replica = replica.copied();
        assert_eq!((replica.holder().as_deref(), replica.wake_ms()), (Some("ann"), Some(1011)));
        replica.tick((1011, 0));
        assert_eq!((replica.holder(), replica.wake_ms()), (None, None));
    }
}

#[test]
fn a_lease_of_format_version_1_keeps_what_it_had_left_at_the_first_timed_entry() {
    for engine in ENGINES {
        let mut replica = Replica::new(engine);
        replica.act_at((0, YEAR_MS), acquire("ann"));
        replica.tick((7, YEAR_MS + 400));
        assert_eq!(replica.wake_ms(), Some(7 + 600 + 1));
        replica.tick((607, 99 * YEAR_MS));
        assert_eq!(replica.holder().as_deref(), Some("ann"));
        replica.tick((608, 0));
        assert_eq!(replica.holder(), None);
    }
}

#[test]
fn a_restored_lease_has_the_time_left_that_its_backup_gives() {
    let (owner, token) = ("ann".to_owned(), Version(1));
    let dated = Content::DatedLock { owner: owner.clone(), token, end: Timestamp(YEAR_MS + 1000) };
    for content in [Content::Lock { owner, token, left: LEASE }, dated] {
        let mut replica = Replica::new(Engine::Memory);
        let records = vec![Record { name: "lock".into(), content }];
        let chunk =
            BackupChunk { number: ChunkNumber::FIRST, is_last: true, last_version: token, records };
        assert_eq!(replica.act_at((50, YEAR_MS), Action::Load(chunk)), Reply::Done);
        assert_eq!(replica.wake_ms(), Some(50 + 1000 + 1));
    }
}
