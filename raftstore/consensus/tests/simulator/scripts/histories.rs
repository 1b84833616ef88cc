//! Histories that must not mix: replicas of one partition id that were founded separately, nodes that
//! have forgotten their writes, and replicas whose committed entries a leader contradicts.

use std::sync::Arc;

use consensus::{Fingerprint, Index, MemberChange, Membership};

use super::*;
use crate::harness::Path;

/// A cluster in which the `impostors` have been given `founders` in place of the group's true founders.
fn start(nodes: u64, impostors: &[NodeId], founders: &[NodeId]) -> Cluster {
    let mut cluster = Cluster::stopped(Config { nodes, ..Config::default() });
    impostors.iter().for_each(|&node| cluster.give_wrong_founders(node, GROUP, founders));
    cluster.heal();
    cluster
}

#[test]
fn a_founder_with_the_wrong_list_removes_nobody_and_both_sides_report_it() {
    let mut cluster = start(3, &[A], &[A]);
    cluster.write_many(3);
    cluster.run_for(TIMEOUT * 5);
    assert_eq!([B, C].map(|node| cluster.state(node, GROUP).writes), [3, 3]);
    assert_eq!(cluster.state(A, GROUP).writes, 0);
    assert_eq!(cluster.count(Path::Removal), 0);
    assert!(cluster.count(Path::Conflict) >= 2);
}

#[test]
fn a_replica_that_was_founded_alone_cannot_be_added() {
    let mut cluster = start(4, &[D], &[D]);
    cluster.write_many(3);
    let added = cluster.change(A, GROUP, &[MemberChange::Add(D, MemberType::Active)]);
    assert_eq!(cluster.finish(added), Err(consensus::Failure::NotCaughtUp(D)));
    assert_eq!(cluster.count(Path::Conflict), 2);
}

#[test]
fn a_second_lone_founding_on_one_node_is_another_history() {
    let founding = |seed| {
        let cluster = settled(Config { seed, nodes: 1, founders: 1, ..Config::default() });
        cluster.fingerprint(A, GROUP)
    };
    assert_ne!(founding(1), founding(2));
}

#[test]
fn a_removal_notice_is_ignored_unless_its_membership_is_later_and_drops_the_replica() {
    let mut cluster = voters(3);
    cluster.write_many(3);
    let members = |nodes: &[NodeId]| Arc::new(Membership::founding(nodes).unwrap());
    let (term, committed) = (cluster.term(A), cluster.status(C, GROUP).committed);
    for (membership, index) in [(members(&[A, B, C]), committed + 1), (members(&[A]), committed)] {
        cluster.deliver(A, C, cluster.between_founders(term, Body::Removed { membership, index }));
    }
    cluster.settle();
    assert_eq!(cluster.count(Path::Removal), 0);
}

#[test]
fn a_founding_membership_removes_nobody_even_under_the_same_fingerprint() {
    let mut cluster = voters(3);
    cluster.crash(C);
    cluster.restart(C);
    let membership = Arc::new(Membership::founding(&[A]).unwrap());
    let notice = Body::Removed { membership, index: Index(1) };
    cluster.deliver(A, C, cluster.between_founders(cluster.term(A), notice));
    cluster.settle();
    assert_eq!(cluster.count(Path::Removal), 0);
}

#[test]
fn a_late_founder_joins_a_group_that_was_founded_under_format_version_1() {
    let mut cluster = Cluster::stopped(Config::default());
    [A, B].into_iter().for_each(|node| cluster.restart(node));
    cluster.write_many(3);
    for node in [A, B] {
        cluster.crash(node);
        cluster.unrecord_founding(node, GROUP);
    }
    cluster.heal_and_settle();
    assert_eq!(cluster.state(C, GROUP).writes, 3);
    assert_eq!(cluster.fingerprint(C, GROUP), Fingerprint::UNRECORDED);
    assert_eq!(cluster.count(Path::Conflict), 0);
}

