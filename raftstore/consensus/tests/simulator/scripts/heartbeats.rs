//! Settled groups rely on their node's heartbeats and have no timer of their own. They must still
//! notice every failure, and cost nothing otherwise.

use consensus::Index;

use super::*;
use crate::harness::{Path, milliseconds};

#[test]
fn a_settled_group_elects_the_follower_that_is_not_behind() {
    let mut cluster = voters(3);
    cluster.cut_off(&[C]);
    cluster.run_for(TIMEOUT * 2);
    cluster.write(GROUP);
    cluster.run_until(|cluster| [A, B].iter().all(|&node| cluster.status(node, GROUP).settled));

    cluster.crash(A);
    cluster.unblock_all();
    assert_eq!(cluster.await_leader_other_than(A), B);
    cluster.run_until(|cluster| cluster.state(C, GROUP).writes == 1);
}

#[test]
fn a_short_log_commits_no_further_than_it_reaches() {
    let mut cluster = voters(3);
    cluster.intercept(|_, to, message| to == C && has_entries(message));
    cluster.write_many(3);
    cluster.run_for(TIMEOUT * 3);
    assert_eq!(cluster.status(A, GROUP).committed, Index(5));
    assert_eq!(cluster.status(C, GROUP).committed, Index(2));

    cluster.heal_and_settle();
    assert_eq!(cluster.state(C, GROUP).writes, 3);
}

#[test]
fn a_diverged_log_commits_none_of_its_own_entries() {
    let mut cluster = voters(3);
    cluster.intercept(|from, to, message| (from == A || to == A) && has_entries(message));
    cluster.cut_off(&[A]);
    let lost = [(); 5].map(|()| cluster.propose(A, GROUP));
    let leader = cluster.await_leader_other_than(A);
    cluster.write_many(2);

    cluster.unblock_all();
    cluster.run_for(TIMEOUT * 3);
    let status = cluster.status(A, GROUP);
    assert_eq!(
        (status.view.leader, status.committed, status.last),
        (Some(leader), Index(2), Index(7))
    );

    cluster.heal_and_settle();
    assert_eq!(cluster.state(A, GROUP).writes, 2);
    assert!(!lost.iter().any(|&write| cluster.is_acknowledged(write)));
}

#[test]
fn a_follower_with_a_higher_term_rejoins_its_group_in_a_later_term() {
    let mut cluster = voters(3);
    cluster.raise_term(C, Term(9));
    cluster.settle();
    assert!(cluster.term(A) > Term(9));
}

#[test]
fn a_leader_that_stops_on_a_live_node_is_replaced_at_once() {
    for stop in [Cluster::close, Cluster::delete] {
        let mut cluster = voters(3);
        stop(&mut cluster, A, GROUP);
        assert!(cluster.run_until(|cluster| cluster.leader(GROUP).is_some()) < TIMEOUT / 2);
        cluster.write(GROUP);
        assert_eq!(cluster.count(Path::SilentLink), 0);
    }
}

#[test]
fn a_leader_that_restarts_quickly_does_not_resume_its_old_term() {
    for reopens in [true, false] {
        let mut cluster = voters(3);
        let term = cluster.term(A);
        cluster.crash(A);
        cluster.restart(A);
        if !reopens {
            cluster.close(A, GROUP);
        }
        cluster.write(GROUP);
        assert!(cluster.term(B) > term);
        assert_eq!(cluster.leads(A), reopens);
    }
}

#[test]
fn a_rush_on_every_group_while_snapshots_stream_causes_no_election() {
    let settings = budgets(4 << 10, 16 << 10);
    let config = Config { groups: 200, shards: 2, settings, ..Config::default() };
    let mut cluster = settled(config.clone());
    cluster.crash(C);
    cluster.run_for(TIMEOUT * 3);
    let write_to_all = |cluster: &mut Cluster| -> Vec<_> {
        let write = |group| cluster.propose(cluster.leader(group).unwrap(), group);
        config.group_ids().map(write).collect()
    };
    write_to_all(&mut cluster);
    cluster.run_for(TIMEOUT);
    for group in config.group_ids() {
        cluster.compact(cluster.leader(group).unwrap(), group);
    }

    let elections = cluster.count(Path::Election);
    cluster.world.network.snapshot_time = TIMEOUT * 10;
    cluster.world.network.congestion = TIMEOUT * 2;
    cluster.restart(C);
    let mut writes = Vec::new();
    for _ in 0..20 {
        writes.extend(write_to_all(&mut cluster));
        cluster.run_for(TIMEOUT / 2);
    }
    cluster.heal_and_settle();
    assert!(writes.iter().all(|&write| cluster.is_acknowledged(write)));
    assert_eq!(cluster.count(Path::Install), 200);
    assert_eq!(cluster.count(Path::Election), elections);
}

