# Alerts for clusters that are each one job. docs/operating/operations.md says what to do, by symptom.

groups:
  - name: raftstore
    rules:
      - alert: RaftstoreNodeDown
        expr: up{job=~"raftstore.*"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down, or in no cluster. Start it, or ask its /readyz why."

      # The other critical alerts need a node to report.
      - alert: RaftstoreClusterDown
        expr: max by (job) (up{job=~"raftstore.*"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No node of {{ $labels.job }} answers."

      - alert: RaftstoreNodeNotReady
        expr: master_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready. Its /readyz says why."

      # A node that is cut off sees all the others as down, so these three go by the most hopeful node.
      - alert: RaftstoreNoMetadataLeader
        expr: max by (job) (master_metadata_has_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Nothing in {{ $labels.job }} can be changed or repaired. Bring most of its voters back."

      - alert: RaftstorePartitionsWithoutQuorum
        expr: min by (job) (master_partitions_without_quorum) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions serve only stale reads. `master cluster status` names the nodes to bring back."

      - alert: RaftstorePartitionsUnderReplicated
        expr: min by (job) (master_under_replicated_partitions) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partitions lack a replica. Bring a node back, or add one."

      # Only a replica's own node and its leader know that it is behind, so this goes by the least hopeful node that is ready.
      - alert: RaftstoreNoFailureTolerated
        expr: min by (job) (master_failures_tolerated and master_ready == 1) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One more failure in {{ $labels.job }} can cost a quorum. `master cluster status` says why."

      - alert: RaftstoreVolumeFragile
        expr: min by (job, volume) (master_fragile_volume_replicas)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Volume {{ $labels.volume }} cannot bear a failure. Run `master volume update {{ $labels.volume }} --replicas 3`."

      - alert: RaftstoreReplicasLagging
        expr: master_lagging_replicas > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} replicas on {{ $labels.instance }}, or following it, stay behind. `master cluster status` names their nodes."

      - alert: RaftstoreReplicasLeaderless
        expr: raftstore_partitions_leaderless > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} replicas on {{ $labels.instance }} know no leader. Check UDP between the nodes."

      - alert: RaftstoreReplicasStopped
        expr: master_stopped_replicas > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} replicas on {{ $labels.instance }} have failed and are not rebuilt. Its log says why."

      # These three tend to happen as a node starts, before its first scrape, so a new series above 0 counts too.
      - alert: RaftstoreHistoryConflict
        expr: increase(raftstore_conflicts_total[1h]) > 0 or (raftstore_conflicts_total > 0 unless raftstore_conflicts_total offset 1h)
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has met a peer with another history of a partition. Its log names both."

      - alert: RaftstoreNodeRolledBack
        expr: increase(raftstore_rollbacks_total[1h]) > 0 or (raftstore_rollbacks_total > 0 unless raftstore_rollbacks_total offset 1h)
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has found that a node forgot what it acknowledged. Its log names that node."

      - alert: RaftstoreDataSetAside
        expr: increase(master_set_aside_total[1h]) > 0 or (master_set_aside_total > 0 unless master_set_aside_total offset 1h)
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has set aside data that may be the only copy. Its log says where."

      # A rolling restart moves each leadership about twice.
      - alert: RaftstoreFrequentElections
        expr: sum by (job) (increase(raftstore_elections_won_total[15m])) > 5 * (max by (job) (master_partitions) + 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Leaders keep changing in {{ $labels.job }}. Look for `link down` in the logs."

      - alert: RaftstoreRequestsFailing
        expr: sum by (job, instance, error) (rate(master_http_errors_total{error=~"no_leader|overloaded|outcome_unknown"}[2m])) > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} keeps answering {{ $labels.error }}."

      - alert: RaftstoreSlowSyncs
        expr: histogram_quantile(0.99, rate(raftstore_wal_sync_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} is slow: one sync in 100 takes over 100 ms."

      - alert: RaftstoreSlowCommits
        expr: histogram_quantile(0.99, rate(raftstore_commit_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One commit in 100 on {{ $labels.instance }} takes over 500 ms. Compare syncs and round trips."

      - alert: RaftstoreApplyLagging
        expr: histogram_quantile(0.99, rate(raftstore_apply_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "State machines on {{ $labels.instance }} are over 1 s behind. Check its processor and the disk of its store."

      - alert: RaftstoreSlowPeer
        expr: raftstore_peer_round_trip_seconds > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A round trip from {{ $labels.instance }} to node {{ $labels.peer }} takes over 100 ms."

      # A busy log stays at its budget by design.
      - alert: RaftstoreBudgetNearlySpent
        expr: raftstore_budget_used_bytes{budget!="log"} / raftstore_budget_limit_bytes > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has used most of its {{ $labels.budget }} budget. Send less, or add nodes."

      - alert: RaftstoreDiskFilling
        expr: master_disk_free_bytes / master_disk_size_bytes < 0.15
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.disk }} disk of {{ $labels.instance }} is over 85% full."

      - alert: RaftstoreDiskFull
        expr: raftstore_disk_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses writes. Delete keys, grow the disk or add a node."

      - alert: RaftstoreVolumeFull
        expr: max by (job) (master_full_volumes) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} volumes refuse writes. Run `master volume expand`."

      - alert: RaftstoreCertificateExpiring
        expr: master_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The certificate in {{ $labels.file }} on {{ $labels.instance }} expires within 14 days. Renew the file."

      - alert: RaftstoreCertificateAboutToExpire
        expr: master_certificate_expiry_timestamp_seconds - time() < 86400
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The certificate in {{ $labels.file }} on {{ $labels.instance }} expires within a day, or has expired. New connections then fail."

      - alert: RaftstoreCredentialFileBroken
        expr: master_credential_file_broken == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use the changed {{ $labels.file }}, and keeps the old value. Its log says why."

      - alert: RaftstoreLogLinesDropped
        expr: increase(master_log_lines_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops log lines. Check what reads its standard error."