#[test]
fn a_reused_id_does_not_adopt_a_group_of_format_version_1_that_does_not_list_it() {
    let mut cluster = Cluster::stopped(Config { nodes: 4, ..Config::default() });
    [A, B, C].into_iter().for_each(|node| cluster.restart(node));
    cluster.write_many(3);
    for node in [A, B, C] {
        cluster.crash(node);
        cluster.unrecord_founding(node, GROUP);
    }
    cluster.give_wrong_founders(D, GROUP, &[D, C]);
    cluster.heal();
    cluster.run_for(TIMEOUT * 10);
    assert_ne!(cluster.fingerprint(D, GROUP), Fingerprint::UNRECORDED);
}

#[test]
fn a_node_on_an_older_disk_is_caught_after_all_its_peers_have_restarted() {
    let mut cluster = voters(3);
    let copy = cluster.copy_disk(C);
    cluster.write_many(3);
    cluster.settle();
    cluster.roll_back(C, copy);
    cluster.run_for(TIMEOUT * 2);
    [A, B].into_iter().for_each(|node| cluster.crash(node));
    cluster.heal();
    cluster.run_until(|cluster| !cluster.is_up(C));
    assert!(cluster.is_barred(C));
}

/// `A` and `C` commit writes while `B` is away. `C` is then rolled back to an older disk, and meets
/// only `B`, which cannot tell. Those two commit other writes while `A` is cut off.
fn outvoted_unseen() -> Cluster {
    let mut cluster = voters(3);
    let copy = cluster.copy_disk(C);
    cluster.cut_off(&[B]);
    cluster.write_many(3);
    cluster.run_for(TIMEOUT * 3);
    cluster.cut_off(&[A]);
    cluster.accept_data_loss();
    cluster.roll_back(C, copy);
    cluster.restart(C);
    [(B, C), (C, B)].into_iter().for_each(|(from, to)| cluster.unblock(from, to));
    let leader = cluster.await_leader_other_than(A);
    (0..5).for_each(|_| _ = cluster.propose(leader, GROUP));
    cluster.run_for(TIMEOUT);
    cluster
}

/// Like [`outvoted_unseen`], and then `A` returns.
fn outvoted(leader_compacts: bool) -> Cluster {
    let mut cluster = outvoted_unseen();
    if leader_compacts {
        [B, C].into_iter().for_each(|node| cluster.compact(node, GROUP));
    }
    cluster.unblock_all();
    cluster
}

#[test]
fn a_replica_whose_committed_entries_are_contradicted_stops_and_keeps_them() {
    for leader_compacts in [false, true] {
        let mut cluster = outvoted(leader_compacts);
        cluster.run_until(|cluster| cluster.count(Path::Contradiction) == 1);
        cluster.run_for(TIMEOUT);
        cluster.crash(A);
        cluster.restart(A);
        cluster.run_for(TIMEOUT * 3);
        assert!(cluster.try_status(A, GROUP).is_none(), "it stays stopped");
        assert!(cluster.stored_state(A, GROUP).unwrap().contradicted_by().is_some());
        assert_eq!(cluster.count(Path::Truncation) + cluster.count(Path::Install), 0);
        assert!(cluster.is_barred(C));
    }
}

/// Like [`outvoted`], but `A` and `B` each lead the same term with the vote of `C`, which forgets its
/// vote in between.
fn with_twin_terms(knows_committed: bool) -> Cluster {
    let mut cluster = voters(3);
    let copy = cluster.copy_disk(C);
    [A, B].into_iter().for_each(|node| cluster.crash(node));
    cluster.intercept(|from, _, message| from == C && is_request_vote(message));
    cluster.restart(A);
    cluster.write_many(3);
    let term = cluster.term(A);
    cluster.cut_off(&[A]);
    if !knows_committed {
        cluster.crash(A);
        cluster.restart(A);
    }
    cluster.accept_data_loss();
    cluster.roll_back(C, copy);
    [B, C].into_iter().for_each(|node| cluster.restart(node));
    cluster.run_until(|cluster| cluster.leads(B));
    assert_eq!(cluster.term(B), term);
    cluster.run_until(|cluster| cluster.status(B, GROUP).followers[1].bonded);
    (0..5).for_each(|_| _ = cluster.propose(B, GROUP));
    cluster.run_for(TIMEOUT * 2);
    cluster.unblock(A, B);
    cluster.unblock(B, A);
    cluster
}

