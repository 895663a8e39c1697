rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: RekapWorkerDown fires
    interval: 1m
    input_series:
      - { series: 'up{job="rekap", instance="w"}', values: 0x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RekapWorkerDown
        exp_alerts:
          - exp_labels: { instance: w, job: rekap, severity: page }
            exp_annotations:
              summary: The worker does not answer.
              runbook: docs/runbook.md#rekapworkerdown
  - name: RekapPartitionStalled fires
    interval: 1m
    input_series:
      - { series: 'rekap_partition_stalled{pipeline="p", instance="w", topic="t", partition="0"}', values: 1x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RekapPartitionStalled
        exp_alerts:
          - exp_labels: { instance: w, pipeline: p, topic: t, severity: page }
            exp_annotations:
              summary: A gap has stopped a partition.
              runbook: docs/runbook.md#rekappartitionstalled
  - name: RekapRetentionClose fires
    interval: 1m
    input_series:
      - { series: 'rekap_retention_unread_ratio{pipeline="p", instance="w", topic="t", partition="0"}', values: 0.9x30 }
      - { series: 'rekap_lag_seconds{pipeline="p", instance="w", topic="t", partition="0"}', values: 100x30 }
      - { series: 'rekap_log_start_offset{pipeline="p", instance="w", topic="t", partition="0"}', values: 5x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RekapRetentionClose
        exp_alerts:
          - exp_labels: { instance: w, pipeline: p, topic: t, severity: page }
            exp_annotations:
              summary: Retention is about to delete unread records.
              runbook: docs/runbook.md#rekapretentionclose
  - name: RekapLagging fires
    interval: 1m
    input_series:
      - { series: 'rekap_lag_seconds{pipeline="p", instance="w", topic="t", partition="0"}', values: 0+60x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RekapLagging
        exp_alerts:
          - exp_labels: { instance: w, pipeline: p, topic: t, severity: page }
            exp_annotations:
              summary: Records wait more than five minutes.
              runbook: docs/runbook.md#rekaplagging
  - name: RekapLogUnreachable fires
    interval: 1m
    input_series:
      - { series: 'rekap_log_reachable{pipeline="p", instance="w"}', values: 0x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RekapLogUnreachable
        exp_alerts:
          - exp_labels: { instance: w, pipeline: p, severity: page }
            exp_annotations:
              summary: The brokers cannot be reached.
              runbook: docs/runbook.md#rekaplogunreachable
  - name: RekapCheckpointsLate fires
    interval: 1m
    input_series:
      - { series: 'rekap_checkpoint_age_seconds{pipeline="p", instance="w"}', values: 0+60x30 }
      - { series: 'rekap_checkpoint_interval_seconds{pipeline="p", instance="w"}', values: 30x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RekapCheckpointsLate
        exp_alerts:
          - exp_labels: { instance: w, pipeline: p, severity: page }
            exp_annotations:
              summary: Checkpoints are not being taken.
              runbook: docs/runbook.md#rekapcheckpointslate
  - name: RekapStoreErrors fires
    interval: 1m
    input_series:
      - { series: 'rekap_rocksdb_errors_total{pipeline="p", instance="w"}', values: 1x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RekapStoreErrors
        exp_alerts:
          - exp_labels: { instance: w, pipeline: p, severity: page }
            exp_annotations:
              summary: RocksDB's background work has failed.
              runbook: docs/runbook.md#rekapstoreerrors
  - name: RekapStoreStalled fires
    interval: 1m
    input_series:
      - { series: 'rekap_rocksdb_stalled{pipeline="p", instance="w"}', values: 1x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RekapStoreStalled
        exp_alerts:
          - exp_labels: { instance: w, pipeline: p, severity: ticket }
            exp_annotations:
              summary: RocksDB is holding writes back.
              runbook: docs/runbook.md#rekapstorestalled
  - name: RekapOverBudget fires
    interval: 1m
    input_series:
      - { series: 'rekap_memory_resident_bytes{pipeline="p", instance="w"}', values: 2000000000x30 }
      - { series: 'rekap_memory_budget_bytes{pipeline="p", instance="w"}', values: 1073741824x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RekapOverBudget
        exp_alerts:
          - exp_labels: { instance: w, pipeline: p, severity: ticket }
            exp_annotations:
              summary: The worker holds more memory than its budget allows.
              runbook: docs/runbook.md#rekapoverbudget
  - name: RekapManyRejects fires
    interval: 1m
    input_series:
      - { series: 'rekap_records_total{pipeline="p", instance="w", source="s", outcome="rejected"}', values: 0+10x30 }
      - { series: 'rekap_records_read_total{pipeline="p", instance="w", source="s"}', values: 0+100x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RekapManyRejects
        exp_alerts:
          - exp_labels: { instance: w, pipeline: p, source: s, severity: ticket }
            exp_annotations:
              summary: Over 1% of records are rejected.
              runbook: docs/runbook.md#rekapmanyrejects
  - name: RekapMetricFailing fires
    interval: 1m
    input_series:
      - { series: 'rekap_metric_failed{pipeline="p", instance="w", metric="m"}', values: 1x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RekapMetricFailing
        exp_alerts:
          - exp_labels: { instance: w, pipeline: p, metric: m, severity: ticket }
            exp_annotations:
              summary: A pipeline's metric has no series, since its query fails.
              runbook: docs/runbook.md#rekapmetricfailing
  - name: nothing fires on a healthy busy topic that keeps little
    interval: 1m
    input_series:
      - { series: 'up{job="rekap", instance="w"}', values: 1x30 }
      - { series: 'rekap_records_read_total{pipeline="p", instance="w", source="s"}', values: 0+3000000x30 }
      - { series: 'rekap_records_total{pipeline="p", instance="w", source="s", outcome="rejected"}', values: 0+3x30 }
      - { series: 'rekap_lag_seconds{pipeline="p", instance="w", topic="t", partition="0"}', values: 0.4x30 }
      - { series: 'rekap_retention_unread_ratio{pipeline="p", instance="w", topic="t", partition="0"}', values: 0.8x30 }
      - { series: 'rekap_log_start_offset{pipeline="p", instance="w", topic="t", partition="0"}', values: 9x30 }
      - { series: 'rekap_partition_stalled{pipeline="p", instance="w", topic="t", partition="0"}', values: 0x30 }
      - { series: 'rekap_checkpoint_age_seconds{pipeline="p", instance="w"}', values: 29x30 }
      - { series: 'rekap_checkpoint_interval_seconds{pipeline="p", instance="w"}', values: 30x30 }
      - { series: 'rekap_log_reachable{pipeline="p", instance="w"}', values: 1x30 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 25m, exp_samples: [] }
  - name: nothing fires on a healthy idle topic
    interval: 1m
    input_series:
      - { series: 'up{job="rekap", instance="w"}', values: 1x30 }
      - { series: 'rekap_records_read_total{pipeline="p", instance="w", source="s"}', values: 7x30 }
      - { series: 'rekap_records_total{pipeline="p", instance="w", source="s", outcome="rejected"}', values: 1x30 }
      - { series: 'rekap_lag_seconds{pipeline="p", instance="w", topic="t", partition="0"}', values: 0x30 }
      - { series: 'rekap_retention_unread_ratio{pipeline="p", instance="w", topic="t", partition="0"}', values: 0x30 }
      - { series: 'rekap_log_start_offset{pipeline="p", instance="w", topic="t", partition="0"}', values: 9x30 }
      - { series: 'rekap_partition_stalled{pipeline="p", instance="w", topic="t", partition="0"}', values: 0x30 }
      - { series: 'rekap_checkpoint_age_seconds{pipeline="p", instance="w"}', values: 29x30 }
      - { series: 'rekap_checkpoint_interval_seconds{pipeline="p", instance="w"}', values: 30x30 }
      - { series: 'rekap_log_reachable{pipeline="p", instance="w"}', values: 1x30 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 25m, exp_samples: [] }
  - name: RekapRestarting fires
    interval: 1m
    input_series:
      - { series: 'rekap_start_time_seconds{pipeline="p", instance="w"}', values: 0x3 240x3 480x3 720x3 }
    alert_rule_test:
      - eval_time: 13m
        alertname: RekapRestarting
        exp_alerts:
          - exp_labels: { instance: w, pipeline: p, severity: page }
            exp_annotations:
              summary: The worker keeps restarting.
              runbook: docs/runbook.md#rekaprestarting
  - name: RekapRetentionClose fires before a topic's first deletion
    interval: 1m
    input_series:
      - { series: 'rekap_retention_unread_ratio{pipeline="p", instance="w", topic="t", partition="0"}', values: 0.9x30 }
      - { series: 'rekap_lag_seconds{pipeline="p", instance="w", topic="t", partition="0"}', values: 0+60x30 }
      - { series: 'rekap_log_start_offset{pipeline="p", instance="w", topic="t", partition="0"}', values: 0x30 }
      - { series: 'rekap_lag_records{pipeline="p", instance="w", topic="t", partition="0"}', values: 900+10x30 }
    promql_expr_test:
      - expr: count(ALERTS{alertname="RekapRetentionClose", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{ labels: "{}", value: 1 }]
  - name: RekapRetentionClose is quiet while a first run catches up
    interval: 1m
    input_series:
      - { series: 'rekap_retention_unread_ratio{pipeline="p", instance="w", topic="t", partition="0"}', values: 0.9x30 }
      - { series: 'rekap_lag_seconds{pipeline="p", instance="w", topic="t", partition="0"}', values: 0+60x30 }
      - { series: 'rekap_log_start_offset{pipeline="p", instance="w", topic="t", partition="0"}', values: 0x30 }
      - { series: 'rekap_lag_records{pipeline="p", instance="w", topic="t", partition="0"}', values: 900-10x30 }
    alert_rule_test:
      - { eval_time: 5m, alertname: RekapRetentionClose, exp_alerts: [] }
  - name: RekapPartitionsUnowned fires
    interval: 1m
    input_series:
      - { series: 'rekap_partitions_owned{pipeline="p", instance="w"}', values: 2x30 }
      - { series: 'rekap_partitions{pipeline="p", instance="w"}', values: 4x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RekapPartitionsUnowned
        exp_alerts:
          - exp_labels: { pipeline: p, severity: page }
            exp_annotations:
              summary: "Some partitions have no worker, so queries fail."
              runbook: docs/runbook.md#rekappartitionsunowned
  - name: RekapRestoreSlow fires
    interval: 1m
    input_series:
      - { series: 'rekap_partitions_restoring{pipeline="p", instance="w"}', values: 2x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RekapRestoreSlow
        exp_alerts:
          - exp_labels: { instance: w, pipeline: p, severity: ticket }
            exp_annotations:
              summary: "A worker has been restoring partitions for a long time."
              runbook: docs/runbook.md#rekaprestoreslow
  - name: RekapRebalancing fires
    interval: 1m
    input_series:
      - { series: 'rekap_rebalances_total{pipeline="p", instance="w", event="lost"}', values: 0+1x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RekapRebalancing
        exp_alerts:
          - exp_labels: { instance: w, pipeline: p, severity: ticket }
            exp_annotations:
              summary: "The consumer group keeps dropping a worker."
              runbook: docs/runbook.md#rekaprebalancing
  - name: RekapCommitsFailing fires
    interval: 1m
    input_series:
      - { series: 'rekap_commit_failures_total{pipeline="p", instance="w"}', values: 0+5x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RekapCommitsFailing
        exp_alerts:
          - exp_labels: { instance: w, pipeline: p, severity: page }
            exp_annotations:
              summary: "Checkpoints do not reach the changelog."
              runbook: docs/runbook.md#rekapcommitsfailing
