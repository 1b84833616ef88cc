# promtool test rules alerts.test.yml
# Each test lists all that is firing, so it also shows which alerts stay quiet.

rule_files: [alerts.yml]

tests:
  - name: a short restart wakes nobody, and nor does another job
    interval: 1m
    input_series:
      - {series: 'up{job="raftstore", instance="a"}', values: 1 0 1x20}
      - {series: 'up{job="other", instance="z"}', values: 0x22}
      - {series: 'master_ready{job="raftstore", instance="a"}', values: 1 _ 0 0 1x18}
      - {series: 'master_ready{job="raftstore", instance="b"}', values: 1x22}
      - {series: 'master_failures_tolerated{job="raftstore", instance="b"}', values: 1 0 0 0 1x18}
      - {series: 'master_lagging_replicas{job="raftstore", instance="b"}', values: 0 0 0 40 0x18}
      - {series: 'master_partitions{job="raftstore", instance="b"}', values: 100x22}
      - {series: 'master_under_replicated_partitions{job="raftstore", instance="b"}', values: 0 100 100 100 0x18}
      - {series: 'raftstore_partitions_leaderless{job="raftstore", instance="b"}', values: 0 33 0x20}
      - {series: 'raftstore_elections_won_total{job="raftstore", instance="b"}', values: 0 100 200x20}
      - {series: 'master_http_errors_total{job="raftstore", instance="b", error="no_leader"}', values: 0 500x21}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[20m])', eval_time: 20m, exp_samples: []}

  - name: a node that is cut off is not taken for a lost quorum
    interval: 1m
    input_series:
      - {series: 'master_metadata_has_leader{job="raftstore", instance="a"}', values: 0x20}
      - {series: 'master_metadata_has_leader{job="raftstore", instance="b"}', values: 1x20}
      - {series: 'master_partitions_without_quorum{job="raftstore", instance="a"}', values: 100x20}
      - {series: 'master_partitions_without_quorum{job="raftstore", instance="b"}', values: 0x20}
      - {series: 'master_under_replicated_partitions{job="raftstore", instance="a"}', values: 100x20}
      - {series: 'master_under_replicated_partitions{job="raftstore", instance="b"}', values: 60x20}
      - {series: 'raftstore_partitions_leaderless{job="raftstore", instance="a"}', values: 61x20}
    promql_expr_test:
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="RaftstorePartitionsUnderReplicated"}'}
          - {value: 1, labels: '{alertname="RaftstoreReplicasLeaderless", instance="a"}'}
    alert_rule_test:
      - alertname: RaftstorePartitionsUnderReplicated
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: raftstore, severity: warning}
            exp_annotations: {summary: "60 partitions lack a replica. Bring a node back, or add one."}

  - name: the loss of every node is critical
    interval: 1m
    input_series:
      - {series: 'up{job="raftstore", instance="a"}', values: 1 0x5}
      - {series: 'up{job="raftstore", instance="b"}', values: 1 0x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {value: 1, labels: '{alertname="RaftstoreClusterDown"}'}
          - {value: 1, labels: '{alertname="RaftstoreNodeDown", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreNodeDown", instance="b"}'}

  - name: a lost quorum is known in two minutes
    interval: 1m
    input_series:
      - {series: 'up{job="raftstore", instance="a"}', values: 1 0 0}
      - {series: 'up{job="raftstore", instance="b"}', values: 1 1 1}
      - {series: 'master_metadata_has_leader{job="raftstore", instance="b"}', values: 1 0 0}
      - {series: 'master_partitions_without_quorum{job="raftstore", instance="b"}', values: 0 100 100}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {value: 1, labels: '{alertname="RaftstoreNodeDown", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreNoMetadataLeader"}'}
          - {value: 1, labels: '{alertname="RaftstorePartitionsWithoutQuorum"}'}

  - name: node a is slow, and node b is only busy
    interval: 1m
    input_series:
      - {series: 'raftstore_wal_sync_seconds_bucket{instance="a", le="0.1"}', values: 0+90x20}
      - {series: 'raftstore_wal_sync_seconds_bucket{instance="a", le="5"}', values: 0+100x20}
      - {series: 'raftstore_wal_sync_seconds_bucket{instance="a", le="+Inf"}', values: 0+100x20}
      - {series: 'raftstore_wal_sync_seconds_bucket{instance="b", le="0.1"}', values: 0+999x20}
      - {series: 'raftstore_wal_sync_seconds_bucket{instance="b", le="5"}', values: 0+1000x20}
      - {series: 'raftstore_wal_sync_seconds_bucket{instance="b", le="+Inf"}', values: 0+1000x20}
      - {series: 'raftstore_commit_seconds_bucket{instance="a", le="1"}', values: 0+100x20}
      - {series: 'raftstore_commit_seconds_bucket{instance="a", le="+Inf"}', values: 0+100x20}
      - {series: 'raftstore_apply_seconds_bucket{instance="a", le="2"}', values: 0+100x20}
      - {series: 'raftstore_apply_seconds_bucket{instance="a", le="+Inf"}', values: 0+100x20}
      - {series: 'raftstore_peer_round_trip_seconds{instance="a", peer="2"}', values: 0.3x20}
      - {series: 'raftstore_budget_used_bytes{instance="a", budget="requests"}', values: 90x20}
      - {series: 'raftstore_budget_limit_bytes{instance="a", budget="requests"}', values: 100x20}
      - {series: 'raftstore_budget_used_bytes{instance="b", budget="log"}', values: 100x20}
      - {series: 'raftstore_budget_limit_bytes{instance="b", budget="log"}', values: 100x20}
      - {series: 'master_http_errors_total{instance="a", error="overloaded"}', values: 0+60x20}
      - {series: 'master_http_errors_total{instance="b", error="no_key"}', values: 0+60x20}
      - {series: 'master_partitions{job="raftstore", instance="a"}', values: 100x20}
      - {series: 'raftstore_elections_won_total{job="raftstore", instance="a"}', values: 0+60x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="RaftstoreSlowSyncs", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreSlowCommits", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreApplyLagging", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreSlowPeer", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreBudgetNearlySpent", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreRequestsFailing", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreFrequentElections"}'}

  - name: node a is out of room and damaged, and node b is half full
    interval: 1m
    input_series:
      - {series: 'master_disk_free_bytes{instance="a", disk="data"}', values: 1x10}
      - {series: 'master_disk_size_bytes{instance="a", disk="data"}', values: 100x10}
      - {series: 'master_disk_free_bytes{instance="b", disk="data"}', values: 50x10}
      - {series: 'master_disk_size_bytes{instance="b", disk="data"}', values: 100x10}
      - {series: 'raftstore_disk_full{instance="a"}', values: 1x10}
      - {series: 'raftstore_disk_full{instance="b"}', values: 0x10}
      - {series: 'master_full_volumes{job="raftstore", instance="a"}', values: 1x10}
      - {series: 'master_stopped_replicas{instance="a"}', values: 2x10}
      - {series: 'master_ready{instance="a"}', values: 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {value: 1, labels: '{alertname="RaftstoreDiskFilling", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreDiskFull", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreVolumeFull"}'}
          - {value: 1, labels: '{alertname="RaftstoreReplicasStopped", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreNodeNotReady", instance="a"}'}

  - name: a replica that stays behind is known only to its leader, and a volume has one replica
    interval: 1m
    input_series:
      - {series: 'master_ready{job="raftstore", instance="a"}', values: 1x20}
      - {series: 'master_ready{job="raftstore", instance="b"}', values: 1x20}
      - {series: 'master_failures_tolerated{job="raftstore", instance="a"}', values: 0x20}
      - {series: 'master_failures_tolerated{job="raftstore", instance="b"}', values: 1x20}
      - {series: 'master_lagging_replicas{job="raftstore", instance="a"}', values: 3x20}
      - {series: 'master_lagging_replicas{job="raftstore", instance="b"}', values: 0x20}
      - {series: 'master_fragile_volume_replicas{job="raftstore", instance="a", volume="old"}', values: 1x20}
      - {series: 'master_fragile_volume_replicas{job="raftstore", instance="b", volume="old"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="RaftstoreNoFailureTolerated"}'}
          - {value: 1, labels: '{alertname="RaftstoreReplicasLagging", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreVolumeFragile"}'}
    alert_rule_test:
      - alertname: RaftstoreVolumeFragile
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: raftstore, volume: old, severity: warning}
            exp_annotations: {summary: "Volume old cannot bear a failure. Run `master volume update old --replicas 3`."}

  - name: a node that is cut off does not say how much the others can bear
    interval: 1m
    input_series:
      - {series: 'master_ready{job="raftstore", instance="a"}', values: 0x20}
      - {series: 'master_ready{job="raftstore", instance="b"}', values: 1x20}
      - {series: 'master_failures_tolerated{job="raftstore", instance="a"}', values: 0x20}
      - {series: 'master_failures_tolerated{job="raftstore", instance="b"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="RaftstoreNodeNotReady", instance="a"}'}

  - name: lost history is reported for an hour, even if it was found before the first scrape
    interval: 1m
    input_series:
      - {series: 'raftstore_conflicts_total{instance="a"}', values: 0x70 1x80}
      - {series: 'raftstore_conflicts_total{instance="b"}', values: 0x150}
      - {series: 'raftstore_rollbacks_total{instance="a"}', values: 0x70 1x80}
      - {series: 'master_set_aside_total{instance="b"}', values: _x70 1x80}
    promql_expr_test:
      - expr: *firing
        eval_time: 75m
        exp_samples:
          - {value: 1, labels: '{alertname="RaftstoreHistoryConflict", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreNodeRolledBack", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreDataSetAside", instance="b"}'}
      - {expr: *firing, eval_time: 140m, exp_samples: []}

  - name: certificates have an hour, a week and a month left, and node a has a broken file and a blocked log
    interval: 1m
    input_series:
      - {series: 'master_certificate_expiry_timestamp_seconds{instance="a", file="cert"}', values: 3600x10}
      - {series: 'master_certificate_expiry_timestamp_seconds{instance="b", file="cert"}', values: 604800x10}
      - {series: 'master_certificate_expiry_timestamp_seconds{instance="c", file="cert"}', values: 2592000x10}
      - {series: 'master_credential_file_broken{instance="a", file="token"}', values: 1x10}
      - {series: 'master_credential_file_broken{instance="b", file="token"}', values: 0 1 0x8}
      - {series: 'master_log_lines_dropped_total{instance="a"}', values: 0+5x10}
      - {series: 'master_log_lines_dropped_total{instance="b"}', values: 7x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {value: 1, labels: '{alertname="RaftstoreCertificateAboutToExpire", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreCertificateExpiring", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreCertificateExpiring", instance="b"}'}
          - {value: 1, labels: '{alertname="RaftstoreCredentialFileBroken", instance="a"}'}
          - {value: 1, labels: '{alertname="RaftstoreLogLinesDropped", instance="a"}'}