#[test]
fn a_hung_journal_gives_up_all_its_groups_even_idle_ones() {
    let config = Config { groups: 12, ..Config::default() };
    let mut cluster = settled(config.clone());
    cluster.node(A).is_journal_hung = true;
    cluster.propose(A, GROUP);
    let led_elsewhere = |cluster: &Cluster| {
        config.group_ids().all(|group| cluster.leader(group).is_some_and(|leader| leader != A))
    };
    assert!(cluster.run_until(led_elsewhere) < config.settings.stall_timeout() + TIMEOUT);
    config.group_ids().for_each(|group| cluster.write(group));

    cluster.heal_and_settle();
    assert_eq!(cluster.state(A, GROUP).writes, 2);
}

#[test]
fn a_replica_stuck_in_replay_votes_but_does_not_lead() {
    let mut cluster = voters(3);
    cluster.write_many(3);
    cluster.crash(A);
    cluster.restart(A);
    cluster.block_apply(A, GROUP, true);
    cluster.run_until(|cluster| cluster.count(Path::StalledApply) == 1);
    let second = cluster.await_leader_other_than(A);
    cluster.write(GROUP);

    cluster.crash(second);
    assert_ne!(cluster.await_leader_other_than(second), A);
    cluster.write(GROUP);
}

#[test]
fn idle_traffic_and_timers_do_not_depend_on_the_number_of_groups() {
    let idle_cost = |groups| {
        let mut cluster = settled(Config { groups, ..Config::default() });
        let before = [Path::Heartbeat, Path::Message].map(|path| cluster.count(path));
        cluster.run_for(Duration::from_secs(10));
        let timers = [A, B, C].map(|node| cluster.load(node, GROUP).timers);
        (
            cluster.count(Path::Heartbeat) - before[0],
            cluster.count(Path::Message) - before[1],
            timers,
        )
    };
    // Ten a second, each way between three pairs of nodes.
    assert_eq!(idle_cost(1), (600, 0, [0; 3]));
    assert_eq!(idle_cost(1000), (600, 0, [0; 3]));
}

#[test]
fn a_brief_reconnect_causes_no_campaign() {
    let mut cluster = settled(Config { groups: 100, ..Config::default() });
    let campaigns = cluster.count(Path::Campaign);
    cluster.cut_off(&[A]);
    for (node, peer) in [(A, B), (B, A), (A, C), (C, A)] {
        cluster.end_link(node, peer);
    }
    cluster.run_for(TIMEOUT / 2);
    cluster.heal_and_settle();
    assert_eq!(cluster.count(Path::Campaign), campaigns);
}

#[test]
fn a_lost_withdrawal_is_found_by_the_audit() {
    let mut cluster = voters(3);
    cluster.intercept(|_, _, message| message.body == Body::Withdraw);
    cluster.close(A, GROUP);
    cluster.run_for(milliseconds(10));
    cluster.stop_intercepting();
    cluster.await_leader_other_than(A);
    assert!(cluster.count(Path::FailedAudit) >= 2);
}

#[test]
fn a_thousand_groups_have_leaders_two_timeouts_after_a_node_dies() {
    for seed in 0..3 {
        let config = Config { seed, groups: 1000, shards: 2, ..Config::default() };
        let mut cluster = settled(config.clone());
        cluster.crash(A);
        cluster.run_for(TIMEOUT * 2);
        assert_eq!(config.group_ids().filter(|&group| cluster.leader(group).is_none()).count(), 0);
    }
}
