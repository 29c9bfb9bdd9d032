groups:
  - name: opweave
    rules:
      - alert: OpweaveDown
        expr: up{job=~".*opweave.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      - alert: OpweaveRestarting
        expr: changes(process_start_time_seconds{job=~".*opweave.*"}[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} restarted {{ $value }} times in 15 minutes"

      # One request that crashes a model ends its process twice.
      - alert: OpweaveWorkerRestarting
        expr: increase(opweave_worker_restarts_total[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The process of {{ $labels.model }} on {{ $labels.instance }} keeps dying"

      # Requests may hold half of --max-memory. Runs have the other half.
      - alert: OpweaveRequestMemoryFull
        expr: avg_over_time(opweave_held_memory_bytes[5m]) / (opweave_max_memory_bytes / 2) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests on {{ $labels.instance }} hold {{ $value | humanizePercentage }} of the memory that they may"

      # The models' weights are outside --max-memory, so the whole is compared with the container's limit.
      - alert: OpweaveMemoryNearLimit
        expr: process_resident_memory_bytes / opweave_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its memory limit"

      # Fewer tokens with an empty queue only mean less traffic.
      - alert: OpweaveTokensSlow
        expr: >-
          rate(opweave_tokens_total[10m]) / rate(opweave_tokens_total[10m] offset 1h) < 0.5
          and avg_over_time(opweave_queue_depth[10m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }} on {{ $labels.instance }} has requests waiting,
            at {{ $value | humanizePercentage }} of the tokens a second of an hour ago

      # Invalid and cancelled requests are the client's doing.
      - alert: OpweaveErrors
        expr: >-
          sum by (namespace, job, model) (rate(opweave_requests_total{outcome="error"}[5m]))
          / sum by (namespace, job, model) (rate(opweave_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests"

      - alert: OpweaveOverloaded
        expr: >-
          sum by (namespace, job, model) (rate(opweave_requests_total{outcome="rejected"}[5m]))
          / sum by (namespace, job, model) (rate(opweave_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} turns away {{ $value | humanizePercentage }} of its requests"

      - alert: OpweaveQueueing
        expr: >-
          histogram_quantile(0.95,
          sum by (namespace, job, model, le) (rate(opweave_stage_duration_seconds_bucket{stage="queue"}[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 waits over half a second for {{ $labels.model }}"

      - alert: OpweaveStuck
        expr: >-
          min_over_time(opweave_queue_depth[5m]) > 0
          and increase(opweave_batch_size_count[5m]) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} has requests waiting, and finishes no batch"
