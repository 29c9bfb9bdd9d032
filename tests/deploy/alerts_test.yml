rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a replica that is down or keeps restarting, and other jobs that do not count
    interval: 1m
    input_series:
      - {series: 'up{job="shop-opweave", instance="a"}', values: 1 0x10}
      - {series: 'up{job="shop-opweave", instance="b"}', values: 1 0 1x9}
      - {series: 'up{job="node", instance="c"}', values: 0x11}
      - {series: 'process_start_time_seconds{job="opweave", instance="a"}', values: 0 60 120 180x5}
      - {series: 'process_start_time_seconds{job="opweave", instance="b"}', values: 0 60x7}
    alert_rule_test:
      - {eval_time: 2m, alertname: OpweaveDown}
      - eval_time: 4m
        alertname: OpweaveDown
        exp_alerts:
          - exp_labels: {severity: critical, job: shop-opweave, instance: a}
            exp_annotations: {summary: a does not answer scrapes}
      - eval_time: 5m
        alertname: OpweaveRestarting
        exp_alerts:
          - exp_labels: {severity: warning, job: opweave, instance: a}
            exp_annotations: {summary: a restarted 3 times in 15 minutes}

  - name: a model whose process keeps dying, and one that crashed once
    interval: 1m
    input_series:
      - {series: 'opweave_worker_restarts_total{model="m", instance="a"}', values: 0+1x20}
      - {series: 'opweave_worker_restarts_total{model="n", instance="a"}', values: 0x9 2x10}
    alert_rule_test:
      - eval_time: 16m
        alertname: OpweaveWorkerRestarting
        exp_alerts:
          - exp_labels: {severity: warning, model: m, instance: a}
            exp_annotations: {summary: The process of m on a keeps dying}

  - name: memory near either bound, but neither a burst nor weights that are larger than --max-memory
    interval: 1m
    input_series:
      - {series: 'opweave_held_memory_bytes{instance="a"}', values: 450x20}
      - {series: 'opweave_held_memory_bytes{instance="b"}', values: 0x12 500x2 0x5}
      - {series: 'opweave_max_memory_bytes{instance="a"}', values: 1000x20}
      - {series: 'opweave_max_memory_bytes{instance="b"}', values: 1000x20}
      - {series: 'process_resident_memory_bytes{instance="a"}', values: 1500x20}
      - {series: 'process_resident_memory_bytes{instance="b"}', values: 1900x20}
      - {series: 'process_resident_memory_bytes{instance="node"}', values: 9000x20}
      - {series: 'opweave_memory_limit_bytes{instance="a"}', values: 2000x20}
      - {series: 'opweave_memory_limit_bytes{instance="b"}', values: 2000x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: OpweaveRequestMemoryFull
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: Requests on a hold 90% of the memory that they may}
      - eval_time: 15m
        alertname: OpweaveMemoryNearLimit
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: b uses 95% of its memory limit}

  - name: fewer tokens while requests wait, but neither less traffic nor a steady queue
    interval: 1m
    input_series:
      - {series: 'opweave_tokens_total{model="m", instance="a"}', values: 0+400x59 24000+100x40}
      - {series: 'opweave_queue_depth{model="m", instance="a"}', values: 5x100}
      - {series: 'opweave_tokens_total{model="quiet", instance="a"}', values: 0+400x59 24000+100x40}
      - {series: 'opweave_queue_depth{model="quiet", instance="a"}', values: 0x100}
      - {series: 'opweave_tokens_total{model="busy", instance="a"}', values: 0+400x100}
      - {series: 'opweave_queue_depth{model="busy", instance="a"}', values: 5x100}
    alert_rule_test:
      - eval_time: 90m
        alertname: OpweaveTokensSlow
        exp_alerts:
          - exp_labels: {severity: warning, model: m, instance: a}
            exp_annotations: {summary: "m on a has requests waiting, at 25% of the tokens a second of an hour ago"}

  - name: shares are taken over all replicas, and bad requests raise nothing
    interval: 1m
    input_series:
      - {series: 'opweave_requests_total{model="m", instance="a", outcome="success"}', values: 0+25x20}
      - {series: 'opweave_requests_total{model="m", instance="b", outcome="success"}', values: 0+40x20}
      - {series: 'opweave_requests_total{model="m", instance="a", outcome="error"}', values: 0+10x20}
      - {series: 'opweave_requests_total{model="m", instance="a", outcome="rejected"}', values: 0+25x20}
      - {series: 'opweave_requests_total{model="fine", outcome="invalid"}', values: 0+1000x20}
      - {series: 'opweave_requests_total{model="fine", outcome="error"}', values: 0+1x20}
      - {series: 'opweave_requests_total{model="idle", outcome="error"}', values: 7x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: OpweaveErrors}
      - eval_time: 15m
        alertname: OpweaveErrors
        exp_alerts:
          - exp_labels: {severity: critical, model: m}
            exp_annotations: {summary: m fails 10% of its requests}
      - eval_time: 15m
        alertname: OpweaveOverloaded
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations: {summary: m turns away 25% of its requests}

  - name: long waits, but not slow runs
    interval: 1m
    input_series:
      - {series: 'opweave_stage_duration_seconds_bucket{model="m", stage="queue", le="0.5"}', values: 0+90x20}
      - {series: 'opweave_stage_duration_seconds_bucket{model="m", stage="queue", le="1.0"}', values: 0+100x20}
      - {series: 'opweave_stage_duration_seconds_bucket{model="m", stage="queue", le="+Inf"}', values: 0+100x20}
      - {series: 'opweave_stage_duration_seconds_bucket{model="slow", stage="compute", le="1.0"}', values: 0x20}
      - {series: 'opweave_stage_duration_seconds_bucket{model="slow", stage="compute", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: OpweaveQueueing
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations: {summary: One request in 20 waits over half a second for m}

  - name: a stuck model, but neither a busy one nor an idle one
    interval: 1m
    input_series:
      - {series: 'opweave_queue_depth{model="m", instance="a"}', values: 3x20}
      - {series: 'opweave_batch_size_count{model="m", instance="a"}', values: 9x20}
      - {series: 'opweave_queue_depth{model="busy", instance="a"}', values: 3x20}
      - {series: 'opweave_batch_size_count{model="busy", instance="a"}', values: 0+9x20}
      - {series: 'opweave_queue_depth{model="idle", instance="a"}', values: 0x20}
      - {series: 'opweave_batch_size_count{model="idle", instance="a"}', values: 9x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: OpweaveStuck
        exp_alerts:
          - exp_labels: {severity: critical, model: m, instance: a}
            exp_annotations: {summary: "m on a has requests waiting, and finishes no batch"}
