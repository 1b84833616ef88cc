//! The help text of every metric that the library and its write-ahead log record, and the names of the
//! counters that several folders use.

use metrics::{describe_counter, describe_gauge, describe_histogram};

/// This and the next four counters count rare events. The monitor records them as zero at startup,
/// because otherwise a rate over them would miss the first event.
pub(crate) const CONFLICTS: &str = "raftstore_conflicts_total";
pub(crate) const ROLLBACKS: &str = "raftstore_rollbacks_total";
pub(crate) const STALLS: &str = "raftstore_stalls_total";
pub(crate) const REPLICA_FAILURES: &str = "raftstore_replica_failures_total";
pub(crate) const SNAPSHOT_FAILURES: &str = "raftstore_snapshot_failures_total";

const COUNTERS: &[(&str, &str)] = &[
    ("raftstore_conflicts_total", "Times that a peer had another history of a partition."),
    ("raftstore_elections_won_total", "Leaderships gained, by election or transfer."),
    ("raftstore_entries_committed_total", "Entries handed to state machines."),
    ("raftstore_leader_changes_total", "Times that a replica learned of a new leader."),
    ("raftstore_proposals_total", "Commands appended as a leader."),
    ("raftstore_replica_failures_total", "Replicas that have failed."),
    ("raftstore_rollbacks_total", "Times that a node had forgotten what it acknowledged."),
    ("raftstore_snapshot_failures_total", "Snapshots that could not be written or delivered."),
    ("raftstore_snapshots_installed_total", "Snapshots received from a leader."),
    ("raftstore_snapshots_taken_total", "Snapshots made on this node."),
    ("raftstore_stalls_total", "Times that a state machine had work and did none for too long."),
    ("raftstore_transport_ended_links_total", "Links to peers that have ended."),
    ("raftstore_transport_received_bytes_total", "Bytes from peers, without snapshot files."),
    ("raftstore_transport_received_frames_total", "Frames received from peers."),
    ("raftstore_transport_sent_bytes_total", "Bytes sent to peers, without snapshot files."),
    ("raftstore_transport_sent_frames_total", "Frames sent to peers."),
    ("raftstore_wal_journal_bytes_total", "Bytes written to the journal."),
    ("raftstore_wal_segment_bytes_total", "Bytes copied from the journal to segments."),
];

const GAUGES: &[(&str, &str)] = &[
    ("raftstore_budget_limit_bytes", "The size of each budget."),
    ("raftstore_budget_used_bytes", "How much of each budget is in use."),
    ("raftstore_disk_full", "1 while the node refuses writes for lack of disk space."),
    ("raftstore_partitions", "Replicas that are running on this node."),
    ("raftstore_partitions_leaderless", "Running replicas that know no leader."),
    ("raftstore_partitions_leading", "Replicas that lead their partition."),
    ("raftstore_peer_round_trip_seconds", "The round trip to each peer, or NaN with no link."),
];

const HISTOGRAMS: &[(&str, &str)] = &[
    ("raftstore_apply_seconds", "Time from queueing entries until they are applied, sampled."),
    (
        "raftstore_commit_seconds",
        "Time from a command's arrival at its leader until its commit, sampled.",
    ),
    ("raftstore_wal_checkpoint_seconds", "Time taken by each checkpoint."),
    ("raftstore_wal_sync_seconds", "Time taken by each sync of the journal."),
];

/// Registers the help texts with the current metrics recorder.
pub(crate) fn describe() {
    COUNTERS.iter().for_each(|&(name, help)| describe_counter!(name, help));
    GAUGES.iter().for_each(|&(name, help)| describe_gauge!(name, help));
    HISTOGRAMS.iter().for_each(|&(name, help)| describe_histogram!(name, help));
}
