//! The help text of the `master_*` series. The library describes its own.

use metrics::{describe_counter, describe_gauge, describe_histogram};

const COUNTERS: &[(&str, &str)] = &[
    ("master_hand_overs_called_off_total", "Splits and merges that this node called off."),
    ("master_hand_overs_total", "Splits and merges that this node carried out."),
    ("master_http_errors_total", "Requests answered with an error, by its code."),
    ("master_http_refused_connections_total", "Connections refused past --max-connections."),
    ("master_log_lines_dropped_total", "Log lines dropped because standard error was blocked."),
    ("master_metadata_flushes_total", "Flushes of the metadata's database."),
    (
        "master_partitions_differing_total",
        "Comparisons by this node that found replicas to differ.",
    ),
    ("master_partitions_verified_total", "Comparisons of a partition's replicas by this node."),
    ("master_placements_total", "Partitions that this node placed again, as metadata leader."),
    ("master_replicas_rebuilt_total", "Failed replicas that were dropped to be rebuilt."),
    ("master_set_aside_total", "Times that data was set aside before a rebuild."),
    ("master_snapshots_restored_total", "Snapshots restored into state machines."),
    ("master_store_flushes_total", "Memtables of the volumes' tree that were written to disk."),
    ("master_store_throttled_writes_total", "Batches that were slowed while the disk was behind."),
    ("master_transactions_overdue_total", "Tries to settle a transaction that was overdue."),
];

const GAUGES: &[(&str, &str)] = &[
    ("master_build_info", "Always 1, with the release as a label."),
    ("master_certificate_expiry_timestamp_seconds", "When each certificate in use expires."),
    ("master_credential_file_broken", "1 while a changed credential file cannot be used."),
    ("master_disk_free_bytes", "Free space on each of the node's disks."),
    ("master_disk_size_bytes", "The size of each of the node's disks."),
    ("master_failures_tolerated", "How many more nodes may fail and leave every quorum."),
    ("master_fragile_volume_replicas", "The replica count of each volume that has fewer than 3."),
    ("master_full_volumes", "Volumes that have reached their capacity."),
    ("master_lagging_replicas", "Replicas here, and followers of leaders here, that stay behind."),
    ("master_live_nodes", "This node, and those that it heard within an election timeout."),
    ("master_lock_waiters", "Requests to this node that are waiting for a lock."),
    ("master_metadata_has_leader", "1 while this node knows a leader of the metadata group."),
    ("master_moving_partitions", "Partitions that are being repaired, drained or balanced."),
    ("master_nodes", "Members of the cluster."),
    ("master_partitions", "Partitions of all volumes."),
    ("master_partitions_without_quorum", "Partitions with no majority of running replicas."),
    ("master_ready", "1 while /readyz answers 200."),
    ("master_stopped_replicas", "Replicas on this node that have failed or did not open."),
    ("master_under_replicated_partitions", "Partitions with too few working replicas."),
    ("master_volumes", "Volumes in the cluster."),
    ("master_watchers", "Watches that this node is serving."),
    ("master_store_table_bytes", "The size of the tables of the volumes' tree."),
];

const HISTOGRAMS: &[(&str, &str)] =
    &[("master_key_request_seconds", "Time taken by requests to the data routes.")];

/// Gives the help text to the current recorder.
pub(crate) fn describe() {
    COUNTERS.iter().for_each(|&(name, help)| describe_counter!(name, help));
    GAUGES.iter().for_each(|&(name, help)| describe_gauge!(name, help));
    HISTOGRAMS.iter().for_each(|&(name, help)| describe_histogram!(name, help));
}