#[test]
fn entries_of_another_leader_of_the_same_term_contradict_committed_ones() {
    let mut cluster = with_twin_terms(true);
    cluster.run_until(|cluster| cluster.count(Path::Contradiction) == 1);
}

#[test]
fn entries_of_another_leader_of_the_same_term_replace_those_not_known_to_be_committed() {
    let mut cluster = with_twin_terms(false);
    cluster.run_until(|cluster| cluster.state(A, GROUP).writes == 5);
    assert_eq!(cluster.state(A, GROUP), cluster.state(B, GROUP));
}

#[test]
fn a_replica_still_knows_what_was_committed_after_a_crash() {
    let mut cluster = outvoted_unseen();
    cluster.crash(A);
    cluster.restart(A);
    cluster.unblock_all();
    cluster.run_until(|cluster| cluster.count(Path::Contradiction) == 1);
}

#[test]
fn neither_a_snapshot_nor_a_removal_drops_contradicted_entries_some_terms_later() {
    for is_removed in [false, true] {
        let mut cluster = outvoted_unseen();
        // `A` refuses the link to `C`, so `B` must end up leading.
        let later = cluster.term(B).0 + 3;
        while cluster.term(B).0 < later || !cluster.leads(B) {
            let leader = cluster.leader(GROUP).unwrap();
            let transfer = cluster.transfer(leader, GROUP, if leader == B { C } else { B });
            assert_eq!(cluster.finish(transfer), Ok(()));
            cluster.run_for(TIMEOUT);
        }
        if is_removed {
            cluster
                .change(cluster.leader(GROUP).unwrap(), GROUP, &[MemberChange::Remove(A)])
                .unwrap();
            cluster.run_for(TIMEOUT);
        }
        [B, C].into_iter().for_each(|node| cluster.compact(node, GROUP));
        cluster.unblock(A, B);
        cluster.unblock(B, A);
        cluster.run_until(|cluster| cluster.count(Path::Contradiction) == 1);
        assert_eq!(cluster.count(Path::Install) + cluster.count(Path::Removal), 0);
    }
}

#[test]
fn a_founder_of_format_version_1_joins_founders_that_all_started_later() {
    let mut cluster = Cluster::stopped(Config::default());
    cluster.restart(A);
    cluster.run_for(TIMEOUT);
    cluster.crash(A);
    cluster.unrecord_founding(A, GROUP);
    [B, C].into_iter().for_each(|node| cluster.restart(node));
    cluster.write_many(3);
    cluster.heal_and_settle();
    assert_eq!((cluster.state(A, GROUP).writes, cluster.count(Path::Conflict)), (3, 0));
}

#[test]
fn a_contradicted_replica_is_refilled_with_no_quorum_to_readmit_it() {
    let mut cluster = outvoted(false);
    cluster.run_until(|cluster| cluster.count(Path::Contradiction) == 1);
    cluster.run_for(TIMEOUT / 10);
    cluster.refill(A, GROUP);
    cluster.run_until(|cluster| cluster.state(A, GROUP).writes == 5);
    assert!(!cluster.is_up(C));
    assert_eq!(cluster.state(A, GROUP), cluster.state(B, GROUP));
}

#[test]
fn a_refilled_replica_votes_for_no_log_that_lacks_what_it_once_acknowledged() {
    let mut cluster = outvoted(false);
    cluster.run_until(|cluster| cluster.count(Path::Contradiction) == 1);
    cluster.run_for(TIMEOUT / 10);
    cluster.intercept(|from, _, message| from == A || has_entries(message));
    cluster.refill(A, GROUP);
    let last = consensus::Position { term: Term(1), index: Index(1) };
    let request_vote = Body::RequestVote { phase: VotePhase::Vote, last, invited: true };
    cluster.deliver(B, A, cluster.between_founders(Term(99), request_vote));
    cluster.run_for(TIMEOUT / 10);
    let answers = cluster.stop_intercepting().into_iter().filter_map(|(.., packet)| match packet {
        Packet::Group(message) => Some(message.body),
        Packet::Shard(_) => None,
    });
    let votes: Vec<_> =
        answers.filter(|it| matches!(it, Body::VoteReply { phase: VotePhase::Vote, .. })).collect();
    assert_eq!(votes, [Body::VoteReply { phase: VotePhase::Vote, granted: false }]);
}
