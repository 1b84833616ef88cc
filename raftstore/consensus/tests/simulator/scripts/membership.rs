//! Membership changes: replicas come and go, and those that have been removed stay removed.

use consensus::MemberChange::{Add, Remove};
use consensus::MemberType::{Active, Passive, Reserve};
use consensus::{Failure, Index, MemberChange, MembershipError};

use super::*;
use crate::harness::{Path, milliseconds};

#[track_caller]
fn change(cluster: &mut Cluster, changes: &[MemberChange]) -> Result<(), Failure> {
    let request = cluster.change(cluster.leader(GROUP).unwrap(), GROUP, changes);
    cluster.finish(request)
}

#[test]
fn removed_replicas_cannot_form_their_old_quorum() {
    let mut cluster = founded_by(3, 6);
    cluster.intercept(|_, _, message| matches!(message.body, Body::Removed { .. }));
    let moving = [Add(D, Active), Add(E, Active), Add(F, Active), Remove(A), Remove(B), Remove(C)];
    assert_eq!(change(&mut cluster, &moving), Ok(()));
    let leader = cluster.await_leader_other_than(A);
    let elections = cluster.count(Path::Election);

    cluster.cut_off(&[A, B, C]);
    for node in [B, C] {
        cluster.crash(node);
        cluster.restart(node);
    }
    cluster.run_for(TIMEOUT * 10);
    cluster.write(GROUP);
    assert!([B, C].iter().all(|&node| cluster.try_status(node, GROUP).is_some()));

    cluster.heal();
    cluster.run_until(|cluster| {
        [A, B, C].iter().all(|&node| cluster.try_status(node, GROUP).is_none())
    });
    assert_eq!((cluster.leader(GROUP), cluster.count(Path::Election)), (Some(leader), elections));
}

#[test]
fn a_replica_that_moves_away_and_back_is_a_new_one() {
    let mut cluster = voters(3);
    cluster.intercept(|_, to, _| to == C);
    cluster.write(GROUP);
    let stale = cluster.stop_intercepting();
    assert_eq!(change(&mut cluster, &[Remove(C)]), Ok(()));
    cluster.settle();

    assert!(!stale.is_empty());
    for (from, to, message) in stale {
        cluster.deliver(from, to, message);
    }
    assert_eq!(cluster.status(C, GROUP).replica, ReplicaId::NONE);

    assert_eq!(change(&mut cluster, &[Add(C, Active)]), Ok(()));
    cluster.settle();
    assert!(cluster.status(C, GROUP).replica > ReplicaId::FOUNDER);
    assert_eq!(cluster.state(C, GROUP).writes, 1);
}

#[test]
fn a_removal_and_a_return_in_one_turn_do_not_tombstone_the_new_replica() {
    let mut cluster = voters(3);
    cluster.intercept(|_, to, _| to == C);
    assert_eq!(change(&mut cluster, &[Remove(C)]), Ok(()));
    assert_eq!(change(&mut cluster, &[Add(C, Passive)]), Ok(()));
    for (from, to, message) in cluster.stop_intercepting() {
        cluster.deliver(from, to, message);
    }
    cluster.settle();
    assert_eq!(cluster.count(Path::Removal), 1);
    assert_eq!(cluster.members(C), [(A, Active), (B, Active), (C, Passive)]);
}

#[test]
fn a_replica_deleted_during_catch_up_stays_deleted() {
    let mut cluster = founded_by(3, 4);
    cluster.write_many(3);
    cluster.compact(A, GROUP);
    cluster.world.network.snapshot_time = TIMEOUT;
    let adding = cluster.change(A, GROUP, &[Add(D, Active)]);
    cluster.run_until(|cluster| cluster.count(Path::SnapshotSent) == 1);

    cluster.delete(D, GROUP);
    cluster.run_for(milliseconds(50));
    cluster.crash(D);
    cluster.restart(D);
    assert_eq!(cluster.finish(adding), Err(Failure::NotCaughtUp(D)));
    assert_eq!(cluster.count(Path::SnapshotRefused), 1);
    let status = cluster.status(D, GROUP);
    assert_eq!((status.replica, status.last), (ReplicaId::NONE, Index(0)));
}

#[test]
fn a_joint_membership_needs_a_majority_of_each_half() {
    for silent in [[B, C], [D, E]] {
        let mut cluster = founded_by(3, 5);
        assert_eq!(change(&mut cluster, &[Add(D, Passive), Add(E, Passive)]), Ok(()));
        cluster.settle();
        let committed = cluster.status(A, GROUP).committed;

        cluster.intercept(move |from, _, message| {
            silent.contains(&from) && !matches!(message.body, Body::Applied(_))
        });
        let swap =
            cluster.change(A, GROUP, &[Add(D, Active), Add(E, Active), Remove(B), Remove(C)]);
        cluster.run_for(TIMEOUT / 2);
        let status = cluster.status(A, GROUP);
        assert!(status.view.membership.is_joint());
        assert_eq!(status.committed, committed);

        cluster.stop_intercepting();
        assert_eq!(cluster.finish(swap), Ok(()));
    }
}

#[test]
fn a_new_leader_changes_no_member_before_an_entry_of_its_own_has_committed() {
    let mut cluster = founded_by(3, 4);
    cluster.crash(A);
    cluster.intercept(|_, _, message| has_entries(message));
    let leader = cluster.await_leader_other_than(A);
    let adding = cluster.change(leader, GROUP, &[Add(D, Passive)]);
    cluster.run_for(TIMEOUT / 2);
    assert_eq!(cluster.members(leader).len(), 3);

    cluster.stop_intercepting();
    assert_eq!(cluster.finish(adding), Ok(()));
}

#[test]
fn a_leader_that_removes_itself_hands_over_at_once() {
    let mut cluster = voters(3);
    assert_eq!(change(&mut cluster, &[Remove(A)]), Ok(()));
    let took = cluster.run_until(|cluster| cluster.leads(B) || cluster.leads(C));
    assert!(took < TIMEOUT / 10);
    assert_eq!(cluster.try_status(A, GROUP), None);
}

#[test]
fn blank_replicas_never_campaign() {
    let mut cluster = founded_by(1, 3);
    cluster.crash(A);
    cluster.run_for(TIMEOUT * 10);
    assert_eq!((cluster.leader(GROUP), cluster.count(Path::Campaign)), (None, 0));
}

#[test]
fn a_reserve_member_knows_the_leader_and_gets_no_entries() {
    let mut cluster = founded_by(3, 4);
    assert_eq!(change(&mut cluster, &[Add(D, Reserve)]), Ok(()));
    cluster.write(GROUP);
    cluster.settle();
    let status = cluster.status(D, GROUP);
    assert_eq!((status.view, status.last), (cluster.status(A, GROUP).view, Index(0)));
}

#[test]
fn a_change_that_leaves_no_voter_is_refused() {
    let mut cluster = voters(2);
    assert_eq!(change(&mut cluster, &[Remove(A), Remove(B)]), Err(MembershipError::NoVoter.into()));
    assert_eq!(cluster.members(A), [(A, Active), (B, Active)]);
}
