//! Leadership transfers, and successors that lag, stall or cannot win.

use consensus::{Failure, MemberChange, MemberType};

use super::*;
use crate::harness::{Path, milliseconds};

#[test]
fn a_successor_finishes_a_joint_change_with_its_apply_stuck() {
    let mut cluster = founded_by(3, 4);
    let swap = [MemberChange::Add(D, MemberType::Active), MemberChange::Remove(C)];
    cluster.change(A, GROUP, &swap).unwrap();
    cluster.run_until(|cluster| cluster.status(A, GROUP).view.membership.is_joint());

    let (joint, transfer) = (cluster.status(A, GROUP).last, cluster.transfer(A, GROUP, B));
    let reports = cluster.count(Path::ApplyReport);
    cluster.run_until(|cluster| cluster.count(Path::ApplyReport) > reports);
    cluster.block_apply(B, GROUP, true);
    assert_eq!(cluster.finish(transfer), Ok(()));
    let repeat = cluster.change(B, GROUP, &swap);
    assert_eq!(cluster.finish(repeat), Ok(()));
    assert!(cluster.state(B, GROUP).applied < joint, "B has not applied the joint membership");

    cluster.heal_and_settle();
    assert_eq!(cluster.members(B), [A, B, D].map(|node| (node, MemberType::Active)));
}

#[test]
fn a_stalled_replica_is_not_handed_the_group() {
    let mut cluster = voters(3);
    cluster.block_apply(B, GROUP, true);
    cluster.write(GROUP);
    cluster.run_until(|cluster| cluster.count(Path::StalledApply) == 1);
    cluster.run_for(milliseconds(50));

    let transfer = cluster.transfer(A, GROUP, B);
    cluster.write(GROUP);
    assert_eq!(cluster.finish(transfer), Err(Failure::NotCaughtUp(B)));
    assert!(cluster.leads(A));
}

#[test]
fn an_invited_successor_that_cannot_win_leaves_the_leader_in_place() {
    let mut cluster = voters(5);
    let term = cluster.term(A);
    for peer in [C, D, E] {
        cluster.block(B, peer);
    }
    let transfer = cluster.transfer(A, GROUP, B);
    assert_eq!(cluster.finish(transfer), Err(Failure::Interrupted));
    assert_eq!(cluster.count(Path::TimeoutNow), 1);

    cluster.write(GROUP);
    assert_eq!((cluster.leader(GROUP), cluster.term(A)), (Some(A), term));
}

#[test]
fn a_successor_wins_though_the_leader_answers_before_the_other_voters() {
    let mut cluster = voters(5);
    for peer in [C, D, E] {
        cluster.block(peer, B);
    }
    let transfer = cluster.transfer(A, GROUP, B);
    cluster.run_for(milliseconds(50));
    cluster.unblock_all();
    assert_eq!(cluster.finish(transfer), Ok(()));
}

#[test]
fn a_lagging_successor_is_caught_up_first() {
    let mut cluster = voters(3);
    cluster.intercept(|_, to, message| to == C && has_entries(message));
    cluster.write_many(5);
    let transfer = cluster.transfer(A, GROUP, C);
    cluster.write(GROUP);
    assert_eq!(cluster.count(Path::TimeoutNow), 0);

    cluster.stop_intercepting();
    assert_eq!(cluster.finish(transfer), Ok(()));
    assert!(cluster.leads(C));
}
