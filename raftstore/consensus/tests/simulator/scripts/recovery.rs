//! Recovery from a lost quorum, among survivors that may have missed changes of membership.

use consensus::MemberChange;

use super::*;
use crate::harness::Path;

/// The group moves from `C` to `D` while `C` is away, and takes writes. Then `A` and `B` are lost.
fn moved_on(mut cluster: Cluster) -> Cluster {
    cluster.write_many(1);
    let swap = [MemberChange::Add(D, MemberType::Active), MemberChange::Remove(C)];
    let swapped = cluster.change(cluster.leader(GROUP).unwrap(), GROUP, &swap);
    assert_eq!(cluster.finish(swapped), Ok(()));
    cluster.write_many(3);
    cluster.run_for(TIMEOUT);
    cluster.give_up(&[A, B]);
    cluster
}

fn with_a_stale_survivor() -> Cluster {
    let mut cluster = founded_by(3, 4);
    cluster.crash(C);
    moved_on(cluster)
}

#[test]
fn a_survivor_that_missed_its_removal_stands_down() {
    let mut cluster = with_a_stale_survivor();
    cluster.heal();
    cluster.run_until(|cluster| cluster.leads(D) || cluster.leads(C));
    cluster.run_until(|cluster| cluster.count(Path::Removal) == 1 || cluster.leads(C));
    assert!(cluster.leads(D) && !cluster.leads(C));
    cluster.run_until(|cluster| cluster.state(D, GROUP).writes == 4);
}

#[test]
fn a_stale_survivor_stands_down_for_a_replica_that_is_stored_and_not_open() {
    let mut cluster = with_a_stale_survivor();
    cluster.heal();
    cluster.close(D, GROUP);
    cluster.run_for(TIMEOUT * 20);
    assert!(!cluster.leads(C));
    assert_eq!(cluster.count(Path::Superseded), 1);
}

#[test]
fn a_survivor_waits_for_every_node_and_names_the_one_that_is_missing() {
    let mut cluster = with_a_stale_survivor();
    cluster.restart(C);
    cluster.run_for(TIMEOUT * 20);
    assert!(!cluster.leads(C));
    assert_eq!(cluster.count(Path::MissingSurvivor), 1);
}

#[test]
fn a_founder_that_first_opens_after_a_recovery_does_not_elect_itself() {
    let mut cluster = Cluster::stopped(Config::default());
    [A, B].into_iter().for_each(|node| cluster.restart(node));
    cluster.write_many(3);
    cluster.give_up(&[A, B]);
    for _ in 0..2 {
        cluster.restart(C);
        cluster.run_for(TIMEOUT * 20);
        assert!(!cluster.leads(C), "it would serve an empty group");
        cluster.crash(C);
    }
}
