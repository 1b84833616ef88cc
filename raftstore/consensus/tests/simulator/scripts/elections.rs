//! Who may lead, and what a leader may commit.

use consensus::{Body, Index, Position, Settings, Term, VotePhase};

use super::*;
use crate::harness::{Path, milliseconds};

#[test]
fn a_returning_node_moves_neither_leader_nor_term() {
    let mut cluster = voters(3);
    let term = cluster.term(A);
    for writes in [0, 3] {
        cluster.cut_off(&[C]);
        cluster.write_many(writes);
        cluster.run_for(TIMEOUT * 20);
        assert_eq!(cluster.status(C, GROUP).view.leader, None);

        cluster.heal_and_settle();
        assert_eq!((cluster.leader(GROUP), cluster.term(C)), (Some(A), term));
    }
}

#[test]
fn a_follower_that_cannot_hear_the_leader_cannot_unseat_it() {
    let mut cluster = voters(3);
    let term = cluster.term(A);
    let campaigns = cluster.count(Path::Campaign);
    cluster.block(A, C);
    cluster.run_for(TIMEOUT * 20);
    assert!(cluster.count(Path::Campaign) > campaigns, "C asks B");
    assert_eq!((cluster.leader(GROUP), cluster.term(B)), (Some(A), term));
}

#[test]
fn a_leader_that_reaches_one_follower_of_four_is_replaced() {
    let mut cluster = voters(5);
    for peer in [C, D, E] {
        cluster.block(A, peer);
        cluster.block(peer, A);
    }
    cluster.await_leader_other_than(A);
    cluster.write(GROUP);
    assert!(!cluster.leads(A));
}

#[test]
fn a_leader_whose_links_work_one_way_gives_way() {
    for wires in [[(A, B), (A, C)], [(B, A), (C, A)], [(A, B), (C, A)]] {
        let mut cluster = voters(3);
        for (from, to) in wires {
            cluster.block(from, to);
        }
        cluster.await_leader_other_than(A);
        cluster.write(GROUP);
        cluster.run_until(|cluster| !cluster.leads(A));
    }
}

#[test]
fn the_longer_log_wins_over_the_higher_term() {
    let mut cluster = voters(3);
    cluster.cut_off(&[C]);
    cluster.write(GROUP);
    cluster.crash(A);
    cluster.raise_term(C, Term(9));

    cluster.unblock_all();
    assert_eq!(cluster.await_leader_other_than(A), B);
    assert_eq!(cluster.term(B), Term(10));
    cluster.write(GROUP);
}

/// Plays out figure 8 of the Raft paper (figure 3.7 of the thesis), up to where A leads again and has
/// copied its old entry 3 to C. B is down, with another entry 3 of a later term.
fn old_entry_on_a_majority() -> Cluster {
    let settings = Settings { append_bytes: 1, ..Config::default().settings };
    let mut cluster = settled(Config { settings, ..Config::default() });
    cluster.intercept(|from, _, message| {
        has_entries(message) || (from == C && is_request_vote(message))
    });
    cluster.propose(A, GROUP);
    cluster.run_for(milliseconds(50));
    cluster.crash(A);

    assert_eq!(cluster.await_leader_other_than(A), B);
    cluster.run_for(milliseconds(50));
    cluster.crash(B);

    cluster.intercept(|from, _, message| match &message.body {
        Body::Append { entries, .. } => {
            entries.iter().any(|entry| entry.term == message.header.term)
        }
        _ => from == C && is_request_vote(message),
    });
    cluster.restart(A);
    cluster.run_until(|cluster| {
        let followers = cluster.status(A, GROUP).followers;
        followers.iter().any(|follower| follower.matched == Index(3))
    });
    cluster.run_for(TIMEOUT);
    assert!(cluster.status(A, GROUP).committed < Index(3));
    cluster
}

#[test]
fn an_old_entry_on_a_majority_can_still_be_overwritten() {
    let mut cluster = old_entry_on_a_majority();
    cluster.crash(A);
    cluster.restart(B);
    cluster.stop_intercepting();
    cluster.run_until(|cluster| cluster.leads(B));
    cluster.heal_and_settle();
    assert_eq!(cluster.state(A, GROUP).writes, 0);
}

#[test]
fn an_old_entry_commits_beneath_one_of_the_current_term() {
    let mut cluster = old_entry_on_a_majority();
    cluster.heal_and_settle();
    assert_eq!(cluster.state(B, GROUP).writes, 1);
}

#[test]
fn a_vote_is_sent_only_once_durable_and_outlives_a_crash() {
    let mut cluster = voters(3);
    cluster.crash(A);
    cluster.crash(B);
    // C is in the term already, so that nothing but the vote is new.
    cluster.raise_term(C, Term(5));
    cluster.restart(B);
    cluster.close(B, GROUP);
    cluster.run_for(milliseconds(200));
    cluster.intercept(|_, _, message| matches!(message.body, Body::VoteReply { .. }));
    let last = Position { term: Term(2), index: Index(2) };
    let request_vote = cluster.between_founders(
        Term(5),
        Body::RequestVote { phase: VotePhase::Vote, last, invited: false },
    );

    cluster.node(C).is_journal_hung = true;
    cluster.deliver(B, C, request_vote.clone());
    cluster.run_for(TIMEOUT / 2);
    assert_eq!(cluster.stop_intercepting(), []);

    cluster.speed_up(C);
    cluster.run_for(milliseconds(200));
    cluster.crash_losing_all(C);
    cluster.restart(C);
    cluster.deliver(A, C, request_vote);
    assert_eq!(cluster.status(C, GROUP).vote, Some(B));
}

#[test]
fn a_write_waits_for_a_durable_quorum() {
    for hung in [[A, B], [B, C]] {
        let mut cluster = voters(3);
        for node in hung {
            cluster.node(node).is_journal_hung = true;
        }
        let committed = cluster.status(A, GROUP).committed;
        let write = cluster.propose(A, GROUP);
        cluster.run_for(TIMEOUT / 2);
        assert_eq!(cluster.status(A, GROUP).committed, committed);

        cluster.heal_and_settle();
        assert!(cluster.is_acknowledged(write));
    }
}

#[test]
fn a_lone_founder_survives_a_crash_in_its_first_write() {
    let mut torn = 0;
    for seed in 0..20 {
        let mut cluster =
            Cluster::start(Config { seed, nodes: 1, founders: 1, ..Config::default() });
        cluster.node(A).is_journal_hung = true;
        cluster.run_for(milliseconds(1));
        cluster.crash(A);
        torn += cluster.count(Path::TornBatch);
        cluster.restart(A);
        cluster.write(GROUP);
    }
    assert!(torn > 0);
}

#[test]
fn first_leaders_are_the_designated_ones_and_return_after_a_restart() {
    let config = Config { nodes: 5, groups: 50, shards: 2, ..Config::default() };
    let mut cluster = settled(config.clone());
    let assert_designated = |cluster: &Cluster| {
        for group in config.group_ids() {
            assert_eq!(cluster.leader(group), Some(config.founders_of(group)[0]), "group {group}");
        }
    };
    assert_designated(&cluster);

    config.node_ids().for_each(|node| cluster.crash(node));
    for node in config.node_ids() {
        cluster.restart(node);
        cluster.run_for(milliseconds(100));
    }
    cluster.settle();
    assert_designated(&cluster);
}
