# Alert rules for kvrouter. docs/troubleshooting.md says what to do about each.
# Every replica reports every worker, so the rules about workers fold the replicas together.
groups:
  - name: kvrouter
    rules:
      - alert: KvrouterWorkerProblem
        expr: max by (job, model, worker, kind) (kvrouter_worker_problem) == 1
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
          description: "Look at the engine's log."

      - alert: KvrouterNoHealthyWorker
        # The queue's gauge outlives a model's last worker.
        expr: >-
          count by (job, model) (kvrouter_queue_depth)
          unless on (job, model) (kvrouter_worker_healthy == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Model {{ $labels.model }} has no healthy worker"
          description: "kvrouter workers lists the workers that are left."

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
