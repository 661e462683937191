# promtool test rules config/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy server, and one on a shared store, raise nothing
    interval: 1m
    input_series:
      - {series: 'up{job="firstseen"}', values: 1x70}
      - {series: firstseen_ready, values: 1x70}
      - {series: firstseen_commit_failures_total, values: 3x70}
      - {series: 'firstseen_commit_duration_seconds_bucket{le="0.8192"}', values: 0+100x70}
      - {series: 'firstseen_commit_duration_seconds_bucket{le="+Inf"}', values: 0+100x70}
      - {series: 'firstseen_http_errors_total{operation="add",status="503"}', values: 0+1x70}
      - {series: 'firstseen_http_errors_total{operation="add",status="422"}', values: 0+500x70}
      - {series: 'firstseen_http_request_duration_seconds_count{operation="add"}', values: 0+1000x70}
      - {series: firstseen_http_connections, values: 1000x70}
      - {series: firstseen_http_connections_limit, values: 2048x70}
      - {series: 'firstseen_disk_used_bytes{instance="embedded"}', values: 5e9x70}
      - {series: 'firstseen_disk_free_bytes{instance="embedded"}', values: 9e9x70}
      - {series: 'firstseen_disk_used_bytes{instance="shared"}', values: 0+0x70}
      - {series: 'firstseen_disk_free_bytes{instance="shared"}', values: 0+0x70}
      - {series: firstseen_filters_memory_bytes, values: 1e8x70}
      - {series: firstseen_filters_memory_limit_bytes, values: 1e9x70}
      - {series: 'firstseen_filter_estimated_fpr{set="growing"}', values: 0.02x70}
      - {series: 'firstseen_filter_target_fpr{set="growing"}', values: 0.01x70}
      - {series: 'firstseen_filter_estimated_fpr{set="bitmap"}', values: 0+0x70}
      - {series: 'firstseen_filter_target_fpr{set="bitmap"}', values: 0+0x70}
      - {series: 'firstseen_reclaimable_keys{set="growing"}', values: 9x30 0+0x5 9x35}
      - {series: 'firstseen_reclaimable_keys{set="draining"}', values: 900-1x70}
      - {series: 'firstseen_set_aside_keys{set="growing"}', values: 0+0x70}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 70m
        exp_samples: []

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="firstseen"}', values: 0+0x70}
      - {series: firstseen_ready, values: 0+0x70}
      - {series: firstseen_commit_failures_total, values: 0+1x70}
      - {series: 'firstseen_commit_duration_seconds_bucket{le="0.8192"}', values: 0+90x70}
      - {series: 'firstseen_commit_duration_seconds_bucket{le="1.6384"}', values: 0+100x70}
      - {series: 'firstseen_commit_duration_seconds_bucket{le="+Inf"}', values: 0+100x70}
      - {series: 'firstseen_http_errors_total{operation="add",status="503"}', values: 0+50x70}
      - {series: 'firstseen_http_request_duration_seconds_count{operation="add"}', values: 0+1000x70}
      - {series: firstseen_http_connections, values: 2000x70}
      - {series: firstseen_http_connections_limit, values: 2048x70}
      - {series: firstseen_disk_used_bytes, values: 9e9x70}
      - {series: firstseen_disk_free_bytes, values: 1e9x70}
      - {series: 'firstseen_damaged_blocks{file="0000000000000007.table"}', values: 1x70}
      - {series: firstseen_filters_memory_bytes, values: 99e7x70}
      - {series: firstseen_filters_memory_limit_bytes, values: 1e9x70}
      - {series: 'firstseen_filter_estimated_fpr{set="pages"}', values: 0.2x70}
      - {series: 'firstseen_filter_target_fpr{set="pages"}', values: 0.01x70}
      - {series: 'firstseen_reclaimable_keys{set="pages"}', values: 9x70}
      - {series: 'firstseen_set_aside_keys{set="pages"}', values: 1x70}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="FirstseenDown"}', value: 1}
          - {labels: '{alertname="FirstseenNotReady"}', value: 1}
          - {labels: '{alertname="FirstseenCommitsFailing"}', value: 1}
          - {labels: '{alertname="FirstseenCommitsSlow"}', value: 1}
          - {labels: '{alertname="FirstseenRefusingRequests"}', value: 1}
          - {labels: '{alertname="FirstseenConnectionsNearLimit"}', value: 1}
          - {labels: '{alertname="FirstseenDiskLow"}', value: 1}
          - {labels: '{alertname="FirstseenDataDamaged"}', value: 1}
          - {labels: '{alertname="FirstseenFilterMemoryNearLimit"}', value: 1}
          - {labels: '{alertname="FirstseenFilterRateHigh"}', value: 1}
          - {labels: '{alertname="FirstseenPagesStranded"}', value: 1}
          - {labels: '{alertname="FirstseenKeysSetAside"}', value: 1}
    alert_rule_test:
      - alertname: FirstseenKeysSetAside
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, set: pages}
            exp_annotations:
              summary: Keys of pages failed for good. GET /set-aside says why, and POST /requeue retries them.
