format: 1
adapters:
  - name: acme/sql
    uri: file:///tmp/kvrouter-adapters/one
    base_model: demo
    min_workers: 2
