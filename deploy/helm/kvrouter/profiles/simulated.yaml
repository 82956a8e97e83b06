# Three simulated workers. They need no GPU and download nothing.
resources:
  requests: {cpu: 100m, memory: 128Mi}
workers:
  sim:
    engine: sim
    model: demo
    replicas: 3
    lora: {enabled: true}
    tolerations: []
