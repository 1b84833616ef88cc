//! Reads see every write that was acknowledged before they began, or fail.

use consensus::{Failure, MemberChange, MemberType, ShardBody};

use super::*;
use crate::harness::{Path, milliseconds};

fn is_confirmation(packet: &Packet) -> bool {
    matches!(packet, Packet::Shard(message) if matches!(message.body, ShardBody::Confirmed(..)))
}

#[test]
fn the_reads_of_many_groups_are_confirmed_by_one_question_to_each_follower() {
    let config = Config { groups: 30, ..Config::default() };
    let mut cluster = settled(config.clone());
    let messages = cluster.count(Path::Message);
    let led = config.group_ids().filter(|&group| config.founders_of(group)[0] == A);
    let reads: Vec<_> = led.map(|group| cluster.read(A, group)).collect();
    reads.into_iter().for_each(|read| assert_eq!(cluster.finish(read), Ok(())));
    assert_eq!(
        (cluster.count(Path::BatchedConfirmation), cluster.count(Path::Message)),
        (2, messages)
    );
}

#[test]
fn followers_in_a_later_term_confirm_no_read_even_if_their_withdrawals_are_lost() {
    let (mut cluster, other) = (settled(Config { groups: 4, ..Config::default() }), PartitionId(3));
    cluster.intercept(|from, to, message| message.header.group == GROUP && (from == A || to == A));
    cluster.raise_term(C, Term(5));
    cluster.deliver(A, B, cluster.between_founders(cluster.term(A), Body::TimeoutNow));
    cluster.await_leader_other_than(A);
    cluster.write(GROUP);
    assert!(cluster.leads(A) && cluster.status(A, GROUP).followers.iter().all(|it| it.bonded));

    let (stale, sound) = (cluster.read(A, GROUP), cluster.read(A, other));
    assert_eq!(cluster.finish(sound), Ok(()));
    assert_eq!(cluster.finish(stale), Err(Failure::NotLeader));
}

#[test]
fn a_thawed_leader_serves_no_stale_read() {
    let mut cluster = voters(3);
    cluster.intercept_packets(|_, to, _| to == A);
    cluster.propose(A, GROUP);
    let early = cluster.read(A, GROUP);
    cluster.run_for(milliseconds(50));
    let answers = cluster.stop_intercepting();
    assert!(answers.iter().any(|(.., packet)| is_confirmation(packet)));

    cluster.cut_off(&[A]);
    cluster.freeze(A);
    cluster.await_leader_other_than(A);
    cluster.write(GROUP);

    cluster.thaw(A);
    let believed = cluster.status(A, GROUP);
    assert!(cluster.leads(A) && believed.followers.iter().all(|follower| follower.bonded));
    let late = cluster.read(A, GROUP);
    for _ in 0..2 {
        cluster.run_for(milliseconds(10));
        for (from, to, message) in answers.clone() {
            cluster.deliver(from, to, message);
        }
    }
    assert_eq!(cluster.finish(early), Ok(()), "it was confirmed before the election");
    assert_eq!(cluster.finish(late), Err(Failure::NotLeader));
}

#[test]
fn a_new_leader_reads_only_once_an_entry_of_its_own_has_committed() {
    let mut cluster = voters(3);
    let write = cluster.propose(A, GROUP);
    cluster.run_until(|cluster| cluster.is_acknowledged(write));
    cluster.crash(A);
    cluster.intercept(|_, _, message| has_entries(message));
    let leader = cluster.await_leader_other_than(A);
    assert_eq!(cluster.state(leader, GROUP).writes, 0, "it does not know of the commit");

    let read = cluster.read(leader, GROUP).unwrap();
    cluster.run_for(TIMEOUT / 2);
    assert_eq!(cluster.outcome(read), None);
    cluster.stop_intercepting();
    assert_eq!(cluster.finish(Ok(read)), Ok(()));
}

#[test]
fn a_lagging_follower_reads_only_once_it_has_caught_up() {
    let mut cluster = voters(3);
    cluster.intercept(|_, to, message| to == C && has_entries(message));
    cluster.write(GROUP);
    let read = cluster.read(C, GROUP).unwrap();
    cluster.run_for(TIMEOUT * 2);
    assert_eq!(cluster.outcome(read), None);
    cluster.stop_intercepting();
    assert_eq!(cluster.finish(Ok(read)), Ok(()));
}

#[test]
fn a_read_fails_when_its_replica_stops_getting_the_log() {
    let mut cluster = voters(3);
    cluster.intercept(|_, to, message| to == C && has_entries(message));
    cluster.write(GROUP);
    let read = cluster.read(C, GROUP);
    cluster.change(A, GROUP, &[MemberChange::Add(C, MemberType::Reserve)]).unwrap();
    assert_eq!(cluster.finish(read), Err(Failure::NotLeader));
}
