//! Snapshots and compaction: repairing followers, crashes at each step, and commands that are sent
//! twice.

use consensus::host::LogSettings;
use consensus::{Entry, Index};

use super::*;
use crate::harness::{Path, milliseconds};

/// Settings that compact after every write. They keep `absent` writes of `padding` bytes for a follower
/// that is away, and `present` writes for one that is in touch.
fn retaining(absent: u64, present: u64, padding: usize) -> LogSettings {
    let entry_bytes = (size_of::<Entry>() + size_of::<u64>() + padding) as u64;
    LogSettings {
        snapshot_after_bytes: 1,
        retained_bytes: absent * entry_bytes,
        catch_up_bytes: present * entry_bytes,
        ..Config::default().log_settings
    }
}

/// Cuts `A` off with five entries that never commit, and has another leader commit three writes.
/// Returns that leader.
fn diverge(cluster: &mut Cluster) -> NodeId {
    cluster.cut_off(&[A]);
    for _ in 0..5 {
        cluster.propose(A, GROUP);
    }
    let leader = cluster.await_leader_other_than(A);
    cluster.write_many(3);
    cluster.run_for(TIMEOUT);
    leader
}

#[test]
fn a_crash_at_any_step_of_a_snapshot_to_a_diverged_follower_loses_nothing() {
    for (on_disk, hits_sender) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut redone = 0;
        for step in 0.. {
            let mut cluster = settled(Config { seed: step.into(), on_disk, ..Config::default() });
            let leader = diverge(&mut cluster);
            let victim = if hits_sender { leader } else { A };
            cluster.node(victim).fuse = Some(step);
            cluster.compact(B, GROUP);
            cluster.compact(C, GROUP);
            cluster.unblock_all();
            cluster.run_for(TIMEOUT * 2);
            let is_past_the_last_step = cluster.is_up(victim);

            cluster.heal_and_settle();
            assert_eq!(cluster.state(A, GROUP).writes, 3);
            redone += cluster.count(Path::RestoreAtOpen);
            if is_past_the_last_step {
                assert_eq!(cluster.count(Path::Install), 1);
                break;
            }
        }
        assert!(redone > 0 || (on_disk && hits_sender), "no crash came after a snapshot");
    }
}

#[test]
fn a_snapshot_that_arrives_after_its_leader_withdrew_holds_up_no_election() {
    let mut cluster = voters(3);
    cluster.cut_off(&[C]);
    cluster.write_many(3);
    cluster.run_for(TIMEOUT * 2);
    cluster.compact(A, GROUP);
    cluster.world.network.snapshot_time = TIMEOUT;
    cluster.unblock_all();
    cluster.run_until(|cluster| cluster.count(Path::SnapshotSent) == 1);

    cluster.intercept(|_, _, message| is_request_vote(message));
    cluster.close(A, GROUP);
    cluster.run_until(|cluster| cluster.count(Path::Install) == 1);
    cluster.stop_intercepting();
    cluster.write(GROUP);
    assert_eq!(cluster.count(Path::FailedAudit), 0);
}

#[test]
fn a_snapshot_does_not_replace_a_log_that_already_has_its_last_entry() {
    let mut cluster = voters(3);
    let write = cluster.propose(A, GROUP);
    cluster.run_until(|cluster| {
        cluster.is_acknowledged(write) && cluster.status(C, GROUP).last == Index(3)
    });
    cluster.intercept(|_, to, _| to == C);
    assert_eq!(cluster.status(C, GROUP).committed, Index(2));

    cluster.compact(A, GROUP);
    cluster.push_snapshot(A, C, GROUP);
    cluster.run_until(|cluster| cluster.state(C, GROUP).writes == 1);
    assert_eq!(cluster.count(Path::Install), 0);
}

#[test]
fn a_sync_of_overwritten_entries_does_not_count_for_their_replacements() {
    let mut cluster = settled(Config { short_syncs: 100, ..Config::default() });
    cluster.node(A).is_journal_hung = true;
    cluster.intercept(|from, _, message| from == A && has_entries(message));
    for _ in 0..5 {
        cluster.propose(A, GROUP);
    }
    cluster.run_for(milliseconds(10));
    cluster.deliver(A, B, cluster.between_founders(cluster.term(A), Body::TimeoutNow));
    cluster.run_until(|cluster| cluster.count(Path::Truncation) == 1);
    cluster.write_many(4);
    assert_eq!(cluster.status(A, GROUP).last, Index(7), "as long as it was in the hung sync");

    cluster.heal_and_settle();
    assert_eq!(cluster.state(A, GROUP).writes, 4);
}

#[test]
fn compaction_does_not_outrun_a_slow_install() {
    let mut cluster =
        settled(Config { log_settings: retaining(0, 10_000, 0), ..Config::default() });
    cluster.world.network.snapshot_time = TIMEOUT * 10;
    cluster.crash(C);
    cluster.write_many(50);
    cluster.restart(C);
    cluster.write_many(300);

    assert_eq!(cluster.count(Path::SnapshotSent), 1);
    assert!(cluster.state(C, GROUP).writes >= 349, "C keeps up, while the writes go on");
    assert!(cluster.status(A, GROUP).compacted > Index(340), "and compaction has resumed");
}

#[test]
fn a_snapshot_that_never_became_durable_compacts_nothing() {
    let mut cluster = voters(1);
    cluster.write_many(3);
    cluster.node(A).is_journal_hung = true;
    cluster.compact(A, GROUP);
    cluster.run_for(milliseconds(50));
    cluster.crash_losing_all(A);

    cluster.heal_and_settle();
    assert_eq!(cluster.status(A, GROUP).compacted, Index(0));
    assert_eq!(cluster.state(A, GROUP).writes, 3);
}

