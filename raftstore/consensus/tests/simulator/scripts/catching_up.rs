//! A follower has caught up only once its state machine has.

use consensus::{Failure, MemberChange};

use super::*;
use crate::harness::Path;

#[test]
fn a_newcomer_gets_its_vote_only_once_it_has_applied_the_log() {
    let mut cluster = founded_by(3, 4);
    cluster.write_many(3);
    cluster.compact(A, GROUP);
    cluster.block_apply(D, GROUP, true);
    let added = cluster.change(A, GROUP, &[MemberChange::Add(D, MemberType::Active)]);
    cluster.run_for(TIMEOUT * 3);
    assert_eq!(cluster.status(D, GROUP).last, cluster.status(A, GROUP).last);
    assert_eq!(cluster.members(A)[3], (D, MemberType::Passive));
    cluster.block_apply(D, GROUP, false);
    assert_eq!(cluster.finish(added), Ok(()));
}

#[test]
fn leadership_is_handed_over_only_once_the_successor_has_applied_the_log() {
    let mut cluster = voters(3);
    cluster.block_apply(B, GROUP, true);
    cluster.write_many(3);
    let transfer = cluster.transfer(A, GROUP, B);
    cluster.run_for(TIMEOUT * 2);
    cluster.write_many(1);
    assert!(cluster.leads(A));
    cluster.block_apply(B, GROUP, false);
    assert_eq!(cluster.finish(transfer), Ok(()));
}

#[test]
fn a_voter_does_not_campaign_while_it_restores_a_snapshot() {
    let mut cluster = voters(3);
    cluster.crash(C);
    cluster.write_many(3);
    cluster.compact(A, GROUP);
    cluster.restart(C);
    cluster.block_apply(C, GROUP, true);
    cluster.run_until(|cluster| cluster.count(Path::Install) == 1);
    cluster.run_for(TIMEOUT / 10);
    cluster.intercept(|from, _, message| from == C && is_request_vote(message));
    cluster.crash(A);
    cluster.block(B, C);
    cluster.run_for(TIMEOUT * 2);
    cluster.unblock(B, C);
    cluster.intercept(|_, _, message| is_request_vote(message));
    cluster.run_for(TIMEOUT * 3 / 2);
    assert!(cluster.stop_intercepting().iter().all(|(from, ..)| *from != C));
}

#[test]
fn a_replaced_leader_does_not_confirm_that_a_change_is_already_in_force() {
    let mut cluster = voters(3);
    cluster.cut_off(&[A]);
    cluster.freeze(A);
    let leader = cluster.await_leader_other_than(A);
    let other = if leader == B { C } else { B };
    cluster.write_many(1);
    let demoted = cluster.change(leader, GROUP, &[MemberChange::Demote(A)]);
    assert_eq!(cluster.finish(demoted), Ok(()));
    cluster.thaw(A);
    let stale = cluster.change(A, GROUP, &[MemberChange::Promote(A), MemberChange::Promote(other)]);
    assert_eq!(cluster.finish(stale), Err(Failure::NotLeader));
}
