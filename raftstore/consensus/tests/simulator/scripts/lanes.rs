//! Lanes carry the commands of many groups as blocks, and change nothing about what is committed. Most
//! of these scripts set up the race that one of the rules in `src/lane/mod.rs` is there for.

use std::sync::Arc;

use consensus::MemberChange::Add;
use consensus::host::Room;
use consensus::{Block, Index, LaneId, Run, RunId, Settings, ShardBody, ShardMessage, WorkerId};

use super::*;
use crate::harness::{Operation, Path, milliseconds};

/// With three nodes and four groups, `A` leads this one and [`GROUP`], to the same followers.
const OTHER: PartitionId = PartitionId(3);
/// Long enough for a block to be sent, synced and acknowledged.
const ROUND_TRIPS: Duration = milliseconds(60);

fn with_lanes(config: Config) -> Cluster {
    settled(Config { settings: Settings::default(), ..config })
}

/// A cluster in which [`GROUP`] and [`OTHER`] are in one lane.
fn sharing_a_lane() -> Cluster {
    let mut cluster = with_lanes(Config { groups: 4, ..Config::default() });
    propose_to_both(&mut cluster);
    cluster.run_for(ROUND_TRIPS * 2);
    assert_eq!((cluster.count(Path::Block), cluster.count(Path::Release)), (2, 6));
    cluster
}

fn propose_to_both(cluster: &mut Cluster) -> [Operation; 2] {
    [GROUP, OTHER].map(|group| cluster.propose(A, group))
}

fn assert_writes_wait_until_healed(mut cluster: Cluster) {
    let writes = propose_to_both(&mut cluster);
    cluster.run_for(TIMEOUT / 2);
    assert_eq!(writes.map(|write| cluster.is_acknowledged(write)), [false, false]);
    cluster.heal_and_settle();
    assert_eq!(writes.map(|write| cluster.is_acknowledged(write)), [true, true]);
}

fn is_acknowledgement(packet: &Packet) -> bool {
    matches!(packet, Packet::Shard(message) if matches!(message.body, ShardBody::Acknowledge { .. }))
}

#[test]
fn busy_groups_send_no_message_of_their_own_whatever_the_nodes_and_workers() {
    for (nodes, founders, shards, uneven) in
        [(3, 3, 1, false), (3, 3, 3, true), (5, 3, 2, true), (5, 5, 3, true)]
    {
        let config = Config { nodes, founders, shards, uneven, groups: 40, ..Config::default() };
        let mut cluster = with_lanes(config.clone());
        // Group 1 is reserved, and so takes no lane.
        let groups: Vec<_> = config.group_ids().filter(|group| group.0 != 1).collect();
        let messages = cluster.count(Path::Message);
        for _ in 0..50 {
            groups
                .iter()
                .for_each(|&group| _ = cluster.propose(config.founders_of(group)[0], group));
            cluster.run_for(milliseconds(1));
        }
        cluster.settle();
        assert_eq!(cluster.count(Path::Message), messages, "{config:?}");
        assert_eq!(cluster.count(Path::Acknowledgement), 50 * groups.len() as u64);
    }
}

#[test]
fn a_group_joins_a_lane_while_its_earlier_entries_are_still_in_flight() {
    let mut cluster = with_lanes(Config { latency: milliseconds(20), ..Config::default() });
    let transfer = cluster.transfer(A, GROUP, B);
    assert_eq!(cluster.finish(transfer), Ok(()));
    for _ in 0..500 {
        cluster.propose(B, GROUP);
        cluster.run_for(milliseconds(1));
    }
    cluster.settle();
    assert!(cluster.count(Path::Block) > 2 * 350, "{} blocks", cluster.count(Path::Block));
    assert_eq!((cluster.count(Path::Exception), cluster.state(A, GROUP).writes), (0, 500));
}

#[test]
fn a_lane_goes_on_without_a_node_that_is_down() {
    let mut cluster = sharing_a_lane();
    cluster.crash(C);
    cluster.run_for(TIMEOUT * 3);
    let (blocks, writes) = (cluster.count(Path::Block), propose_to_both(&mut cluster));
    cluster.run_for(ROUND_TRIPS);
    assert_eq!(writes.map(|write| cluster.is_acknowledged(write)), [true, true]);
    assert_eq!(cluster.count(Path::Block), blocks + 1);
    cluster.heal_and_settle();
}

#[test]
fn a_passive_member_gets_the_blocks_and_makes_no_quorum() {
    let mut cluster = with_lanes(Config { nodes: 4, ..Config::default() });
    let added = cluster.change(A, GROUP, &[Add(D, MemberType::Passive)]);
    assert_eq!(cluster.finish(added), Ok(()));
    cluster.settle();
    [B, C].into_iter().for_each(|node| cluster.node(node).is_journal_hung = true);
    let write = cluster.propose(A, GROUP);
    cluster.run_for(TIMEOUT);
    assert_eq!((cluster.count(Path::Block), cluster.is_acknowledged(write)), (3, false));
    assert_eq!(cluster.status(D, GROUP).last, cluster.status(A, GROUP).last);
    cluster.heal_and_settle();
    assert!(cluster.is_acknowledged(write));
}

