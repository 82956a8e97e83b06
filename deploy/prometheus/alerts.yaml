# Alert rules for kvrouter. Each description says what to do.
# Every replica reports every worker, so the rules about workers fold the replicas together.
groups:
  - name: kvrouter
    rules:
      - alert: KvrouterWorkerProblem
        # An engine is unreachable while it loads its weights. KvrouterWorkerUnhealthy gives it longer.
        expr: max by (job, model, worker, kind) (kvrouter_worker_problem{kind!="unreachable"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} has the problem {{ $labels.kind }}"
          description: "kvrouter workers prints its cause and its fix."

      - alert: KvrouterWorkerUnhealthy
        expr: max by (job, model, worker) (kvrouter_worker_healthy) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No router finds worker {{ $labels.worker }} healthy"
          description: "kvrouter workers prints the cause."

      - alert: KvrouterWorkerEjectedOften
        expr: max by (job, model, worker) (increase(kvrouter_worker_ejections_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} keeps being ejected"
          description: "It fails requests that its peers serve. Look at the engine's log."

      - alert: KvrouterWorkerSlow
        expr: >-
          (avg by (job, model, worker) (kvrouter_worker_decode_tokens_per_second > 0))
          < on (job, model) group_left ()
          quantile by (job, model) (0.5, kvrouter_worker_decode_tokens_per_second > 0) / 3
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Worker {{ $labels.worker }} decodes at under a third of its peers' speed"
          description: "It gets less traffic for that. Unless its hardware is older, look for throttling."

      - alert: KvrouterNoHealthyWorker
        # The queue's gauge outlives a model's last worker. Workers that never named their model count once none at all is healthy.
        expr: >-
          (count by (job, model) (kvrouter_queue_depth or kvrouter_worker_healthy{model!=""})
          unless on (job, model) (kvrouter_worker_healthy == 1))
          or on (job) (max by (job) (kvrouter_worker_healthy) == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ with $labels.model }}Model {{ . }}{{ else }}The fleet{{ end }} has no healthy worker"
          description: "kvrouter workers lists them, each with its cause."

      - alert: KvrouterHitsNotDelivered
        expr: >-
          sum by (job, model) (rate(kvrouter_missed_tokens_total{cause=~"not_delivered|worker_problem"}[10m]))
          / sum by (job, model) (rate(kvrouter_prompt_tokens_total[10m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the prompt tokens of {{ $labels.model }} should have been cached and were not"
          description: "Run kvrouter doctor."

      - alert: KvrouterCacheTooSmall
        expr: >-
          sum by (job, model) (rate(kvrouter_missed_tokens_total{cause="evicted"}[30m]))
          / sum by (job, model) (rate(kvrouter_prompt_tokens_total[30m])) > 0.25
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the prompt tokens of {{ $labels.model }} are computed again after eviction"
          description: "More workers, a larger cache or a CPU tier would keep them."

      - alert: KvrouterErrors
        expr: >-
          sum by (job) (rate(kvrouter_requests_total{status=~"5.."}[5m]))
          / sum by (job) (rate(kvrouter_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail"
          description: "kvrouter_errors_total has the router's own errors by code; the rest are the engines'."

      - alert: KvrouterStreamsBreak
        expr: >-
          sum by (job, model) (rate(kvrouter_stream_resumes_total[10m]))
          / sum by (job, model) (rate(kvrouter_requests_total[10m])) > 0.02
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} move to another worker in mid-stream"
          description: "Clients see only a pause, but workers keep breaking. kvrouter workers --sort ejections finds them."

      - alert: KvrouterSplitsFail
        expr: >-
          sum by (job, model) (rate(kvrouter_splits_total{outcome=~"failed|broken|silent|unreachable"}[10m]))
          / sum by (job, model) (rate(kvrouter_splits_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the splits of {{ $labels.model }} fail, and are tried again"
          description: "Run kvrouter doctor, which tries a transfer."

      - alert: KvrouterTenantRefused
        expr: >-
          sum by (job, tenant) (rate(kvrouter_requests_total{status="429",tenant!=""}[10m]))
          / sum by (job, tenant) (rate(kvrouter_requests_total[10m])) > 0.25
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests of {{ $labels.tenant }} get a 429"
          description: "It is over its limits, or the queue is full."

      - alert: KvrouterQueueWait
        expr: max by (job, model) (kvrouter_queue_wait_seconds) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} wait {{ $value | humanizeDuration }} in the queue"
          description: "Every worker is busy. Add workers."

      - alert: KvrouterNATSDisconnected
        expr: kvrouter_nats_connected == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Router {{ $labels.instance }} cannot reach NATS"
          description: "It keeps serving, by predictions, and cannot load adapters."

      - alert: KvrouterRegistryLoss
        expr: kvrouter_registry_loss == 1
        labels: {severity: critical}
        annotations:
          summary: "Router {{ $labels.instance }} may have lost changes to its adapters"
          description: "kvrouter workers prints the cause and the fix."

      - alert: KvrouterReloadFailed
        expr: kvrouter_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Router {{ $labels.instance }} runs on older settings, because a reload failed"
          description: "kvrouter workers prints the cause. A restart would fail on it too."

      - alert: KvrouterDiscoveryDown
        expr: kvrouter_discovery_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Router {{ $labels.instance }} gets no list of workers from {{ $labels.source }}"
          description: "It keeps the last one. kvrouter workers prints the cause."

      - alert: KvrouterAdapterProblem
        expr: max by (job, kind) (kvrouter_adapter_problems) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} adapters have the problem {{ $labels.kind }}"
          description: "Their current versions keep serving. kvrouter lora list prints the cause and the fix."

      - alert: KvrouterSideFails
        # It compares each side with the name's best one, so a fault that all share is left to KvrouterErrors.
        expr: >-
          (sum by (job, name, side) (rate(kvrouter_side_requests_total{outcome!="error"}[10m]) or 0 * rate(kvrouter_side_requests_total[10m]))
          / sum by (job, name, side) (rate(kvrouter_side_requests_total[10m])))
          < on (job, name) group_left ()
          max by (job, name) (
          sum by (job, name, side) (rate(kvrouter_side_requests_total{outcome!="error"}[10m]))
          / sum by (job, name, side) (rate(kvrouter_side_requests_total[10m]))) - 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of the requests on the side {{ $labels.side }} of {{ $labels.name }} succeed"
          description: "Another side does better. For a canary, run kvrouter lora abort."