#[test]
fn a_broken_snapshot_stream_is_tried_again_at_a_measured_pace() {
    let mut cluster = voters(3);
    let leader = diverge(&mut cluster);
    cluster.compact(leader, GROUP);
    cluster.world.network.snapshot_failures = 100;
    cluster.unblock_all();
    cluster.run_for(TIMEOUT * 10);
    assert!((2..=20).contains(&cluster.count(Path::SnapshotFailed)));

    cluster.heal_and_settle();
    assert_eq!(cluster.state(A, GROUP).writes, 3);
}

#[test]
fn a_store_resumes_right_after_its_durable_index() {
    // The commit index is stored late, so a store that is up to date is ahead of the stored commit
    // index.
    for saved in [0, 1, 40] {
        let mut cluster = settled(Config { on_disk: true, ..Config::default() });
        cluster.write_many(saved);
        cluster.save(A, GROUP);
        cluster.write_many(40 - saved);
        cluster.block_apply(A, GROUP, true);
        cluster.propose(A, GROUP);
        cluster.run_for(milliseconds(50));
        for node in [A, B, C] {
            cluster.crash(node);
        }

        cluster.restart(A);
        assert_eq!(cluster.state(A, GROUP).writes, saved as u64);
        cluster.heal_and_settle();
        assert_eq!(cluster.state(A, GROUP).writes, 41);
    }
}

#[test]
fn a_retry_applies_once_across_leaders_snapshots_and_restarts() {
    for on_disk in [false, true] {
        let mut cluster = settled(Config { on_disk, ..Config::default() });
        cluster.intercept(|_, to, _| to == A);
        let write = cluster.propose(A, GROUP);
        cluster.run_for(milliseconds(50));
        cluster.crash(A);
        cluster.heal_and_settle();
        assert!(!cluster.is_acknowledged(write));

        for node in [A, B, C] {
            cluster.compact(node, GROUP);
            cluster.run_for(milliseconds(50));
            cluster.crash(node);
        }
        cluster.restart(B);
        cluster.restart(C);
        let leader = cluster.await_leader_other_than(A);
        assert!(cluster.submit(leader, write));
        cluster.heal_and_settle();
        assert!(cluster.is_acknowledged(write));
        assert_eq!((cluster.state(A, GROUP).writes, cluster.count(Path::Repeat)), (1, 3));
    }
}

#[test]
fn a_follower_frozen_for_minutes_costs_bounded_memory_and_disk() {
    let (settings, log_settings) = (budgets(16 << 10, 64 << 10), retaining(100, 1000, 1000));
    let mut cluster = settled(Config { settings, log_settings, ..Config::default() });
    cluster.freeze(C);
    for _ in 0..1800 {
        for _ in 0..10 {
            let write = cluster.prepare(GROUP, false, 1000);
            assert!(cluster.submit(A, write));
        }
        cluster.run_for(milliseconds(100));
        let status = cluster.status(A, GROUP);
        assert!(status.last - status.compacted <= 1000);
        assert!(cluster.load(A, GROUP).cached_bytes <= settings.cache_bytes / 4);
    }
    cluster.heal_and_settle();
    assert_eq!(cluster.state(C, GROUP).writes, 18_000);
}

#[test]
fn a_follower_is_repaired_by_the_cheapest_means() {
    // Entries sent, truncations and installs, from the moment that the follower is back.
    let repair = |cluster: &mut Cluster| {
        let sent = cluster.count(Path::EntrySent);
        cluster.heal_and_settle();
        let [entries, truncations, installs] =
            [Path::EntrySent, Path::Truncation, Path::Install].map(|path| cluster.count(path));
        (entries - sent, truncations, installs)
    };
    let behind_by_three = |absent| {
        let mut cluster =
            settled(Config { log_settings: retaining(absent, 0, 0), ..Config::default() });
        cluster.write_many(20);
        cluster.crash(C);
        cluster.run_for(TIMEOUT * 2);
        cluster.write_many(3);
        cluster
    };
    assert_eq!(repair(&mut behind_by_three(3)), (3, 0, 0), "the entries were kept for it");
    assert_eq!(repair(&mut behind_by_three(2)), (0, 0, 1), "the entries are gone");

    let mut cluster = voters(3);
    cluster.write_many(20);
    diverge(&mut cluster);
    assert_eq!(repair(&mut cluster), (4, 1, 0), "a new leader's first entry, and three writes");
}

#[test]
fn a_small_state_is_saved_when_a_checkpoint_asks_and_a_blocked_one_holds_up_no_other() {
    let config =
        Config { nodes: 1, founders: 1, groups: 3, inline_snapshots: true, ..Config::default() };
    let mut cluster = settled(config.clone());
    for _ in 0..10 {
        config.group_ids().for_each(|group| _ = cluster.propose(A, group));
    }
    cluster.run_for(milliseconds(50));
    let compacted =
        |cluster: &Cluster| [0, 1, 2].map(|it| cluster.status(A, PartitionId(it)).compacted.0);
    assert_eq!(compacted(&cluster), [0, 0, 0]);

    cluster.block_apply(A, GROUP, true);
    cluster.prepare_checkpoint(A);
    cluster.run_for(milliseconds(50));
    assert_eq!(compacted(&cluster), [0, 12, 12]);
    cluster.heal_and_settle();
    assert_eq!(compacted(&cluster), [12, 12, 12]);
}
