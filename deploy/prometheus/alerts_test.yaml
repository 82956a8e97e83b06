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
      - {series: 'kvrouter_requests_total{model="m",tenant="t",status="200"}', values: 0+100x70}
      - {series: 'kvrouter_requests_total{model="m",tenant="t",status="429"}', values: 0+5x70}
      - {series: 'kvrouter_stream_resumes_total{model="m",outcome="served"}', values: 0+1x70}
      - {series: 'kvrouter_worker_ejections_total{model="m",worker="a"}', values: 0x50 1x20}
      - {series: 'kvrouter_worker_decode_tokens_per_second{model="m",worker="a"}', values: 100x70}
      - {series: 'kvrouter_worker_decode_tokens_per_second{model="m",worker="older"}', values: 50x70}
      - {series: 'kvrouter_worker_decode_tokens_per_second{model="m",worker="unused"}', values: 0x70}
      - {series: 'kvrouter_worker_healthy{worker="starting"}', values: _x62 0x8}
      - {series: 'kvrouter_registry_loss', values: 0x70}
      - {series: 'kvrouter_splits_total{model="m",leg="decode",outcome="served"}', values: 0+90x70}
      - {series: 'kvrouter_splits_total{model="m",leg="decode",outcome="abandoned"}', values: 0+20x70}
      - {series: 'kvrouter_config_last_reload_successful', values: 1x70}
      - {series: 'kvrouter_discovery_up{source="dns://engines:8000"}', values: 1x62 0 1x7}
      - {series: 'kvrouter_adapter_problems{kind="source_missing"}', values: 0x70}
      - {series: 'kvrouter_side_requests_total{name="sql",side="current",outcome="ok"}', values: 0+90x70}
      - {series: 'kvrouter_side_requests_total{name="sql",side="current",outcome="error"}', values: 0+10x70}
      - {series: 'kvrouter_side_requests_total{name="sql",side="canary",outcome="ok"}', values: 0+9x70}
      - {series: 'kvrouter_side_requests_total{name="sql",side="canary",outcome="error"}', values: 0+1x70}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 65m, exp_samples: []}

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
      - {series: 'kvrouter_requests_total{model="m",tenant="t",status="429"}', values: 0+20x70}
      - {series: 'kvrouter_stream_resumes_total{model="m",outcome="served"}', values: 0+5x70}
      - {series: 'kvrouter_worker_ejections_total{model="m",worker="a"}', values: 0+1x70}
      - {series: 'kvrouter_worker_decode_tokens_per_second{model="m",worker="a"}', values: 20x70}
      - {series: 'kvrouter_worker_decode_tokens_per_second{model="m",worker="b"}', values: 100x70}
      - {series: 'kvrouter_worker_decode_tokens_per_second{model="m",worker="c"}', values: 110x70}
      - {series: 'kvrouter_registry_loss', values: 1x70}
      - {series: 'kvrouter_splits_total{model="m",leg="decode",outcome="served"}', values: 0+90x70}
      - {series: 'kvrouter_splits_total{model="m",leg="decode",outcome="failed"}', values: 0+20x70}
      - {series: 'kvrouter_config_last_reload_successful', values: 0x70}
      - {series: 'kvrouter_discovery_up{source="dns://engines:8000"}', values: 0x70}
      - {series: 'kvrouter_adapter_problems{kind="source_missing"}', values: 2x70}
      - {series: 'kvrouter_side_requests_total{name="sql",side="current",outcome="ok"}', values: 0+90x70}
      - {series: 'kvrouter_side_requests_total{name="sql",side="canary",outcome="error"}', values: 0+1x70}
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
          - {labels: '{alertname="KvrouterWorkerEjectedOften"}', value: 1}
          - {labels: '{alertname="KvrouterWorkerSlow"}', value: 1}
          - {labels: '{alertname="KvrouterStreamsBreak"}', value: 1}
          - {labels: '{alertname="KvrouterTenantRefused"}', value: 1}
          - {labels: '{alertname="KvrouterRegistryLoss"}', value: 1}
          - {labels: '{alertname="KvrouterSplitsFail"}', value: 1}
          - {labels: '{alertname="KvrouterReloadFailed"}', value: 1}
          - {labels: '{alertname="KvrouterDiscoveryDown"}', value: 1}
          - {labels: '{alertname="KvrouterAdapterProblem"}', value: 1}
          - {labels: '{alertname="KvrouterSideFails"}', value: 1}

  - name: workers that were down when the router started
    interval: 1m
    input_series:
      - {series: 'kvrouter_worker_healthy{job="all",worker="a"}', values: 0x10}
      - {series: 'kvrouter_worker_problem{job="all",worker="a",kind="unreachable"}', values: 1x10}
      - {series: 'kvrouter_worker_healthy{job="one",worker="a"}', values: 0x10}
      - {series: 'kvrouter_worker_healthy{job="one",model="m",worker="b"}', values: 1x10}
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="KvrouterNoHealthyWorker",job="all"}', value: 1}
          - {labels: '{alertname="KvrouterWorkerUnhealthy",job="all"}', value: 1}
          - {labels: '{alertname="KvrouterWorkerUnhealthy",job="one"}', value: 1}
