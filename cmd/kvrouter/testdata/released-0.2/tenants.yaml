version: 1
tenants:
  - name: search
    keys: ["sha256:e323adf890c2014a6b37e641d5abd0b9a7903a3933e7872744a0811194381fc4"]
    models: [demo, "search/*"]
    weight: 3
    requests_per_minute: 600
    tokens_per_minute: 2000000
    max_concurrency: 64
    permissions: [pin, query, see-cache, set-priority]