#[test]
fn a_block_waits_for_the_sync_of_its_leader_and_of_a_quorum() {
    for hung in [&[A][..], &[B, C]] {
        let mut cluster = sharing_a_lane();
        hung.iter().for_each(|&node| cluster.node(node).is_journal_hung = true);
        assert_writes_wait_until_healed(cluster);
    }
}

#[test]
fn a_vote_sees_the_entries_that_only_a_lane_holds() {
    let mut cluster = sharing_a_lane();
    cluster.block(A, C);
    let write = cluster.propose(A, GROUP);
    cluster.run_until(|cluster| cluster.is_acknowledged(write));
    cluster.crash(A);
    // `C` is invited to campaign, so `B` cannot refuse it for having a live leader. Only the entry that
    // `B` holds in the lane stands in its way.
    cluster.deliver(A, C, cluster.between_founders(cluster.term(C), Body::TimeoutNow));
    assert_eq!(cluster.await_leader_other_than(A), B);
}

#[test]
fn a_run_that_is_overwritten_before_its_sync_is_excepted_and_holds_up_no_other() {
    let mut cluster = sharing_a_lane();
    cluster.block(A, C);
    cluster.node(B).is_journal_hung = true;
    propose_to_both(&mut cluster);
    cluster.run_for(ROUND_TRIPS);
    // `A` gets no message of any single group, so only the lane can tell it of the overwrite.
    cluster.intercept(|_, to, _| to == A);
    let previous = cluster.tagged_position(C, GROUP);
    let term = Term(cluster.term(A).0 + 1);
    cluster.accept_data_loss();
    let entries = vec![consensus::Entry {
        term,
        clock: consensus::Elapsed(1 << 20),
        payload: consensus::Payload::Tick(Default::default()),
    }];
    let append = Body::Append { previous, committed: Index(0), entries, is_bulk: false };
    cluster.deliver(C, B, cluster.between_founders(term, append));
    cluster.speed_up(B);
    cluster.run_for(ROUND_TRIPS * 3);

    assert_eq!(cluster.count(Path::Truncation), 1);
    assert_eq!([GROUP, OTHER].map(|group| cluster.state(A, group).writes), [1, 2]);
}

#[test]
fn a_watermark_does_not_commit_the_run_of_a_group_that_has_left() {
    // All four followers acknowledge the block, but only `B` takes the run of `GROUP`.
    let mut cluster = with_lanes(Config { nodes: 5, founders: 5, groups: 6, ..Config::default() });
    let other = PartitionId(5);
    [GROUP, other].into_iter().for_each(|group| cluster.write(group));
    cluster.intercept(|_, _, message| message.header.group == GROUP);
    [C, D, E].into_iter().for_each(|node| cluster.close(node, GROUP));
    let [short, sound] = [GROUP, other].map(|group| cluster.propose(A, group));
    cluster.run_for(TIMEOUT / 2);

    assert_eq!([short, sound].map(|write| cluster.is_acknowledged(write)), [false, true]);
    assert_eq!([GROUP, other].map(|group| cluster.state(B, group).writes), [1, 2]);
    assert!(cluster.count(Path::LeftOut) > 0);
    cluster.heal_and_settle();
}

#[test]
fn a_refused_run_is_not_in_the_journal_after_a_restart() {
    let mut cluster = sharing_a_lane();
    let last = cluster.status(B, GROUP).last;
    cluster.intercept(|_, to, message| to == B && message.header.group == GROUP);
    cluster.close(B, GROUP);
    propose_to_both(&mut cluster);
    cluster.run_for(ROUND_TRIPS);
    cluster.crash(B);
    cluster.restart(B);
    assert_eq!([GROUP, OTHER].map(|group| cluster.status(B, group).last), [last, last + 1]);
}

#[test]
fn a_full_disk_takes_no_block() {
    let mut cluster = sharing_a_lane();
    [B, C].into_iter().for_each(|node| cluster.set_room(node, Room::Exhausted));
    assert_writes_wait_until_healed(cluster);
}

#[test]
fn an_acknowledgement_from_a_link_that_has_ended_counts_for_nothing() {
    let mut cluster = sharing_a_lane();
    cluster.block(A, C);
    cluster.intercept_packets(|_, _, packet| is_acknowledgement(packet));
    propose_to_both(&mut cluster);
    cluster.run_for(ROUND_TRIPS);
    let late = cluster.stop_intercepting();
    assert_eq!(late.len(), 1);

    cluster.intercept(|_, to, _| to == A);
    cluster.end_link(A, B);
    let committed = cluster.status(A, GROUP).committed;
    late.into_iter().for_each(|(from, to, packet)| cluster.deliver(from, to, packet));
    cluster.run_for(ROUND_TRIPS);
    assert_eq!(cluster.status(A, GROUP).committed, committed);
    cluster.heal_and_settle();
}

