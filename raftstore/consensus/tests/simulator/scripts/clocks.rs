//! Leases end on time by the partition clock, across changes of leader and restarts. The oracle checks
//! every entry's clock reading, and in all runs each wall clock reading is random.

use consensus::Elapsed;

use super::*;

const MINUTE: Duration = Duration::from_secs(60);

/// A cluster whose group has taken a lease with its fourth write, and the time of that write.
fn leased(length: Duration, on_disk: bool) -> (Cluster, Duration) {
    let mut cluster = settled(Config { lease: Some(length), on_disk, ..Config::default() });
    cluster.write_many(3);
    let taken = cluster.world.elapsed();
    cluster.propose(A, GROUP);
    cluster.run_for(TIMEOUT);
    (cluster, taken)
}

fn await_expiry(cluster: &mut Cluster) -> Duration {
    while cluster.state(B, GROUP).writes < 4 || cluster.state(B, GROUP).wake.is_some() {
        assert!(cluster.world.elapsed() < MINUTE * 30, "the lease never ends");
        cluster.run_for(TIMEOUT / 10);
    }
    cluster.world.elapsed()
}

#[test]
fn an_idle_lease_ends_on_time_and_then_costs_no_timer() {
    let (mut cluster, taken) = leased(TIMEOUT * 5, false);
    let lasted = await_expiry(&mut cluster) - taken;
    assert!((TIMEOUT * 5..TIMEOUT * 6).contains(&lasted), "{lasted:?}");
    cluster.settle();
    let last = cluster.status(A, GROUP).last;
    cluster.run_for(MINUTE * 2);
    assert_eq!(cluster.status(A, GROUP).last, last);
}

#[test]
fn a_new_leader_ends_the_lease_on_time() {
    let (mut cluster, taken) = leased(TIMEOUT * 10, false);
    cluster.crash(A);
    let lasted = await_expiry(&mut cluster) - taken;
    assert!((TIMEOUT * 10..TIMEOUT * 11).contains(&lasted), "{lasted:?}");
}

#[test]
fn a_restart_of_all_nodes_lengthens_a_lease_by_under_a_minute_even_with_an_empty_log() {
    for on_disk in [false, true] {
        let (mut cluster, taken) = leased(MINUTE * 5, on_disk);
        cluster.run_for(MINUTE * 3 + TIMEOUT * 30);
        for node in [A, B, C] {
            cluster.compact(node, GROUP);
        }
        cluster.run_for(TIMEOUT);
        [A, B, C].into_iter().for_each(|node| cluster.crash(node));
        cluster.heal();
        let lasted = await_expiry(&mut cluster) - taken;
        assert!((MINUTE * 5..MINUTE * 6).contains(&lasted), "{lasted:?}");
    }
}

#[test]
fn a_follower_that_was_filled_by_a_snapshot_continues_the_clock() {
    let mut cluster = voters(3);
    cluster.crash(C);
    cluster.run_for(MINUTE);
    cluster.write_many(1);
    cluster.compact(A, GROUP);
    cluster.heal_and_settle();
    let transfer = cluster.transfer(A, GROUP, C);
    assert_eq!(cluster.finish(transfer), Ok(()));
    cluster.settle();
    assert!(cluster.stored_state(C, GROUP).unwrap().clock > Elapsed(60_000));
}
