# Prometheus alert rules for Plait; see docs/monitoring.md. They expect one scrape job for each cluster,
# with a name that begins with "plait". Every server reports the whole cluster, so most rules merge them.
groups:
  - name: plait
    rules:
      - alert: PlaitAppendsStopped
        expr: max by (job) (plait_ready) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No server of {{ $labels.job }} accepts appends. `plait status` says why.

      - alert: PlaitNoServerAnswers
        expr: max by (job) (up{job=~"plait.*"}) == 0 or absent(up{job=~"plait.*"})
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No server of {{ or $labels.job "Plait" }} can be scraped.

      - alert: PlaitServerDown
        expr: min by (job, server) (plait_server_up) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Server {{ $labels.server }} is down or cut off.

      - alert: PlaitNeedsCare
        expr: max by (job, layer) (plait_problems) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "`plait status` names a problem in the {{ $labels.layer }} layer."

      - alert: PlaitMetricsIncomplete
        expr: >
          min by (job, instance) (plait_scrape_ok or up{job=~"plait.*"}) == 0
          or max by (job, instance) (plait_unreadable_jobs) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Some metrics of {{ $labels.instance }} are missing, so other alerts may stay silent.

      - alert: PlaitDiskFilling
        expr: >
          min by (job, server) (plait_server_free_bytes / (plait_server_free_bytes + plait_server_stored_bytes)) < 0.1
          or min by (job, server) (predict_linear(plait_server_free_bytes[1h], 6 * 3600)) < 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The disk of {{ $labels.server }} is nearly full, or will be within six hours.

      - alert: PlaitAppendsSlow
        expr: histogram_quantile(0.99, rate(plait_append_duration_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One append in a hundred takes over half a second on {{ $labels.instance }}.

      - alert: PlaitGroupFallingBehind
        expr: >
          max by (job, group, topic) (plait_group_lag_records) > 10000
          and max by (job, group, topic) (delta(plait_group_lag_records[10m])) > 0
          and on (job, group) max by (job, group) (plait_group_members) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Group {{ $labels.group }} reads {{ $labels.topic }} more slowly than it is written.

      - alert: PlaitStreamJobFailed
        expr: max by (job, stream_job) (plait_job_state{state="failed"}) == 1
        labels: { severity: critical }
        annotations:
          summary: Job {{ $labels.stream_job }} has failed. `plait job describe` says why.

      - alert: PlaitStreamJobRecoversSlowly
        expr: max by (job, stream_job) (plait_job_predicted_recovery_seconds > plait_job_recovery_target_seconds)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Job {{ $labels.stream_job }} would take longer to recover than its target.