#[test]
fn a_follower_reads_without_waiting_for_the_next_watermark() {
    let heartbeat = Duration::from_secs(1);
    let settings = Settings { heartbeat, election_timeout: heartbeat * 4, ..Settings::default() };
    let mut cluster = settled(Config { settings, ..Config::default() });
    for _ in 0..10 {
        let write = cluster.propose(A, GROUP);
        cluster.run_until(|cluster| cluster.is_acknowledged(write));
        let read = cluster.read(B, GROUP).unwrap();
        assert!(cluster.run_until(|cluster| cluster.outcome(read).is_some()) < milliseconds(20));
    }
    assert_eq!(cluster.count(Path::Block), 20);
}

#[test]
fn a_blocked_machine_takes_only_its_own_group_out_of_the_lane() {
    let mut cluster = with_lanes(Config { groups: 4, apply_queue: 5, ..Config::default() });
    cluster.block_apply(B, GROUP, true);
    for _ in 0..100 {
        propose_to_both(&mut cluster);
        cluster.run_for(milliseconds(10));
    }
    cluster.run_for(ROUND_TRIPS * 2);
    assert_eq!([GROUP, OTHER].map(|group| cluster.state(B, group).writes), [0, 100]);
    assert_eq!(cluster.count(Path::Block), 2 * 100);
    cluster.heal_and_settle();
}

/// Gives `B` a block from `A` with one run, which continues `B`'s log of [`GROUP`] unless `spoil`
/// changes it. Returns whether `B` has taken the run.
fn takes_run(cluster: &mut Cluster, spoil: impl Fn(&mut Run)) -> bool {
    let (last, tag) = (cluster.status(B, GROUP).last, cluster.tagged_position(B, GROUP).tag);
    let (term, clock) =
        (cluster.tagged_position(B, GROUP).position.term, consensus::Elapsed(1 << 20));
    let mut run =
        Run { group: GROUP, term, tag, first: last + 1, clock, labels: None, commands: 0..1 };
    spoil(&mut run);
    let block = Block::new(Default::default(), vec![run], vec![8], vec![0; 8].into()).map(Arc::new);
    let body =
        ShardBody::Replicate { lane: LaneId(99), left_out: Vec::new(), block, committed: RunId(0) };
    cluster.deliver(A, B, Packet::Shard(ShardMessage { from: WorkerId(0), to: WorkerId(0), body }));
    cluster.status(B, GROUP).last > last
}

/// A cluster in which `B` hears only what the test gives it.
fn with_a_deaf_follower() -> Cluster {
    let mut cluster = with_lanes(Config { shards: 1, ..Config::default() });
    cluster.accept_data_loss();
    cluster.intercept_packets(|from, to, _| from == B || to == B);
    cluster
}

#[test]
fn a_run_is_taken_only_if_it_continues_the_log_in_its_term() {
    let flaws: [fn(&mut Run); 4] = [
        |run| run.first = run.first + 1,
        |run| run.first = run.first - 1,
        |run| run.term = Term(run.term.0 + 1),
        |run| run.tag.0[0] ^= 1,
    ];
    for (flaw, is_in_lane) in flaws.into_iter().flat_map(|flaw| [(flaw, false), (flaw, true)]) {
        let mut cluster = with_a_deaf_follower();
        assert!(!is_in_lane || takes_run(&mut cluster, |_| {}));
        assert!(!takes_run(&mut cluster, flaw));
    }
}

#[test]
fn a_follower_takes_no_run_until_its_log_ends_in_its_leaders_term() {
    for is_of_new_term in [false, true] {
        let mut cluster = with_a_deaf_follower();
        let (previous, term) = (cluster.tagged_position(B, GROUP), Term(cluster.term(B).0 + 1));
        let probe =
            Body::Append { previous, committed: Index(0), entries: Vec::new(), is_bulk: false };
        cluster.deliver(A, B, cluster.between_founders(term, probe));
        cluster.run_for(ROUND_TRIPS);
        assert!(
            !takes_run(&mut cluster, |run| run.term = if is_of_new_term { term } else { run.term })
        );
    }
}

#[test]
fn a_follower_takes_no_run_on_a_new_link_until_it_has_bonded_again() {
    let mut cluster = with_a_deaf_follower();
    cluster.end_link(A, B);
    cluster.run_for(TIMEOUT / 2);
    assert!(!takes_run(&mut cluster, |_| {}));
}
