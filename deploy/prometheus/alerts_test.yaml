# For promtool test rules. Each alert fires in its own trouble, and none on a healthy fleet.
rule_files: [alerts.yaml]
tests:
  - name: a healthy fleet, with one replica that cannot reach a worker
    interval: 1m
    input_series:
      - {series: 'kvrouter_worker_problem{model="m",worker="a",kind="events_silent"}', values: 0x70}
      - {series: 'kvrouter_worker_healthy{instance="1",model="m",worker="a"}', values: 1x70}
      - {series: 'kvrouter_worker_healthy{instance="2",model="m",worker="a"}', values: 0x70}
      - {series: 'kvrouter_queue_depth{model="m"}', values: 0x70}
      - {series: 'kvrouter_queue_wait_seconds{model="m"}', values: 1x70}
      - {series: 'kvrouter_nats_connected', values: 1x70}
      - {series: 'kvrouter_prompt_tokens_total{model="m"}', values: 0+1000x70}
      - {series: 'kvrouter_missed_tokens_total{model="m",cause="never_seen"}', values: 0+600x70}
      - {series: 'kvrouter_missed_tokens_total{model="m",cause="evicted"}', values: 0+100x70}
      - {series: 'kvrouter_missed_tokens_total{model="m",cause="not_delivered"}', values: 0+10x70}
      - {series: 'kvrouter_requests_total{status="200"}', values: 0+100x70}
      - {series: 'kvrouter_requests_total{status="503"}', values: 0+1x70}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 65m, exp_samples: []}

  - name: everything is wrong
    interval: 1m
    input_series:
      - {series: 'kvrouter_worker_problem{model="m",worker="a",kind="events_silent"}', values: 1x70}
      - {series: 'kvrouter_worker_healthy{model="m",worker="a"}', values: 0x70}
      - {series: 'kvrouter_queue_depth{model="m"}', values: 9x70}
      - {series: 'kvrouter_queue_depth{model="with no worker left"}', values: 0x70}
      - {series: 'kvrouter_queue_wait_seconds{model="m"}', values: 30x70}
      - {series: 'kvrouter_nats_connected', values: 0x70}
      - {series: 'kvrouter_prompt_tokens_total{model="m"}', values: 0+1000x70}
      - {series: 'kvrouter_missed_tokens_total{model="m",cause="evicted"}', values: 0+400x70}
      - {series: 'kvrouter_missed_tokens_total{model="m",cause="not_delivered"}', values: 0+200x70}
      - {series: 'kvrouter_requests_total{status="200"}', values: 0+100x70}
      - {series: 'kvrouter_requests_total{status="503"}', values: 0+20x70}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="KvrouterWorkerProblem"}', value: 1}
          - {labels: '{alertname="KvrouterWorkerUnhealthy"}', value: 1}
          - {labels: '{alertname="KvrouterNoHealthyWorker"}', value: 2}
          - {labels: '{alertname="KvrouterHitsNotDelivered"}', value: 1}
          - {labels: '{alertname="KvrouterCacheTooSmall"}', value: 1}
          - {labels: '{alertname="KvrouterErrors"}', value: 1}
          - {labels: '{alertname="KvrouterQueueWait"}', value: 1}
          - {labels: '{alertname="KvrouterNATSDisconnected"}', value: 1}
