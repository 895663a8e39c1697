groups:
  - name: rekap
    rules:
      - alert: RekapWorkerDown
        expr: up{job="rekap"} == 0 or absent(up{job="rekap"})
        for: 2m
        labels: { severity: page }
        annotations:
          summary: The worker does not answer.
          runbook: docs/runbook.md#rekapworkerdown
      - alert: RekapRestarting
        expr: changes(rekap_start_time_seconds[20m]) >= 3
        labels: { severity: page }
        annotations:
          summary: The worker keeps restarting.
          runbook: docs/runbook.md#rekaprestarting
      - alert: RekapPartitionStalled
        expr: max by (pipeline, instance, topic) (rekap_partition_stalled) == 1
        labels: { severity: page }
        annotations:
          summary: A gap has stopped a partition.
          runbook: docs/runbook.md#rekappartitionstalled
      - alert: RekapRetentionClose
        expr: max by (pipeline, instance, topic) (rekap_retention_unread_ratio > 0.7 and rekap_lag_seconds > 60 and (rekap_log_start_offset > 0 or delta(rekap_lag_records[2m]) >= 0))
        for: 2m
        labels: { severity: page }
        annotations:
          summary: Retention is about to delete unread records.
          runbook: docs/runbook.md#rekapretentionclose
      - alert: RekapLagging
        expr: max by (pipeline, instance, topic) (rekap_lag_seconds) > 300
        for: 10m
        labels: { severity: page }
        annotations:
          summary: Records wait more than five minutes.
          runbook: docs/runbook.md#rekaplagging
      - alert: RekapLogUnreachable
        expr: rekap_log_reachable == 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: The brokers cannot be reached.
          runbook: docs/runbook.md#rekaplogunreachable
      - alert: RekapCheckpointsLate
        expr: rekap_checkpoint_age_seconds > 3 * rekap_checkpoint_interval_seconds + 60
        for: 5m
        labels: { severity: page }
        annotations:
          summary: Checkpoints are not being taken.
          runbook: docs/runbook.md#rekapcheckpointslate
      - alert: RekapStoreErrors
        expr: rekap_rocksdb_errors_total > 0
        labels: { severity: page }
        annotations:
          summary: RocksDB's background work has failed.
          runbook: docs/runbook.md#rekapstoreerrors
      - alert: RekapStoreStalled
        expr: rekap_rocksdb_stalled == 1
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: RocksDB is holding writes back.
          runbook: docs/runbook.md#rekapstorestalled
      - alert: RekapOverBudget
        expr: rekap_memory_resident_bytes > rekap_memory_budget_bytes + 150 * 2^20
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: The worker holds more memory than its budget allows.
          runbook: docs/runbook.md#rekapoverbudget
      - alert: RekapManyRejects
        expr: sum by (pipeline, instance, source) (rate(rekap_records_total{outcome="rejected"}[10m])) > 0.01 * sum by (pipeline, instance, source) (rate(rekap_records_read_total[10m]))
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: Over 1% of records are rejected.
          runbook: docs/runbook.md#rekapmanyrejects
      - alert: RekapMetricFailing
        expr: rekap_metric_failed == 1
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: A pipeline's metric has no series, since its query fails.
          runbook: docs/runbook.md#rekapmetricfailing
      - alert: RekapPartitionsUnowned
        expr: sum by (pipeline) (rekap_partitions_owned) < max by (pipeline) (rekap_partitions)
        for: 2m
        labels: { severity: page }
        annotations:
          summary: Some partitions have no worker, so queries fail.
          runbook: docs/runbook.md#rekappartitionsunowned
      - alert: RekapRestoreSlow
        expr: rekap_partitions_restoring > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: A worker has been restoring partitions for a long time.
          runbook: docs/runbook.md#rekaprestoreslow
      - alert: RekapRebalancing
        expr: sum by (pipeline, instance) (increase(rekap_rebalances_total{event="lost"}[30m])) >= 3
        labels: { severity: ticket }
        annotations:
          summary: The consumer group keeps dropping a worker.
          runbook: docs/runbook.md#rekaprebalancing
      - alert: RekapCommitsFailing
        expr: increase(rekap_commit_failures_total[2m]) > 0
        for: 10m
        labels: { severity: page }
        annotations:
          summary: Checkpoints do not reach the changelog.
          runbook: docs/runbook.md#rekapcommitsfailing
