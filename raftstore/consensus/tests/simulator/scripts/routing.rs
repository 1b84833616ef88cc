//! How a request reaches its leader, what its caller is told when that fails, and when founders may
//! start.

use consensus::Settings;
use consensus::host::Refusal;

use super::*;
use crate::harness::{Path, Routing, milliseconds};

const WAITING: Routing = Routing::Local(Duration::from_secs(10));
const LARGE: usize = 1000;

/// Three nodes, on which [`LARGE`] bytes are large and fill a link's bulk window.
fn slow_for_large(groups: u64) -> Cluster {
    let settings = Settings {
        large_bytes: LARGE,
        window_bytes: LARGE,
        forward_bytes: LARGE,
        ..Settings::default()
    };
    settled(Config { groups, settings, ..Config::default() })
}

#[test]
fn a_forwarded_write_whose_link_ends_is_of_unknown_outcome_and_is_not_sent_again() {
    let mut cluster = voters(3);
    let write = cluster.prepare(GROUP, false, 0);
    cluster.block(A, B);
    let sent = cluster.submit_by(WAITING, B, write).unwrap();
    cluster.run_until(|cluster| cluster.outcome(sent).is_some());
    assert_eq!(cluster.outcome(sent), Some(Err(Refusal::OutcomeUnknown)));
    cluster.heal_and_settle();
    assert_eq!((cluster.state(B, GROUP).writes, cluster.count(Path::Forward)), (1, 1));
}

#[test]
fn writes_that_a_former_leader_sends_back_reach_the_new_one_in_order() {
    let mut cluster = voters(3);
    cluster.block(C, A);
    let send = |cluster: &mut Cluster| {
        let write = cluster.prepare(GROUP, false, 0);
        cluster.submit_by(WAITING, C, write)
    };
    let early = send(&mut cluster);
    let transfer = cluster.transfer(A, GROUP, B);
    assert_eq!(cluster.finish(transfer), Ok(()));
    cluster.run_for(milliseconds(50));
    let late = send(&mut cluster);
    cluster.run_for(milliseconds(50));
    assert_eq!(cluster.state(B, GROUP).writes, 0, "the second waits for the first");
    cluster.unblock_all();
    assert_eq!([early, late].map(|write| cluster.finish(write)), [Ok(()), Ok(())]);
    assert_eq!(cluster.count(Path::Redirect), 1);
}

#[test]
fn a_small_write_passes_the_large_ones_of_another_group() {
    let (mut cluster, other) = (slow_for_large(4), PartitionId(3));
    cluster.world.network.bulk_time = TIMEOUT * 8;
    let large = [A, B].map(|node| {
        let write = cluster.prepare(GROUP, false, LARGE);
        cluster.submit_by(WAITING, node, write).unwrap();
        write
    });
    for node in [A, B] {
        let small = cluster.prepare(other, false, 0);
        let sent = cluster.submit_by(WAITING, node, small);
        assert_eq!(cluster.finish(sent), Ok(()));
    }
    assert!(!large.iter().any(|&write| cluster.is_acknowledged(write)));
    cluster.run_until(|cluster| large.iter().all(|&write| cluster.is_acknowledged(write)));
    assert_eq!(cluster.count(Path::Rejection), 0);
}

#[test]
fn large_writes_that_find_no_room_in_time_are_dropped_and_never_applied() {
    let mut cluster = slow_for_large(1);
    cluster.world.network.bulk_time = TIMEOUT * 30;
    let sent = [A, A, A, B, B].map(|node| {
        let write = cluster.prepare(GROUP, false, LARGE);
        cluster.submit_by(Routing::Local(TIMEOUT / 10), node, write).unwrap()
    });
    cluster.run_for(TIMEOUT / 2);
    let dropped = Some(Err(Refusal::Overloaded));
    assert_eq!([1, 2, 4].map(|at| cluster.outcome(sent[at])), [(); 3].map(|()| dropped.clone()));
    cluster.heal_and_settle();
    assert!(cluster.state(A, GROUP).writes <= 2);
}

#[test]
fn one_groups_large_writes_do_not_keep_anothers_from_being_forwarded() {
    let mut cluster = slow_for_large(7);
    cluster.world.network.bulk_time = TIMEOUT * 30;
    let reserved = PartitionId(1);
    let transfer = cluster.transfer(B, reserved, A);
    assert_eq!(cluster.finish(transfer), Ok(()));
    cluster.settle();
    let mut is_forwarded = |group| {
        let (write, before) = (cluster.prepare(group, false, LARGE), cluster.count(Path::Forward));
        cluster.submit_by(WAITING, B, write).unwrap();
        cluster.flush(B);
        cluster.count(Path::Forward) > before
    };
    // `A` leads all these groups. The first write fills one window, and the third fills the other.
    let groups = [GROUP, GROUP, PartitionId(3), PartitionId(6), reserved];
    assert_eq!(groups.map(&mut is_forwarded), [true, false, true, false, true]);
}

#[test]
fn founders_wait_until_each_has_met_all_the_others() {
    let mut cluster = Cluster::stopped(Config { have_met: false, ..Config::default() });
    [A, B].into_iter().for_each(|node| cluster.restart(node));
    cluster.run_for(TIMEOUT * 10);
    assert_eq!((cluster.leader(GROUP), cluster.count(Path::Message)), (None, 0));
    cluster.restart(C);
    cluster.write(GROUP);
}
