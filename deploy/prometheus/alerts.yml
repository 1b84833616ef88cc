# Alerts for clusters that are each one job. docs/operations.md says what to do, by symptom.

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
