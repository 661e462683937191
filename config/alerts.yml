# Prometheus alert rules. FirstseenDown expects the scrape job to be named "firstseen".
# Check them with: promtool test rules config/alerts.test.yml
groups:
  - name: firstseen
    rules:
      - alert: FirstseenDown
        expr: up{job="firstseen"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The server cannot be scraped. Check the process, its log and the scraper's token.

      - alert: FirstseenNotReady
        expr: firstseen_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Claims cannot be committed. GET /readyz gives the cause.

      - alert: FirstseenCommitsFailing
        expr: increase(firstseen_commit_failures_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Commits have failed. Check the log, and the disk or the shared store.

      - alert: FirstseenCommitsSlow
        expr: histogram_quantile(0.99, rate(firstseen_commit_duration_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One commit in a hundred takes over a second. Check the disk or the shared store.

      - alert: FirstseenRefusingRequests
        expr: >
          sum without (operation, status)
          (rate(firstseen_http_errors_total{status="503", operation!="health"}[5m]))
          / sum without (operation) (rate(firstseen_http_request_duration_seconds_count[5m]))
          > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of requests get a 503. The log says whether from overload or the store.

      - alert: FirstseenConnectionsNearLimit
        expr: firstseen_http_connections > 0.9 * firstseen_http_connections_limit
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Connections are near the cap. Open fewer, or raise max_connections.

      # A shared store reports no disk.
      - alert: FirstseenDiskLow
        expr: firstseen_disk_free_bytes < firstseen_disk_used_bytes / 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The data can grow by less than a fifth. Add disk space, or remove keys.

      - alert: FirstseenDataDamaged
        expr: firstseen_damaged_blocks > 0
        labels: {severity: critical}
        annotations:
          summary: Blocks of {{ $labels.file }} are damaged. Stop the server and run firstseen repair.

      - alert: FirstseenFilterMemoryNearLimit
        expr: firstseen_filters_memory_bytes > 0.9 * firstseen_filters_memory_limit_bytes
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Filters have little memory left to grow or be rebuilt. Raise total_filter_memory.

      # A growing filter may reach twice its target before it is rebuilt.
      - alert: FirstseenFilterRateHigh
        expr: firstseen_filter_estimated_fpr > 3 * firstseen_filter_target_fpr
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The filter of {{ $labels.set }} is overfull. Answers stay exact but slow down.

      - alert: FirstseenPagesStranded
        # A long queue is normal for as long as it shrinks now and then.
        expr: firstseen_reclaimable_keys > 0 and resets(firstseen_reclaimable_keys[5m]) == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Unfinished keys of {{ $labels.set }} have waited an hour for a worker to reclaim.

      - alert: FirstseenKeysSetAside
        expr: firstseen_set_aside_keys > 0
        labels: {severity: warning}
        annotations:
          summary: Keys of {{ $labels.set }} failed for good. GET /set-aside says why, and POST /requeue retries them.
